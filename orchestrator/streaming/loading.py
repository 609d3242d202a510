"""Load data into memory, or if it is large, prepare it once and stream it."""

from dataclasses import asdict, dataclass, replace
from typing import Protocol

from rich.filesize import decimal

from members.data.preprocessing.images import ImageFormat
from members.errors import InputError, StorageError, is_caused_by
from members.networks.huggingface.download import Tokenizer
from orchestrator.data import Dataset, load_dataset
from orchestrator.data.dataset import TooLarge
from orchestrator.data.loading import checked_kind
from orchestrator.data.rules import Rules
from orchestrator.locations import file_name
from orchestrator.settings import Experiment
from orchestrator.streaming.cache import Json, Prepared, ShardWriter, SourceCache, Stored
from orchestrator.streaming.images.preparing import ImageSource
from orchestrator.streaming.preparation import Preparation, mixed
from orchestrator.streaming.site import Site
from orchestrator.streaming.tables.preparing import TableSource
from orchestrator.streaming.workers import ThisProcess

# The settings that do not change what is prepared. The files stand for the first two.
NOT_IN_KEY = {"source", "test_source", "stream", "cache", "augment", "mean", "std"}
FRACTIONS = ("validation_fraction", "test_fraction")


class Streamable(Protocol):
    """Data in files that can be listed."""

    @property
    def digest(self) -> str:
        """It changes if any of the files does."""

    @property
    def is_large(self) -> bool: ...

    def small(self, job: Preparation, test: bool) -> Dataset | None:
        """Load it into memory, unless `load_dataset` can."""

    def prepare(self, job: Preparation, write: ShardWriter) -> Prepared: ...

    def dataset(self, stored: Stored, job: Preparation, test: bool) -> Dataset: ...


@dataclass(frozen=True)
class Loader:
    """Loads an experiment's data. `test`, `published` and `tokenizer` are as in `load_dataset`."""

    experiment: Experiment
    test: bool
    published: ImageFormat | None
    tokenizer: Tokenizer | None
    rules: Rules
    site: Site

    def load(self, stream: bool | None) -> Dataset:
        """If `stream` is None, data is streamed if it is large, or does not fit in memory."""
        source, job = self._source(), self._job
        is_large = source and stream is None and self.rules.stream_by_size and source.is_large
        if source and (stream or is_large):
            return self._streamed(source)
        try:
            data = source and source.small(job, self.test)
            given = self.test, self.published, self.tokenizer, self.rules
            data = data or load_dataset(job.settings, job.seed, *given)
        except InputError as error:
            if not (source and stream is None and is_caused_by(error, TooLarge)):
                raise
        else:
            if stream:  # Only now, since a missing file should be called that.
                raise InputError(
                    "data.stream: goes with Parquet or CSV files without data.test_rows, and with "
                    "images in a folder or in archives. They must be on a disk or in a bucket"
                )
            return data
        return self._streamed(source)

    @property
    def _job(self) -> Preparation:
        settings, seed = self.experiment.data, self.experiment.seed
        return Preparation(settings, seed, self.rules, ThisProcess(), self.site.display)

    def _source(self) -> Streamable | None:
        kind = checked_kind(self.experiment.data, self.tokenizer is not None)
        if kind == "images":
            return ImageSource.of(self.experiment.data.source, self.published)
        return TableSource.of(self.experiment, self.site) if kind == "table" else None

    def _streamed(self, source: Streamable) -> Dataset:
        root, name = self.site.cache(self.experiment), file_name(self.experiment.data.source)
        cache = SourceCache(root, name, source.digest)
        if not (stored := cache.load(self._key({}))):
            try:
                self._prepare(source, cache, name)
            except StorageError:  # Another command may have ended first, and cleared up.
                if not cache.load(self._key({})):
                    raise
            stored = cache.load(self._key({}))
            assert stored
        data = source.dataset(stored, self._job, self.test)
        size = decimal(sum(one.rows * one.record.itemsize for one in stored.shards.values()))
        note = f"Streaming from {cache.path} ({size}), which is prepared again if you delete it"
        where = {"stream": True, "cache": str(root)} if self.rules.stream_by_size else {}
        return replace(data, chosen=data.chosen | where, notes=[note, *data.notes])

    def _prepare(self, source: Streamable, cache: SourceCache, name: str) -> None:
        note = self.site.display.note
        note(f"Preparing {name} once, as shards in {cache.path}")
        with (
            self.site.workers(self.experiment) as workers,
            cache.writer(workers, note, self._key({})) as write,
        ):
            job = self._job._replace(workers=workers)
            prepared = mixed(source.prepare(job, write), cache, write, job)
            if not (now := self._source()) or now.digest != source.digest:
                raise InputError(f"data.source: {name} changed while it was read; run this again")
            # A run records what was chosen, so its later commands come with those settings.
            fractions = {key: getattr(job.settings, key) for key in FRACTIONS}
            chosen = prepared.facts["chosen"] = fractions | prepared.facts["chosen"]
            cache.save(prepared, [self._key({}), self._key(chosen)])

    def _key(self, chosen: Json) -> Json:
        """Return all that decides what is prepared from the files, given those settings too."""
        settings = self.experiment.data.model_copy(update=chosen)
        return settings.model_dump(mode="json", exclude=NOT_IN_KEY) | {
            "unset": [key for key in FRACTIONS if key not in settings.model_fields_set],
            "seed": self.experiment.seed,
            "rules": asdict(self.rules),
            "published": self.published and asdict(self.published),
        }

"""Split many images by their names, and have workers decode each split's into shards."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import PurePosixPath
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from members.data.preprocessing.decoding import as_shown
from members.data.preprocessing.images import ImageFormat
from members.data.preprocessing.names import escaped
from members.errors import InputError, error_context
from orchestrator.data import Dataset
from orchestrator.data.images import overlaps
from orchestrator.data.images.loading import SIZED_IMAGES, choose_images, format_for, histograms
from orchestrator.data.label_noise import with_noise
from orchestrator.data.splits import RowNumbers
from orchestrator.locations import locate
from orchestrator.settings.experiment import DATA_SETS
from orchestrator.settings.sections import LARGEST_IMAGE
from orchestrator.store.storage import Storage
from orchestrator.streaming import cache
from orchestrator.streaming.cache import Prepared, Shard, ShardWriter, Stored
from orchestrator.streaming.files import Files, can_list
from orchestrator.streaming.images.dataset import StreamedImages
from orchestrator.streaming.images.files import ImageFiles, Origin, reading
from orchestrator.streaming.preparation import Preparation, held_fractions

# A worker holds the files of this many images at a time.
READ_AT_ONCE = 64


class Run(NamedTuple):
    """The images of one shard: their `rows` within the split, their names and their labels."""

    split: str
    rows: RowNumbers
    names: list[str]
    labels: RowNumbers


class Piece(NamedTuple):
    """What one task decodes: a shard from a folder, or all that come from an archive."""

    files: Files
    is_archive: bool
    runs: list[Run]


class Decoded(NamedTuple):
    """A shard, a hash of each of its images, and the counts of each channel's values."""

    shard: Shard
    hashes: NDArray[np.int64]
    counts: NDArray[np.int64]


@dataclass(frozen=True)
class Decoder:
    form: ImageFormat
    relay: Storage
    encoding: str | None
    write: ShardWriter

    @property
    def record(self) -> np.dtype[Any]:
        shape = self.form.size, self.form.size, self.form.channels
        return np.dtype([("inputs", "u1", shape), ("targets", "<i8")])

    def decode(self, piece: Piece) -> list[Decoded]:
        found = []
        opened = reading(piece.files, piece.is_archive, self.relay, self.encoding)
        with error_context("data.source"), opened as read:
            for run in piece.runs:
                records = np.empty(len(run.names), self.record)
                pixels, records["targets"] = records["inputs"], run.labels
                for at in range(0, len(records), READ_AT_ONCE):
                    some = slice(at, at + READ_AT_ONCE)
                    pixels[some] = self.form.pixels(read(run.names[some]))
                hashes = b"".join(hashlib.sha256(one.tobytes()).digest()[:8] for one in pixels)
                counts = histograms(np.ascontiguousarray(pixels))
                is_unmixed = piece.is_archive and run.split == "train"
                shard = (self.write.unmixed if is_unmixed else self.write.final)(records)
                found.append(Decoded(shard, np.frombuffer(hashes, np.int64), counts))
        return found


@dataclass(frozen=True)
class ImageSource:
    """Images as data that can be streamed. `published` is a pretrained network's format."""

    images: ImageFiles
    published: ImageFormat | None

    @classmethod
    def of(cls, address: str, published: ImageFormat | None) -> Self | None:
        """Return None for images that can only be loaded into memory."""
        if address in DATA_SETS or not can_list(place := locate(address)):
            return None
        return cls(images, published) if (images := ImageFiles.at(place)).files.stamps else None

    @property
    def digest(self) -> str:
        return self.images.files.digest

    @property
    def is_large(self) -> bool:
        return self.images.is_large

    def small(self, job: Preparation, test: bool) -> Dataset | None:
        return None

    def prepare(self, job: Preparation, write: ShardWriter) -> Prepared:
        return _prepared(self.images, self.published, job, write)

    def dataset(self, stored: Stored, job: Preparation, test: bool) -> Dataset:
        data = StreamedImages.of(stored, test, job.settings, self.published is not None)
        return data if job.rules.stream_by_size else data.hashed_as_in_memory()


def _prepared(
    images: ImageFiles, published: ImageFormat | None, job: Preparation, write: ShardWriter
) -> Prepared:
    settings, relay = job.settings, job.workers.relay_to(images.files.root)
    with images.layout(job, relay) as (source, origin, sizes, shown):
        given = [split for split in ("validation", "test") if getattr(source, split)]
        rows = len(source.train.labels)
        fractions = held_fractions(settings, rows, given) if job.rules.stream_by_size else {}
        settings = settings.model_copy(update=fractions)
        chosen, drawn, notes = choose_images(source, settings, job.seed, test=True)
    origins = {
        split: [origin(pool.paths[row]) for row in rows] for split, (pool, rows) in chosen.items()
    }
    if not sizes:
        first = [one.name for one in origins["train"][:SIZED_IMAGES]]
        with error_context("data.source"), reading(images.files, False, relay, None) as read:
            sizes = [as_shown(one).size for one in read(first)]
    form = format_for(source, sizes, settings, published, notes)
    if form.size > LARGEST_IMAGE:
        raise InputError(f"data.image_size: is {form.size:,}, and the limit is {LARGEST_IMAGE:,}")
    noise = len(source.classes), settings.label_noise, job.seed
    labels = {
        split: with_noise(pool.labels[rows], *noise, split)
        for split, (pool, rows) in chosen.items()
    }
    decoder = Decoder(form, relay, settings.encoding, write)
    pieces = list(_pieces(images.files, origins, labels, cache.rows_per_shard(decoder.record)))

    shards: dict[str, list[Shard]] = {split: [] for split in chosen}
    order: dict[str, list[RowNumbers]] = {split: [np.arange(0)] for split in chosen}
    hashes = {split: np.empty(len(labels[split]), np.int64) for split in chosen}
    counts = np.zeros((form.channels, 256), np.int64)
    each = chain.from_iterable(job.each("decoding", decoder.decode, pieces))
    for run, found in zip((run for piece in pieces for run in piece.runs), each, strict=True):
        shards[run.split].append(found.shard)
        order[run.split].append(run.rows)
        hashes[run.split][run.rows] = found.hashes
        counts += found.counts * (run.split == "train")
    notes += overlaps.duplicate_notes(chosen, hashes)

    arrays: dict[str, NDArray[Any]] = {"counts": counts}
    for split in chosen.keys() - {"train"}:
        stored = np.concatenate(order[split])
        names = [escaped(PurePosixPath(origins[split][row].name).name) for row in stored]
        arrays |= {f"{split} labels": labels[split][stored], f"{split} names": np.array(names, str)}
    facts = {
        "format": asdict(form),
        "classes": source.classes,
        "augment": source.augment,
        "chosen": {"image_size": form.size} | fractions,
        "notes": [escaped(shown(note)) for note in notes],
        "digests": {split: cache.digest_of_shards(shards[split]) for split in shards},
        "drawn": drawn,
    }
    sharded = {split: (decoder.record, shards[split]) for split in shards}
    return Prepared(facts, dict(sorted(arrays.items())), sharded)


def _pieces(
    files: Files, origins: dict[str, list[Origin]], labels: dict[str, RowNumbers], size: int
) -> Iterator[Piece]:
    """A split's rows are in a random order, and each archive's shards keep that."""
    by_archive: dict[str, list[Run]] = defaultdict(list)
    for split, own in origins.items():
        rows_in: dict[str, list[int]] = defaultdict(list)
        for row, one in enumerate(own):
            rows_in[one.archive].append(row)
        for archive, every in rows_in.items():
            for rows in np.split(np.array(every), range(size, len(every), size)):
                names = [own[row].name for row in rows]
                by_archive[archive].append(Run(split, rows, names, labels[split][rows]))
    for run in by_archive.pop("", []):
        yield Piece(files.only(run.names), False, [run])
    for archive in sorted(by_archive):
        yield Piece(files.only([archive]), True, by_archive[archive])

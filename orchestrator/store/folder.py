"""A folder's `run.json`: the experiment that it holds, and whether another may resume in it."""

import io
import json
import platform
import secrets
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import PurePath
from typing import Any, ClassVar

import pandas as pd
import tomli_w

from members.errors import DamagedError, InputError
from members.likelihoods import TaskKind
from members.networks.huggingface.download import ModelFiles
from members.posteriors.base import BASE_FILE, Base
from members.redaction import redacted_settings
from members.usercode import Sources, same_program, split_module, split_reference
from orchestrator import locations
from orchestrator.data.rules import Rules
from orchestrator.locations import Address, Location
from orchestrator.methods import PHASES
from orchestrator.settings import Experiment
from orchestrator.settings.experiment import settings_of
from orchestrator.stages import OPTIONAL_STAGES, Stage
from orchestrator.store.migrations.records import FORMAT, upgrade
from orchestrator.store.migrations.secrets import scrub
from orchestrator.store.phases import PhaseFiles
from orchestrator.store.records import CalibrationSteps, Failure, RunRecord, parsed, read_json
from orchestrator.version import __version__

# Marks a fetched copy of a job's folder, until a driver works in it.
COPY_OF = ".copy-of"
DATA_FUNCTION = "the function of data.source"
# Marks the files of `train.function` among the user's sources.
TRAINING_CODE = "train: "
# Marks those of `data.source`.
DATA_CODE = "data: "
LIBRARIES = ("torch", "torchvision", "ray", "numpy")

# The content of each file of a report, by its name in the folder. None deletes an outdated one.
ReportFiles = dict[str, bytes | None]


class Folder(PhaseFiles):
    """The files common to runs and searches. Stored paths are relative, so it can be moved."""

    KIND: ClassVar[str]
    # The settings that may differ when work resumes in the folder.
    MAY_CHANGE: ClassVar[frozenset[str]] = settings_of(
        Stage.NONE, Stage.INPUTS, Stage.PREDICTIONS, Stage.SCORES, Stage.REPORT, Stage.SEARCH
    )

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.log = self.path / "run.log"
        self.status = self.path / "status.json"
        self.report = self.path / "report.html"
        self._record = self.path / "run.json"
        self._experiment = self.path / "experiment.toml"
        self._code = self.path / "code.json"
        self._model_files = self.path / "model.json"

    def exists(self) -> bool:
        return self._record.is_file()

    def has_begun(self) -> bool:
        """Whether its settings are final. Until its pilot ends, they may be replaced."""
        return self.exists() and not self.record.get("awaits_pilot")

    @cached_property
    def record(self) -> dict[str, Any]:
        """The format version, the settings, the data's description and the versions used."""
        if not self.exists():
            raise InputError(f"{self.path} is not a run folder: it has no {self._record.name}")
        try:
            content = locations.read(self._record)
            stored: dict[str, Any] = json.loads(content)
            if stored["format"] <= FORMAT:
                parsed(RunRecord, content, upgrade)
                return upgrade(stored)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise DamagedError(
                f"{self._record} is damaged, or not multiswag's ({error})"
            ) from error
        raise InputError.too_new(self.path, stored["format"], FORMAT)

    @property
    def experiment(self) -> Experiment:
        return Experiment(**self.record["experiment"])

    @property
    def defaults(self) -> dict[str, Any]:
        """The defaults that the folder began with. It keeps them, whatever today's would be."""
        stored, chosen = self.experiment.flat(), self.record.get("chosen", {})
        kept = (key for key in self.record["defaults"] if key not in chosen)
        return {key: stored[key] for key in kept if stored.get(key) is not None}

    @property
    def calibration(self) -> CalibrationSteps:
        return CalibrationSteps(**self.record.get("calibration", {}))

    @property
    def rules(self) -> Rules:
        """The rules by which its data was first read, which its members depend on."""
        return Rules(**self.record.get("rules", {}))

    @property
    def task(self) -> TaskKind:
        return self.record["data"]["task"]

    @property
    def failures(self) -> dict[int, Failure]:
        return {int(m): Failure(**one) for m, one in self.record.get("failures", {}).items()}

    def write_failures(self, failures: dict[int, Failure]) -> None:
        if failures != self.failures:
            self._save(self.record | {"failures": {str(m): asdict(f) for m, f in failures.items()}})

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other drivers out. Raise if one is at work here, or if these are other files."""
        self._check_not_foreign()
        with super().locked():
            yield

    @contextmanager
    def claimed(
        self,
        experiment: Experiment,
        data: dict[str, Any],
        sources: Sources | None = None,
        starts: dict[str, str] | None = None,
        by_data: Iterable[str] = (),
        defaults: Iterable[str] = (),
        **more: Any,
    ) -> Iterator[None]:
        """Record this resolved experiment in the locked folder. Raise if it holds a different one.

        `sources` are the user's source files, and `starts` the digests of members' initial
        checkpoints. `defaults` are the settings that the user left unset and that the folder keeps,
        and `by_data` those that were inferred from the data. `more` is recorded too.
        """
        record: dict[str, Any] = {"kind": self.KIND, "versions": [], "evaluated": None}
        lists = {"by_data": set(by_data), "defaults": set(defaults)}
        if self.exists():
            record["id"] = self.record["id"]
        if self.has_begun():
            scrub(self.path)
            self.check_same(experiment, data, sources)
            self._check_starts(experiment, starts or {})
            record, before, now = dict(self.record), self.experiment.flat(), experiment.flat()
            record.pop("first_check", None)
            for name, keys in lists.items():
                keys |= {key for key in record[name] if before.get(key) == now.get(key)}
            if record["data"]["digests"] != data["digests"]:
                record["rescored"] = True
        self.remove_leftovers()
        settings, used = experiment.to_table(), _installed_versions()
        record |= {name: sorted(keys) for name, keys in lists.items()}
        record |= {"format": FORMAT, "experiment": settings, "data": data}
        record["id"] = record.get("id") or secrets.token_hex(8)
        record["versions"] = [*(one for one in record["versions"] if one != used), used]
        record["starts"] = record.get("starts", {}) | (starts or {})
        self._save(record | more)
        locations.remove(self.path / COPY_OF)
        self.write(self._experiment, tomli_w.dumps(settings).encode())
        if sources:
            self.write(self._code, json.dumps(sources, indent=2).encode())
        try:
            yield
        finally:
            with suppress(Exception):  # The next driver tries again.
                self.remove_leftovers()

    def check_free(self) -> None:
        """Raise if the folder would refuse any experiment, since planning one may take minutes."""
        locations.check_run_folder(self.path)
        self._check_not_foreign()
        if self.is_held():
            with super().locked():  # It waits for the lease of a driver that has died.
                pass
        if self.exists():
            self._check_kind()

    def _check_not_foreign(self) -> None:
        if not self.exists() and locations.is_in_use(self.path):
            raise InputError(f"{self.path} is in use and is not a run folder: give another --out")

    def _check_kind(self) -> None:
        if (kind := self.record["kind"]) != self.KIND:
            raise InputError(f"{self.path} holds a {kind}, not a {self.KIND}: give another --out")

    def check_same(
        self, experiment: Experiment, data: dict[str, Any], sources: Sources | None
    ) -> None:
        self._check_kind()
        stored, may_change = identity(self.experiment), self.MAY_CHANGE | self._unused_settings()
        changes = [
            f"{key} is {_shown(stored[key])} there and {_shown(value)} here"
            for key, value in identity(experiment).items()
            if value != stored[key] and key not in may_change
        ]
        same_classes = list(data["classes"]) == self.record["data"]["classes"]
        if not changes and not (same_classes and self._has_same_rows(data)):
            changes = [f"its data, from {stored['data.source']}, was not the same as this"]
            if cause := self.record.get("first_check", {}).get("other_cause"):
                changes.append(f"or {cause}")
        if changes:
            raise InputError(
                f"{self.path} holds a different experiment ({'; '.join(changes[:3])}): give "
                "another --out, and name this folder in `reuse` to keep the training that fits"
            )
        if sources and self.has_training() and not self.was_built_by(sources):
            code = self.read_code()
            changed = [name for name in sources if code.get(name) != sources[name]] or sources
            names = " or ".join(dict.fromkeys(name.rpartition(": ")[2] for name in changed))
            names += ", or something that it uses," * names.endswith("()")
            raise InputError(
                f"{names} has changed since {self.path} was trained: undo that, start another run, "
                f"or delete {self._code} if the change leaves the stored members as they would be"
            )

    def _has_same_rows(self, data: dict[str, Any]) -> bool:
        """Compare the splits' digests. A migration may allow held-out rows to change, once."""
        recorded = self.record["data"]
        may_differ = self.record.get("first_check", {}).get("held_out_may_change")
        return data["digests"].keys() == recorded["digests"].keys() and all(
            digest == recorded["digests"][split]
            or (
                may_differ
                and split != "train"
                and (data.get("hides_categories") or data["rows"][split] > recorded["rows"][split])
            )
            for split, digest in data["digests"].items()
        )

    def _unused_settings(self) -> frozenset[str]:
        """The settings of optional phases that no member has begun."""
        begun = {PurePath(name).stem for name in self.member_files()}
        used = {stage for name in begun & PHASES.keys() for stage in PHASES[name].stages}
        return settings_of(*(OPTIONAL_STAGES - used))

    def record_settings(self, settings: dict[str, Any], **entries: Any) -> None:
        """Replace settings that the work itself has decided, together with other entries."""
        table = self.experiment.override(settings).to_table()
        self._save(self.record | {"experiment": table} | entries)
        self.write(self._experiment, tomli_w.dumps(table).encode())

    def model_files(self, experiment: Experiment) -> ModelFiles | None:
        """Return a Hugging Face model's files as they were stored. The hub's may have changed."""
        if self._model_files.exists() and experiment.model.name == self.experiment.model.name:
            return read_json(ModelFiles, self._model_files)
        return None

    def write_model_files(self, files: ModelFiles) -> None:
        self.write(self._model_files, json.dumps(asdict(files)).encode())

    def write_base(self, base: Base) -> None:
        """Store the frozen weights. A base that replaces a lost one must be equal to it."""
        identifier = zlib.crc32(json.dumps(base.checksums).encode())
        if self.has_training() and self.record.get("base") != identifier:
            raise InputError(
                f"{self.path / BASE_FILE} is missing, and the network's frozen weights have "
                "changed since it was written: restore it, or give another --out"
            )
        self._save(self.record | {"base": identifier})
        self.storage.create(BASE_FILE, base.in_chunks())

    def commit_as(self, upload: str, path: Location) -> None:
        """Accept a worker's file that is no phase's result."""
        self._check_lock()
        locations.move(self.path / upload, path)
        locations.remove_if_empty((self.path / upload).parent)

    def pin_published(self, checksum: int) -> None:
        """Record which published weights members start from, and refuse others after that."""
        if self.has_training() and self.record.get("published", checksum) != checksum:
            raise InputError(
                f"its published weights have changed since members of {self.path} were trained: "
                "name the earlier ones by their tag, or give another --out"
            )
        self._save(self.record | {"published": checksum})

    def needs_base(self) -> bool:
        """Whether to write the base. Members that were begun without one go on without one."""
        is_lost = "base" in self.record and not (self.path / BASE_FILE).exists()
        return is_lost or not self.has_training()

    def start_of(self, member: int) -> str | None:
        """Return the digest of the user's checkpoint that the member starts from, if any."""
        return self.record["starts"].get(str(member))

    def _check_starts(self, experiment: Experiment, starts: dict[str, str]) -> None:
        key = "model.posteriors" if self.experiment.model.posteriors else "model.checkpoints"
        key = "model.start_from" if self.experiment.model.start_from else key
        for member in range(experiment.ensemble.members):
            before, now = self.start_of(member), starts.get(str(member))
            # A checkpoint that is listed and no longer there is not needed any more.
            gone = now is None and before and experiment.flat()[key]
            if before != now and not gone and self.member_files(member):
                raise InputError(
                    f"{key}: member {member} of {self.path} started from other "
                    "weights: keep the files' order and contents, or give another --out"
                )

    def read_code(self) -> Sources:
        """Return the user's source files as they were when the members were built."""
        return read_json(dict[str, str], self._code) if self._code.exists() else {}

    def was_built_by(self, sources: Sources) -> bool:
        """Whether `sources` is the same program as the one that built the members.

        A training function is compared only if `sources` has one, since an export does not need it.
        """
        stored = self.read_code()
        if not any(name.startswith(TRAINING_CODE) for name in sources):
            stored = {n: text for n, text in stored.items() if not n.startswith(TRAINING_CODE)}
        # A module's function is compared only if the folder recorded it.
        sources = {
            n: text for n, text in sources.items() if n in stored or n.endswith((".py", "()"))
        }
        try:
            return not stored or same_program(stored, sources)
        except SyntaxError as error:
            raise DamagedError(f"{self._code} is damaged; it can be deleted ({error})") from error

    def write_report(self, report: ReportFiles) -> None:
        scrub(self.path)
        for name, content in report.items():
            if content:
                self.write(self.path / name, content)
            else:
                locations.remove(self.path / name)

    def _save(self, record: dict[str, Any]) -> None:
        self.write(self._record, json.dumps(record, indent=2, allow_nan=False).encode())
        self.record = record

    def _write_table(self, path: Location, table: pd.DataFrame, **entries: Any) -> None:
        """Replace a table. The record marks it invalid meanwhile, in case of a crash."""
        content = table.to_csv(index=False, float_format="%.8g").encode()
        self._save(self.record | {"evaluated": None})
        self.write(path, content)
        self._save(self.record | {"table_checksum": _text_checksum(content), **entries})

    def _read_table(self, path: Location, command: str, **options: Any) -> pd.DataFrame:
        content = locations.read(path)
        if self.record.get("table_checksum") not in (None, _text_checksum(content)):
            raise DamagedError(f"{path} is damaged or was edited: `{command}` writes it again")
        return pd.read_csv(io.BytesIO(content), **options)


def identity(experiment: Experiment) -> dict[str, Any]:
    """Return the settings by dotted key, without secrets or the paths of the user's code."""
    model, data = _function(experiment.model.name), _function(experiment.data.source)
    names = {"model.name": model or experiment.model.name, DATA_FUNCTION: data}
    names["train.function"] = _function(experiment.train.function or "")
    return dict(redacted_settings(experiment.flat() | names))


def _installed_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "multiswag": __version__}
    for name in LIBRARIES:
        with suppress(PackageNotFoundError):  # The local engine runs without Ray.
            versions[name] = version(name)
    return versions


def _function(name: str) -> str | None:
    if in_file := split_reference(name):
        return f"{in_file[1]}()"
    return name if split_module(name) else None


def _text_checksum(content: bytes) -> int:
    """Compute a checksum that ignores line ends, which Git and file transfers may change."""
    return zlib.crc32(content.replace(b"\r\n", b"\n"))


def _shown(value: object) -> str:
    return "absent" if value is None else repr(value)

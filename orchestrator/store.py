"""A folder of trained members. Only the driver's node writes it, each file whole or not at all."""

import json
import platform
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
import tomli_w
from filelock import FileLock, Timeout

from members import Posterior, files
from members.errors import InputError
from members.files import Groups, write_whole
from orchestrator.methods import PRETRAIN
from orchestrator.settings import Experiment

FORMAT = 1
LIBRARIES = ("multiswag", "torch", "torchvision", "ray", "numpy")

# One epoch's line of a training history.
Epoch = dict[str, float | None]
Checkpoint = tuple[Groups, dict[str, Any]]


@dataclass(frozen=True)
class Resume:
    """The phases that a member still needs, and the stored state that the first starts from."""

    phases: list[str]
    pretrained: Groups | None = None
    checkpoint: Checkpoint | None = None


@dataclass(frozen=True)
class Report:
    """News from a member. `epochs` is how far the phase has come; files travel as bytes."""

    phase: str
    epochs: float
    device: str
    history: list[Epoch]
    checkpoint: bytes | None = None
    result: bytes | None = None


class Folder:
    """What runs and searches both keep. Paths inside are relative, so the folder can be moved."""

    KIND: ClassVar[str]
    # Settings that leave what is stored as it is. Digests identify the data, not its path.
    MAY_CHANGE: ClassVar[tuple[str, ...]] = (
        *("data.source", "data.root", "reuse", "train.checkpoint_seconds", "swag.scale"),
        *("ensemble.", "resources."),
    )

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.log = self.path / "run.log"
        self.report = self.path / "report.html"
        self._record = self.path / "run.json"
        self._experiment = self.path / "experiment.toml"

    def exists(self) -> bool:
        return self._record.is_file()

    @cached_property
    def record(self) -> dict[str, Any]:
        """The format version, the settings, the data's description and the versions used."""
        if not self.exists():
            raise InputError(f"{self.path} is not a run folder: it has no {self._record.name}")
        try:
            record: dict[str, Any] = json.loads(self._record.read_bytes())
            newer = record["format"] > FORMAT
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self._record} is damaged, or not multiswag's ({error})") from error
        if newer:
            raise InputError(
                f"{self.path} has format version {record['format']} and this multiswag reads up to "
                f"{FORMAT}: upgrade multiswag"
            )
        return record

    @property
    def experiment(self) -> Experiment:
        return Experiment(**self.record["experiment"])

    @contextmanager
    def claimed(self, experiment: Experiment, data: dict[str, Any]) -> Iterator[None]:
        """Hold the folder for this resolved experiment, unless it holds anything else."""
        if self.path.is_file() or (not self._record.exists() and any(self.path.glob("[!.]*"))):
            raise InputError(f"{self.path} is in use and is not a run folder: give another --out")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise InputError(f"another multiswag is at work in {self.path}") from None
        with lock:
            self.__dict__.pop("record", None)
            record: dict[str, Any] = {
                "format": FORMAT,
                "kind": self.KIND,
                "versions": [],
                "evaluated": None,
            }
            if self._record.exists():
                self._check_same(experiment, data)
                record = self.record
                for partial in self.path.rglob(".*.partial"):
                    partial.unlink()
            settings = experiment.to_table()
            used = {"python": platform.python_version()} | {n: version(n) for n in LIBRARIES}
            versions = [*(v for v in record["versions"] if v != used), used]
            self._save(record | {"experiment": settings, "data": data, "versions": versions})
            write_whole(self._experiment, tomli_w.dumps(settings).encode())
            yield

    def _check_same(self, experiment: Experiment, data: dict[str, Any]) -> None:
        if (kind := self.record["kind"]) != self.KIND:
            raise InputError(f"{self.path} holds a {kind}, not a {self.KIND}: give another --out")
        stored = self.experiment.flat()
        changes = [
            f"{key} is {_shown(stored[key])} there and {_shown(value)} here"
            for key, value in experiment.flat().items()
            if value != stored[key] and not key.startswith(self.MAY_CHANGE)
        ]
        if not changes and any(data[k] != self.record["data"][k] for k in ("digests", "classes")):
            changes = [f"its images, from {stored['data.source']}, were not the same as these"]
        if changes:
            raise InputError(
                f"{self.path} holds a different experiment ({'; '.join(changes[:3])}): give "
                "another --out, and name this folder in `reuse` to keep the training that fits"
            )

    def _save(self, record: dict[str, Any]) -> None:
        write_whole(self._record, json.dumps(record, indent=2, allow_nan=False).encode())
        self.record = record

    def phase_path(self, member: int, phase: str) -> Path:
        """A checkpoint for pretraining, and a posterior for each tail."""
        return self._member(member) / f"{phase}.safetensors"

    def missing_phases(self, member: int, phases: Iterable[str]) -> list[str]:
        """Pretraining is needed only for itself, or for a tail that is missing."""
        phases = list(phases)
        missing = [phase for phase in phases if not self.phase_path(member, phase).exists()]
        return [] if missing == [PRETRAIN] != phases else missing

    def resume(self, member: int, phases: Iterable[str]) -> Resume:
        missing = self.missing_phases(member, phases)
        checkpoint = self._checkpoint(member, missing[0])
        return Resume(
            missing,
            None if PRETRAIN in missing else _read_state(self.phase_path(member, PRETRAIN))[0],
            _read_state(checkpoint) if checkpoint.exists() else None,
        )

    def keep(self, member: int, phase: str, report: Report) -> None:
        """Store the files that a report carries."""
        if report.checkpoint:
            write_whole(self._checkpoint(member, phase), report.checkpoint)
        if report.result:
            history = pd.DataFrame(report.history).to_csv(index=False).encode()
            self.write_phase(member, phase, report.result, history)

    def write_phase(self, member: int, phase: str, content: bytes, history: bytes) -> None:
        write_whole(self._member(member) / f"{phase}.csv", history)
        write_whole(self.phase_path(member, phase), content)
        self._checkpoint(member, phase).unlink(missing_ok=True)

    def read_history(self, member: int, phase: str) -> bytes:
        return (self._member(member) / f"{phase}.csv").read_bytes()

    def read_posterior(self, member: int, phase: str) -> Posterior:
        return Posterior.load(self.phase_path(member, phase))

    def _member(self, member: int) -> Path:
        return self.path / "members" / f"{member:03d}"

    def _checkpoint(self, member: int, phase: str) -> Path:
        return self._member(member) / "checkpoints" / f"{phase}.safetensors"


def _read_state(path: Path) -> Checkpoint:
    return files.read(path, "checkpoint")


def _shown(value: object) -> str:
    return "absent" if value is None else repr(value)

"""The run folder. Only the driver touches it, and every file is written whole or not at all."""

import json
import platform
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
import tomli_w
from filelock import FileLock, Timeout

from members import Prediction, files
from members.errors import InputError
from members.files import Groups, write_whole
from orchestrator.methods import METHODS, PRETRAIN
from orchestrator.settings import Experiment

FORMAT = 1
LIBRARIES = ("multiswag", "torch", "torchvision", "ray", "numpy")

# Settings that leave trained members as they are. Paths are here because digests identify the data.
MAY_CHANGE = (
    "data.source",
    "data.root",
    "train.checkpoint_seconds",
    "swag.scale",
    "ensemble.",
    "evaluate.",
    "resources.",
)

# One epoch's line of a training history.
Epoch = dict[str, float | None]


@dataclass(frozen=True)
class Resume:
    """The phases that a member still needs, and the stored state that it starts from."""

    phases: list[str]
    pretrained: Groups | None = None
    checkpoint: tuple[Groups, dict[str, Any]] | None = None


class RunFolder:
    """Paths inside are relative, so the folder can be moved."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.log = self.path / "run.log"
        self.report = self.path / "report.html"
        self.results = self.path / "results.csv"
        self._record = self.path / "run.json"
        self._experiment = self.path / "experiment.toml"

    @cached_property
    def record(self) -> dict[str, Any]:
        """The format version, the settings, the data's description and the versions used."""
        if not self._record.is_file():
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
            record: dict[str, Any] = {"format": FORMAT, "versions": [], "evaluated": None}
            if self._record.exists():
                self._check_same(experiment, data)
                record = self.record
            for partial in self.path.rglob(".*.partial"):
                partial.unlink()
            settings = experiment.model_dump(exclude_none=True)
            used = {"python": platform.python_version()} | {n: version(n) for n in LIBRARIES}
            versions = [*(v for v in record["versions"] if v != used), used]
            self._save(record | {"experiment": settings, "data": data, "versions": versions})
            write_whole(self._experiment, tomli_w.dumps(settings).encode())
            yield

    def _check_same(self, experiment: Experiment, data: dict[str, Any]) -> None:
        stored = self.experiment.flat()
        changes = [
            f"{key} is {_shown(stored[key])} there and {_shown(value)} here"
            for key, value in experiment.flat().items()
            if value != stored[key] and not key.startswith(MAY_CHANGE)
        ]
        if not changes and any(data[k] != self.record["data"][k] for k in ("digests", "classes")):
            changes = [f"its images, from {stored['data.source']}, were not the same as these"]
        if changes:
            raise InputError(
                f"{self.path} holds a different experiment ({'; '.join(changes[:3])}): give "
                "another --out"
            )

    def _save(self, record: dict[str, Any]) -> None:
        write_whole(self._record, json.dumps(record, indent=2, allow_nan=False).encode())
        self.record = record

    def phase_path(self, member: int, phase: str) -> Path:
        """A checkpoint for pretraining, and a posterior for each tail."""
        return self._member(member) / f"{phase}.safetensors"

    def missing_phases(self, member: int, phases: Iterable[str]) -> list[str]:
        return [phase for phase in phases if not self.phase_path(member, phase).exists()]

    def resume(self, member: int, phases: Iterable[str]) -> Resume:
        missing = self.missing_phases(member, phases)
        checkpoint = self._checkpoint(member, missing[0])
        return Resume(
            missing,
            None if PRETRAIN in missing else _read_state(self.phase_path(member, PRETRAIN))[0],
            _read_state(checkpoint) if checkpoint.exists() else None,
        )

    def write_checkpoint(self, member: int, phase: str, content: bytes) -> None:
        write_whole(self._checkpoint(member, phase), content)

    def write_phase(self, member: int, phase: str, content: bytes, history: list[Epoch]) -> None:
        path = self.phase_path(member, phase)
        write_whole(path.with_suffix(".csv"), pd.DataFrame(history).to_csv(index=False).encode())
        write_whole(path, content)
        self._checkpoint(member, phase).unlink(missing_ok=True)

    def has_prediction(self, method: str, member: int) -> bool:
        """Whether a prediction is stored that rests on the present posterior and settings."""
        path = self._prediction(method, member)
        if not path.exists():
            return False
        return files.read_header(path, "prediction")["facts"]["basis"] == self._basis(
            method, member
        )

    def write_prediction(self, method: str, member: int, prediction: Prediction) -> None:
        tensors = {"log_mean": prediction.log_mean, "aleatoric": prediction.aleatoric}
        facts = {"draws": prediction.draws, "basis": self._basis(method, member)}
        content = files.encode("prediction", {"test": tensors}, facts)
        write_whole(self._prediction(method, member), content)

    def read_prediction(self, method: str, member: int) -> Prediction:
        groups, facts = files.read(self._prediction(method, member), "prediction")
        return Prediction(**groups["test"], draws=facts["draws"])

    def write_results(self, results: pd.DataFrame) -> None:
        write_whole(self.results, results.to_csv(index=False, float_format="%.8g").encode())
        self._save(self.record | {"evaluated": self.record["experiment"]})

    def read_results(self) -> tuple[pd.DataFrame, Experiment]:
        """The scores, and the experiment as it stood when they were made."""
        if self.record["evaluated"] is None or not self.results.exists():
            raise InputError(f"{self.path} has no results yet: run `multiswag evaluate` on it")
        return pd.read_csv(self.results), Experiment(**self.record["evaluated"])

    def _basis(self, method: str, member: int) -> dict[str, Any]:
        settings = self.record["experiment"]
        header = files.read_header(self.phase_path(member, METHODS[method].tail), "posterior")
        basis = settings["evaluate"] | {"posterior": header["checksum"]}
        if METHODS[method].sampled:
            return basis | {"scale": settings["swag"]["scale"]}
        return basis | {"samples": 1}

    def _member(self, member: int) -> Path:
        return self.path / "members" / f"{member:03d}"

    def _checkpoint(self, member: int, phase: str) -> Path:
        return self._member(member) / "checkpoints" / f"{phase}.safetensors"

    def _prediction(self, method: str, member: int) -> Path:
        return self._member(member) / "predictions" / f"{method}.safetensors"


def _read_state(path: Path) -> tuple[Groups, dict[str, Any]]:
    return files.read(path, "checkpoint")


def _shown(value: object) -> str:
    return "absent" if value is None else repr(value)

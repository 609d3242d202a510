"""A search's folder: a run folder with a SWAG phase and a trial record for each learning rate."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import pandas as pd
import tomli_w

from members.errors import InputError
from orchestrator.locations import Address, Location, files_in, remove
from orchestrator.methods import SWAG
from orchestrator.settings import Experiment
from orchestrator.settings.experiment import SEARCHED, settings_of
from orchestrator.stages import Stage
from orchestrator.store.folder import Folder
from orchestrator.store.records import read_json


@dataclass
class TrialRecord:
    """One trial. `rungs` has the SWA weights' NLL by epoch; `scores` has each slice's metrics."""

    lr: float
    status: Literal["unfinished", "finished", "stopped", "diverged"] = "unfinished"
    rungs: dict[int, float] = field(default_factory=dict)
    scores: list[dict[str, Any]] = field(default_factory=list)
    reason: str = ""


def trial_phase(lr: float) -> str:
    return f"{SWAG}-{float(lr)!r}"


class SearchFolder(Folder):
    KIND = "search"
    MAY_CHANGE = Folder.MAY_CHANGE | SEARCHED | settings_of(Stage.TEST_SPLIT)

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.table = self.path / "trials.csv"
        self.best = self.path / "best.toml"

    def read_trial(self, lr: float) -> TrialRecord:
        path = self._trial(lr)
        return _read_trial(path) if path.exists() else TrialRecord(lr)

    def trials(self) -> list[TrialRecord]:
        """Return every trial that was started, sorted by learning rate."""
        folder = self.path / "trials"
        found = (_read_trial(folder / name) for name in files_in(folder) if name.endswith(".json"))
        return sorted(found, key=lambda trial: trial.lr)

    def write_trial(self, record: TrialRecord) -> None:
        self.write(self._trial(record.lr), json.dumps(asdict(record), allow_nan=False).encode())

    def write_table(self, table: pd.DataFrame) -> None:
        """Write `trials.csv`, after deleting `best.toml` and the report, which it outdates."""
        for path in (self.best, self.report):
            remove(path)
        self._write_table(self.table, table)

    def write_best(
        self,
        best: dict[str, Any],
        branchouts: list[str],
        warnings: list[str],
        following: dict[str, Any],
    ) -> None:
        """Write `best.toml`. `following` holds the other settings that change with the winner.

        It names this folder in `reuse` twice, so it works if moved with the folder or copied out.
        """
        overrides = {f"swag.{axis}": value for axis, value in best.items()} | following
        reuse = [".", str(self.path), *self.experiment.reuse]
        experiment = self.experiment.override(overrides | {"reuse": reuse})
        self.write(self.best, tomli_w.dumps(experiment.to_table(exclude={"tune"})).encode())
        outcome = {"best": best, "branchouts": branchouts, "warnings": warnings}
        self._save(self.record | {"evaluated": self.record["experiment"], "outcome": outcome})

    def read_table(self) -> tuple[pd.DataFrame, Experiment]:
        """Return the trials, and the experiment as it was when their table was written."""
        if not (self.record["evaluated"] and self.record.get("outcome") and self.table.exists()):
            raise InputError(f"{self.path} has no winner yet: run `multiswag tune` again")
        types = {"branchout": str, "lr": float, "scale": float}
        table = self._read_table(self.table, "multiswag tune", dtype=types)
        return table, Experiment(**self.record["evaluated"])

    def _trial(self, lr: float) -> Location:
        return self.path / "trials" / f"{trial_phase(lr)}.json"


def _read_trial(path: Location) -> TrialRecord:
    return read_json(TrialRecord, path, "delete it to redo that trial")

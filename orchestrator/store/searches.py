"""A search's folder: a run folder with a phase and a record for each trial.

If settings of pretraining are searched, each of their combinations has an inner folder.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import tomli_w

from members import files
from members.errors import DamagedError, InputError
from members.evaluation.calibration.cross_fitting import RowScores
from members.posteriors.base import BASE_FILE, Base
from members.redaction import redacted_settings
from orchestrator.locations import Address, Location, files_in, remove
from orchestrator.methods import METHODS, OWN, PHASES, PRETRAIN, SWAG
from orchestrator.settings import Experiment
from orchestrator.settings.experiment import SEARCHED, settings_of
from orchestrator.stages import Stage
from orchestrator.store.folder import Folder
from orchestrator.store.migrations.records import unlisted_candidates, upgrade_trial
from orchestrator.store.phases import INNER, open_base
from orchestrator.store.records import read_json

_DEFAULTS = Experiment().flat()


@dataclass
class TrialRecord:
    """One trial. `rungs` has the SWA weights' NLL by epoch; `scores` has each slice's metrics.

    `lr` is that of a SWAG phase. For the user's own training, `lacking` lists the methods that it
    gave no posterior for, and `scale` is its posterior's default. `validation` is the digest of
    the rows that it was scored on.
    """

    lr: float | None = None
    status: Literal["unfinished", "finished", "stopped", "diverged"] = "unfinished"
    rungs: dict[int, float] = field(default_factory=dict)
    scores: list[dict[str, Any]] = field(default_factory=list)
    reason: str = ""
    name: str = ""
    label: str = ""
    lacking: list[str] = field(default_factory=list)
    scale: float | None = None
    validation: str = ""


def trial_phase(lr: float) -> str:
    return f"{SWAG}-{float(lr)!r}"


def stored_phase(phase: str, experiment: Experiment, folders: Experiment) -> str:
    """Name a trial's phase after its settings. `folders` is the experiment of the search's folder.

    Settings at their defaults are left out, so that a new setting changes no name.
    """
    if phase in (PRETRAIN, OWN):
        return phase
    keys = settings_of(*PHASES[phase].stages) - (SEARCHED if phase == SWAG else set())
    ours, theirs = (
        {key: value for key, value in one.flat().items() if key in keys and value != _DEFAULTS[key]}
        for one in (experiment, folders)
    )
    if phase != SWAG:
        return f"{phase}-{digest_of(ours)}"
    assert experiment.swag.lr
    return trial_phase(experiment.swag.lr) + ("" if ours == theirs else f"-{digest_of(ours)}")


def digest_of(settings: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:10]


class SearchFolder(Folder):
    KIND = "search"
    MAY_CHANGE = Folder.MAY_CHANGE | SEARCHED | settings_of(Stage.TEST_SPLIT)

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.table = self.path / "trials.csv"
        self.best = self.path / "best.toml"
        self._candidates = self.path / "candidates.json"

    @property
    def multiswag_only(self) -> bool:
        """Whether it scores no other method, whatever `ensemble.methods` lists."""
        return bool(self.record.get("multiswag_only"))

    @property
    def validation(self) -> str:
        """The digest of the validation rows on which trials are now scored."""
        return str(self.record["data"]["digests"]["validation"])

    @property
    def space(self) -> dict[str, Any]:
        """`tune.space`, as it was when the tables were written."""
        return dict(self.record["evaluated"]["tune"].get("space", {}))

    def keep_multiswag_only(self, keep: bool) -> None:
        if keep != self.multiswag_only:
            self._save(self.record | {"multiswag_only": keep})

    def write_as_given(self, experiment: Experiment) -> None:
        """Write `experiment.toml` without defaults, since some depend on a searched setting."""
        settings = experiment.model_dump(exclude_unset=True, exclude_none=True)
        self.write(self._experiment, tomli_w.dumps(redacted_settings(settings)).encode())

    def inner(self, name: str) -> "SearchFolder":
        """Return the folder of one pretraining. That of the name "" is this one."""
        return InnerFolder(self, name) if name else self

    def inner_folders(self) -> list["SearchFolder"]:
        within = self.path / INNER
        names = sorted(path.name for path in within.iterdir()) if within.is_dir() else []
        return [folder for folder in map(self.inner, names) if folder.exists()]

    def candidates(self) -> list[dict[str, Any]]:
        """Return the settings of training that were begun, in any space that the folder has had."""
        if self._candidates.exists():
            return read_json(list[dict[str, Any]], self._candidates)
        return unlisted_candidates(self.trials())

    def write_candidates(self, candidates: list[dict[str, Any]]) -> None:
        self.write(self._candidates, json.dumps(candidates).encode())

    def read_trial(self, name: str) -> TrialRecord | None:
        """Return a trial's record. Scores on other rows are left out, and so are computed again."""
        if not (path := self._trial(name)).exists():
            return None
        record = self._read_trial(path)
        is_current = record.validation == self.validation
        return record if is_current else replace(record, rungs={}, scores=[])

    def trials(self) -> list[TrialRecord]:
        """Return every trial that was started, sorted by learning rate."""
        folder = self.path / "trials"
        names = (name for name in files_in(folder) if name.endswith(".json"))
        found = (self._read_trial(folder / name) for name in names)
        return sorted(found, key=lambda trial: (trial.lr or 0, trial.label))

    def write_trial(self, record: TrialRecord) -> None:
        content = json.dumps(asdict(record) | {"validation": self.validation}, allow_nan=False)
        self.write(self._trial(record.name), content.encode())

    def write_row_scores(
        self, trial: str, method: str, settings: Mapping[str, Any], scores: RowScores
    ) -> None:
        """Store each validation target's scores, for one method at one slice of a trial."""
        tensors = {name: values.float() for name, values in scores._asdict().items()}
        content = files.encode("set of scores", {"rows": tensors}, {})
        self.write(self._row_scores(trial, method, settings), content)

    def read_row_scores(
        self, trial: str, method: str, settings: Mapping[str, Any]
    ) -> RowScores | None:
        """Return None if the trial kept none, or if they were not fetched with a job's folder."""
        try:
            groups, _ = files.read(self._row_scores(trial, method, settings), "set of scores")
        except FileNotFoundError:
            return None
        except DamagedError as error:
            raise DamagedError(
                f"{error}; delete {self._trial(trial)} to redo that trial"
            ) from error
        return RowScores(**groups["rows"])

    def write_tables(self, tables: dict[str, pd.DataFrame]) -> None:
        """Write each method's table, after deleting the winners and the report, which they outdate.

        The first is `trials.csv`.
        """
        (_, first), *others = tables.items()
        names = {name for one in METHODS for name in (f"best-{one}.toml", f"trials-{one}.csv")}
        for path in (self.best, self.report, *(p for p in self.path.iterdir() if p.name in names)):
            remove(path)
        self._write_table(self.table, first)
        for method, table in others:
            content = table.to_csv(index=False, float_format="%.8g").encode()
            self.write(self.path / f"trials-{method}.csv", content)

    def write_winners(self, winners: dict[str, Experiment], outcome: dict[str, Any]) -> None:
        """Write the first method's experiment as `best.toml`, and the others' beside it.

        Each names this folder in `reuse` twice, so it works if moved with the folder or copied out.
        """
        for path, experiment in zip(self._winners(list(winners)), winners.values(), strict=True):
            experiment = experiment.override({"reuse": [".", str(self.path), *experiment.reuse]})
            self.write(path, tomli_w.dumps(experiment.to_table(exclude={"tune"})).encode())
        self._save(self.record | {"evaluated": self.record["experiment"], "outcome": outcome})

    def winners(self) -> dict[str, Location]:
        """Return the file of each method's winner, `best.toml` first."""
        self._check_finished()
        methods = list(self.record["outcome"]["winners"])
        return dict(zip(methods, self._winners(methods), strict=True))

    def read_table(self) -> tuple[pd.DataFrame, Experiment]:
        """Return the trials, and the experiment as it was when their table was written."""
        self._check_finished()
        types = {"branchout": str, "lr": float, "scale": float}
        types |= {f"swag.{name}": kind for name, kind in types.items()}
        table = self._read_table(self.table, "multiswag tune", dtype=types)
        return table, Experiment(**self.record["evaluated"])

    def _check_finished(self) -> None:
        if not (self.record["evaluated"] and self.record.get("outcome") and self.table.exists()):
            raise InputError(f"{self.path} has no winner yet: run `multiswag tune` again")

    def _winners(self, methods: list[str]) -> list[Location]:
        return [self.best, *(self.path / f"best-{method}.toml" for method in methods[1:])]

    def _read_trial(self, path: Location) -> TrialRecord:
        upgrade = partial(upgrade_trial, search=self.record)
        return read_json(TrialRecord, path, "delete it to redo that trial", upgrade)

    def _trial(self, name: str) -> Location:
        return self.path / "trials" / f"{name}.json"

    def _row_scores(self, trial: str, method: str, settings: Mapping[str, Any]) -> Location:
        return self.path / "trials/rows" / trial / f"{method}-{digest_of(settings)}.safetensors"


class InnerFolder(SearchFolder):
    """One pretraining and the phases that start from it. The search's lock covers it."""

    def __init__(self, search: SearchFolder, name: str) -> None:
        super().__init__(search.path / INNER / name)
        self._search, self._lock = search, search._lock

    def remove_leftovers(self) -> None:
        if self.exists():
            super().remove_leftovers()

    def write_base(self, base: Base) -> None:
        """On a disk that has hard links, equal bases take the room of one."""
        super().write_base(base)
        ours, link = self.path / BASE_FILE, self.path / f".{BASE_FILE}.partial"
        if not (isinstance(ours, Path) and isinstance(link, Path)):
            return
        for other in (self._search, *self._search.inner_folders()):
            with suppress(OSError, InputError):
                if other.path != self.path and open_base(other.storage).checksums == base.checksums:
                    link.hardlink_to(str(other.path / BASE_FILE))
                    link.replace(ours)
                    return

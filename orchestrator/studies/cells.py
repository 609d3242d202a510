"""Expand `[study]` into its cells and runs, and find which runs share a phase."""

import json
import math
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import PurePath
from typing import Any

from members.errors import InputError, error_context
from members.redaction import redacted_settings
from orchestrator.coordinator.reuse import phase_keys
from orchestrator.settings import Experiment
from orchestrator.settings.experiment import changes_of
from orchestrator.settings.limits import MOST_RUNS, check_at_most
from orchestrator.settings.tuning import SHORT_NAMES, Tune, described
from orchestrator.store.searches import digest_of
from orchestrator.store.studies import Label, StudyRun

# The longest name of a cell's folders, without the seed and the fold.
LONGEST_NAME = 120
_NOT_IN_A_GRID = {
    "seed": "study.seeds gives the seeds",
    "study": "it is a setting of the study itself",
    "resources": "all runs share one set of workers",
}


@dataclass(frozen=True)
class Cell:
    """One combination of the grid's values, which `labels` shows."""

    labels: dict[str, Label]
    experiment: Experiment

    @cached_property
    def name(self) -> str:
        """Its part of a folder's name. A digest stands for whatever a name cannot hold."""
        text = "_".join(f"{key}-{label}" for key, label in sorted(self.labels.items()))
        safe = re.sub(r"[^a-z0-9_.-]+", "-", text.lower())[:LONGEST_NAME]
        is_plain = safe == text and not any("_" in str(one) for one in self.labels.values())
        return safe if is_plain else f"{safe}-{digest_of(self.labels)}"

    @cached_property
    def keys(self) -> list[str]:
        return phase_keys(self.experiment)

    @cached_property
    def digest(self) -> str:
        return digest_of(self.experiment.to_table(exclude={"resources", "tracking"}))


@dataclass(frozen=True)
class PlannedRun:
    """A cell at one seed, and at one fold if the study has folds."""

    cell: Cell
    seed: int
    fold: int | None

    @property
    def name(self) -> str:
        fold = "" if self.fold is None else f"-fold-{self.fold}"
        return "_".join(filter(None, [self.cell.name, f"seed-{self.seed}{fold}"]))

    @property
    def where(self) -> str:
        """What an error in its settings starts with."""
        return f"study.grid, at {described(self.cell.labels)}" if self.cell.labels else self.name

    @property
    def experiment(self) -> Experiment:
        fold = {} if self.fold is None else {"data.fold": self.fold}
        return self.cell.experiment.override({"seed": self.seed} | fold)

    @property
    def keys(self) -> list[str]:
        """The key of each of its phases. Runs with an equal key share that phase."""
        return [digest_of({"phase": key, "at": [self.seed, self.fold]}) for key in self.cell.keys]

    def described(self) -> StudyRun:
        return StudyRun(
            name=self.name,
            cell=self.cell.labels,
            seed=self.seed,
            fold=self.fold,
            digest=self.cell.digest,
            pending=True,
        )


def has_search(experiment: Experiment) -> bool:
    """Whether `[tune]` sets anything. A stored experiment lists its defaults, which are none."""
    return experiment.tune.model_dump() != Tune().model_dump()


class Grid:
    """The runs of an anchored experiment's study, in the order of its grid.

    With `searches`, each run starts with the search in `[tune]`. `leaders` names the run that
    trains each phase, by its key.
    """

    def __init__(self, experiment: Experiment, searches: bool) -> None:
        study, self.searches = experiment.study, searches
        axes = {key: list({repr(v): v for v in axis}.values()) for key, axis in study.grid.items()}
        count = math.prod(map(len, axes.values())) * study.seeds * (study.folds or 1)
        check_at_most("study.grid, study.seeds, study.folds", count, MOST_RUNS, "runs")
        with error_context("study.grid"):
            keys = self._checked_keys(experiment, axes)
            self.axes = {key: _labels(key, axis) for key, axis in axes.items()}
        plain = experiment.override({"study": {}})
        choices = [zip(self.axes[key], axes[key], strict=True) for key in axes]
        self.cells = [
            _cell(plain, dict(zip(axes, one, strict=True)), study.folds)
            for one in product(*choices)
        ]
        if study.seeds > 1 and any(cell.experiment.model.start_from for cell in self.cells):
            raise InputError(
                "study.seeds: with model.start_from, all seeds would share the first run's members "
                "and test rows, and their interval would be too narrow; use one seed"
            )
        for cell in self.cells if searches else ():
            _check_unsearched(keys, cell.experiment.tune)
        seeds = range(experiment.seed, experiment.seed + study.seeds)
        folds = range(study.folds) if study.folds else [None]
        self.runs = [PlannedRun(*one) for one in product(self.cells, seeds, folds)]
        self.leaders: dict[str, str] = {}
        for run in self._largest_first():
            for key in run.keys:
                self.leaders.setdefault(key, run.name)

    def siblings(self, run: PlannedRun, leaders: dict[str, str] | None = None) -> list[str]:
        """Name the other runs from which it copies phases."""
        names = map((self.leaders if leaders is None else leaders).get, run.keys)
        return [name for name in dict.fromkeys(names) if name and name != run.name]

    def in_running_order(self) -> list[PlannedRun]:
        """Put the runs that wait for another last, so that they seldom have to."""
        return sorted(self._largest_first(), key=lambda run: bool(self.siblings(run)))

    def _largest_first(self) -> list[PlannedRun]:
        """A run can copy from one that has a higher rank or more members."""

        def size(run: PlannedRun) -> tuple[int, int]:
            return run.cell.experiment.swag.rank, run.cell.experiment.ensemble.members

        return sorted(self.runs, key=size, reverse=True)

    def _checked_keys(self, experiment: Experiment, axes: dict[str, list[Any]]) -> set[str]:
        """Return the dotted keys that the grid sets."""
        seen = set[str]()
        for axis, values in axes.items():
            keys = {key for value in values for key in changes_of(axis, value)}
            for key in sorted(keys):
                reason = _NOT_IN_A_GRID.get(key.partition(".")[0])
                if any(_overlap(key, other) for other in seen):
                    reason = "another entry of the grid sets it too"
                if key.startswith("tune.") and not self.searches:
                    reason = "[tune] sets nothing, so there is no search"
                if key == "data.fold" and experiment.study.folds:
                    reason = "study.folds gives the folds"
                if reason:
                    raise InputError(f"{key} cannot be in the grid: {reason}")
            seen |= keys
        return seen


def _check_unsearched(keys: set[str], tune: Tune) -> None:
    named = {key for key, name in SHORT_NAMES.items() if getattr(tune, name) is not None}
    for key, searched in product(sorted(keys), named | tune.space.keys() or SHORT_NAMES):
        if _overlap(key, searched):
            raise InputError(f"study.grid: {key} cannot be in the grid: [tune] searches it")


def _overlap(key: str, other: str) -> bool:
    """Whether the keys are the same, or one names a table that holds the other."""
    return f"{key}.".startswith(f"{other}.") or f"{other}.".startswith(f"{key}.")


def _cell(plain: Experiment, chosen: dict[str, tuple[Label, Any]], folds: int | None) -> Cell:
    """`chosen` has a label and a value for each axis."""
    changes = {k: v for key, (_, one) in chosen.items() for k, v in changes_of(key, one).items()}
    experiment = plain.override(changes)
    if folds and not (experiment.data.folds or experiment.data.test_rows):
        experiment = experiment.override({"data.folds": folds})
    return Cell({key: label for key, (label, _) in chosen.items()}, experiment)


def _labels(key: str, values: list[Any]) -> list[Label]:
    """Show an axis's values without secrets, and with paths as short as still tells them apart."""
    values = [redacted_settings({key: value})[key] for value in values]
    for depth in range(1, max(str(value).count("/") for value in values) + 2):
        labels = [_label(value, depth) for value in values]
        if len(set(map(str, labels))) == len(labels):
            return labels
    raise InputError(f"{key} has values that look the same, or differ only in a secret")


def _label(value: Any, depth: int) -> Label:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_label(one, depth)}" for key, one in value.items()) or "as given"
    if isinstance(value, list):
        return json.dumps([_label(one, depth) for one in value], ensure_ascii=False)
    if isinstance(value, str) and (PurePath(value).is_absolute() or "://" in value):
        return "/".join(PurePath(value).parts[-depth:])
    label: Label = value
    return label

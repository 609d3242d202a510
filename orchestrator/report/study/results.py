"""Read a study's runs one cell at a time, and keep only their means, gaps and findings."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd

from members.data.shifts import SHIFTS
from members.errors import InputError
from members.evaluation.metrics import SCORES
from members.likelihoods import TaskKind
from members.redaction import redacted
from orchestrator.conditions import CLEAN, SECOND_TEST, Condition
from orchestrator.methods import METHODS
from orchestrator.report.results import RunResults
from orchestrator.report.study.gaps import SCORE, paired_gaps, with_bootstrap
from orchestrator.report.tables import COSTS, SHOWN, at_full_size
from orchestrator.store.studies import Label, StudyFolder, StudyRun

# The scores that tables and figures show, and those that gaps.csv has.
MAIN = list(dict.fromkeys(metric for metrics in SCORES.values() for metric in metrics))
PAIRED = [name for name, shown in SHOWN.items() if shown.shortfall or name in MAIN]


class Mean(NamedTuple):
    """A mean over repeats. With one repeat its standard `error` is NaN."""

    value: float
    error: float
    repeats: int


class Finished(NamedTuple):
    """A folder with results. `path` is relative to the study's folder."""

    run: StudyRun
    path: str


class Missing(NamedTuple):
    path: str
    cell: "Cell"
    reason: str


@dataclass
class Check:
    """A health check that fired: the first of its findings, and the runs in which it fired."""

    finding: str
    remedy: str
    path: str
    runs: set[str] = field(default_factory=set)


@dataclass(eq=False)
class Cell:
    """One combination of the grid's values. `labels` has those of the settings that vary.

    `repeats` counts its runs with results. If there are none, the later fields mean nothing.
    """

    values: dict[str, Label]
    labels: dict[str, str]
    task: TaskKind = "classification"
    repeats: int = 0
    # Whether its repeats were all tested on the same rows.
    same_rows: bool = True
    # By condition, method and metric, with all the members.
    scores: dict[tuple[Condition, str, str], Mean] = field(default_factory=dict)
    # By method and metric, and then by the number of members, on clean rows. Costs are included.
    curves: dict[tuple[str, str], dict[int, Mean]] = field(default_factory=dict)
    gaps: pd.DataFrame | None = None
    # The methods that a health check found unusable in any of its runs.
    spoiled: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        return ", ".join(f"{axis} = {label}" for axis, label in self.labels.items())

    @property
    def methods(self) -> list[str]:
        return [method for method in METHODS if (CLEAN, method, "nll") in self.scores]


class StudyResults:
    """`axes` has the values of the grid's settings that vary, by their labels."""

    def __init__(self, folder: StudyFolder) -> None:
        self.folder, self.record = folder, folder.record
        self.axes = {
            axis: {label_of(value): value for value in values}
            for axis, values in self.record.axes.items()
            if len(values) > 1
        }
        self.has_folds = any(run.fold is not None for run in self.record.runs)
        self.finished: list[Finished] = []
        self.missing: list[Missing] = []
        self.checks: dict[str, Check] = {}
        # The runs in which each method learned nothing, and those that lost members.
        self.unlearned: dict[str, list[str]] = {}
        self.incomplete: list[str] = []
        by_cell: dict[tuple[str, ...], list[StudyRun]] = {}
        for run in self.record.runs:
            by_cell.setdefault(tuple(map(repr, run.cell.values())), []).append(run)
        self.cells = [self._cell(runs) for runs in by_cell.values()]
        present = {key[:2] for cell in self.cells for key in cell.scores}
        self.methods = [method for method in METHODS if (CLEAN, method) in present]
        order = [CLEAN.shift, *SHIFTS, SECOND_TEST.shift]
        self.conditions = sorted(
            {condition for condition, _ in present},
            key=lambda one: (order.index(one.shift), one.severity),
        )

    @property
    def tasks(self) -> list[TaskKind]:
        return list(dict.fromkeys(cell.task for cell in self.cells if cell.repeats))

    @property
    def hardest(self) -> list[Condition]:
        """Clean rows, each shift at its highest severity, and any second test set."""
        return list({one.shift: one for one in self.conditions}.values())

    @property
    def unit(self) -> str:
        """What the runs of a cell differ in."""
        if not self.has_folds:
            return "seeds"
        return "seeds and folds" if len({run.seed for run in self.record.runs}) > 1 else "folds"

    def _cell(self, runs: list[StudyRun]) -> Cell:
        cell = Cell(runs[0].cell, {axis: label_of(runs[0].cell[axis]) for axis in self.axes})
        whole, curves, tested, folders = [], [], {}, []
        for run in runs:
            if not (found := self._read(run, cell)):
                continue
            folders = [one.folder for one in found]
            for one in found:
                cell.task, tested[run.name] = one.folder.task, one.data["digests"]["test"]
                rows = one.table[one.table["metric"].isin([*PAIRED, *COSTS])]
                whole.append(at_full_size(rows).assign(repeat=run.name))
                curves.append(rows[rows["shift"] == CLEAN.shift])
        if not whole:
            return cell
        cell.repeats, cell.same_rows = len(tested), len(set(tested.values())) == 1
        scores, sizes = pd.concat(whole), pd.concat(curves)
        cell.gaps = paired_gaps(scores[scores["metric"].isin(PAIRED)])
        if cell.repeats == 1:
            cell.gaps = with_bootstrap(cell.gaps, folders)
        shown = SCORES[cell.task]
        for (shift, severity, metric, method), mean in _means(scores, [*SCORE, "method"], shown):
            cell.scores[Condition(shift, severity), method, metric] = mean
        keys = ["method", "metric", "members"]
        for (method, metric, members), mean in _means(sizes, keys, (*shown, *COSTS)):
            cell.curves.setdefault((method, metric), {})[members] = mean
        return cell

    def _read(self, run: StudyRun, cell: Cell) -> list[RunResults]:
        """Return the results of the run's folders, and note their findings and what is missing."""
        if run.error or not (folders := self.folder.folders_of(run)):
            self.missing.append(Missing(run.name, cell, redacted(run.error) or "not started"))
            return []
        found = []
        for folder in folders:
            path = f"{run.name}/{folder.path.name}" if self.record.searches else run.name
            try:
                if run.pending or folder.record["evaluated"] is None:
                    raise InputError("not finished")
                results = RunResults(folder)
                self._note_health(results, run, path, cell)
            except InputError as error:
                reason = str(error).replace(f"{self.folder.path}/", "")
                self.missing.append(Missing(path, cell, reason))
            else:
                found.append(results)
                self.finished.append(Finished(run, path))
        return found

    def _note_health(self, results: RunResults, run: StudyRun, path: str, cell: Cell) -> None:
        for one in results.analysis["health"]:
            check = self.checks.setdefault(one["check"], Check(one["finding"], one["remedy"], path))
            check.runs.add(run.name)
            cell.spoiled.update(one["spoils"])
        for method in results.analysis["unlearned"]:
            self.unlearned.setdefault(method, []).append(run.name)
            cell.spoiled.add(method)
        if results.folder.left_out:
            self.incomplete.append(path)


def label_of(value: Label) -> str:
    """Write a setting's value as TOML does, but for the quotes."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _means(rows: pd.DataFrame, keys: list[str], metrics: tuple[str, ...]) -> list[tuple[Any, Mean]]:
    values = rows[rows["metric"].isin(metrics)].groupby(keys)["value"]
    found = zip(values.mean().items(), values.sem(), values.count(), strict=True)
    return [(key, Mean(mean, error, count)) for (key, mean), error, count in found]

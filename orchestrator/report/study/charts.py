"""Choose what a study's figures show. No chart averages over a setting: each value has a panel."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from members.data.shifts import SHIFTS
from members.evaluation.metrics import SCORES
from orchestrator.conditions import CLEAN, Condition
from orchestrator.report.study.results import Cell, Mean, StudyResults
from orchestrator.report.study.tables import suffix_of
from orchestrator.report.tables import COSTS, HEADINGS, title_of

# These bound the time of drawing, whatever the size of the grid.
MOST_PANELS, MOST_SHIFTED, MOST_CATEGORIES = 12, 3, 40

T = TypeVar("T")
# For each method, the mean at each position along the horizontal axis.
Lines = dict[str, list[tuple[float, Mean]]]
# What a panel shows, given its cells and a metric.
Source = Callable[[list[Cell], str], Lines]


class Along(NamedTuple):
    """The horizontal axis. `name` goes into files' names. `categories` stand at 0, 1, 2 and on."""

    name: str
    label: str
    categories: Sequence[str] = ()


class Panel(NamedTuple):
    """`fixed` has the labels of the settings that do not vary within it."""

    fixed: dict[str, str]
    metric: str
    lines: Lines


class Chart(NamedTuple):
    """One figure. `shifted` is its one test set, unless clean. It is folded unless `is_main`."""

    name: str
    section: str
    caption: str
    along: Along
    shifted: Condition | None
    panels: list[Panel]
    is_main: bool


def charts_of(study: StudyResults) -> Iterator[Chart]:
    cells = [cell for cell in study.cells if cell.repeats]
    shifted = study.hardest[1:][:MOST_SHIFTED]
    for axis, name in zip(study.axes, _file_names(list(study.axes)), strict=True):
        along, positions = _positions(study, axis, name)
        groups: dict[tuple[str, ...], list[Cell]] = {}
        for cell in cells:
            others = tuple(label for key, label in cell.labels.items() if key != axis)
            groups.setdefault(others, []).append(cell)
        note = ""
        if len(positions) < len(study.axes[axis]):
            note = f" It shows {len(positions)} of the {len(study.axes[axis])} values."
        for condition in (CLEAN, *shifted):
            source = partial(_by_axis, axis, positions, condition)
            for chart in _charts(f"By {axis}", along, condition, source, [*groups.values()], axis):
                yield chart._replace(caption=chart.caption + note)
    alone = [[cell] for cell in cells]
    for shift in (one.shift for one in shifted if one.severity):
        label = SHIFTS[shift].label
        along = Along(f"{shift}-severity", f"{label} severity")
        yield from _charts("By severity", along, None, partial(_by_severity, shift), alone)
    if any(len(curve) > 1 for cell in cells for curve in cell.curves.values()):
        along = Along("members", "Members")
        yield from _charts("By members", along, CLEAN, partial(_by_size, None), alone)
    for cost, label in COSTS.items():
        yield from _charts("By compute", Along(cost, label), CLEAN, partial(_by_size, cost), alone)


def spread(items: Sequence[T], most: int) -> list[T]:
    """Return at most that many items, evenly spaced from the first to the last."""
    if len(items) <= most:
        return list(items)
    return [items[round(at * (len(items) - 1) / (most - 1))] for at in range(most)]


def _charts(
    section: str,
    along: Along,
    condition: Condition | None,
    source: Source,
    groups: list[list[Cell]],
    axis: str = "",
) -> Iterator[Chart]:
    """Give each group of cells a panel in each metric's chart. A lone group gets a single chart."""
    metrics = dict.fromkeys(m for group in groups for cell in group for m in SCORES[cell.task])
    by_metric = {
        metric: [
            Panel({key: one for key, one in group[0].labels.items() if key != axis}, metric, lines)
            for group in groups
            if (lines := source(group, metric))
        ]
        for metric in metrics
    }
    if len(groups) == 1:
        by_metric = {"scores": [panel for panels in by_metric.values() for panel in panels]}
    shifted = None if condition == CLEAN else condition
    for metric, panels in by_metric.items():
        is_first = metric in ("scores", "nll")
        if not panels or not (is_first or condition == CLEAN):
            continue
        suffix = f"-{suffix_of(shifted)}" if shifted else ""
        caption = f"{HEADINGS.get(metric, 'Scores')} against {axis or along.label.lower()}"
        caption += f": {title_of(*shifted)}." if shifted else "."
        if len(shown := spread(panels, MOST_PANELS)) < len(panels):
            caption += f" It shows {len(shown)} of {len(panels)} panels; study.csv has the rest."
        name = f"{metric}-by-{along.name}{suffix}"
        yield Chart(name, section, caption, along, shifted, shown, is_first)


def _by_axis(
    axis: str, positions: dict[str, float], condition: Condition, cells: list[Cell], metric: str
) -> Lines:
    lines: Lines = {}
    for cell in (one for one in cells if one.labels[axis] in positions):
        for method in cell.methods:
            if mean := cell.scores.get((condition, method, metric)):
                lines.setdefault(method, []).append((positions[cell.labels[axis]], mean))
    return lines


def _by_severity(shift: str, cells: list[Cell], metric: str) -> Lines:
    lines: Lines = {}
    for (condition, method, name), mean in cells[0].scores.items():
        if name == metric and condition.shift in (CLEAN.shift, shift):
            lines.setdefault(method, []).append((condition.severity, mean))
    return {method: line for method, line in lines.items() if len(line) > 1}


def _by_size(cost: str | None, cells: list[Cell], metric: str) -> Lines:
    """Each point is an ensemble size, placed at its number of members or at its mean cost."""
    lines: Lines = {}
    for method in cells[0].methods:
        curves = cells[0].curves
        for size, mean in curves.get((method, metric), {}).items():
            if cost is None or size in curves.get((method, cost), {}):
                position = curves[method, cost][size].value if cost else size
                lines.setdefault(method, []).append((position, mean))
    return lines


def _positions(study: StudyResults, axis: str, name: str) -> tuple[Along, dict[str, float]]:
    """Place each value: a number at itself, unless any value is something else."""
    numbers = {
        label: float(value)
        for label, value in study.axes[axis].items()
        if not isinstance(value, bool | str) and math.isfinite(value)
    }
    if len(numbers) == len(study.axes[axis]):
        return Along(name, axis), numbers
    labels = spread(list(study.axes[axis]), MOST_CATEGORIES)
    return Along(name, axis, labels), {label: at for at, label in enumerate(labels)}


def _file_names(axes: list[str]) -> list[str]:
    """Name each axis in plain letters, and number them if two would then be alike."""
    names = [re.sub(r"[^a-z0-9_]+", "-", axis.lower())[:60] for axis in axes]
    if len(set(names)) == len(names):
        return names
    return [f"{name}-{at}" for at, name in enumerate(names, 1)]

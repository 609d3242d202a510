"""Draw a study's charts. Margins are set in inches, since a layout engine doubles the time."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from orchestrator.analysis.finding import NEGLIGIBLE
from orchestrator.methods import METHODS
from orchestrator.report.figures import plots
from orchestrator.report.study.charts import MOST_SHIFTED, Chart, Lines, Panel, spread
from orchestrator.report.study.outcomes import Contest, Outcomes, Pair
from orchestrator.report.study.results import Cell
from orchestrator.report.tables import COSTS, HEADINGS, SHOWN, title_of

# In inches: a panel, its margins to the left and below, a line of text, and one of its letters.
WIDTH, HEIGHT, LEFT, BELOW, LINE, LETTER = 1.9, 1.6, 0.76, 0.48, 0.15, 0.066
SIZE, LONGEST = 8, 32
MOST_TICKS, MOST_ROWS, MOST_RIVALS = 10, 24, 4


class Labels:
    """The user's settings and values, short enough to draw, and still distinct."""

    def __init__(self, axes: dict[str, Any]) -> None:
        self.names = _shortened(axes, "setting")
        self.values = {axis: _shortened(labels, "value") for axis, labels in axes.items()}

    def of(self, fixed: dict[str, str]) -> list[str]:
        """Return a line for each setting, or two where one would be too long."""
        lines = []
        for axis, label in fixed.items():
            name, value = f"{self.names[axis]} =", self.values[axis][label]
            lines += [f"{name} {value}"] if len(name + value) < LONGEST else [name, value]
        return lines


def chart_figure(chart: Chart, labels: Labels) -> Figure:
    along, count = chart.along, len(chart.panels)
    titles = [labels.of(panel.fixed) for panel in chart.panels]
    ticks = [labels.values[along.label][label] for label in along.categories]
    width = max(WIDTH, 0.2 * len(ticks))
    is_slanted = LETTER * (max(map(len, ticks), default=0) + 1) * len(ticks) > width
    slant = 0.75 * LETTER * max(map(len, ticks)) if is_slanted else 0
    methods = [m for m in METHODS if any(m in panel.lines for panel in chart.panels)]
    figure, axes = _grid(
        count,
        min(_columns(chart), max(int(9 / width), 1)),
        (width, HEIGHT),
        (LEFT, max(slant - LEFT, 0), LINE * max(map(len, titles)) + 0.12, BELOW + slant),
        [_style(method) for method in methods],
    )
    where = f", {title_of(*chart.shifted).partition(' (')[0].lower()}" if chart.shifted else ""
    for ax, panel, title in zip(axes, chart.panels, titles, strict=True):
        if ticks:
            _points(ax, panel.lines, methods)
            turned = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
            ax.set_xticks(range(len(ticks)), ticks, **(turned if is_slanted else {}))
            ax.set_xlim(-0.5, len(ticks) - 0.5)
        else:
            _lines(ax, panel.lines)
            is_cost = along.name in COSTS  # Costs differ between cells, unlike settings.
            _scale(ax, values := _places([panel] if is_cost else chart.panels))
            if not is_cost and len(values) <= MOST_TICKS:
                _tick_at(ax, values)
        if SHOWN[panel.metric].form == "share":
            ax.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
        if panel.metric == "coverage":
            ax.axhline(0.95, color=plots.GREY, lw=0.8, zorder=1)
        ax.set_title("\n".join(title), fontsize=SIZE, y=1)
        ax.set_xlabel(labels.names.get(along.label, along.label), fontsize=SIZE)
        ax.set_ylabel(HEADINGS[panel.metric] + where, fontsize=SIZE)
        ax.xaxis.set_label_coords(0.5, -(0.26 + slant) / HEIGHT)
        ax.yaxis.set_label_coords(-(LEFT - 0.24) / width, 0.5)
    return figure


def gap_figure(outcomes: Outcomes, labels: Labels) -> tuple[Figure, str]:
    """Draw each gap in NLL with its interval, and return the figure with its caption."""
    study, pairs = outcomes.study, list(outcomes.contests)[:MOST_RIVALS]
    cells: list[Cell] = spread(study.cells, MOST_ROWS)
    if study.axes:
        conditions = study.hardest[: MOST_SHIFTED + 1]
        names = ["\n".join(labels.of(cell.labels)) for cell in cells]
        keys = {title_of(*one): [(cell, one) for cell in cells] for one in conditions}
    else:
        conditions = study.conditions if len(study.conditions) <= MOST_ROWS else study.hardest
        names = [title_of(*one) for one in conditions]
        keys = {"": [(cells[0], one) for one in conditions]}
    lines = [name.split("\n") for name in names]
    row = max(LINE * max(map(len, lines)) + 0.08, 0.09 * len(pairs) + 0.12)
    indent = LETTER * max(len(line) for name in lines for line in name)
    figure, axes = _grid(
        len(keys),
        len(keys),
        (2.1 if len(keys) > 1 else 3.6, max(row * len(names), 0.6)),
        (0.3, indent, 0.3, BELOW),
        [_look(pair) for pair in pairs],
    )
    for ax, (title, rows) in zip(axes, keys.items(), strict=True):
        ax.axvspan(-NEGLIGIBLE, NEGLIGIBLE, color="#e9edf0", lw=0)
        ax.axvline(0, color=plots.GREY, lw=0.8)
        for offset, pair in zip(_offsets(len(pairs)), pairs, strict=True):
            _intervals(ax, [outcomes.contests[pair].get(key) for key in rows], offset, _look(pair))
        ax.grid(visible=False)
        between = np.arange(1, len(rows)) - 0.5
        ax.hlines(between, 0, 1, transform=ax.get_yaxis_transform(), color="#d5d9de", lw=0.5)
        ax.tick_params(axis="y", length=0)
        ax.set_title(title, fontsize=SIZE, y=1)
        ax.set_xlabel("Gap in NLL (a win is to the left)", fontsize=SIZE)
    plots.label_rows(axes, names)
    caption = "Each gap in NLL with its paired 95% interval. Shaded gaps are too small to matter."
    for shown, every, kind in ((cells, study.cells, "cells"), (pairs, outcomes.contests, "rivals")):
        if len(shown) < len(every):
            caption += f" It shows {len(shown)} of {len(every)} {kind}."
    return figure, caption


def _style(method: str) -> dict[str, Any]:
    """A tempered method is drawn as the plain one is, but dashed and with hollow markers."""
    look = plots.style(METHODS[method].stored_as) | {"label": METHODS[method].label}
    return look | ({"linestyle": "--", "mfc": "white"} if METHODS[method].tempers else {})


def _look(pair: Pair) -> dict[str, Any]:
    return _style(pair.rival) | {"label": pair.title, "linestyle": ""}


def _intervals(
    ax: Any, contests: list[Contest | None], offset: float, look: dict[str, Any]
) -> None:
    if found := [(at + offset, *one.nll[:3]) for at, one in enumerate(contests) if one]:
        y, value, low, high = np.transpose(found)
        ax.hlines(y, low, high, color=look["color"], lw=1.2)
        ax.plot(value, y, **look)


def _lines(ax: Any, lines: Lines) -> None:
    for method, line in lines.items():
        x, value, error = np.transpose(sorted((x, *mean[:2]) for x, mean in line))
        look = _style(method) | {"markersize": 3.5, "markevery": math.ceil(len(x) / 16)}
        ax.plot(x, value, **look)
        if len(x) > 1:
            ax.fill_between(x, value - error, value + error, color=look["color"], alpha=0.18, lw=0)
        else:
            ax.vlines(x, value - error, value + error, color=look["color"], lw=1.2)


def _points(ax: Any, lines: Lines, methods: list[str]) -> None:
    """Categories have no order, so no line joins them."""
    for offset, method in zip(_offsets(len(methods)), methods, strict=True):
        if method in lines:
            x, value, error = np.transpose([(x + offset, *mean[:2]) for x, mean in lines[method]])
            look = _style(method) | {"linestyle": ""}
            ax.vlines(x, value - error, value + error, color=look["color"], lw=1.2)
            ax.plot(x, value, **look)


def _offsets(count: int) -> Any:
    return (np.arange(count) - (count - 1) / 2) * min(0.2, 0.7 / count)


def _places(panels: list[Panel]) -> list[float]:
    return sorted({x for panel in panels for line in panel.lines.values() for x, _ in line})


def _scale(ax: Any, values: list[float]) -> None:
    """Use a log scale where the values grow by factors."""
    if not is_geometric(values):
        ax.locator_params(axis="x", integer=all(value == int(value) for value in values))
    elif values[0] > 0:
        plots.logarithmic(ax, (1, 2, 5) if values[-1] < 100 * values[0] else (1,))
    else:  # Zero stands one step before the smallest of the others.
        step = math.log10(values[2] / values[1])
        ax.set_xscale("symlog", linthresh=values[1], linscale=0.9 * step)
    ax.minorticks_off()


def _tick_at(ax: Any, values: list[float]) -> None:
    """Span all the values, and label each one whose label would not touch the last."""
    ax.update_datalim([(values[0], 0), (values[-1], 0)], updatey=False)
    ax.autoscale_view()
    places = np.ravel(ax.xaxis.get_transform().transform(np.array(values, float)))
    room, shown = (places[-1] - places[0]) / WIDTH * LETTER, [0]
    texts = [f"{value:g}" for value in values]
    for at in range(1, len(values)):
        if places[at] - places[shown[-1]] > room * (len(texts[at] + texts[shown[-1]]) / 2 + 2):
            shown.append(at)
    ax.set_xticks([values[at] for at in shown], [texts[at] for at in shown])


def is_geometric(values: Sequence[float]) -> bool:
    """Whether sorted values span a factor of 8, and their logarithms are the more evenly spaced."""
    positive = np.array([value for value in values if value > 0])
    if values[0] < 0 or len(values) < 3 or positive[-1] < 8 * positive[0]:
        return False
    steps, ratios = np.diff(values), np.diff(np.log(positive))
    return bool(ratios.std() / ratios.mean() < steps.std() / steps.mean())


def _columns(chart: Chart) -> int:
    """With two settings fixed in each panel, the last one's values make the columns."""
    count, fixed = len(chart.panels), chart.panels[0].fixed
    last = len({[*panel.fixed.values()][-1] for panel in chart.panels}) if len(fixed) > 1 else 0
    if 1 < last <= 4 and count % last == 0:
        return 4 if last == 2 and count > 6 else last
    return count if count <= 4 else 4 if count > 9 or count % 4 == 0 else 3


def _grid(
    count: int,
    columns: int,
    size: tuple[float, float],
    margins: tuple[float, float, float, float],
    legend: list[dict[str, Any]],
) -> tuple[Figure, list[Any]]:
    """Lay out panels under a legend. `margins`: left of each, left of all, above and below each."""
    (width, height), (left, indent, above, below) = size, margins
    entry = LETTER * max(len(look["label"]) for look in legend) + 0.6
    across = max(indent + columns * (left + width) + 0.25, entry)
    beside = min(int(across / entry), len(legend))
    rows, top = math.ceil(count / columns), 0.18 * math.ceil(len(legend) / beside) + 0.1
    down = top + rows * (above + height + below)
    figure, axes = Figure(figsize=(across, down)), []
    for row, column in (divmod(at, columns) for at in range(count)):
        x = indent + left + column * (left + width)
        y = below + (rows - 1 - row) * (above + height + below)
        axes.append(ax := figure.add_axes((x / across, y / down, width / across, height / down)))
        plots.restyle(ax, tick_gaps=4)
        ax.tick_params(labelsize=SIZE)
    handles = [Line2D([], [], **look) for look in legend]
    figure.legend(handles=handles, loc="upper center", ncols=beside, frameon=False, fontsize=SIZE)
    return figure, axes


def _shortened(texts: Collection[str], kind: str) -> dict[str, str]:
    """Cut the middle out of long texts. Number those that are then alike or cannot be drawn."""
    half = LONGEST // 2
    cut = [one if len(one) <= LONGEST else f"{one[: half - 3]}...{one[-half:]}" for one in texts]
    return {
        text: plots.named(short if cut.count(short) == 1 else f"{short} ({at})", f"{kind} {at}")
        for at, (text, short) in enumerate(zip(texts, cut, strict=True), 1)
    }

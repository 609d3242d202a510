"""Code that all figures share: panels, legends, labels, and each method's line style."""

import math
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from orchestrator.methods import METHODS

# Lines differ in marker and dash pattern as well as in colour.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#444444")
MARKERS = "os^Dv<>PXph*d8x"
DASHES = ("-", "--", ":", "-.")
GREY = "#9aa3ad"


def look(index: int) -> dict[str, Any]:
    dashes, colour = divmod(index, len(COLOURS))
    marker = {"marker": MARKERS[index % len(MARKERS)], "markersize": 4}
    return marker | {"color": COLOURS[colour], "linestyle": DASHES[dashes % 4], "lw": 1.2}


def style(method: str) -> dict[str, Any]:
    return look(list(METHODS).index(method)) | {"label": METHODS[method].label}


def panels(
    count: int, columns: int | None = None, height: float = 2.6, width: float | None = None
) -> tuple[Figure, list]:
    """Create a figure with `count` axes. `height` is that of a row, and `width` the figure's."""
    columns = min(columns or (count if count <= 4 else 3), count)
    rows, width = math.ceil(count / columns), width or min(max(2.9 * columns, 5.5), 10.4)
    figure = Figure(figsize=(width, height * rows + 0.4), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for panel in axes:
        restyle(panel, tick_gaps=5)
    return figure, axes


def restyle(panel: Any, tick_gaps: int) -> None:
    """Give a panel the open frame and the faint grid that every figure has."""
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(axis="y", color="#e5e5e5")
    panel.set_axisbelow(True)
    panel.locator_params(nbins=tick_gaps)
    panel.ticklabel_format(useOffset=False)


def logarithmic(panel: Any, steps: tuple[int, ...] = (1, 2, 5)) -> None:
    """Put the horizontal axis on a log scale, with a tick at those steps of each decade."""
    panel.set_xscale("log")
    panel.minorticks_off()
    panel.xaxis.set_major_locator(LogLocator(subs=steps))
    panel.xaxis.set_major_formatter("{x:g}")


def with_legend(figure: Figure) -> Figure:
    """Add one legend above the panels, with each label once."""
    entries = {
        label: handle
        for panel in figure.axes
        for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    width, height = figure.get_size_inches()
    columns = max(int(width / (0.7 + 0.065 * max(map(len, entries)))), 1)
    figure.set_size_inches(width, height + 0.22 * (math.ceil(len(entries) / columns) - 1))
    options: dict[str, Any] = {"loc": "outside upper center", "frameon": False, "fontsize": "small"}
    figure.legend(list(entries.values()), list(entries), ncols=columns, **options)
    return figure


def named(text: str | None, otherwise: str) -> str:
    """Return a user's name escaped for Matplotlib, or `otherwise` if the font lacks its letters."""
    drawable = text and text.isprintable() and max(map(ord, text)) < 0x530
    return text[:40].replace("$", r"\$") if text and drawable else otherwise


def label_rows(axes: list, labels: list[str]) -> None:
    """Give every panel a row for each label, from the top down, and name them left of the first."""
    for panel in axes:
        panel.set_yticks(range(len(labels)), labels if panel is axes[0] else [""] * len(labels))
        panel.set_ylim(len(labels) - 0.5, -0.5)

"""Figures, as SVG that a page can hold."""

import base64
import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import pandas as pd

from orchestrator.methods import METHODS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Told apart by marker as well as by colour.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9")
MARKERS = "os^Dv<>P"


def panels(count: int) -> tuple["Figure", list]:
    from matplotlib.figure import Figure

    columns = count if count <= 4 else 3
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(max(2.6 * columns, 4.5), 2.6 * rows + 0.4), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="y", color="#e5e5e5")
    return figure, axes


def nll_by_size(conditions: Sequence[tuple[str, pd.DataFrame]]) -> "Figure":
    """A panel a condition, each on its own scale."""
    figure, axes = panels(len(conditions))
    for panel, (title, rows) in zip(axes, conditions, strict=True):
        for method, curve in rows[rows["metric"] == "nll"].groupby("method", sort=False):
            index = list(METHODS).index(str(method))
            panel.plot(
                curve["members"],
                curve["value"],
                label=METHODS[str(method)].label,
                color=COLOURS[index % len(COLOURS)],
                marker=MARKERS[index % len(MARKERS)],
                markersize=4,
            )
        panel.set(title=title, xlabel="Members")
        panel.locator_params(axis="x", integer=True, min_n_ticks=1, nbins=6)
    figure.supylabel("Test NLL", fontsize="medium")
    return with_legend(figure)


def with_legend(figure: "Figure") -> "Figure":
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=3, frameon=False)
    return figure


def data_uri(figure: "Figure") -> str:
    from matplotlib import rc_context

    svg = io.BytesIO()
    # No date and no random ids: the same results give the same page.
    with rc_context({"svg.hashsalt": "multiswag"}):
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"

"""A search's `report.html`: each setting's effect, and what a lower NLL costs at inference."""

from typing import TYPE_CHECKING

import pandas as pd

from orchestrator.report import plots
from orchestrator.report.page import render
from orchestrator.report.tables import HEADINGS, trial_rows
from orchestrator.store.searches import SearchFolder

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BLUE, ORANGE = plots.COLOURS[:2]
FAINT = {"color": plots.GREY, "s": 9, "alpha": 0.5, "linewidths": 0, "label": "A setting"}
WINNER = {"color": ORANGE, "s": 130, "marker": "*", "zorder": 3, "label": "The winner"}


def write_search_report(folder: SearchFolder) -> None:
    table, experiment = folder.read_table()
    outcome, tune = folder.record["outcome"], experiment.tune
    scored = table.dropna(subset="objective")
    unscored = table[table["objective"].isna()]
    render(
        "search.html",
        folder,
        experiment,
        outcome=outcome,
        metric=HEADINGS[tune.metric],
        rows=trial_rows(scored, tune.metric, folder.task),
        front=trial_rows(front(scored), tune.metric, folder.task),
        unscored=unscored.groupby(["lr", "status"]).size().items(),
        effects=_uri(effects(scored, outcome["branchouts"], tune.metric)),
        costs=_uri(nll_by_cost(scored)),
    )


def _uri(figure: "Figure") -> str:
    return plots.data_uri(plots.rendered(figure, "svg"))


def front(scored: pd.DataFrame) -> pd.DataFrame:
    """Return the Pareto front of clean NLL against cost, cheapest first."""
    ordered = scored.sort_values(["cost", "nll"])
    return ordered[ordered["nll"] < ordered["nll"].cummin().shift(fill_value=float("inf"))]


def effects(scored: pd.DataFrame, branchouts: list[str], metric: str) -> "Figure":
    """Plot the best objective at each value of each setting. The winner is the first row."""
    figure, axes = plots.panels(4)
    for panel, axis in zip(axes, ("lr", "rank", "branchout", "scale"), strict=True):
        values = branchouts if axis == "branchout" else sorted(set(scored[axis]))
        places = scored[axis].map(values.index)
        best = scored["objective"].groupby(places).agg("max" if metric == "accuracy" else "min")
        panel.scatter(places, scored["objective"], **FAINT)
        panel.plot(
            best.index, best, color=BLUE, marker="o", markersize=4, label="Best at that value"
        )
        panel.scatter(places.iloc[0], scored["objective"].iloc[0], **WINNER)
        step = -(-len(values) // 8)
        labels = [
            plots.named(value, "?") if isinstance(value, str) else f"{value:g}" for value in values
        ]
        slant = {"rotation": 40, "ha": "right"} if len("".join(labels)) > 20 else {}
        panel.set_xticks(range(0, len(values), step), labels[::step], **slant)
        panel.set(title=axis, xlim=(-0.5, len(values) - 0.5))
        panel.sharey(axes[0])
        panel.tick_params(labelleft=panel is axes[0])
    axes[0].set_ylabel(f"Objective ({HEADINGS[metric]})")
    return plots.with_legend(figure)


def nll_by_cost(scored: pd.DataFrame) -> "Figure":
    figure, (panel,) = plots.panels(1, height=3, width=6.5)
    best = front(scored)
    panel.scatter(scored["cost"], scored["nll"], **FAINT)
    panel.step(
        best["cost"], best["nll"], where="post", color=BLUE, marker="o", label="Pareto front"
    )
    panel.scatter(scored["cost"].iloc[0], scored["nll"].iloc[0], **WINNER)
    panel.set(xlabel="Forward passes per member", ylabel="Clean validation NLL")
    return plots.with_legend(figure)

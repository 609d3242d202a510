"""A search's figures: each setting's effect, and what a lower NLL costs at inference."""

import pandas as pd
from matplotlib.figure import Figure

from orchestrator.report.figures import plots
from orchestrator.report.tables import HEADINGS
from orchestrator.settings.tuning import written

BLUE, ORANGE = plots.COLOURS[:2]
FAINT = {"color": plots.GREY, "s": 9, "alpha": 0.5, "linewidths": 0, "label": "A setting"}
WINNER = {"color": ORANGE, "s": 130, "marker": "*", "zorder": 3, "label": "The winner"}


def effects(scored: pd.DataFrame, names: list[str], branchouts: list[str], metric: str) -> Figure:
    """Plot the best objective at each value of each setting. The winner is the first row."""
    figure, axes = plots.panels(len(names))
    for panel, axis in zip(axes, names, strict=True):
        values = branchouts if axis == "branchout" else sorted(set(scored[axis]))
        places = scored[axis].map(values.index)
        best = scored["objective"].groupby(places).agg("max" if metric == "accuracy" else "min")
        panel.scatter(places, scored["objective"], **FAINT)
        panel.plot(
            best.index, best, color=BLUE, marker="o", markersize=4, label="Best at that value"
        )
        panel.scatter(places.iloc[0], scored["objective"].iloc[0], **WINNER)
        step = -(-len(values) // 8)
        labels = [plots.named(written(value, values), "?") for value in values]
        slant = {"rotation": 40, "ha": "right"} if len("".join(labels)) > 20 else {}
        panel.set_xticks(range(0, len(values), step), labels[::step], **slant)
        panel.set(title=plots.named(axis, "?"), xlim=(-0.5, len(values) - 0.5))
        panel.sharey(axes[0])
        panel.tick_params(labelleft=panel.get_subplotspec().is_first_col())
    axes[0].set_ylabel(f"Objective ({HEADINGS[metric]})")
    return plots.with_legend(figure)


def nll_by_cost(scored: pd.DataFrame, best: pd.DataFrame) -> Figure:
    """Plot every setting, and join those on the Pareto front, which are `best`."""
    figure, (panel,) = plots.panels(1, height=3, width=6.5)
    panel.scatter(scored["cost"], scored["nll"], **FAINT)
    panel.step(
        best["cost"], best["nll"], where="post", color=BLUE, marker="o", label="Pareto front"
    )
    panel.scatter(scored["cost"].iloc[0], scored["nll"].iloc[0], **WINNER)
    panel.set(xlabel="Forward passes per member", ylabel="Clean validation NLL")
    return plots.with_legend(figure)

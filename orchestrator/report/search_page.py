"""A search's `report.html`: each setting's effect, and what a lower NLL costs at inference."""

from typing import TYPE_CHECKING

import pandas as pd

from members.evaluation.metrics import SCORES
from orchestrator.methods import METHODS
from orchestrator.report import plots
from orchestrator.report.page import page_of
from orchestrator.report.tables import HEADINGS, number
from orchestrator.settings.tuning import described, written
from orchestrator.store.searches import SearchFolder

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FREE = ("rank", "branchout", "scale")
BLUE, ORANGE = plots.COLOURS[:2]
FAINT = {"color": plots.GREY, "s": 9, "alpha": 0.5, "linewidths": 0, "label": "A setting"}
WINNER = {"color": ORANGE, "s": 130, "marker": "*", "zorder": 3, "label": "The winner"}


def write_search_report(folder: SearchFolder) -> None:
    table, experiment = folder.read_table()
    outcome, tune = folder.record["outcome"], experiment.tune
    scored = table.dropna(subset="objective")
    unscored = table[table["objective"].isna()]
    costed, axes = scored.dropna(subset="cost"), list(outcome["best"])
    trainings = [axis for axis in axes if axis not in FREE]
    labels = [described(row, tune.space) for row in unscored[trainings].to_dict("records")]
    varied = [axis for axis in axes if scored[axis].nunique() > 1]
    unscored = unscored.assign(label=labels or "")
    page = page_of(
        "search.html",
        folder,
        experiment,
        outcome=outcome,
        best=described(outcome["best"], tune.space),
        metric=HEADINGS[tune.metric],
        winners=winner_rows(folder),
        rows=trial_rows(folder, scored),
        front=trial_rows(folder, front(costed)),
        unscored=unscored.groupby(["label", "status"], sort=False).size().items(),
        effects=_uri(effects(scored, varied, outcome["branchouts"], tune.metric))
        if varied
        else None,
        costs=_uri(nll_by_cost(costed)) if len(costed) else None,
    )
    folder.write_report({folder.report.name: page})


def trial_rows(folder: SearchFolder, scored: pd.DataFrame) -> list[dict[str, str]]:
    """Return a row of text for each setting, with four decimals since scores lie close together."""
    rows, metric, space = [], _metric(folder), folder.space
    for row in scored.to_dict("records"):
        texts = {
            axis: written(row[axis], space.get(axis)) for axis in folder.record["outcome"]["best"]
        }
        if not pd.isna(row["cost"]):
            texts["Cost"] = f"{row['cost']:.1f}" + " (too high)" * (row["status"] == "too_costly")
        texts["Objective"] = number(metric, row["objective"], 4)
        rows.append(texts | {HEADINGS[n]: number(n, row[n], 4) for n in SCORES[folder.task]})
    return rows


def winner_rows(folder: SearchFolder) -> list[dict[str, str]]:
    """Return a row of text for each method's winner. Searches before format 7 have none."""
    files, space = folder.winners(), folder.space
    return [
        {
            "Method": METHODS[method].label,
            "Objective": number(_metric(folder), winner["objective"], 4),
            "Settings": described(winner["settings"], space) or "no searched setting affects it",
            "File": files[method].name,
        }
        for method, winner in folder.record["outcome"].get("winners", {}).items()
    ]


def _metric(folder: SearchFolder) -> str:
    return str(folder.record["evaluated"]["tune"]["metric"])


def _uri(figure: "Figure") -> str:
    return plots.data_uri(plots.rendered(figure, "svg"))


def front(scored: pd.DataFrame) -> pd.DataFrame:
    """Return the Pareto front of clean NLL against cost, cheapest first."""
    ordered = scored.sort_values(["cost", "nll"])
    return ordered[ordered["nll"] < ordered["nll"].cummin().shift(fill_value=float("inf"))]


def effects(scored: pd.DataFrame, names: list[str], branchouts: list[str], metric: str) -> "Figure":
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

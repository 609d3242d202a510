"""A search's `report.html`: each setting's effect, and what a lower NLL costs at inference."""

from typing import TYPE_CHECKING

import pandas as pd

from members.evaluation.metrics import SCORES
from orchestrator.methods import METHODS
from orchestrator.report.figures import data_uri, rendered
from orchestrator.report.page import page_of
from orchestrator.report.tables import HEADINGS, number
from orchestrator.settings.tuning import described, written
from orchestrator.store.searches import SearchFolder

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FREE = ("rank", "branchout", "scale")


def write_search_report(folder: SearchFolder) -> None:
    from orchestrator.report.figures.search import effects, nll_by_cost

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
        costs=_uri(nll_by_cost(costed, front(costed))) if len(costed) else None,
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
    """Return a row of text for each method's winner."""
    files, space = folder.winners(), folder.space
    return [
        {
            "Method": METHODS[method].label,
            "Objective": number(_metric(folder), winner["objective"], 4),
            "Settings": described(winner["settings"], space) or "no searched setting affects it",
            "File": files[method].name,
        }
        for method, winner in folder.record["outcome"]["winners"].items()
    ]


def _metric(folder: SearchFolder) -> str:
    return str(folder.record["evaluated"]["tune"]["metric"])


def _uri(figure: "Figure") -> str:
    return data_uri(rendered(figure, "svg"))


def front(scored: pd.DataFrame) -> pd.DataFrame:
    """Return the Pareto front of clean NLL against cost, cheapest first."""
    ordered = scored.sort_values(["cost", "nll"])
    return ordered[ordered["nll"] < ordered["nll"].cummin().shift(fill_value=float("inf"))]

"""The long table of results, arranged for reading."""

import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import pandas as pd

from members.likelihoods import Task
from members.metrics import SCORES
from members.shifts import SHIFTS
from orchestrator.methods import METHODS

HEADINGS = {
    "nll": "NLL",
    "accuracy": "Accuracy",
    "ece": "ECE",
    "brier": "Brier",
    "total_uncertainty": "Total",
    "aleatoric_uncertainty": "Aleatoric",
    "epistemic_uncertainty": "Epistemic",
    "rmse": "RMSE",
    "coverage": "95% coverage",
    "width": "95% width",
    "total_std": "Total",
    "aleatoric_std": "Aleatoric",
    "epistemic_std": "Epistemic",
}

# A narrower interval is better only at the same coverage, so width is not ranked.
SHORTFALLS: dict[str, Callable[[pd.Series], pd.Series]] = {
    **dict.fromkeys(("nll", "ece", "brier", "rmse"), operator.pos),
    "accuracy": operator.neg,
    "coverage": lambda share: (share - 0.95).abs(),
}
CELL_COLUMNS = ["method", "value", "low", "high", "best"]
IN_TARGET_UNITS = ("rmse", "width", "total_std", "aleatoric_std", "epistemic_std")


class Cell(NamedTuple):
    text: str
    interval: str
    best: bool


class Row(NamedTuple):
    method: str
    cells: dict[str, Cell]


def by_condition(results: pd.DataFrame) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Each condition's shift, title and rows, in the table's order."""
    for _, rows in results.groupby(["shift", "severity"], sort=False):
        shift, severity = rows["shift"].iloc[0], int(rows["severity"].iloc[0])
        if shift == "none":
            yield shift, "Clean", rows
        else:
            name = shift.removeprefix("gaussian_").capitalize()
            yield shift, f"{name} {severity} (σ {SHIFTS[shift].sigmas[severity - 1]:g})", rows


def comparison(results: pd.DataFrame, members: int) -> dict[str, list[Row]]:
    """For each condition, a row a method at one ensemble size. The best scores are marked."""
    table = {}
    for _, title, rows in by_condition(results[results["members"] == members]):
        cells: dict[str, dict[str, Cell]] = {method: {} for method in rows["method"]}
        for metric, scores in rows.groupby("metric", sort=False):
            ranked = len(cells) > 1 and metric in SHORTFALLS
            shortfalls = SHORTFALLS.get(str(metric), operator.pos)(scores["value"])
            marked = scores.assign(best=ranked & (shortfalls == shortfalls.min()))
            for method, value, low, high, best in marked[CELL_COLUMNS].to_numpy():
                shown, lowest, highest = (_number(str(metric), n) for n in (value, low, high))
                interval = "" if pd.isna(low) else f"{lowest} to {highest}"
                cells[method][str(metric)] = Cell(shown, interval, best)
        table[title] = [Row(METHODS[method].label, cells[method]) for method in cells]
    return table


def trial_rows(scored: pd.DataFrame, metric: str, task: Task) -> list[dict[str, str]]:
    """Each setting's texts by heading. Four decimals, since settings lie close together."""
    return [
        {
            "lr": f"{row['lr']:g}",
            "rank": str(row["rank"]),
            "branchout": row["branchout"],
            "scale": f"{row['scale']:g}",
            "Cost": f"{row['cost']:.1f}" + (" (too high)" if row["status"] == "too_costly" else ""),
            "Objective": _number(metric, row["objective"], 4),
        }
        | {HEADINGS[name]: _number(name, row[name], 4) for name in SCORES[task]}
        for row in scored.to_dict("records")
    ]


def _number(metric: str, value: float, digits: int = 3) -> str:
    if pd.isna(value):
        return "n/a"
    if metric in IN_TARGET_UNITS:
        return f"{value:,.0f}" if 1e3 <= value < 1e9 else f"{value:#.{digits + 1}g}"
    return f"{value:.1%}" if metric in ("accuracy", "coverage") else f"{value:.{digits}f}"

"""Format the rows of `results.csv` as tables for reading."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from members.data.shifts import SHIFTS
from orchestrator.conditions import ALL_SHIFTS, CLEAN, OOD, SECOND_TEST, Condition
from orchestrator.methods import METHODS
from orchestrator.store.runs import EQUIVALENT


class Shown(NamedTuple):
    """How a metric is shown. If it is ranked, the value with the lowest `shortfall` is the best."""

    heading: str
    form: Literal["decimals", "digits", "share", "amount", "target units"] = "decimals"
    shortfall: Callable[[pd.Series], pd.Series] | None = None


LOW_IS_BEST, HIGH_IS_BEST = operator.pos, operator.neg
SHOWN = {
    "nll": Shown("NLL", "decimals", LOW_IS_BEST),
    "accuracy": Shown("Accuracy", "share", HIGH_IS_BEST),
    "ece": Shown("ECE", "decimals", LOW_IS_BEST),
    "brier": Shown("Brier", "decimals", LOW_IS_BEST),
    "total_uncertainty": Shown("Total"),
    "aleatoric_uncertainty": Shown("Aleatoric"),
    "epistemic_uncertainty": Shown("Epistemic"),
    "rmse": Shown("RMSE", "target units", LOW_IS_BEST),
    "crps": Shown("CRPS", "target units", LOW_IS_BEST),
    "coverage": Shown("95% coverage", "share", lambda share: (share - 0.95).abs()),
    # Width is not ranked, because a narrower interval is better only at the same coverage.
    "width": Shown("95% width", "target units"),
    "total_std": Shown("Total", "target units"),
    "aleatoric_std": Shown("Aleatoric", "target units"),
    "epistemic_std": Shown("Epistemic", "target units"),
    "validation_nll": Shown("Validation NLL"),
    "ece_log": Shown("ECE, log bins", "digits", LOW_IS_BEST),
    "aurc": Shown("AURC", "digits", LOW_IS_BEST),
    "roc_auc": Shown("ROC AUC", "decimals", HIGH_IS_BEST),
    "average_precision": Shown("Average precision", "decimals", HIGH_IS_BEST),
    "recall": Shown("Recall", "share"),
    "precision": Shown("Precision", "share"),
    "rows": Shown("Rows", "amount"),
    "present": Shown("Present", "amount"),
    "conformal_coverage_present": Shown("Coverage if present", "share"),
    "training_epochs": Shown("Epochs", "amount"),
    "forward_passes": Shown("Passes", "amount"),
    EQUIVALENT: Shown("Deep-ensemble equivalent"),
    "temperature": Shown("Temperature"),
    "conformal_coverage": Shown("Conformal coverage", "share"),
    "conformal_size": Shown("Set size"),
    "conformal_width": Shown("Conformal width", "target units"),
    "auroc": Shown("AUROC", "decimals", HIGH_IS_BEST),
    "fpr95": Shown("FPR95", "share", LOW_IS_BEST),
    "auroc_epistemic": Shown("AUROC, epistemic", "decimals", HIGH_IS_BEST),
    "fpr95_epistemic": Shown("FPR95, epistemic", "share", LOW_IS_BEST),
    "wasserstein_unimodal": Shown("Unimodal"),
    "wasserstein_unimodal_calibrated": Shown("recalibrated"),
    "wasserstein_bimodal": Shown("Bimodal"),
    "wasserstein_bimodal_calibrated": Shown("recalibrated"),
}
HEADINGS = {metric: one.heading for metric, one in SHOWN.items()}
# Each cost, and the label of an axis that shows it.
COSTS = {"training_epochs": "Epochs of training", "forward_passes": "Forward passes per input"}
CELL_COLUMNS = ["method", "metric", "value", "low", "high", "best"]
TITLES = {
    CLEAN: "Clean",
    SECOND_TEST: "Second test set",
    OOD: "Out of distribution",
    ALL_SHIFTS: "Mean over the shifts",
}


class Cell(NamedTuple):
    text: str
    interval: str
    best: bool


# The cells of each row, by its label and then by their metric.
Cells = dict[str, dict[str, Cell]]


def has_any(table: Cells, metrics: Sequence[str]) -> bool:
    return any(metric in cells for cells in table.values() for metric in metrics)


def title_of(shift: str, severity: int) -> str:
    if not severity:
        return TITLES[Condition(shift)]
    _, levels, label, strength = SHIFTS[shift]
    return f"{label} {severity} ({strength.format(levels[severity - 1])})"


def short_title(condition: Condition) -> str:
    return "Unknown inputs" if condition == OOD else title_of(*condition)


def at_full_size(results: pd.DataFrame) -> pd.DataFrame:
    return results[results["members"] == results["members"].max()]


def by_condition(results: pd.DataFrame) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Each condition's shift, title and rows, in the table's order."""
    for _, rows in results.groupby(["shift", "severity"], sort=False):
        shift = rows["shift"].iloc[0]
        yield shift, title_of(shift, int(rows["severity"].iloc[0])), rows


def score_tables(results: pd.DataFrame, members: int) -> dict[str, Cells]:
    """Return each condition's table at one ensemble size, with the best scores marked."""
    rows = results[results["members"] == members]
    shortfalls = pd.Series(math.nan, rows.index)
    for metric, (_, _, shortfall) in SHOWN.items():
        if shortfall:
            shortfalls = shortfalls.mask(rows["metric"] == metric, shortfall(rows["value"]))
    groups = shortfalls.groupby([rows[key] for key in ("shift", "severity", "metric")])
    leads = (shortfalls == groups.transform("min")) & (shortfalls < groups.transform("max"))
    tables: dict[str, Cells] = {}
    for _, title, some in by_condition(rows.assign(best=leads)):
        for method, metric, value, low, high, best in some[CELL_COLUMNS].to_numpy():
            cells = tables.setdefault(title, {}).setdefault(METHODS[method].label, {})
            cells[metric] = cell_of(metric, value, low, high, best)
    return tables


def cell_of(metric: str, value: float, low: float, high: float, best: bool = False) -> Cell:
    """Format a score and its interval. Either may be missing, as NaN or None."""
    if metric == EQUIVALENT:
        return Cell(members_text(value, low), "", False)
    interval = "" if pd.isna(low) else f"{number(metric, low)} to {number(metric, high)}"
    return Cell(number(metric, value), interval, best)


def number(metric: str, value: float, digits: int = 3) -> str:
    if pd.isna(value):
        return "n/a"
    if (form := SHOWN[metric].form) == "amount":
        return amount(value)
    if form == "target units":
        return f"{value:,.0f}" if 1e3 <= value < 1e9 else f"{value:#.{digits + 1}g}"
    if form == "digits" or abs(value) >= 1e6:
        return f"{value:#.3g}"
    return f"{value:.1%}" if form == "share" else f"{value:.{digits}f}"


def with_error(metric: str, mean: float, error: float) -> str:
    """Format a mean and its standard error. A cost, and a mean of one value, have none."""
    if metric in COSTS or math.isnan(error):
        return number(metric, mean)
    text = gap_text(error) if SHOWN[metric].form == "target units" else number(metric, error)
    return f"{number(metric, mean)} ± {text}"


def amount(value: float) -> str:
    return f"{value:,.1f}".removesuffix(".0")


def members_text(value: float, low: float) -> str:
    """Format a deep-ensemble equivalent. Beyond the run's members, only `low` is known."""
    return f"more than {amount(low)}" if pd.isna(value) else amount(value)


def gap_text(value: float) -> str:
    """Format a difference with two significant digits."""
    if abs(value) >= 1e-6:
        return np.format_float_positional(value, 2, fractional=False, trim="-")
    return "0"


def to_width(value: float, interval: Sequence[float]) -> str:
    """Format with enough decimals to show three digits of the interval's width."""
    width = max(interval[1] - interval[0], 1e-12)
    return f"{value:,.{max(2 - math.floor(math.log10(width)), 0)}f}"

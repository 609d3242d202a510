"""The scores for each class, label or target: as `breakdown.csv`, and as tables for reading."""

from typing import Any

import pandas as pd

from orchestrator.report.tables import Cell, cell_of
from orchestrator.settings import Experiment
from orchestrator.store.runs import Analysis

COLUMNS = ["method", "name", "metric", "value", "low", "high"]


def breakdowns(analysis: Analysis | None) -> dict[str, dict[str, Any]]:
    """Return the stored scores by method. A single quantity has none, nor have earlier versions."""
    methods = analysis["methods"] if analysis else {}
    return {method: one["breakdown"] for method, one in methods.items() if one.get("breakdown")}


def breakdown_table(analysis: Analysis | None) -> pd.DataFrame:
    rows = [
        (method, name, metric, *score)
        for method, by_name in breakdowns(analysis).items()
        for name, scores in by_name.items()
        for metric, score in scores.items()
    ]
    return pd.DataFrame(rows, columns=COLUMNS).astype(dict.fromkeys(COLUMNS[3:], float))


def breakdown_cells(by_name: dict[str, Any]) -> dict[str, dict[str, Cell]]:
    """Format one method's scores."""
    return {
        name: {metric: cell_of(metric, *score) for metric, score in scores.items()}
        for name, scores in by_name.items()
    }


def part_of(data: dict[str, Any]) -> str:
    """Name what the scores are broken down by, given the run's description of its data."""
    return {"multilabel": "label", "regression": "target"}.get(data.get("task", ""), "class")


def opens_breakdown(experiment: Experiment, data: dict[str, Any]) -> bool:
    """Whether to show it unasked: for several targets, and for a table whose sets go by class."""
    by_class = experiment.evaluate.class_conditional
    is_default = by_class is None and data.get("kind") == "table" and data["classes"]
    return bool("targets" in data or by_class or is_default)

"""The test rows that a method is most and least certain of, and a regression's bands."""

from typing import Any

import numpy as np
from torch import Tensor

from members import Calibration, RegressionPrediction
from members.likelihoods.averaging import Predictive
from members.likelihoods.multilabel import OUTCOMES
from orchestrator.analysis.predictions import StoredPredictions
from orchestrator.conditions import CLEAN
from orchestrator.data import Dataset
from orchestrator.store.redaction import shows_rows, without_rows

SHOWN, BAND_ROWS = 6, 300
# Bands are drawn for this many of several targets.
BANDS = 4


def examples(predictions: StoredPredictions, part: Predictive, method: str) -> dict[str, Any]:
    """Describe the method's most and least certain test rows, and a regression's bands.

    `part` is its prediction for the clean rows, with all members.
    """
    data, calibration = predictions.data, predictions.calibrating(method).calibration
    targets = predictions.targets[CLEAN]
    order = part.rejection_scores().argsort(stable=True)
    count = min(SHOWN, max(len(targets) // 2, 1))
    found: dict[str, Any] = {"method": method}
    for name, rows in (("most", order[:count]), ("least", order.flip(0)[:count])):
        found[name] = [_example(data, part, targets, at, calibration) for at in rows.tolist()]
    is_shown = shows_rows(predictions.plan.experiment)
    if isinstance(part, RegressionPrediction):
        found |= _bands(data, part, targets, BAND_ROWS if is_shown else len(targets))
    return found | {"shows_rows": True} if is_shown else without_rows(found)


def _example(
    data: Dataset, part: Predictive, targets: Tensor, at: int, calibration: Calibration
) -> dict[str, Any]:
    """Describe the test target number `at`: its row's inputs, and its prediction."""
    likelihood, row, classes = data.likelihood, at, data.likelihood.classes
    named: dict[str, Any] = {}
    one, truth = part[at : at + 1], targets[at : at + 1]
    if (positions := data.positions("test")) is not None:
        row, number = positions[at].tolist()
        one, truth = likelihood.in_own_units(number, one, truth)
        classes, calibration = OUTCOMES, calibration.of_target(number)
        named = {"target": likelihood.target_names[number]}
    named |= {"row": row, "place": data.place("test", row)}
    return named | data.shown("test", row) | next(one.examples(truth, classes, calibration))


def _bands(data: Dataset, part: Any, targets: Tensor, most: int) -> dict[str, Any]:
    if not (parts := data.rows_by_target("test")):
        return {"band": _band(data, part, targets, most)}
    bands = {
        name: _band(None, *data.likelihood.in_own_units(at, part[rows], targets[rows]), most)
        for at, (name, rows) in enumerate(zip(data.likelihood.target_names, parts, strict=True))
        if len(rows) and at < BANDS
    }
    return {"bands": bands}


def _band(data: Dataset | None, part: Any, targets: Tensor, most: int) -> dict[str, Any]:
    """Return intervals along the input, if a table has only one, or else along the prediction."""
    name, along = (data and data.only_input("test")) or (None, part.mean)
    spaced = np.unique(np.linspace(0, len(along) - 1, most).round().astype(int))
    rows = along.argsort(stable=True)[spaced]
    some = part[rows]
    lines = {"x": along[rows], "truth": targets[rows], "mean": some.mean}
    lines |= {"lower": some.lower, "upper": some.upper}
    return {"input": name} | {key: line.tolist() for key, line in lines.items()}

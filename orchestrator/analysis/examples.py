"""The test rows that a method is most and least certain of, and a regression's bands."""

import base64
import io
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from members import Calibration, RegressionPrediction
from members.data.preprocessing.columns import Numeric
from members.likelihoods.averaging import Predictive
from members.likelihoods.multilabel import OUTCOMES
from orchestrator.analysis.predictions import StoredPredictions
from orchestrator.analysis.redaction import shows_rows, without_rows
from orchestrator.conditions import CLEAN
from orchestrator.data import Dataset
from orchestrator.data.images.loading import ImageData
from orchestrator.data.tables.dataset import RowData
from orchestrator.data.tables.loading import TableData
from orchestrator.data.tables.texts import TextData

SHOWN, BAND_ROWS, THUMBNAIL, INPUTS_SHOWN, TEXT_SHOWN = 6, 300, 96, 8, 300
# Bands are drawn for this many of several targets.
BANDS = 4


def place_of(data: Dataset, split: str, row: int) -> str:
    """Name a held-out row by its line or its file, or else by its position in the split."""
    if isinstance(data, RowData):
        return f"{data.places[split].name or 'index'} {data.places[split][row]}"
    if isinstance(data, ImageData) and data.places[split]:
        return data.places[split][row]
    return f"position {row}"


def examples(predictions: StoredPredictions, whole: Predictive, method: str) -> dict[str, Any]:
    """`whole` is the method's prediction with all members, for the rows of every condition."""
    data, calibration = predictions.data, predictions.calibrating(method).calibration
    part, targets = whole[predictions.spans[CLEAN]], predictions.targets[CLEAN]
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
    named |= {"row": row, "place": place_of(data, "test", row)}
    return named | _input(data, row) | next(one.examples(truth, classes, calibration))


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
    along, name = part.mean, None
    if isinstance(data, TableData) and data.preprocessing.width == 1:
        (column,) = data.preprocessing.columns
        if isinstance(column, Numeric):
            along = torch.from_numpy(column.restored(data.splits["test"][0][:, 0]))
            name = column.name
    spaced = np.unique(np.linspace(0, len(along) - 1, most).round().astype(int))
    rows = along.argsort(stable=True)[spaced]
    some = part[rows]
    lines = {"x": along[rows], "truth": targets[rows], "mean": some.mean}
    lines |= {"lower": some.lower, "upper": some.upper}
    return {"input": name} | {key: line.tolist() for key, line in lines.items()}


def _input(data: Dataset, row: int) -> dict[str, Any]:
    if isinstance(data, ImageData):
        pixels = data.batches("test", 1).subset(torch.tensor([row])).pixels.to("cpu")[0]
        image = Image.fromarray(pixels.squeeze(2).numpy())
        image.thumbnail((THUMBNAIL, THUMBNAIL))
        image.save(file := io.BytesIO(), "PNG")
        return {"png": base64.b64encode(file.getvalue()).decode()}
    if isinstance(data, TableData):
        cells = data.preprocessing.decode(data.splits["test"][0][row])
        return {"cells": list(cells.items())[:INPUTS_SHOWN]}
    if isinstance(data, TextData):
        return {"texts": [text[:TEXT_SHOWN] for text in data.splits["test"].strings[row]]}
    return {}

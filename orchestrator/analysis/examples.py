"""The test rows that a method is most and least certain of, and a regression's bands."""

import base64
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from members import Calibration, Prediction, RegressionPrediction
from members.data.preprocessing.tables import Numeric
from members.evaluation.selective import doubt
from members.likelihoods.averaging import Predictive
from orchestrator.analysis.predictions import StoredPredictions
from orchestrator.analysis.scores import calibration_of
from orchestrator.conditions import CLEAN
from orchestrator.data import Dataset
from orchestrator.data.images.loading import ImageData
from orchestrator.data.tables.loading import TableData

SHOWN, BAND_ROWS, THUMBNAIL, INPUTS_SHOWN, CLASSES_SHOWN = 6, 300, 96, 8, 5


def examples(predictions: StoredPredictions, whole: Predictive) -> dict[str, Any]:
    data, calibration = predictions.data, calibration_of(predictions, whole)
    part, targets = whole[predictions.spans[CLEAN]], predictions.targets[CLEAN]
    order, count = doubt(part).argsort(stable=True), min(SHOWN, max(len(targets) // 2, 1))
    found: dict[str, Any] = {}
    for name, rows in (("most", order[:count]), ("least", order.flip(0)[:count])):
        some = part[rows]
        answers = (
            _classes(some, targets[rows], calibration, list(data.likelihood.classes))
            if isinstance(some, Prediction)
            else _numbers(some, targets[rows], calibration)
        )
        pairs = zip(rows.tolist(), answers, strict=True)
        found[name] = [{"row": row} | _input(data, row) | answer for row, answer in pairs]
    if isinstance(part, RegressionPrediction):
        found["band"] = _band(data, part, targets)
    return found


def _classes(
    some: Prediction, labels: Tensor, calibration: Calibration, classes: list[str]
) -> Iterator[dict[str, Any]]:
    top, within = some.of_top_class(), calibration.conformal_set(some)
    raw, mended = (calibration.credible_interval(top, recalibrated=way) for way in (False, True))
    for at, label in enumerate(labels.tolist()):
        order = some.log_mean[at].argsort(stable=True, descending=True).tolist()
        size = None if within is None else int(within[at].sum())
        yield {
            "truth": classes[label],
            "label": classes[order[0]],
            "probability": float(top.mean[at]),
            "interval": raw and [float(end[at]) for end in raw],
            "recalibrated": mended and [float(end[at]) for end in mended],
            "set_size": size,
            "set": size and [classes[one] for one in order[: min(size, CLASSES_SHOWN)]],
        }


def _numbers(
    some: RegressionPrediction, targets: Tensor, calibration: Calibration
) -> Iterator[dict[str, Any]]:
    ends = calibration.conformal_interval(some)
    for at, target in enumerate(targets.tolist()):
        yield {
            "truth": target,
            "mean": float(some.mean[at]),
            "interval": [float(some.lower[at]), float(some.upper[at])],
            "conformal": ends and [float(end[at]) for end in ends],
        }


def _band(data: Dataset, part: RegressionPrediction, targets: Tensor) -> dict[str, Any]:
    """Along the one input, if a table has only one; or else along the prediction."""
    along, name = part.mean, None
    if isinstance(data, TableData) and data.preprocessing.width == 1:
        (column,) = data.preprocessing.columns
        if isinstance(column, Numeric):
            along = torch.from_numpy(column.restored(data.splits["test"][0][:, 0]))
            name = column.name
    spaced = np.unique(np.linspace(0, len(along) - 1, BAND_ROWS).round().astype(int))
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
    return {}

"""Pair a prediction with its targets one to one, so that no score broadcasts them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from members.errors import InputError
from members.likelihoods import UNLABELLED
from members.prediction import Prediction
from members.regression import RegressionPrediction


def paired(prediction: Any, targets: Any) -> tuple[Any, Tensor]:
    """The prediction with one row for each labelled target, and those targets in a flat tensor.

    Labels come back as int64 and a regression's targets as float64. NaN marks a missing target,
    and so does `UNLABELLED` among labels. Dimensions of size 1 may differ between the two.
    """
    if not isinstance(prediction, Prediction | RegressionPrediction):
        raise InputError(
            "the prediction must be what Mixture.predict or Predictor.predict returns; got "
            f"{type(prediction).__name__}"
        )
    is_classes = isinstance(prediction, Prediction)
    outputs = prediction.log_mean if isinstance(prediction, Prediction) else prediction.means
    shape, values = outputs.shape[:-1], _as_numbers(targets)
    if [size for size in values.shape if size != 1] != [size for size in shape if size != 1]:
        one_hot = is_classes and values.shape == outputs.shape
        advice = ". For one-hot labels, give targets.argmax(-1)" if one_hot else ""
        raise InputError(
            f"targets must be shaped {list(shape)}, one for each prediction; got "
            f"{list(values.shape)}{advice}"
        )
    values = values.reshape(shape)
    labelled = ~values.isnan()
    if is_classes:
        labelled &= values != UNLABELLED
    if len(shape) != 1 or not labelled.all():
        prediction, values = prediction[labelled], values[labelled]
    if is_classes:
        return prediction, _as_labels(values, classes=outputs.shape[-1])
    if values.isinf().any():
        raise InputError("targets must be finite, or NaN where they are missing; got infinity")
    return prediction, values


def _as_numbers(targets: Any) -> Tensor:
    if isinstance(targets, Tensor) and not targets.is_complex():
        return targets.detach().cpu().double()
    advice = "targets must be an array of real numbers; give a class as its index, not its name"
    try:
        array = np.asanyarray(targets)
        if array.dtype == object and hasattr(targets, "isna"):  # pandas.NA is no float.
            array = np.where(targets.isna(), None, array)
        is_text = array.dtype == object and any(isinstance(one, str | bytes) for one in array.flat)
        if array.dtype.kind in "biufO" and not is_text:
            return torch.from_numpy(np.ma.filled(array.astype(np.float64), np.nan))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(advice) from error
    raise InputError(advice)


def _as_labels(values: Tensor, classes: int) -> Tensor:
    wrong = (values < 0) | (values >= classes) | (values != values.round())
    if wrong.any():
        raise InputError(
            f"labels must be whole numbers from 0 to {classes - 1}, or {UNLABELLED} where they "
            f"are missing; got {float(values[wrong][0]):g}"
        )
    return values.long()

"""Pair a prediction with its targets one to one, so that no score broadcasts them."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from members.errors import InputError
from members.likelihoods import LIKELIHOODS
from members.likelihoods.multilabel import LabelPrediction
from members.likelihoods.summaries import LabelSummary
from members.nn.inputs import as_targets


def rows_by_number(numbers: Tensor, count: int) -> list[Tensor]:
    """Return the positions at which `numbers` is 0, then those at which it is 1, and so on."""
    return list(numbers.argsort(stable=True).split(numbers.bincount(minlength=count).tolist()))


def paired(prediction: Any, targets: Any) -> tuple[Any, Tensor]:
    """Return the prediction with one row for each labelled target, and those targets, flattened.

    NaN marks a missing target, and so does `prediction.missing`. Dimensions of size 1 may differ
    between the two.
    """
    kinds: Any = (LabelSummary, *(one.predictive for one in LIKELIHOODS.values()))
    if not isinstance(prediction, kinds):
        raise InputError(
            "the prediction must be what Mixture.predict or Predictor.predict returns; got "
            f"{type(prediction).__name__}"
        )
    shape, values = prediction.target_shape, as_targets(targets, "targets").detach().cpu().double()
    if [size for size in values.shape if size != 1] != [size for size in shape if size != 1]:
        one_hot = values.shape == prediction.mean.shape
        advice = ". For one-hot labels, give targets.argmax(-1)" if one_hot else ""
        raise InputError(
            f"targets must be shaped {list(shape)}, one for each prediction; got "
            f"{list(values.shape)}{advice}"
        )
    values = values.reshape(shape)
    prediction = prediction.as_classes() if isinstance(prediction, LabelPrediction) else prediction
    if len(shape) > 1 and getattr(prediction, "outside", None) is not None:
        prediction = replace(prediction, outside=None)  # It goes by input column, not by target.
    labelled = ~values.isnan() & (values != prediction.missing)
    if len(shape) != 1 or not labelled.all():
        prediction, values = prediction[labelled], values[labelled]
    return prediction, prediction.checked_targets(values)

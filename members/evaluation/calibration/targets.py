"""Pair a prediction with its targets one to one, so that no score broadcasts them."""

from typing import Any

from torch import Tensor

from members.errors import InputError
from members.likelihoods.classification import UNLABELLED, Prediction, as_labels
from members.likelihoods.regression import RegressionPrediction
from members.nn.inputs import as_targets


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
    shape, values = outputs.shape[:-1], as_targets(targets, "targets").detach().cpu().double()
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
        return prediction, as_labels(values, classes=outputs.shape[-1])
    if values.isinf().any():
        raise InputError("targets must be finite, or NaN where they are missing; got infinity")
    return prediction, values

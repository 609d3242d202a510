"""Split-conformal prediction: sets of classes, and intervals, that hold the truth at a set rate."""

import math

from torch import Tensor

from members.evaluation.calibration.targets import paired
from members.likelihoods.averaging import Predictive
from members.likelihoods.classification import Prediction
from members.likelihoods.regression import RegressionPrediction

# The score of a label with probability 0. Infinity could not be stored as JSON.
MOST_SCORE = 1e30


def scores(prediction: Predictive, targets: Tensor) -> Tensor:
    """Minus each label's log probability, or each error in standard deviations."""
    prediction, targets = paired(prediction, targets)
    if isinstance(prediction, Prediction):
        return (-prediction.log_prob(targets)).clamp_max(MOST_SCORE)
    return (targets - prediction.mean).abs() / prediction.std


def threshold(prediction: Predictive, targets: Tensor, coverage: float) -> float | None:
    """The ⌈(n + 1) · coverage⌉-th smallest score of n held-out rows. None if they are too few."""
    found = scores(prediction, targets)
    rank = max(math.ceil(round((len(found) + 1) * coverage, 9)), 1)
    return found.kthvalue(rank).values.item() if rank <= len(found) else None


def least_rows(coverage: float) -> int:
    return math.ceil(round(coverage / (1 - coverage), 9))


def classes_within(prediction: Prediction, limit: float) -> Tensor:
    """The top class is always among them, so that no set is empty."""
    logs = prediction.log_mean
    return ((-logs).clamp_max(MOST_SCORE) <= limit) | (logs == logs.amax(dim=-1, keepdim=True))


def interval_within(prediction: RegressionPrediction, limit: float) -> tuple[Tensor, Tensor]:
    return prediction.mean - limit * prediction.std, prediction.mean + limit * prediction.std

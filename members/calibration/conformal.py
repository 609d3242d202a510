"""Split-conformal prediction: sets of classes, and intervals, that hold the truth at a set rate."""

import math

from torch import Tensor

from members.averaging import Predictive
from members.prediction import Prediction
from members.regression import RegressionPrediction


def threshold(prediction: Predictive, targets: Tensor, coverage: float) -> float | None:
    """The ⌈(n + 1) · coverage⌉-th smallest score of n held-out rows. None if they are too few.

    A row's score is minus its label's log probability, or its error in standard deviations.
    """
    if isinstance(prediction, Prediction):
        scores = -prediction.log_prob(targets)
    else:
        scores = (targets - prediction.mean).abs() / prediction.std
    rank = math.ceil(round((scores.numel() + 1) * coverage, 9))
    return float(scores.flatten().kthvalue(rank).values) if rank <= scores.numel() else None


def least_rows(coverage: float) -> int:
    return math.ceil(round(coverage / (1 - coverage), 9))


def classes_within(prediction: Prediction, limit: float) -> Tensor:
    """The top class is always among them, so that no set is empty."""
    logs = prediction.log_mean
    return (-logs <= limit) | (logs == logs.amax(dim=-1, keepdim=True))


def interval_within(prediction: RegressionPrediction, limit: float) -> tuple[Tensor, Tensor]:
    return prediction.mean - limit * prediction.std, prediction.mean + limit * prediction.std

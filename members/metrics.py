"""Scores of a prediction against labels. Each is a mean over rows."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from members.prediction import Prediction

Z_95 = 1.959963984540054


class Score(NamedTuple):
    """A value and its 95% interval over rows. None means not applicable."""

    value: float | None
    low: float | None = None
    high: float | None = None


def nll(prediction: Prediction, labels: Tensor) -> Score:
    return _mean(-prediction.log_mean.gather(-1, labels.unsqueeze(-1)))


def accuracy(prediction: Prediction, labels: Tensor) -> Score:
    """With Wilson's interval, which keeps its width at 0% and 100%."""
    rows = labels.numel()
    share = int((prediction.log_mean.argmax(dim=-1) == labels).sum()) / rows
    pull = Z_95**2 / rows
    centre = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * (share * (1 - share) + pull / 4)) / (1 + pull)
    return Score(share, max(centre - half, 0.0), min(centre + half, 1.0))


def ece(prediction: Prediction, labels: Tensor, bins: int = 15) -> Score:
    """Expected calibration error of the top class, over equal bins that include their top edge."""
    confidence, chosen = prediction.mean.double().flatten(end_dim=-2).max(dim=-1)
    gap = confidence - (chosen == labels.flatten()).double()
    index = ((confidence * bins).ceil().long() - 1).clamp(0, bins - 1)
    return Score(float(torch.bincount(index, weights=gap).abs().sum() / len(gap)))


def brier(prediction: Prediction, labels: Tensor) -> Score:
    """Squared error summed over classes, from 0 to 2."""
    truth = torch.nn.functional.one_hot(labels, prediction.log_mean.shape[-1])
    return _mean((prediction.mean - truth).square().sum(dim=-1))


# The metrics that rank predictions; the others describe them.
SCORES = ("nll", "accuracy", "ece", "brier")

METRICS: dict[str, Callable[[Prediction, Tensor], Score]] = {
    "nll": nll,
    "accuracy": accuracy,
    "ece": ece,
    "brier": brier,
    "total_uncertainty": lambda prediction, _: _mean(prediction.total),
    "aleatoric_uncertainty": lambda prediction, _: _mean(prediction.aleatoric),
    "epistemic_uncertainty": lambda prediction, _: _mean(prediction.epistemic),
}


def _mean(rows: Tensor | None) -> Score:
    """The mean of values that cannot be negative, with the normal interval."""
    if rows is None:
        return Score(None)
    mean = float(rows.double().mean())
    if rows.numel() < 2:
        return Score(mean)
    half = Z_95 * float(rows.double().std()) / math.sqrt(rows.numel())
    return Score(mean, max(mean - half, 0.0), mean + half)

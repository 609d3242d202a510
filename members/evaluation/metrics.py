"""Scores of a prediction against its targets. Each rests on a mean over rows."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

from members.evaluation.calibration.bins import log_bins, top_class_bins
from members.evaluation.calibration.targets import paired
from members.evaluation.selective import risks
from members.likelihoods import Task
from members.likelihoods.averaging import Predictive
from members.likelihoods.classification import Prediction
from members.likelihoods.regression import RegressionPrediction

Z_95 = 1.959963984540054


class Score(NamedTuple):
    """A value and its 95% interval over rows. None means not applicable."""

    value: float | None
    low: float | None = None
    high: float | None = None


def _on_labelled(metric: Callable[..., Score]) -> Callable[..., Score]:
    """Give the metric one row for each labelled target. Without any, it is not applicable."""

    @wraps(metric)
    def score(prediction: Predictive, targets: Any, *args: Any, **options: Any) -> Score:
        prediction, targets = paired(prediction, targets)
        return metric(prediction, targets, *args, **options) if len(targets) else Score(None)

    return score


def _mean_of(rows: Callable[[Any], Tensor | None]) -> Callable[..., Score]:
    """The metric that averages something which the prediction alone gives."""
    return _on_labelled(lambda prediction, _: mean_score(rows(prediction)))


@_on_labelled
def nll(prediction: Prediction, labels: Tensor) -> Score:
    return mean_score(-prediction.log_prob(labels))


@_on_labelled
def accuracy(prediction: Prediction, labels: Tensor) -> Score:
    return share_score(prediction.log_mean.argmax(dim=-1) == labels)


@_on_labelled
def ece(prediction: Prediction, labels: Tensor, bins: int = 15) -> Score:
    """Expected calibration error of the top class, over equal bins that include their top edge."""
    return Score(top_class_bins(prediction, labels, bins).error)


@_on_labelled
def ece_log(prediction: Prediction, labels: Tensor) -> Score:
    """Of every class's probability, over 30 bins that narrow toward 0 and 1."""
    return Score(log_bins(prediction, labels).error)


@_on_labelled
def aurc(prediction: Predictive, targets: Tensor) -> Score:
    """The area under the curve of risk against coverage."""
    return Score(float(risks(prediction, targets).mean()))


@_on_labelled
def brier(prediction: Prediction, labels: Tensor) -> Score:
    """Squared error summed over classes, from 0 to 2."""
    truth = torch.nn.functional.one_hot(labels, prediction.log_mean.shape[-1])
    return mean_score((prediction.mean - truth).square().sum(dim=-1))


@_on_labelled
def regression_nll(prediction: RegressionPrediction, targets: Tensor) -> Score:
    """Of a density, so it may be negative, and it shifts with the target's units."""
    return mean_score(-prediction.log_prob(targets), least=-math.inf)


@_on_labelled
def rmse(prediction: RegressionPrediction, targets: Tensor) -> Score:
    squared = mean_score((prediction.mean - targets).square())
    return Score(*(None if value is None else math.sqrt(value) for value in squared))


@_on_labelled
def coverage(prediction: RegressionPrediction, targets: Tensor) -> Score:
    """The share of targets within the central 95% interval."""
    return share_score((prediction.lower <= targets) & (targets <= prediction.upper))


METRICS: dict[Task, dict[str, Callable[[Any, Tensor], Score]]] = {
    "classification": {
        "nll": nll,
        "accuracy": accuracy,
        "ece": ece,
        "brier": brier,
        "total_uncertainty": _mean_of(lambda prediction: prediction.total),
        "aleatoric_uncertainty": _mean_of(lambda prediction: prediction.aleatoric),
        "epistemic_uncertainty": _mean_of(lambda prediction: prediction.epistemic),
        "ece_log": ece_log,
        "aurc": aurc,
    },
    "regression": {
        "nll": regression_nll,
        "rmse": rmse,
        "coverage": coverage,
        "width": _mean_of(lambda prediction: prediction.upper - prediction.lower),
        "total_std": _mean_of(lambda prediction: prediction.std),
        "aleatoric_std": _mean_of(lambda prediction: root(prediction.aleatoric)),
        "epistemic_std": _mean_of(lambda prediction: root(prediction.epistemic)),
        "aurc": aurc,
    },
}

# The metrics that judge predictions; the others describe them. Epochs are scored by the first two.
SCORES: dict[Task, tuple[str, ...]] = {
    "classification": ("nll", "accuracy", "ece", "brier"),
    "regression": ("nll", "rmse", "coverage", "width"),
}


def root(variance: Tensor | None) -> Tensor | None:
    return None if variance is None else variance.sqrt()


def share_score(hits: Tensor) -> Score:
    """With Wilson's interval, which keeps its width at 0% and 100%."""
    rows = hits.numel()
    share = int(hits.sum()) / rows
    pull = Z_95**2 / rows
    centre = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * (share * (1 - share) + pull / 4)) / (1 + pull)
    return Score(share, max(centre - half, 0.0), min(centre + half, 1.0))


def mean_score(rows: Tensor | None, least: float = 0.0) -> Score:
    """The mean of values that cannot be below `least`, with the normal interval."""
    if rows is None:
        return Score(None)
    mean = float(rows.double().mean())
    if rows.numel() < 2:
        return Score(mean)
    half = Z_95 * float(rows.double().std()) / math.sqrt(rows.numel())
    return Score(mean, max(mean - half, least), mean + half)

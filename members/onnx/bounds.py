"""A predictor's `lower`, `upper` and `outside_training` as ONNX operations."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy.special import erfcx, ndtr
from torch import Tensor

from members.likelihoods import Likelihood
from members.likelihoods.regression_prediction import RegressionPrediction
from members.onnx.graph import Value

# Bisection halves its bracket this many times.
STEPS = 26
# ONNX Runtime has `Erf` only in float32, which is too coarse for a tail. This polynomial in
# t = 1 / (1 + x / 2) gives erfc(x) / (t exp(−x²)) for x ≥ 0, to six digits.
_T = np.linspace(1e-3, 1, 500)
_TAIL = np.polyfit(_T, erfcx(2 / _T - 2) / _T, 8)


def ingredients(prediction: RegressionPrediction, likelihood: Likelihood) -> list[Tensor]:
    """Return the unit of slack, and the means, deviations and weights that bounds come from."""
    if prediction.shapes is None:
        mean, std = prediction.mean[..., None], prediction.std[..., None]
        return [likelihood.slack_unit(prediction), mean, std, torch.ones_like(mean)]
    return [likelihood.slack_unit(prediction), *prediction.components()]


def interval(
    found: Sequence[Value], slack: Value | None, example: RegressionPrediction
) -> dict[str, Value]:
    """Return `lower` and `upper`, from the `ingredients` and from a table's `slack` by row."""
    (unit, means, stds, weights), reach = found, example.reach
    is_known = np.array([one is not None for one in reach]).reshape(example.target_shape[1:])
    z = -np.array([one or 0.0 for one in reach]).reshape(*is_known.shape, 1)
    steps = 0 if example.shapes is None else STEPS
    lower = _quantile(means, stds, weights, z, steps)
    upper = _quantile(means * -1, stds, weights, z, steps) * -1
    floor = np.array(-math.inf) if example.floor is None else example.floor.numpy()
    floor = floor[0] if floor.ndim else floor
    lower, upper = lower.op("Max", floor), upper.op("Max", floor)
    is_given = unit.graph.constant(is_known)
    if slack is not None:
        margin = unit * (slack.with_axis(1) if is_known.ndim else slack)
        lower, upper = (lower - margin).op("Max", floor), upper + margin
        is_given = (margin < math.inf).op("And", is_known)
    ends = {"lower": lower, "upper": upper}
    return {name: is_given.where(end, math.nan) for name, end in ends.items()}


def marked_names(marks: Value, names: Sequence[str]) -> Value:
    """Join the names of each row's marked columns, as `Predictor.outside_training` does."""
    joined = marks.at(0, axis=1).where(names[0], "")
    for at, name in enumerate(names[1:], 1):
        longer = joined.op("Equal", "").where(name, joined.op("StringConcat", f", {name}"))
        joined = marks.at(at, axis=1).where(longer, joined)
    return joined


def _quantile(means: Value, stds: Value, weights: Value, z: np.ndarray, steps: int) -> Value:
    """Return the mixture's quantile at Φ(z), for z ≤ 0. It lies among its components' own."""
    last, each = np.array([-1]), means + stds * z
    low, high = each.op("ReduceMin", last), each.op("ReduceMax", last)
    for _ in range(steps):
        middle = (low + high) / 2
        is_low = (weights * _normal_cdf((middle - means) / stds)).op("ReduceSum", last) < ndtr(z)
        low, high = is_low.where(middle, low), is_low.where(high, middle)
    return ((low + high) / 2).op("Squeeze", last)


def _normal_cdf(z: Value) -> Value:
    t = (z.op("Abs") * math.sqrt(1 / 8) + 1).op("Reciprocal")
    tail = t * (_TAIL[0] / 2)
    for coefficient in _TAIL[1:]:
        tail = (tail + coefficient / 2) * t
    tail = tail * (z * z * -0.5).op("Exp")
    return (z < 0).where(tail, tail * -1 + 1)

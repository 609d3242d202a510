"""Temperature scaling for an ensemble of single networks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from members.averaging import Predictive, mean_of
from members.prediction import Prediction
from members.resampling import log_mean
from members.selective import errors

BOUNDS = (math.log(0.05), math.log(50))


def fit_temperature(members: Sequence[Predictive], targets: Tensor) -> float:
    """The one temperature for every member that gives their average the lowest NLL.

    Rows without a mistake would drive it to 0. Then, by Platt's rule, each label is taken to be
    wrong with probability 1 / (rows + 2).
    """
    from scipy.optimize import minimize_scalar

    doubt = 1 / (len(targets) + 2) if is_flawless(mean_of(members), targets) else 0

    def nll(log_temperature: float) -> float:
        each = [one.tempered(math.exp(log_temperature)).log_prob(targets) for one in members]
        right = log_mean(torch.stack(each, dim=-1))
        if doubt:
            right = right.lerp(right.expm1().neg().clamp_min(1e-15).log(), doubt)
        return -float(right.mean())

    return math.exp(minimize_scalar(nll, bounds=BOUNDS, options={"xatol": 1e-4}).x)


def is_flawless(prediction: Predictive, targets: Tensor) -> bool:
    return isinstance(prediction, Prediction) and not errors(prediction, targets).any()

"""Temperature scaling (Guo et al., 2017), of one prediction or of several that are averaged."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from members.evaluation.calibration.targets import paired
from members.evaluation.resampling import log_mean
from members.likelihoods.averaging import Predictive, mean_of
from members.likelihoods.scores import PLAIN, WeightsAndGroups
from members.likelihoods.summaries import TEMPERATURE_BOUNDS

# The search stops just short of a bound, so a temperature within 1% of one counts as at it.
AT_BOUND = 0.01
# In nats, beyond the median row: an error of seven standard deviations.
MOST_INFLUENCE = 25.0


def fit_temperature(
    members: Sequence[Predictive], targets: Tensor, sample: WeightsAndGroups = PLAIN
) -> float:
    """Find the temperature, shared by all members, that minimises the NLL of their average.

    If no row is misclassified, that would be 0. The labels are then smoothed as in Platt (1999):
    each is taken to be wrong with probability 1 / (rows + 2).
    """
    from scipy.optimize import minimize_scalar

    pairs = [paired(one, targets) for one in members]
    members, targets = [one for one, _ in pairs], pairs[0][1]
    smoothing = 1 / (len(targets) + 2) if is_flawless(mean_of(members), targets) else 0

    def nll(log_temperature: float) -> float:
        each = [one.tempered(math.exp(log_temperature)).log_prob(targets) for one in members]
        right = log_mean(torch.stack(each, dim=-1))
        if smoothing:
            right = right.lerp(right.expm1().neg().clamp_min(1e-15).log(), smoothing)
        return -float(sample.mean(right if members[0].discrete else bounded(right)))

    found = minimize_scalar(nll, bounds=TEMPERATURE_BOUNDS, options={"xatol": 1e-4})
    # Spikes on repeated values fit only at 1, which the search can miss.
    return math.exp(found.x) if found.fun <= nll(0) else 1.0


def bounded(log_likelihoods: Tensor) -> Tensor:
    """Raise the lowest values of a regression, so that no single row decides a choice."""
    return log_likelihoods.maximum(log_likelihoods.median(-1, keepdim=True).values - MOST_INFLUENCE)


def bound_warning(temperature: float | None) -> str | None:
    """Return a warning if the temperature is at a bound of its range."""
    if temperature is None:
        return None
    for bound, end, fault in zip(
        TEMPERATURE_BOUNDS, ("lower", "upper"), ("little", "much"), strict=True
    ):
        if abs(math.log(temperature) - bound) < AT_BOUND:
            return (
                f"The temperature stopped at its {end} bound of {math.exp(bound):g}, so the "
                f"predictions still claim too {fault} certainty on the validation rows."
            )
    return None


def is_flawless(prediction: Predictive, targets: Tensor) -> bool:
    return prediction.discrete and not prediction.errors(targets).any()

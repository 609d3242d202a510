"""Fit a likelihood to a table's training targets, on a linear or a logarithmic scale."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from members.errors import InputError
from members.likelihoods import (
    Categorical,
    Gaussian,
    GaussianMixture,
    Likelihood,
    MultiLabel,
    SeveralTargets,
)
from members.likelihoods.log_mixture import LogMixture
from orchestrator.data.tables.outliers import FEW_CELLS, LONG_TAIL, are_outliers, coarse, spread_of
from orchestrator.data.tables.targets import Target

# A target without negative values is skewed if its deviation is this many times its usual size.
SKEWED = 2
# Above this share of the rows, even a few extreme targets may be a case that can be learned.
LONE_SHARE = 0.02


def likelihood_for(
    target: Target, classes: list[str], train: NDArray[Any], robust: bool
) -> Likelihood:
    """Fit the likelihood to the training targets. `robust` is `Rules.robust_targets`."""
    if isinstance(target, str):
        return Categorical(classes) if classes else _gaussian(target, train, robust)
    if classes:
        return MultiLabel(classes)
    columns = zip(target, train.T, strict=True)
    parts = [_gaussian(name, one[~np.isnan(one)], robust) for name, one in columns]
    return SeveralTargets(target, parts)


def _gaussian(name: str, train: NDArray[np.float64], robust: bool) -> Gaussian:
    """Standardise a target. If `robust`, outliers that are too few to learn do not set its scale.

    The loss then takes them to lie just beyond the other rows.
    """
    if not len(train):
        raise InputError(f"the target '{name}' is empty in every training row")
    limits, extreme = None, are_outliers(train)
    if robust and 0 < extreme.sum() <= min(FEW_CELLS, LONE_SHARE * len(train)):
        train = train[~extreme]
        limits = float(train.min() - train.std()), float(train.max() + train.std())
    with np.errstate(over="ignore", invalid="ignore"):
        centre, spread = float(train.mean()), float(train.std())
    if train.min() == train.max():
        raise InputError(f"the target '{name}' is {centre:g} in every training row")
    if not 0 < spread < np.inf:
        raise InputError(f"the target '{name}' is too large or too small to work with; rescale it")
    return Gaussian(centre, spread, limits=limits)


def on_its_scale(linear: GaussianMixture, train: NDArray[np.float64]) -> GaussianMixture:
    """Return a `LogMixture` for a skewed or long-tailed target, and else `linear`."""
    values = train[~np.isnan(train)]
    values = values.clip(*linear.limits) if linear.limits else values
    *_, median, width = spread_of(values)
    if linear.nonnegative and linear.spread > SKEWED * np.median(values[values > 0]):
        origin, scale = 0.0, float(np.quantile(values[values > 0], 0.05))
    elif linear.spread > LONG_TAIL * width:
        origin, scale = coarse(median, width), width
    else:
        return linear
    logs = np.arcsinh((values - origin) / (scale := float(f"{scale:.1g}")))
    return replace(
        LogMixture(**vars(linear)),
        origin=origin,
        scale=scale,
        log_centre=float(logs.mean()),
        log_spread=float(logs.std()),
    )

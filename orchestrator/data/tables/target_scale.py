"""Choose the scale on which a mixture models a table's target: linear or logarithmic."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from members.likelihoods import GaussianMixture
from members.likelihoods.log_mixture import LogMixture
from orchestrator.data.tables.outliers import LONG_TAIL, coarse, spread_of

# A target without negative values is skewed if its deviation is this many times its usual size.
SKEWED = 2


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

"""A mixture likelihood on a logarithmic scale, for a target that spans orders of magnitude."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from members.likelihoods.mixture_density import GaussianMixture
from members.likelihoods.regression_prediction import RegressionPrediction

# Beyond `WIDE`, a component's deviation on that scale grows only by this power. A very wide one,
# even of little weight, would decide the mean, which grows as exp(deviation² / 2). A hard limit
# would leave no gradient with which to narrow it again.
WIDE, POWER = 0.7, 0.3
# To predict, each component is split into three narrower ones, at the nodes of Gauss-Hermite
# quadrature. That keeps its first five moments. Each has this share of its deviation.
NARROW = 0.6
NODES, NODE_WEIGHTS = (-math.sqrt(3), 0.0, math.sqrt(3)), (1 / 6, 2 / 3, 1 / 6)


@dataclass(frozen=True)
class LogMixture(GaussianMixture):
    """A mixture of Gaussians for t = asinh((target − origin) / scale), which is logarithmic far
    from the origin. `log_centre` and `log_spread` standardise t.

    The prediction is again a mixture of Gaussians, in the target's own units, which has the same
    mean and variance for each narrow component.
    """

    origin: float = 0.0
    scale: float = 1.0
    log_centre: float = 0.0
    log_spread: float = 1.0

    def standardised(self, targets: Tensor) -> Tensor:
        return (((targets - self.origin) / self.scale).asinh() - self.log_centre) / self.log_spread

    def slack_unit(self, prediction: Any) -> Tensor:
        return self.log_spread * ((prediction.mean - self.origin).square() + self.scale**2).sqrt()

    def predict(self, outputs: Tensor) -> RegressionPrediction:
        means, stds, log_weights = (one[..., None] for one in self._parts(outputs.cpu().double()))
        nodes, shares = (torch.tensor(one, dtype=torch.float64) for one in (NODES, NODE_WEIGHTS))
        means = means + stds * math.sqrt(1 - NARROW**2) * nodes
        # The moments of sinh(t), by `exp` alone, since ONNX Runtime has no `sinh` in float64.
        up = (self.log_centre + self.log_spread * means).clamp(-100, 100).exp()
        growth = (NARROW * self.log_spread * stds).square().exp()
        means = self.origin + self.scale * (up - 1 / up) / 2 * growth.sqrt()
        variances = (growth - 1) * (growth * (up**2 + up**-2) / 2 + 1) / 2
        means = means.clamp_min(0) if self.nonnegative else means
        parts = (means - self.centre) / self.spread, self.scale * variances.sqrt() / self.spread
        return self._prediction(*(one.flatten(-2) for one in (*parts, log_weights + shares.log())))

    def _bounded(self, means: Tensor, stds: Tensor) -> tuple[Tensor, Tensor]:
        return means, stds * (1 + (stds * self.log_spread / WIDE).square()).pow((POWER - 1) / 2)

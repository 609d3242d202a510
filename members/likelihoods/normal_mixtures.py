"""The density, quantiles and CRPS of a mixture of normal distributions for each row."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.special import ndtri

# Rows are taken in blocks of this many components, to stay in the CPU cache.
_BLOCK = 2**16
# Newton's method can circle for ever, so rows that it has not solved by then are bisected.
_NEWTON_STEPS, _MOST_STEPS, _TOLERANCE = 20, 80, 1e-10
# The CRPS has a closed form with a term for each pair of components. For more, it is integrated.
_MOST_PAIRED, _NODES, _REACH = 24, 48, 5.5
# Beyond this many standard deviations, a tail's probability is too small for float64.
LARGEST_Z = 37.0


class NormalMixture(NamedTuple):
    """Each field is shaped (rows, components), in float64. A row's `weights` sum to one."""

    means: Tensor
    stds: Tensor
    weights: Tensor

    def log_prob(self, values: Tensor) -> Tensor:
        each = log_density(values[:, None], self.means, self.stds)
        return (each + self.weights.log()).logsumexp(dim=1)

    def cdf(self, values: Tensor) -> Tensor:
        tails = (self.means - values[:, None]).div_(self.stds).mul_(math.sqrt(0.5)).erfc_()
        return tails.mul_(self.weights).sum(dim=1) / 2

    def mirrored(self) -> "NormalMixture":
        return self._replace(means=-self.means)

    def z_scores(self, values: Tensor) -> Tensor:
        """Return how far into its nearer tail each value lies, in normal standard deviations."""
        tail = torch.minimum(self.cdf(values), self.mirrored().cdf(-values))
        return ndtri(tail).abs().clamp_max(LARGEST_Z)

    def at_z(self, z: float) -> Tensor:
        """Return the quantile at the level Φ(z), by Newton's method within a shrinking bracket."""
        if z > 0:  # Only the lower tail's probabilities are precise.
            return -self.mirrored().at_z(-z)
        low, high = (self.means + z * self.stds).aminmax(dim=1)
        found = (self.weights * (self.means + z * self.stds)).sum(dim=1)
        left, rows, guess = self, torch.arange(len(found), device=found.device), found.clone()
        for count in range(_MOST_STEPS):
            # Φ⁻¹(F(x)) is a straight line for one component, and nearly so for most mixtures.
            reached = ndtri(left.cdf(guess))
            low, high = guess.where(reached < z, low), high.where(reached < z, guess)
            is_open = ((reached - z).abs() > _TOLERANCE) & (low < high)
            if not is_open.any():
                break
            if not is_open.all():
                left = NormalMixture(*(field[is_open] for field in left))
                state = rows, guess, low, high, reached
                rows, guess, low, high, reached = (one[is_open] for one in state)
            standard = (guess[:, None] - left.means).div_(left.stds)
            density = standard.square_().mul_(-0.5).exp_().mul_(left.weights).div_(left.stds)
            step = guess - (reached - z) * (-0.5 * reached.square()).exp() / density.sum(dim=1)
            is_taken = (low < step) & (step < high) & (count < _NEWTON_STEPS)
            found[rows] = guess = step.where(is_taken, (low + high) / 2)
        return found

    def crps(self, values: Tensor) -> Tensor:
        """E|X − y| − E|X − Y| / 2, for independent draws X and Y (Gneiting and Raftery, 2007)."""
        miss = self.miss(values)
        if self.means.shape[1] > _MOST_PAIRED:
            return miss - self._half_spread()
        gaps = self.means[:, None] - self.means[..., None]
        distances = _mean_distance(gaps, self.stds[:, None].hypot(self.stds[..., None]))
        return miss - (self.weights[:, None] * self.weights[..., None] * distances).sum((1, 2)) / 2

    def miss(self, values: Tensor) -> Tensor:
        """E|X − y|."""
        return (self.weights * _mean_distance(values[:, None] - self.means, self.stds)).sum(dim=1)

    def _half_spread(self) -> Tensor:
        """E|X − Y| / 2 = ∫ F (1 − F), by the trapezoid rule, with fewer nodes in the tails."""
        centre = (self.weights * self.means).sum(dim=1)
        unit = self.miss(centre) / 2
        # Three digits are enough. So this uses float32, and a logistic curve that is within 0.00015
        # of Φ and quicker.
        rates = unit[:, None] / self.stds
        starts = ((centre[:, None] - self.means) / self.stds).float()
        rates, weights, total = rates.float(), self.weights.float(), torch.zeros_like(centre)
        linear = starts.new_tensor(1.5976)
        for node in np.linspace(-_REACH, _REACH, _NODES).tolist():
            z = starts.add(rates, alpha=math.sinh(node)).clamp_(-8, 8)
            below = linear.addcmul(z, z, value=0.07056).mul_(z).sigmoid_().mul_(weights).sum(dim=1)
            total += below * (1 - below) * math.cosh(node)
        return total * unit * 2 * _REACH / (_NODES - 1)


def in_blocks(rows: int, components: int, work: Callable[[slice], Tensor]) -> Tensor:
    size = max(_BLOCK // components, 1)
    return torch.cat([work(slice(at, at + size)) for at in range(0, max(rows, 1), size)])


def log_density(targets: Tensor, means: Tensor, stds: Tensor) -> Tensor:
    return -0.5 * ((targets - means) / stds).square() - stds.log() - 0.5 * math.log(2 * math.pi)


def _mean_distance(means: Tensor, stds: Tensor) -> Tensor:
    """E|X| for a normal X."""
    z = means / stds
    return means * (z * math.sqrt(0.5)).erf() + stds * math.sqrt(2 / math.pi) * (-z * z / 2).exp()

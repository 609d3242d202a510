"""Stochastic-gradient MCMC. With g the gradient of the mean loss plus weight decay, a step is

    v ← (1 − α) v − η g + √(2 η α T / N) ε;   θ ← θ + v

for friction α, temperature T and N labelled training targets. That is SGHMC (Chen et al., 2014,
eq. 15, with no estimate of the gradient's noise). At α = 1 and T = 1 it is SGLD (Welling and Teh,
2011, eq. 4), with a step size of 2 η / N.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from members.seeds import global_seed
from members.training.optimizers import Optimizer


@dataclass(frozen=True)
class Langevin:
    """A sampler's settings. `temperature` is T / N, and `noisy` picks the steps that add noise."""

    friction: float
    temperature: float
    noisy: Callable[[int], bool] | None = None


@dataclass
class SGMCMC(Optimizer):
    """The sampler as an optimiser, whose `state` is each weight's velocity.

    With a `seed`, noise depends on the step alone, so that data-parallel workers add the same.
    """

    name = "langevin"
    rule: Langevin
    weight_decay: float = 0.0
    seed: int | None = None

    @torch.no_grad()
    def step(self, lr: float, step: int) -> None:
        friction, temperature, seed = self.rule.friction, self.rule.temperature, self.seed
        noisy = temperature and (not self.rule.noisy or self.rule.noisy(step))
        device = next(iter(self.weights.values())).device
        with nullcontext() if seed is None else global_seed(seed, "noise", step, device=device):
            for name, weight in self.weights.items():
                if weight.grad is None:
                    continue
                velocity = (weight * self.weight_decay).add_(weight.grad).mul_(-lr)
                weight.grad = None
                if noisy:
                    noise = torch.randn(weight.shape, dtype=weight.dtype, device=weight.device)
                    velocity.add_(noise, alpha=math.sqrt(2 * lr * friction * temperature))
                if name in self.state:
                    velocity.add_(self.state[name], alpha=1 - friction)
                if friction < 1:
                    self.state[name] = velocity
                weight += velocity


def cycle_shares(log_likelihoods: Sequence[float], cycles: Sequence[int]) -> list[float]:
    """Return each sample's weight in the average, given its training log likelihood and its cycle.

    A cycle's weight is the harmonic mean of its n samples' likelihoods, n / Σᵢ p(D | θᵢ)⁻¹ (Zhang
    et al., 2020), and is divided equally among them.
    """
    logs, cycle_of = torch.tensor(log_likelihoods, dtype=torch.float64), torch.tensor(cycles)
    # The harmonic mean's factor of n cancels against dividing among n samples.
    each: Tensor = torch.stack([-(-logs[cycle_of == cycle]).logsumexp(0) for cycle in cycles])
    # Averages are taken in log space, so no weight may be zero.
    shares = each.softmax(0).clamp_min(1e-30).tolist()
    return [share / fmean(shares) for share in shares]

"""Stochastic-gradient MCMC. With g the gradient of the mean loss plus weight decay, a step is

    v ← (1 − α) v − η g + √(2 η α T / N) ε;   θ ← θ + v

for friction α, temperature T and N labelled training targets. That is SGHMC, and at α = 1 it is
SGLD.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import torch
from torch import Tensor

from members.files import Tensors


@dataclass(frozen=True)
class Langevin:
    """`heat` is T / N. `noisy` says, of a step's number, whether it gets noise."""

    friction: float
    heat: float
    noisy: Callable[[int], bool] | None = None


@dataclass
class SGMCMC:
    """`state` holds each weight's velocity by name. Noise comes from the global generator."""

    weights: Tensors
    rule: Langevin
    weight_decay: float = 0.0
    state: Tensors = field(default_factory=dict)

    @torch.no_grad()
    def step(self, lr: float, number: int) -> None:
        """Follow the gradients, and clear them."""
        friction, heat = self.rule.friction, self.rule.heat
        noisy = heat and (not self.rule.noisy or self.rule.noisy(number))
        for name, weight in self.weights.items():
            if weight.grad is None:
                continue
            move = (weight * self.weight_decay).add_(weight.grad).mul_(-lr)
            weight.grad = None
            if noisy:
                noise = torch.randn(weight.shape, dtype=weight.dtype, device=weight.device)
                move.add_(noise, alpha=math.sqrt(2 * lr * friction * heat))
            if name in self.state:
                move.add_(self.state[name], alpha=1 - friction)
            if friction < 1:
                self.state[name] = move
            weight += move

    def load(self, state: Tensors) -> None:
        self.state = {n: torch.empty_like(self.weights[n]).copy_(v) for n, v in state.items()}


def cycle_shares(log_likelihoods: Sequence[float], cycles: Sequence[int]) -> list[float]:
    """Each sample's weight, given its cycle and the log likelihood of all training rows under it.

    A cycle weighs as the harmonic mean of its samples' likelihoods, and they share that equally.
    """
    logs, cycle_of = torch.tensor(log_likelihoods, dtype=torch.float64), torch.tensor(cycles)
    # The harmonic mean's count cancels against the sharing.
    each: Tensor = torch.stack([-(-logs[cycle_of == cycle]).logsumexp(0) for cycle in cycles])
    # Averages are taken in log space, so no weight may be zero.
    shares = each.softmax(0).clamp_min(1e-30).tolist()
    return [share / fmean(shares) for share in shares]

"""Predictive distributions over a number: mixtures with one Gaussian for each draw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from members.ambient import without_autocast
from members.errors import InputError
from members.nn.inputs import as_targets

_HALVINGS = 40
# Quantiles are sought for this many components at once, which stay in the processor's cache.
_BLOCK = 2**16


@dataclass(frozen=True, eq=False)
class RegressionPrediction:
    """`means` and `stds` hold the draws last, and `weights` sums to one. All in the target's units.

    `total`, `aleatoric` and `epistemic` are variances.
    """

    means: Tensor
    stds: Tensor
    weights: Tensor

    @property
    def draws(self) -> int:
        return len(self.weights)

    @property
    def mean(self) -> Tensor:
        return self._over_draws(self.means)

    @property
    def std(self) -> Tensor:
        return self.total.sqrt()

    @property
    def total(self) -> Tensor:
        epistemic = self.epistemic
        return self.aleatoric if epistemic is None else self.aleatoric + epistemic

    @property
    def aleatoric(self) -> Tensor:
        """The mean of the draws' own variances."""
        return self._over_draws(self.stds.square())

    @property
    def epistemic(self) -> Tensor | None:
        """The variance of the draws' means. None when there is one draw."""
        if self.draws == 1:
            return None
        return self._over_draws((self.means - self.mean[..., None]).square())

    def _over_draws(self, values: Tensor) -> Tensor:
        with without_autocast():
            return values @ self.weights.to(values.dtype)

    @cached_property
    def lower(self) -> Tensor:
        """With `upper`, the mixture's central 95% interval."""
        return self.quantile(0.025)

    @cached_property
    def upper(self) -> Tensor:
        return self.quantile(0.975)

    def log_prob(self, targets: Any) -> Tensor:
        """The log density of each target, and NaN where the target is NaN."""
        targets = self._comparable(targets)
        if targets.shape != self.means.shape[:-1]:
            raise self._misshapen(targets)
        each = log_density(targets[..., None], self.means, self.stds)
        return (each + self.weights.log()).logsumexp(dim=-1)

    def cdf(self, targets: Any) -> Tensor:
        """The probability of a value up to each target. One number may stand for all targets."""
        targets, shape = self._comparable(targets), self.means.shape[:-1]
        pairs = zip(reversed(targets.shape), reversed(shape), strict=False)
        fits = all(ours == theirs or 1 in (ours, theirs) for ours, theirs in pairs)
        # A column of targets would broadcast to a table of every target under every row.
        if not fits or (targets.shape == (*shape, 1) and targets.numel() > 1):
            raise self._misshapen(targets)
        return self._over_draws(torch.special.ndtr((targets[..., None] - self.means) / self.stds))

    def _comparable(self, targets: Any) -> Tensor:
        targets = as_targets(targets, "targets").to(self.means.device)
        return targets if targets.is_floating_point() else targets.to(self.means.dtype)

    def _misshapen(self, targets: Tensor) -> InputError:
        return InputError(
            f"targets must be shaped {list(self.means.shape[:-1])}; got {list(targets.shape)}"
        )

    def quantile(self, level: float) -> Tensor:
        """By bisection, between the lowest and the highest of the draws' own quantiles."""
        if not 0 < level < 1:
            raise InputError(f"a quantile's level lies between 0 and 1; got {level}")
        z = torch.special.ndtri(self.means.new_tensor(level, dtype=torch.float64))
        rows, weights, found = max(_BLOCK // self.draws, 1), self.weights.double(), []
        blocks = (t.double().reshape(-1, self.draws).split(rows) for t in (self.means, self.stds))
        for means, stds in zip(*blocks, strict=True):
            low, high = (means + z * stds).aminmax(dim=-1)
            rates = (math.sqrt(2) * stds).reciprocal()
            for _ in range(_HALVINGS if self.draws > 1 else 0):
                middle = (low + high) / 2
                below = (means - middle[:, None]).mul_(rates).erfc_() @ weights < 2 * level
                low, high = middle.where(below, low), high.where(below, middle)
            found.append((low + high) / 2)
        return torch.cat(found).view(self.means.shape[:-1]).to(self.means.dtype)

    def tempered(self, temperature: float) -> Self:
        """Each draw, with its variance multiplied by the temperature."""
        return replace(self, stds=self.stds * math.sqrt(temperature))

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return type(self)(self.means[rows], self.stds[rows], self.weights)

    def to(self, dtype: torch.dtype) -> Self:
        return type(self)(self.means.to(dtype), self.stds.to(dtype), self.weights.to(dtype))

    def compact(self) -> Self:
        """As it is: float32 could not tell apart the values of a target such as a timestamp."""
        return self

    def is_sound(self) -> bool:
        return bool(self.means.isfinite().all() and self.stds.isfinite().all())

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        means, stds = torch.cat([p.means for p in parts]), torch.cat([p.stds for p in parts])
        return cls(means, stds, parts[0].weights)

    def added_to(self, total: Self | None, held: float, weight: float) -> Self:
        if total is None:
            return replace(self, weights=weight * self.weights)
        return type(self)(
            torch.cat([total.means, self.means], dim=-1),
            torch.cat([total.stds, self.stds], dim=-1),
            torch.cat([total.weights, weight * self.weights]),
        )

    def divided(self, weight: float) -> Self:
        return replace(self, weights=self.weights / weight)


def log_density(targets: Tensor, means: Tensor, stds: Tensor) -> Tensor:
    return -0.5 * ((targets - means) / stds).square() - stds.log() - 0.5 * math.log(2 * math.pi)

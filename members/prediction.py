"""Predictive distributions over classes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from members.errors import InputError


@dataclass(frozen=True, eq=False)
class Prediction:
    """Class probabilities averaged over `draws`, classes last. Uncertainties are in nats.

    `aleatoric` is the mean of the draws' own entropies.
    """

    log_mean: Tensor
    aleatoric: Tensor
    draws: int

    @property
    def mean(self) -> Tensor:
        return self.log_mean.exp()

    @property
    def total(self) -> Tensor:
        """The entropy of the mean."""
        return _entropy(self.log_mean)

    @property
    def epistemic(self) -> Tensor | None:
        """How far the draws disagree: total minus aleatoric. None when there is one draw."""
        return (self.total - self.aleatoric).clamp_min(0) if self.draws > 1 else None

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return type(self)(self.log_mean[rows], self.aleatoric[rows], self.draws)

    def to(self, dtype: torch.dtype) -> Self:
        return type(self)(self.log_mean.to(dtype), self.aleatoric.to(dtype), self.draws)

    def compact(self) -> Self:
        return self.to(torch.float32)

    def is_sound(self) -> bool:
        return not self.log_mean.isnan().any()

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """The same draws' predictions for several runs of rows."""
        return cls(
            torch.cat([part.log_mean for part in parts]),
            torch.cat([part.aleatoric for part in parts]),
            parts[0].draws,
        )

    def added_to(self, total: Self | None, weight: float) -> Self:
        """Probabilities are summed in log space."""
        log_sum, entropy = self.log_mean + math.log(weight), weight * self.aleatoric
        if total is None:
            return type(self)(log_sum, entropy, self.draws)
        # PyTorch's own rounds an element differently according to where in the tensor it lies.
        with np.errstate(invalid="ignore"):
            log_sum = torch.from_numpy(np.logaddexp(total.log_mean.numpy(), log_sum.numpy()))
        return type(self)(log_sum, total.aleatoric + entropy, total.draws + self.draws)

    def divided(self, weight: float) -> Self:
        return type(self)(self.log_mean - math.log(weight), self.aleatoric / weight, self.draws)


def from_logits(logits: Tensor) -> Prediction:
    """One draw's prediction, in float64 on the CPU."""
    if logits.ndim not in (2, 3) or logits.shape[-1] < 2:
        raise InputError(
            f"the model's output has shape {list(logits.shape)}; it must be (rows, classes) or "
            "(rows, positions, classes), with two or more classes"
        )
    log_probs = logits.cpu().double().log_softmax(dim=-1)
    return Prediction(log_probs, _entropy(log_probs), draws=1)


def _entropy(log_probs: Tensor) -> Tensor:
    return torch.special.entr(log_probs.exp()).sum(dim=-1)

"""Predictive distributions over classes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from members.errors import InputError
from members.nn.inputs import as_targets

# The label of a position that counts for nothing.
UNLABELLED = -100


@dataclass(frozen=True, eq=False)
class Prediction:
    """Class probabilities averaged over `draws`, classes last. Uncertainties are in nats.

    `aleatoric` is the mean of the draws' own entropies. `variance` is that of each class's
    probability over the draws, and None when there is one draw.
    """

    log_mean: Tensor
    aleatoric: Tensor
    draws: int
    variance: Tensor | None = None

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

    def log_prob(self, labels: Any) -> Tensor:
        """The log probability of each label, and NaN where the label is −100."""
        labels = as_targets(labels, "labels").to(self.log_mean.device, torch.float64)
        if labels.shape != self.log_mean.shape[:-1]:
            raise InputError(
                f"labels must be shaped {list(self.log_mean.shape[:-1])}; got {list(labels.shape)}"
            )
        labelled = labels != UNLABELLED
        indices = as_labels(labels.where(labelled, 0), classes=self.log_mean.shape[-1])
        return self.log_mean.gather(-1, indices[..., None])[..., 0].where(labelled, math.nan)

    def tempered(self, temperature: float) -> "Prediction":
        """A single draw, with its logits divided by the temperature."""
        assert self.draws == 1
        return from_logits(self.log_mean.double() / temperature)

    def of_top_class(self) -> Self:
        """Only that class's probability and variance, for its credible interval."""
        top = self.log_mean.argmax(dim=-1, keepdim=True)
        variance = None if self.variance is None else self.variance.gather(-1, top)
        return type(self)(self.log_mean.gather(-1, top), self.aleatoric, self.draws, variance)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return self._mapped(lambda tensor: tensor[rows])

    def to(self, dtype: torch.dtype) -> Self:
        return self._mapped(lambda tensor: tensor.to(dtype))

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> Self:
        variance = None if self.variance is None else change(self.variance)
        return type(self)(change(self.log_mean), change(self.aleatoric), self.draws, variance)

    def compact(self) -> Self:
        return self.to(torch.float32)

    def is_sound(self) -> bool:
        return not self.log_mean.isnan().any()

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """The same draws' predictions for several runs of rows."""
        variances = [part.variance for part in parts if part.variance is not None]
        return cls(
            torch.cat([part.log_mean for part in parts]),
            torch.cat([part.aleatoric for part in parts]),
            parts[0].draws,
            torch.cat(variances) if variances else None,
        )

    def added_to(self, total: Self | None, held: float, weight: float) -> Self:
        """`total` is a weighted sum, of weight `held`. Probabilities are summed in log space."""
        log_sum, entropy = self.log_mean + math.log(weight), weight * self.aleatoric
        squares = None if self.variance is None else weight * self.variance
        if total is None:
            return type(self)(log_sum, entropy, self.draws, squares)
        pooled = (total.mean / held).sub_(self.mean).square_().mul_(held * weight / (held + weight))
        for within in (total.variance, squares):
            pooled += 0 if within is None else within
        # PyTorch's own rounds an element differently according to where in the tensor it lies.
        with np.errstate(all="ignore"):
            log_sum = torch.from_numpy(np.logaddexp(total.log_mean.numpy(), log_sum.numpy()))
        return type(self)(log_sum, total.aleatoric + entropy, total.draws + self.draws, pooled)

    def divided(self, weight: float) -> Self:
        variance = None if self.variance is None else self.variance / weight
        log_mean = self.log_mean - math.log(weight)
        return type(self)(log_mean, self.aleatoric / weight, self.draws, variance)


def as_labels(values: Tensor, classes: int) -> Tensor:
    """Floats as int64 labels, once those that are missing have been set aside."""
    wrong = (values < 0) | (values >= classes) | (values != values.round())
    if wrong.any():
        raise InputError(
            f"labels must be whole numbers from 0 to {classes - 1}, or {UNLABELLED} where they "
            f"are missing; got {float(values[wrong][0]):g}"
        )
    return values.long()


def from_logits(logits: Tensor) -> Prediction:
    """One draw's prediction, in float64 on the CPU."""
    if logits.ndim < 2 or logits.shape[-1] < 2:
        raise InputError(
            f"the model's output has shape {list(logits.shape)}; it must be (rows, classes) or "
            "(rows, ..., classes), with two or more classes"
        )
    log_probs = logits.cpu().double().log_softmax(dim=-1)
    return Prediction(log_probs, _entropy(log_probs), draws=1)


def _entropy(log_probs: Tensor) -> Tensor:
    return torch.special.entr(log_probs.exp()).sum(dim=-1)

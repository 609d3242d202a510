"""Predictive distributions over classes, and their average."""

import math
from collections.abc import Callable, Sequence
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


def from_logits(logits: Tensor) -> Prediction:
    """One draw's prediction, in float64 on the CPU."""
    if logits.ndim not in (2, 3) or logits.shape[-1] < 2:
        raise InputError(
            f"the model's output has shape {list(logits.shape)}; it must be (rows, classes) or "
            "(rows, positions, classes), with two or more classes"
        )
    log_probs = logits.cpu().double().log_softmax(dim=-1)
    return Prediction(log_probs, _entropy(log_probs), draws=1)


def concatenate(parts: Sequence[Prediction]) -> Prediction:
    """The same draws' predictions for several runs of rows."""
    return Prediction(
        torch.cat([part.log_mean for part in parts]),
        torch.cat([part.aleatoric for part in parts]),
        parts[0].draws,
    )


class Average:
    """A weighted average of probabilities, summed in log space and in float64."""

    def __init__(self) -> None:
        self._log_sum = torch.tensor(-math.inf, dtype=torch.float64)
        self._entropy_sum = torch.tensor(0.0, dtype=torch.float64)
        self._weight = 0.0
        self._draws = 0

    def add(self, prediction: Prediction, weight: float = 1.0) -> None:
        prediction = prediction.to(torch.float64)
        # PyTorch's own rounds an element differently according to where in the tensor it lies.
        with np.errstate(invalid="ignore"):
            log_sum = np.logaddexp(
                self._log_sum.numpy(), prediction.log_mean.numpy() + math.log(weight)
            )
        self._log_sum = torch.from_numpy(log_sum)
        self._entropy_sum = self._entropy_sum + weight * prediction.aleatoric
        self._weight += weight
        self._draws += prediction.draws

    def result(self) -> Prediction:
        return Prediction(
            self._log_sum - math.log(self._weight), self._entropy_sum / self._weight, self._draws
        )


def halves(draws: range) -> tuple[range, range]:
    return draws[: len(draws) // 2], draws[len(draws) // 2 :]


def average_by_halves(draws: range, known: Callable[[range], Prediction | None]) -> Prediction:
    """The mean over `draws`, from the means of those halves of halves that `known` gives.

    The order of the sums is fixed, so work that is cut at halves gives the same bits as the whole.
    """
    if (prediction := known(draws)) is not None:
        return prediction
    average = Average()
    for half in halves(draws):
        average.add(average_by_halves(half, known), weight=len(half))
    return average.result()


def _entropy(log_probs: Tensor) -> Tensor:
    return torch.special.entr(log_probs.exp()).sum(dim=-1)

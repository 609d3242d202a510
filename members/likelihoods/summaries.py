"""A few numbers for each row, which stand in for a `Prediction` that is too large to keep.

A summary is made for known labels. It has the methods of a `Predictive` that scores and calibration
use, but not every class's probability.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.polynomial.chebyshev import chebpts2
from torch import Tensor
from torch.nn import functional

from members.errors import InputError
from members.likelihoods.bins import Bins, top_class_bins
from members.likelihoods.classification import MOST_RANKED, OfClasses
from members.likelihoods.interface import Calibrator, ConformalThreshold, Likelihood
from members.likelihoods.scores import PLAIN, WeightsAndGroups

# The logarithms of the lowest and the highest temperature that is fitted.
TEMPERATURE_BOUNDS = (math.log(0.05), math.log(50))
# A row's curve is kept at these log temperatures, which are Chebyshev points.
CURVE_POINTS = torch.from_numpy(np.interp(chebpts2(128), (-1, 1), TEMPERATURE_BOUNDS))
# The step in log temperature over which a curve's slope is measured.
STEP = 1e-5
# With no more classes than a curve has points, a summary would save little.
FEW_CLASSES = len(CURVE_POINTS)
# The most probabilities that a whole prediction has. The limit is higher for up to `MOST_RANKED`
# classes, whose ROC AUC a summary would lose.
MOST_VALUES, MOST_RANKED_VALUES = 2**24, 2**27
# The top class of an average whose parts disagree about it.
UNKNOWN = -1
SUMMARISED = (
    "The predictions are too large to keep, so only a summary of each row is kept. ROC AUC, "
    "average precision, the ECE of every class and the Beta distributions need every class's "
    "probability, and are left empty"
)


def needs_summaries(likelihood: Likelihood, targets: int) -> bool:
    """Whether predictions for that many targets are summarised. No machine's memory decides it."""
    classes = likelihood.outputs if likelihood.task == "classification" else 0
    most = MOST_RANKED_VALUES if classes <= MOST_RANKED else MOST_VALUES
    return classes > FEW_CLASSES and targets * classes > most


@dataclass(frozen=True, eq=False, kw_only=True)
class LabelSummary(OfClasses):
    """Each row's label and top class, the log probabilities of those two, and its uncertainties.

    With a `curve` it can be tempered. That is log Σ (p / p_top)^(1 / T) over all classes but the
    top one, at each log temperature in `CURVE_POINTS`.
    """

    variance: ClassVar[None] = None

    labels: Tensor
    top: Tensor
    log_label: Tensor
    log_top: Tensor
    total: Tensor
    aleatoric: Tensor
    draws: int
    curve: Tensor | None = None

    @property
    def target_shape(self) -> torch.Size:
        return self.labels.shape

    @property
    def top_class(self) -> Tensor:
        return self.top.long()

    @property
    def epistemic(self) -> Tensor | None:
        return (self.total - self.aleatoric).clamp_min(0) if self.draws > 1 else None

    def on_cpu(self) -> Self:
        return self._with_rows(Tensor.cpu)

    def is_sound(self) -> bool:
        return not self.log_label.isnan().any()

    def checked_targets(self, values: Tensor) -> Tensor:
        if not self.labels.equal(values.to(self.labels.dtype)):
            raise InputError(
                "the held-out labels differ from those that were predicted: the data must give "
                "the same labels each time that it is read"
            )
        return values.long()

    def log_prob(self, labels: Tensor) -> Tensor:
        self.checked_targets(labels)
        return self.log_label.double()

    def rejection_scores(self) -> Tensor:
        return -self.log_top.double()

    def tempered(self, temperature: float) -> "LabelSummary":
        """Interpolate the curve, which gives log probabilities to 0.0001 nats or better.

        The entropy follows from the slope of the top class's log probability in log T.
        """
        assert self.curve is not None
        weights = [_interpolating(math.log(temperature) + step) for step in (0, -STEP, STEP)]
        log_top, below, above = functional.logsigmoid(-torch.stack(weights) @ self.curve.double().T)
        total = ((below - above) / (2 * STEP) - log_top).clamp_min(0)
        return replace(
            self,
            log_label=log_top + (self.log_label.double() - self.log_top) / temperature,
            log_top=log_top,
            total=total,
            aleatoric=total * (self.aleatoric / self.total).nan_to_num(1).clamp(0, 1),
            curve=None,
        )

    def added_to(self, total: Self | None, held: float, weight: float) -> "LabelSummary":
        """The label's probability is exact. The top class is known only where all parts agree.

        The uncertainties of an average need every class, and are NaN.
        """
        own = self.divided(1 / weight)
        if total is None:
            return own
        agree, unknown = own.top == total.top, torch.full_like(own.total, math.nan)
        return LabelSummary(
            labels=own.labels,
            top=own.top.where(agree, UNKNOWN),
            log_label=own.log_label.logaddexp(total.log_label),
            log_top=own.log_top.logaddexp(total.log_top).where(agree, math.nan),
            total=unknown,
            aleatoric=unknown,
            draws=own.draws + total.draws,
        )

    def divided(self, weight: float) -> Self:
        shift = math.log(weight)
        return replace(self, log_label=self.log_label - shift, log_top=self.log_top - shift)


@dataclass(frozen=True, eq=False, kw_only=True)
class Summary(LabelSummary):
    """Adds each row's Brier score.

    If it was made with a conformal threshold, `covered` and `set_size` describe each row's set.
    """

    brier: Tensor
    covered: Tensor | None = None
    set_size: Tensor | None = None

    def squared_errors(self, labels: Tensor) -> Tensor:
        return self.brier

    def region_stats(self, threshold: ConformalThreshold, labels: Tensor) -> tuple[Tensor, Tensor]:
        assert self.covered is not None and self.set_size is not None
        return self.covered, self.set_size

    def reliability(self, labels: Tensor, weights: Tensor | None) -> Bins:
        return top_class_bins(self.log_top.double().exp(), self.top == labels, weights)

    def calibration_curves(
        self, labels: Tensor, levels: Tensor, sample: WeightsAndGroups = PLAIN
    ) -> dict[str, Any]:
        return {"bins": self.reliability(labels, sample.weights).as_lists()}

    def variation(self, labels: Tensor) -> float:
        """Return the most that the top probability moves, or 1 if the top class changes."""
        chances = self.log_top.exp()
        return float((chances - chances[0]).abs().where(self.top == self.top[0], 1).max())

    def examples(
        self, labels: Tensor, classes: Sequence[str], calibration: Calibrator
    ) -> Iterator[dict[str, Any]]:
        for at, (label, top) in enumerate(zip(labels.tolist(), self.top.tolist(), strict=True)):
            size = None if self.set_size is None else int(self.set_size[at])
            yield {
                "truth": classes[label],
                "label": classes[top],
                "probability": math.exp(self.log_top[at]),
                "interval": None,
                "recalibrated": None,
                "set_size": size,
                "set": size and [classes[top]],
            }


def _interpolating(log_temperature: float) -> Tensor:
    """Return each point's weight in the barycentric formula (Berrut and Trefethen, 2004)."""
    gaps = log_temperature - CURVE_POINTS
    if (is_at := gaps.abs() < 1e-12).any():
        return is_at.double()
    assert gaps[0] > -2 * STEP and gaps[-1] < 2 * STEP
    weights = 1 / gaps
    weights[1::2] *= -1
    weights[[0, -1]] /= 2
    return weights / weights.sum()

"""What validation rows teach about a model's predictions."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from members.averaging import Predictive
from members.calibration import beta, conformal
from members.errors import InputError
from members.prediction import Prediction
from members.regression import RegressionPrediction

# Betas are fitted and judged on evenly spaced rows, with at most this many probabilities in all.
MOST_BETAS = 2_000_000


@dataclass(frozen=True)
class Calibration:
    """`threshold` bounds the conformal score at `coverage`, and `maps` recalibrate the Betas.

    What too few rows could not give is None, and so is each answer that would rest on it.
    """

    coverage: float
    threshold: float | None
    maps: beta.Maps

    @classmethod
    def fit(cls, prediction: Predictive, targets: Tensor, coverage: float = 0.95) -> Self:
        """From a prediction for rows that were not trained on."""
        _check_level("coverage", coverage)
        targets = torch.as_tensor(targets).cpu()
        threshold = conformal.threshold(prediction, targets, coverage)
        return cls(coverage, threshold, beta.isotonic_maps(beta_levels(prediction, targets)))

    def conformal_set(self, prediction: Prediction) -> Tensor | None:
        """True for each class in a row's set."""
        _check_kind(prediction, Prediction, "conformal_set", "conformal_interval")
        if self.threshold is None:
            return None
        return conformal.classes_within(prediction, self.threshold)

    def conformal_interval(self, prediction: RegressionPrediction) -> tuple[Tensor, Tensor] | None:
        _check_kind(prediction, RegressionPrediction, "conformal_interval", "conformal_set")
        if self.threshold is None:
            return None
        return conformal.interval_within(prediction, self.threshold)

    def credible_interval(
        self, prediction: Prediction, level: float = 0.95, *, recalibrated: bool = False
    ) -> tuple[Tensor, Tensor] | None:
        """The ends for each class's probability. None for a single draw.

        As it is, the interval says where the draws lie. Recalibrated, it says where the observed
        frequency lies among cases with a like probability, and is NaN where those were too few.
        """
        _check_kind(prediction, Prediction, "credible_interval", "conformal_interval")
        _check_level("level", level)
        if prediction.variance is None:
            return None
        maps = self.maps if recalibrated else None
        return beta.credible_interval(beta.fit(prediction), level, maps)


def beta_levels(prediction: Predictive, targets: Tensor) -> dict[str, beta.Floats]:
    """By shape. None for regression, or for a single draw."""
    if not isinstance(prediction, Prediction) or prediction.variance is None or not len(targets):
        return {}
    rows = slice(None, None, -(-prediction.log_mean.numel() // MOST_BETAS))
    return beta.observed_levels(prediction[rows], targets[rows])


def _check_level(name: str, level: float) -> None:
    if not 0 < level < 1:
        raise InputError(f"{name} lies between 0 and 1; got {level}")


def _check_kind(prediction: object, kind: type, asked: str, other: str) -> None:
    if not isinstance(prediction, kind):
        raise InputError(
            f"{asked} takes a {kind.__name__}, not a {type(prediction).__name__}; see {other}"
        )

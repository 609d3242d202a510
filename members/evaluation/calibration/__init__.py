"""Calibration on validation rows: conformal regions, and credible intervals of probabilities."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from members.errors import InputError
from members.evaluation.calibration import beta, conformal, recalibration
from members.evaluation.calibration.targets import paired
from members.likelihoods import Predictive, Task
from members.likelihoods.classification import Prediction
from members.likelihoods.regression import RegressionPrediction

# Betas are fitted and scored on evenly spaced rows, with at most this many probabilities in all.
MOST_BETAS = 2_000_000


@dataclass(frozen=True)
class Calibration:
    """A calibration that was fitted on validation rows.

    `threshold` bounds the conformal score at `coverage`. `maps` recalibrate the Beta distributions,
    and `counts` are the fallback where they fail. A value that needs more rows is None, as is any
    result that depends on it. `counts` and `task` are None if an earlier version fitted it.
    """

    coverage: float
    threshold: float | None
    maps: beta.Maps
    counts: recalibration.Counts | None = None
    task: Task | None = None

    @classmethod
    def fit(cls, prediction: Predictive, targets: Any, coverage: float = 0.95) -> Self:
        """Fit to a prediction for rows that were not trained on.

        `targets` is a tensor, array, list or pandas object with one target for each prediction.
        Those that are NaN, or -100 among labels, are left out.
        """
        coverage = _checked_level("coverage", coverage)
        prediction, targets = paired(prediction, targets)
        if not prediction.is_sound():
            raise InputError("the prediction is not finite in some rows: leave those rows out")
        threshold = conformal.threshold(prediction, targets, coverage)
        maps = beta.isotonic_maps(beta_levels(prediction, targets))
        counts = recalibration.count(*_thinned(prediction, targets)) if any(maps.values()) else None
        return cls(coverage, threshold, maps, counts, prediction.task)

    def conformal_set(self, prediction: Prediction) -> Tensor | None:
        """Return a mask of the classes in each row's conformal set."""
        self._check_kind(prediction, Prediction, "conformal_set", "conformal_interval")
        return None if self.threshold is None else prediction.conformal_region(self.threshold)

    def conformal_interval(self, prediction: RegressionPrediction) -> tuple[Tensor, Tensor] | None:
        self._check_kind(prediction, RegressionPrediction, "conformal_interval", "conformal_set")
        return None if self.threshold is None else prediction.conformal_region(self.threshold)

    def credible_interval(
        self, prediction: Prediction, level: float = 0.95, *, recalibrated: bool = False
    ) -> tuple[Tensor, Tensor] | None:
        """Return the lower and upper bound of each class's probability. None for a single draw.

        By default the interval covers the draws' probabilities. Recalibrated, it covers the
        observed frequency among cases with a similar probability, and is NaN if there were too few.
        """
        self._check_kind(prediction, Prediction, "credible_interval", "conformal_interval")
        level = _checked_level("level", level)
        if prediction.variance is None:
            return None
        betas = beta.fit(prediction)
        if recalibrated:
            ends = recalibration.interval(betas, level, self.maps, self.counts)
        else:
            ends = betas.quantiles(beta.tails(level))
        return beta.unmirrored(betas, ends)

    def _check_kind(self, prediction: Predictive, kind: type, asked: str, other: str) -> None:
        if not isinstance(prediction, kind):
            raise InputError(
                f"{asked} takes a {kind.__name__}, not a {type(prediction).__name__}; see {other}"
            )
        if self.task not in (None, task := prediction.task):
            raise InputError(
                f"this calibration was fitted for {self.task}, and the prediction is for {task}: "
                "fit one on the same model's predictions"
            )


def beta_levels(prediction: Any, targets: Tensor) -> dict[str, beta.Floats]:
    """Return `beta.observed_levels`. It is empty unless there are classes and several draws."""
    if not has_betas(prediction) or prediction.variance is None or not len(targets):
        return {}
    return beta.observed_levels(*_thinned(prediction, targets))


def has_betas(prediction: Predictive) -> bool:
    return isinstance(prediction, Prediction)


def _thinned(prediction: Any, labels: Tensor) -> tuple[Prediction, Tensor]:
    rows = slice(None, None, -(-prediction.log_mean.numel() // MOST_BETAS))
    return prediction[rows], labels[rows]


def _checked_level(name: str, level: float) -> float:
    with suppress(TypeError, ValueError, RuntimeError):
        if 0 < level < 1:
            return float(level)
    raise InputError(f"{name} lies between 0 and 1; got {level!r}")

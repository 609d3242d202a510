"""Calibration on validation rows: conformal regions, and credible intervals of probabilities."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from members.errors import InputError
from members.evaluation.calibration import beta, conformal
from members.evaluation.calibration.targets import paired, rows_by_number
from members.likelihoods import Predictive, TaskKind
from members.likelihoods.classification import Prediction
from members.likelihoods.interface import ConformalThreshold
from members.likelihoods.multilabel import LabelPrediction
from members.likelihoods.regression_prediction import RegressionPrediction
from members.likelihoods.several_targets import TargetsPrediction
from members.nn.inputs import as_targets

# Betas are fitted and scored on evenly spaced rows, with at most this many probabilities in all.
MOST_BETAS = 2_000_000


@dataclass(frozen=True)
class Calibration:
    """A calibration that was fitted on validation rows.

    `threshold` bounds the conformal score at `coverage`. `maps` recalibrate the Beta distributions,
    and `counts` are the fallback where they fail. A value that needs more rows is None, as is any
    result that depends on it.

    In place of `threshold`, class-conditional sets use `by_class`, and several targets or labels
    each use their own entry of `by_target`.
    """

    coverage: float
    threshold: float | None
    maps: beta.Maps
    counts: beta.Counts | None = None
    task: TaskKind | None = None
    by_class: Sequence[float] | None = None
    by_target: Sequence[ConformalThreshold | None] | None = None
    # The `pool_rare` of `conformal.by_class`, for a later recalibration.
    pools_rare: bool = True

    @classmethod
    def fit(
        cls,
        prediction: Predictive,
        targets: Any,
        coverage: float = 0.95,
        *,
        class_conditional: bool = False,
    ) -> Self:
        """Fit to a prediction for rows that were not trained on.

        `targets` is a tensor, array, list or pandas object with one target for each prediction.
        Those that are NaN, or -100 among labels, are left out. With `class_conditional`, sets reach
        the coverage in every class, and always hold a class that has too few rows for that.
        """
        coverage = _checked_level("coverage", coverage)
        whole, given = prediction, targets
        prediction, targets = paired(prediction, targets)
        if class_conditional and not prediction.discrete:
            raise InputError("class_conditional goes with classes, and the prediction has none")
        if not prediction.is_sound():
            raise InputError("the prediction is not finite in some rows: leave those rows out")
        maps = beta.isotonic_maps(beta_levels(prediction, targets))
        counts = beta.counts_of(*_thinned(prediction, targets)) if any(maps.values()) else None
        return cls(coverage, None, maps, counts, prediction.task).with_scores(
            prediction.conformal_scores(targets),
            targets,
            prediction.mean.shape[-1] if class_conditional else 0,
            rows_by_target(whole, given),
        )

    def with_scores(
        self,
        scores: Tensor,
        targets: Tensor,
        classes: int = 0,
        parts: Sequence[Tensor] = (),
        pool_rare: bool = False,
    ) -> Self:
        """Take the thresholds from these conformal scores of the flat `targets`.

        If `classes` gives their number, each class gets a threshold of its own. `parts` lists the
        rows of each of several targets, which also get their own. `conformal.by_class` explains
        `pool_rare`.
        """

        def limit(rows: Tensor | slice) -> ConformalThreshold | None:
            overall = conformal.quantile(scores[rows], self.coverage)
            if overall is None or not classes:
                return overall
            return conformal.by_class(
                scores[rows], targets[rows], classes, self.coverage, pool_rare
            )

        fitted = replace(self, pools_rare=pool_rare or not classes)
        if parts:
            return replace(fitted, threshold=None, by_target=list(map(limit, parts)))
        overall = conformal.quantile(scores, self.coverage)
        return replace(fitted, threshold=overall).with_limit(limit(slice(None)))

    @property
    def limit(self) -> ConformalThreshold | None:
        """What bounds the conformal scores of a single target."""
        return self.by_class or self.threshold

    def of_target(self, at: int) -> Self:
        """Return the calibration of one of several targets or labels."""
        if self.by_target is None:
            return self
        return replace(self, by_target=None).with_limit(self.by_target[at])

    def with_limit(self, limit: ConformalThreshold | None) -> Self:
        if isinstance(limit, Sequence):
            return replace(self, by_class=limit)
        return replace(self, threshold=limit, by_class=None)

    def conformal_set(self, prediction: Prediction) -> Tensor | None:
        """Return a mask of the classes in each row's conformal set.

        For labels it is shaped (rows, labels, 2): whether each may be absent, and may be present.
        """
        self._check_kind(prediction, Prediction, "conformal_set", "conformal_interval")
        limit: Any = self.limit
        if self.by_target and any(one is not None for one in self.by_target):
            limit = [
                one if isinstance(one, Sequence) else [math.inf if one is None else one] * 2
                for one in self.by_target
            ]
        return None if limit is None else prediction.conformal_region(limit)

    def conformal_interval(self, prediction: RegressionPrediction) -> tuple[Tensor, Tensor] | None:
        """Return the lower and upper bounds. Among several targets, NaN stands for None."""
        self._check_kind(prediction, RegressionPrediction, "conformal_interval", "conformal_set")
        if not (self.by_target and isinstance(prediction, TargetsPrediction)):
            return None if self.threshold is None else prediction.conformal_region(self.threshold)
        bounds = torch.full((2, *prediction.target_shape), math.nan, dtype=prediction.means.dtype)
        for at in range(len(self.by_target)):
            if ends := self.of_target(at).conformal_interval(prediction.of_target(at)):
                bounds[..., at] = torch.stack(ends)
        return bounds[0], bounds[1]

    def held(self, prediction: Any, targets: Tensor) -> float | None:
        """Return the share of the given targets within their regions. An empty bound holds none."""
        if not prediction.discrete:
            if (ends := self.conformal_interval(prediction)) is None:
                return None
            inside = (ends[0] <= targets) & (targets <= ends[1])
            return float(inside[~targets.isnan()].double().mean())
        if (within := self.conformal_set(prediction)) is None:
            return None
        hits = within.gather(-1, targets.clamp_min(0)[..., None])[..., 0]
        return float(hits[targets != prediction.missing].double().mean())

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
            ends = beta.recalibrated_interval(betas, level, self.maps, self.counts)
        else:
            ends = betas.quantiles(beta.tails(level))
        lower, upper = beta.unmirrored(betas, ends)
        if prediction.slack is not None:
            is_known = prediction.slack.isfinite()[..., None]
            lower, upper = lower.where(is_known, math.nan), upper.where(is_known, math.nan)
        is_labels = isinstance(prediction, LabelPrediction)
        return (lower[..., 1], upper[..., 1]) if is_labels else (lower, upper)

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
    if not prediction.discrete or prediction.variance is None or not len(targets):
        return {}
    return beta.observed_levels(*_thinned(prediction, targets))


def rows_by_target(prediction: Predictive, targets: Any) -> list[Tensor]:
    """Find the labelled targets of each name, if the prediction has several."""
    if not isinstance(prediction, LabelPrediction | TargetsPrediction):
        return []
    values = as_targets(targets, "targets").cpu().double().reshape(prediction.target_shape)
    numbers = (~values.isnan() & (values != prediction.missing)).nonzero()[:, -1]
    return rows_by_number(numbers, values.shape[-1])


def _thinned(prediction: Any, labels: Tensor) -> tuple[Prediction, Tensor]:
    rows = slice(None, None, -(-prediction.log_mean.numel() // MOST_BETAS))
    return prediction[rows], labels[rows]


def _checked_level(name: str, level: float) -> float:
    with suppress(TypeError, ValueError, RuntimeError):
        if 0 < level < 1:
            return float(level)
    raise InputError(f"{name} lies between 0 and 1; got {level!r}")

"""Fit a predictor's calibration to fresh labelled rows: anew, or adaptively, batch by batch."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from members.deploy import drift
from members.deploy.abstention import RiskCurve
from members.deploy.bounds import FARTHEST, LEVEL, Bounds, Later, reach_of
from members.deploy.bundle import Bundle
from members.errors import InputError
from members.evaluation.calibration import Calibration, rows_by_target
from members.evaluation.calibration.adaptive import HALF_LIFE, Track
from members.evaluation.calibration.conformal import least_rows
from members.evaluation.calibration.cross_fitting import (
    ENOUGH_ROWS,
    RowScores,
    cross_fitted_temperature,
)
from members.evaluation.calibration.targets import paired
from members.evaluation.calibration.temperature import fit_temperature
from members.likelihoods import Predictive
from members.likelihoods.normal_mixtures import LARGEST_Z
from members.likelihoods.scores import PLAIN, WeightsAndGroups
from members.nn.inputs import as_targets

# A threshold from fewer fresh rows is so noisy that it may only widen the bounds.
ROWS_TO_NARROW = 200
# Fewer fresh rows may all be mistyped, so they extend the dates that get bounds only by a step.
ROWS_TO_LEAP = 20


class FreshRows(NamedTuple):
    """Rows that the predictor did not train on. `excess` is that of a table's `TrainingRange`."""

    prediction: Predictive
    targets: Tensor
    excess: Tensor | None = None


def refitted(
    bundle: Bundle, rows: FreshRows, inputs: drift.Measures, sample: WeightsAndGroups = PLAIN
) -> Bundle:
    """Replace the temperature, bounds, abstention and drift test. `inputs` are for that test."""
    before, likelihood = _calibration_of(bundle), bundle.likelihood
    whole, (flat, targets) = rows.prediction, paired(rows.prediction, rows.targets)
    if len(targets) < (least := least_rows(before.coverage)):
        raise InputError(f"calibrating needs {least:,} labelled rows; got {len(targets):,}")
    scores = RowScores.of(flat, targets)
    # A temperature for each member cannot be fitted on their average.
    if len(targets) >= ENOUGH_ROWS and (bundle.pooled or not bundle.temperature):
        numbers = torch.arange(len(targets)) if sample.groups is None else sample.groups
        items = numbers.unique_consecutive(return_counts=True)[1]
        if (tempered := cross_fitted_temperature([flat], targets, items, sample)).beats(
            scores, sample
        ):
            factor, scores = fit_temperature([flat], targets, sample), tempered
            whole = whole.tempered(factor)
            bundle = replace(bundle, temperature=factor * (bundle.temperature or 1), pooled=True)
    parts = rows_by_target(whole, rows.targets)
    classes = len(before.of_target(0).by_class or ())
    calibration = Calibration.fit(whole, rows.targets, before.coverage).with_scores(
        scores.conformal, targets, classes, parts, before.pools_rare
    )
    each = [] if whole.discrete else parts or [torch.arange(len(targets))]
    reach = [reach_of(scores.conformal[some]) for some in each]
    groups = (old := bundle.reference) and old.groups and old.groups * len(inputs) // old.rows
    names = [*bundle.input_format.drift_names, *drift.UNCERTAINTIES]
    reference = drift.Reference.fit(names, drift.measured(inputs, whole), groups or None)
    is_whole = _is_labelled(bundle, rows).all(dim=1)
    # Several numeric targets share no RMSE.
    has_risk = is_whole.any() and (whole.discrete or not parts)
    risks = RiskCurve.fit(whole[is_whole], rows.targets[is_whole], likelihood) if has_risk else None
    fresh = replace(bundle, calibration=calibration, reference=reference, risks=risks, tracks={})
    return replace(
        fresh,
        bounds=Bounds(reach, _later(bundle, rows, keeps_marks=False)),
        tracks=_tracks(fresh, scores.conformal, targets, parts),
    )


def widened(bundle: Bundle, rows: FreshRows, inputs: drift.Measures) -> Bundle:
    """Like `refitted`, for rows that may have trained: nothing becomes more confident."""
    reference, new = refitted(bundle, rows, inputs).reference, adapted(bundle, rows, narrows=False)
    if (risks := new.risks) and bundle.risks and bundle.risks.recent:
        risks = replace(risks, recent=list(map(max, risks.recent, bundle.risks.recent)))
    return replace(new, reference=reference, risks=risks, tracks=bundle.tracks)


def adapted(bundle: Bundle, rows: FreshRows, narrows: bool = True) -> Bundle:
    """Move the thresholds of the bounds or sets, and of abstention.

    A conformal threshold with too few fresh rows stays as it was.
    """
    before, bounds = _calibration_of(bundle), bundle.bounds or Bounds()
    flat, targets = paired(rows.prediction, rows.targets)
    if not len(targets):
        return bundle
    parts = rows_by_target(rows.prediction, rows.targets)
    tracks = _tracks(bundle, flat.conformal_scores(targets), targets, parts)

    def threshold(name: object, level: int, otherwise: Any) -> Any:
        found = tracks[str(name)].threshold(level)
        if found is None or (otherwise is None and not narrows):
            return otherwise
        if not narrows or sum(tracks[str(name)].counts) < ROWS_TO_NARROW:
            found = max(found, otherwise or 0)
        return found if flat.discrete or found < LARGEST_Z else None

    def limit(at: int) -> Any:
        own = before.of_target(at)
        if not own.by_class:
            return threshold(at, 0, own.threshold)
        overall, old = threshold(at, 0, 0.0), enumerate(own.by_class)
        return [threshold(f"{at}/{label}", 0, max(one, overall)) for label, one in old]

    numbers = range(len(parts) or 1)
    if parts:
        calibration = replace(before, by_target=list(map(limit, numbers)))
    else:
        calibration = replace(before, threshold=threshold(0, 0, before.threshold))
        calibration = calibration.with_limit(limit(0))
    if not flat.discrete:
        reach = bounds.reach or [None] * len(numbers)
        bounds = replace(bounds, reach=[threshold(at, 1, reach[at]) for at in numbers])
    risks, given = bundle.risks, as_targets(rows.targets, "targets").cpu().double()
    rows = rows._replace(targets=given.reshape(rows.prediction.target_shape))
    if all(threshold(at, level, 0.0) for at in numbers for level in (0, 1)):
        bounds = replace(bounds, later=_later(bundle, rows, keeps_marks=True))
    counts = _is_labelled(bundle, rows).all(dim=1)
    if rows.excess is not None:  # Rows outside training are always passed on, but later dates not.
        unmarked = Bounds(later=_later(bundle, rows, keeps_marks=False))
        counts &= ~unmarked.marks_and_slack(rows.excess)[0].any(dim=1)
    if risks and counts.any():
        risks = risks.updated(rows.prediction[counts], rows.targets[counts])
    return replace(bundle, calibration=calibration, bounds=bounds, risks=risks, tracks=tracks)


def _is_labelled(bundle: Bundle, rows: FreshRows) -> Tensor:
    """Mark the targets that are given, with a column for each."""
    return bundle.likelihood.labelled(rows.targets).reshape(len(rows.targets), -1)


def _calibration_of(bundle: Bundle) -> Calibration:
    return bundle.calibration or Calibration(LEVEL, None, {}, task=bundle.likelihood.task)


def _tracks(
    bundle: Bundle, scores: Tensor, targets: Tensor, parts: list[Tensor]
) -> dict[str, Track]:
    """Add the scores to each target's track, and to each class's if it has its own threshold."""
    calibration, groups = _calibration_of(bundle), {}
    for at, rows in enumerate(parts or [torch.arange(len(targets))]):
        groups[str(at)] = rows
        for label in range(len(calibration.of_target(at).by_class or ())):
            groups[f"{at}/{label}"] = rows[targets[rows] == label]
    empty, known = Track([calibration.coverage, LEVEL], [0.0, 0.0]), bundle.tracks or {}
    values = scores.double().numpy()
    return {
        name: known.get(name, empty).updated(values[rows.numpy()]) for name, rows in groups.items()
    }


def _later(bundle: Bundle, rows: FreshRows, keeps_marks: bool) -> dict[int, Later]:
    """Give bounds to a column's later values, such as dates, if most labelled rows have those.

    They reach `FARTHEST` beyond these rows. With `keeps_marks`, such rows count as outside
    training until abstention has followed `HALF_LIFE` of them, and again after a gap.
    """
    later = dict(bundle.bounds.later if bundle.bounds else {})
    if rows.excess is None or not bundle.training_range:
        return later
    excess = rows.excess[_is_labelled(bundle, rows).any(dim=1)]
    for at, column in enumerate(excess.double().T.numpy()):
        ahead = column[(column > 0) & (column < np.inf)]
        if 2 * len(ahead) <= len(column) or not bundle.training_range.is_ordered[at]:
            continue
        count, marks, reached = len(ahead), keeps_marks, FARTHEST
        if (old := later.get(at)) and old.slack == old.growth == 0:
            reached = old.horizon
            if np.median(ahead) <= reached:
                count, marks = count + old.rows, marks and old.drifts
        last = np.quantile(ahead, 0.9, method="lower")  # The very last may be a typing error.
        last = last if len(ahead) >= ROWS_TO_LEAP else min(last, reached)
        horizon = max(float(f"{last + FARTHEST:.3g}"), reached)
        coverage = _calibration_of(bundle).coverage
        later[at] = Later(count, coverage, marks and count < HALF_LIFE, horizon, 0.0)
    return later

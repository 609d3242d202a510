"""Fit a predictor's calibration to fresh labelled rows: anew, or adaptively, batch by batch."""

from collections.abc import Sequence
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
from members.likelihoods.classification import MAX_SCORE
from members.likelihoods.normal_mixtures import LARGEST_Z
from members.likelihoods.scores import PLAIN, WeightsAndGroups
from members.nn.inputs import as_targets

# Fewer fresh rows may all be mistyped, so they extend the dates that get bounds only by a step.
ROWS_TO_LEAP = 20
IN_DOUBT = (
    "it cannot be ruled out that the model trained on these rows. If it did not, add --all-new, or "
    "all_new=True in Python"
)
_NO_BOUNDS = f"the predictor has no bounds to fall back on, and {IN_DOUBT}"
_LIMITS = "threshold", "by_class", "by_target"


class FreshRows(NamedTuple):
    """Labelled rows and their prediction. `excess` is that of a table's `TrainingRange`."""

    prediction: Predictive
    targets: Tensor
    excess: Tensor | None = None


def has_target(bundle: Bundle, rows: FreshRows) -> Tensor:
    return _is_labelled(bundle, rows).any(dim=1)


def refitted(
    bundle: Bundle,
    rows: FreshRows,
    inputs: drift.Measures,
    sample: WeightsAndGroups = PLAIN,
    least_factor: float = 0,
) -> Bundle:
    """Replace the temperature, bounds, abstention and drift test. `inputs` are for that test.

    The temperature stays if it would be multiplied by less than `least_factor`.
    """
    before, likelihood = _calibration_of(bundle), bundle.likelihood
    whole, (flat, targets) = rows.prediction, paired(rows.prediction, rows.targets)
    if len(targets) < (least := least_rows(before.coverage)):
        raise InputError(f"calibrating needs {least:,} labelled rows; got {len(targets):,}")
    scores = RowScores.of(flat, targets)
    # A temperature for each member cannot be fitted on their average.
    can_temper = len(targets) >= ENOUGH_ROWS and (bundle.pooled or not bundle.temperature)
    if can_temper and least_factor < np.inf:
        numbers = torch.arange(len(targets)) if sample.groups is None else sample.groups
        items = numbers.unique_consecutive(return_counts=True)[1]
        tempered = cross_fitted_temperature([flat], targets, items, sample)
        factor = fit_temperature([flat], targets, sample)
        if factor >= least_factor and tempered.beats(scores, sample):
            whole, scores = whole.tempered(factor), tempered
            bundle = replace(bundle, temperature=factor * (bundle.temperature or 1), pooled=True)
    parts = rows_by_target(whole, rows.targets)
    classes = max(len(before.of_target(at).by_class or ()) for at in range(len(parts) or 1))
    calibration = Calibration.fit(whole, rows.targets, before.coverage).with_scores(
        scores.conformal, targets, classes, parts, before.pools_rare
    )
    each = [] if whole.discrete else parts or [torch.arange(len(targets))]
    reach = [_uncapped(reach_of(scores.conformal[some])) for some in each]
    if not whole.discrete:
        by_target = calibration.by_target and list(map(_uncapped, calibration.by_target))
        calibration = replace(
            calibration, threshold=_uncapped(calibration.threshold), by_target=by_target
        )
    groups = (old := bundle.reference) and old.groups and old.groups * len(inputs) // old.rows
    names = [*bundle.input_format.drift_names, *drift.UNCERTAINTIES]
    reference = drift.Reference.fit(names, drift.measured(inputs, whole), groups or None)
    is_whole = _is_labelled(bundle, rows).all(dim=1)
    # Several numeric targets share no RMSE.
    has_risk = is_whole.any() and (whole.discrete or not parts)
    risks = RiskCurve.fit(whole[is_whole], rows.targets[is_whole], likelihood) if has_risk else None
    bounds = Bounds(reach, _later(bundle, rows, keeps_marks=False))
    return replace(
        bundle, calibration=calibration, bounds=bounds, reference=reference, risks=risks, tracks={}
    )


def widened(bundle: Bundle, rows: FreshRows, inputs: drift.Measures) -> Bundle:
    """Refit on rows that may have trained, and keep the more cautious of each old and new value.

    Thresholds are compared at the old temperature, which may rise only if all of them do. A target
    or class with too few rows keeps its own.
    """
    new, old = refitted(bundle, rows, inputs, least_factor=np.inf), _calibration_of(bundle)
    if old.held(rows.prediction, rows.targets) is None:
        raise InputError(_NO_BOUNDS)
    found, bounds = vars(_calibration_of(new)), new.bounds or Bounds()
    limits = {name: _larger(vars(old)[name], found[name]) for name in _LIMITS}
    reach: Any = _larger(bundle.bounds.reach, bounds.reach) if bundle.bounds else bounds.reach
    for at, count in enumerate(_is_labelled(bundle, rows).sum(dim=0).tolist()):
        if old.by_target and count < least_rows(old.coverage):
            limits["by_target"][at] = old.by_target[at]
            if bundle.bounds and bundle.bounds.reach:
                reach[at] = bundle.bounds.reach[at]
    if reach == bounds.reach and limits.items() <= found.items():
        new = refitted(bundle, rows, inputs, least_factor=1)
    else:
        bounds = replace(bounds, reach=reach if bundle.bounds else ())
        new = replace(new, calibration=replace(old, **limits), bounds=bounds)
    return replace(new, risks=new.risks and new.risks.at_least(bundle.risks))


def adapted(bundle: Bundle, rows: FreshRows, all_new: bool = False) -> Bundle:
    """Move the thresholds of the bounds or sets, and of abstention.

    `all_new` is the user's word that the model trained on none of the rows.
    """
    before, bounds = _calibration_of(bundle), bundle.bounds or Bounds()
    flat, targets = paired(rows.prediction, rows.targets)
    if not len(targets):
        return bundle
    parts = rows_by_target(rows.prediction, rows.targets)
    tracks = _tracks(bundle, flat.conformal_scores(targets), targets, parts, all_new)
    risks, given = bundle.risks, as_targets(rows.targets, "targets").cpu()
    rows = rows._replace(targets=given.reshape(rows.prediction.target_shape))
    if all(one.floors and one.floors[0] is None for one in tracks.values()):
        raise InputError(_NO_BOUNDS)

    def threshold(name: object, level: int, present: Any) -> Any:
        found = tracks[str(name)].next_threshold(level, present)
        return found if flat.discrete or found == present else _uncapped(found)

    def limit(at: int) -> Any:
        own = before.of_target(at)
        if not own.by_class:
            return threshold(at, 0, own.threshold)
        overall, old = tracks[str(at)].threshold(0) or 0, enumerate(own.by_class)
        return [threshold(f"{at}/{label}", 0, max(one, overall)) for label, one in old]

    numbers = range(len(parts) or 1)
    if parts:
        calibration = replace(before, by_target=list(map(limit, numbers)))
    else:
        calibration = replace(before, threshold=threshold(0, 0, before.threshold))
        calibration = calibration.with_limit(limit(0))
    if not flat.discrete:
        reach = bounds.reach or [None] * len(numbers)
        reach = [threshold(at, 1, reach[at]) for at in numbers]
        bounds = replace(bounds, reach=reach if bounds.reach or any(reach) else ())
    own = (tracks[str(at)].threshold(level) for at in numbers for level in (0, 1))
    if all(own if flat.discrete else map(_uncapped, own)):
        bounds = replace(bounds, later=_later(bundle, rows, keeps_marks=True))
    counts = _is_labelled(bundle, rows).all(dim=1)
    if rows.excess is not None:  # Rows outside training are always passed on, but later dates not.
        unmarked = Bounds(later=_later(bundle, rows, keeps_marks=False))
        counts &= ~unmarked.marks_and_slack(rows.excess)[0].any(dim=1)
    if risks and counts.any():
        risks = risks.updated(rows.prediction[counts], rows.targets[counts])
    return replace(bundle, calibration=calibration, bounds=bounds, risks=risks, tracks=tracks)


def _uncapped(threshold: Any) -> float | None:
    """A regression's scores are capped, so a threshold at the cap would miss too many rows."""
    return None if threshold is None or threshold >= LARGEST_Z else threshold


def _larger(old: Any, new: Any) -> Any:
    """Compare thresholds, or lists of them. None gives no bound at all, and so is the largest."""
    if old is None or new is None:
        return None
    if new == MAX_SCORE:  # The class had too few rows to tell.
        return old
    return list(map(_larger, old, new)) if isinstance(old, Sequence) else max(old, new)


def _is_labelled(bundle: Bundle, rows: FreshRows) -> Tensor:
    """Mark the targets that are given, with a column for each."""
    return bundle.likelihood.labelled(rows.targets).reshape(len(rows.targets), -1)


def _calibration_of(bundle: Bundle) -> Calibration:
    return bundle.calibration or Calibration(LEVEL, None, {}, task=bundle.likelihood.task)


def _tracks(
    bundle: Bundle, scores: Tensor, targets: Tensor, parts: list[Tensor], all_new: bool
) -> dict[str, Track]:
    """Add the scores to each target's track, and to each class's if it has its own threshold."""
    calibration, reach = _calibration_of(bundle), bundle.bounds and bundle.bounds.reach
    groups: dict[str, tuple[Tensor, list[float | None]]] = {}
    for at, rows in enumerate(parts or [torch.arange(len(targets))]):
        own = calibration.of_target(at)
        groups[str(at)] = rows, [own.threshold, reach[at] if reach else None]
        for label, threshold in enumerate(own.by_class or ()):
            groups[f"{at}/{label}"] = rows[targets[rows] == label], [threshold, None]
    empty, tracks = Track([calibration.coverage, LEVEL], [0.0, 0.0]), dict(bundle.tracks or {})
    for name, (rows, present) in groups.items():
        track = tracks.get(name, empty)
        track = track.trusting() if all_new else track.doubting(present)
        tracks[name] = track.updated(scores[rows].double().numpy())
    return tracks


def _later(bundle: Bundle, rows: FreshRows, keeps_marks: bool) -> dict[int, Later]:
    """Give bounds to a column's later values, such as dates, if most labelled rows have those.

    They reach `FARTHEST` beyond these rows. With `keeps_marks`, such rows count as outside
    training until abstention has followed `HALF_LIFE` of them, and again after a gap.
    """
    later = dict(bundle.bounds.later if bundle.bounds else {})
    if rows.excess is None or not bundle.training_range:
        return later
    excess = rows.excess[has_target(bundle, rows)]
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

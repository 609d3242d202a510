"""Read from a backtest whether bounds hold for dates after the training rows'."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from members import Calibration
from members.deploy.bounds import Later
from members.evaluation.calibration import conformal
from members.likelihoods import Predictive
from members.likelihoods.scores import Z_95
from orchestrator.data import Dataset

# The latest rows have drifted if chance would give so low a coverage this seldom. A backtest trains
# on fewer rows than the predictor, which alone costs about this much coverage.
CHANCE, HANDICAP = 0.01, 0.015
# After a larger shortfall, the next change may be of any size, so bounds are left empty.
LARGE_SHORTFALL = 0.15
# Without drift, bounds are kept for at most as long again as training spans.
STEADY_HORIZON = 1.0
# A trend counts if, over the time that training spans, it moves an end of an interval by this many
# deviations, or a class's log odds by this much. A shift of 0.4 deviations leaves 93% of 95%.
LEAST_TREND = 0.4
# A trend is taken to keep its pace only until it has moved them by this much.
MOST_TREND = 1.0
# Rows that are close in time may err alike, so a slope must show across this many blocks of time.
BLOCKS = 40


class TargetRows(NamedTuple):
    """One target's predictions, in its own units. `rows` are their places in the test split."""

    prediction: Any
    truth: Tensor
    slack_unit: Tensor
    rows: Tensor
    groups: Tensor | None


class Trend(NamedTuple):
    """How far bounds must move in each width of the time range: in deviations, and as slack."""

    size: float = 0.0
    growth: float = 0.0


def by_target(data: Dataset, prediction: Predictive) -> Iterator[TargetRows]:
    """Take apart a prediction of the test split."""
    likelihood, targets = data.likelihood, data.targets("test", 1)
    positions = data.positions("test")
    for at, cells in enumerate(data.rows_by_target("test") or [torch.arange(len(targets))]):
        part, truth = likelihood.in_own_units(at, prediction[cells], targets[cells])
        nats = torch.ones(len(truth), dtype=torch.float64)
        unit = nats if part.discrete else likelihood.of_target(at).slack_unit(part)
        rows = cells if positions is None else positions[cells, 0]
        yield TargetRows(part, truth, unit, rows, data.sample("test")[cells].groups)


def later_dates(
    targets: list[TargetRows],
    latest: int,
    calibration: Calibration,
    held_out: int,
    horizon: float,
    trend: Trend,
) -> Later | None:
    """Test the bounds on the first `latest` rows, which are later than those that were trained on.

    Of several targets, the one that fares worst decides. Return None if none can be scored.
    `horizon` is how far ahead those rows reach. `calibration` was fitted on `held_out` rows.
    """
    found = []
    for at, one in enumerate(targets):
        if (limit := calibration.of_target(at).limit) is not None and (one.rows < latest).any():
            slacks = one.prediction.slack_needed(limit, one.truth) / one.slack_unit
            slacks = slacks[one.rows < latest]
            chance = CHANCE / len(targets)
            found.append(_judged(slacks, calibration.coverage, held_out, chance, horizon, trend))
    return max(found, key=_harm, default=None)


def trend_of(targets: list[TargetRows], latest: int, calendar: Tensor) -> Trend:
    """Return the steepest trend among the targets, which is 0 if none counts.

    A slow trend hardly shows in the `latest` rows, but does in all of training's. Every row was
    predicted as if it had the same time, so a trend is a slope of the errors against the true time.
    `calendar` has that time, and then the features that must not pass for it, such as the season.
    """
    found, chance = [Trend()], CHANCE / len(targets)
    for one in (one for one in targets if len(one.rows) > calendar.shape[1] + 2):
        features, predicted = calendar[one.rows], one.prediction
        if predicted.discrete:
            shares = predicted.mean
            errors = torch.nn.functional.one_hot(one.truth.long(), shares.shape[1]) - shares
            # This is one step of Newton's method for each class's log odds.
            errors = errors / (shares * (1 - shares)).mean(dim=0).clamp_min(1 / len(shares))
            trend, unit = _slopes(errors, features, one.groups, chance).abs().max(), 1.0
        else:
            errors = torch.special.ndtri(predicted.cdf(one.truth).clamp(1e-6, 1 - 1e-6))[:, None]
            shift = _slopes(errors, features, one.groups, chance / 2)
            sizes = _unexplained(errors, features).abs()
            # Rows that were trained on have smaller errors, which is no trend.
            features = torch.column_stack([features, one.rows < latest])
            widening = _slopes(sizes / sizes.mean(), features, one.groups, chance / 2)
            trend = shift.abs() + Z_95 * widening.clamp_min(0)
            lower, upper = predicted.conformal_region(Z_95)
            reach = torch.maximum(upper - predicted.mean, predicted.mean - lower)
            unit = float((reach / one.slack_unit).median()) / Z_95
        found += [Trend(float(trend), float(trend) * unit)] if trend >= LEAST_TREND else []
    return Trend(*map(max, zip(*found, strict=True)))


def _slopes(values: Tensor, features: Tensor, groups: Tensor | None, chance: float) -> Tensor:
    """Regress each column of `values` on the features, and return its slope in the first.

    It is 0 unless noise would give so steep a slope, in any column, less often than `chance`.
    """
    times = _unexplained(features[:, :1], features[:, 1:])
    weights = times / times.square().mean().clamp_min(1e-12)
    slopes, noise = (weights * values).mean(dim=0), weights * _unexplained(values, features)
    time = features[:, 0].contiguous()
    blocks = torch.searchsorted(time.sort().values, time) * BLOCKS // len(time)
    for clusters in (blocks, torch.arange(len(time)) if groups is None else groups):
        # This is the cluster-robust error, with Satterthwaite's degrees of freedom.
        found, numbers = clusters.unique(return_inverse=True)
        sums = noise.new_zeros(len(found), noise.shape[1]).index_add(0, numbers, noise)
        error = sums.norm(dim=0) / len(time)
        error *= math.sqrt(len(found) / max(len(found) - features.shape[1] - 1, 1))
        shares = numbers.bincount(weights[:, 0].square())
        freedom = max(float(shares.sum() ** 2 / shares.square().sum().clamp_min(1e-12)) - 1, 1)
        from scipy.special import stdtrit

        slopes = slopes.where(slopes.abs() > error * -stdtrit(freedom, chance / 2 / len(error)), 0)
    return slopes


def _unexplained(values: Tensor, features: Tensor) -> Tensor:
    """Return the residuals of least squares with an intercept."""
    design = torch.column_stack([features, features.new_ones(len(features))])
    return values - design @ (torch.linalg.pinv(design) @ values.double())


def _judged(
    slacks: Tensor, level: float, held_out: int, chance: float, horizon: float, trend: Trend
) -> Later:
    """Decide whether one target's latest rows have drifted, and how far to widen later bounds.

    `slacks` has the least slack at which each row's bounds would have held. The test allows for the
    luck of the conformal threshold, whose coverage has a Beta distribution (Vovk, 2012).
    """
    from scipy.stats import betabinom  # It takes a third of a second.

    rows, held, usual = len(slacks), int((slacks == 0).sum()), level * (1 - HANDICAP)
    coverage, shape = held / rows, ((held_out + 1) * usual, (held_out + 1) * (1 - usual))
    drifts = bool(betabinom.cdf(held, rows, *shape) <= chance)
    if not drifts and not trend.size:
        return Later(rows, coverage, False, max(horizon, STEADY_HORIZON), 0.0)
    if not drifts:
        horizon = max(horizon, min(STEADY_HORIZON, MOST_TREND / trend.size))
    slack = conformal.quantile(slacks, level) if coverage >= level - LARGE_SHORTFALL else None
    return Later(rows, coverage, drifts, horizon, slack, trend.growth)


def _harm(one: Later) -> tuple[float, ...]:
    return one.drifts, math.inf if one.slack is None else one.slack, -one.horizon, -one.coverage

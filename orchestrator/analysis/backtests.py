"""Read from a backtest whether bounds hold for dates after the training rows'."""

import math

import torch
from torch import Tensor

from members import Calibration, RegressionPrediction
from members.deploy.bounds import Later
from members.evaluation.calibration import conformal
from members.likelihoods import Predictive, SeveralTargets
from orchestrator.data import Dataset

# The latest rows have drifted if chance would give so low a coverage this seldom. A backtest trains
# on fewer rows than the predictor, which alone costs about this much coverage.
CHANCE, HANDICAP = 0.01, 0.015
# After a larger shortfall, the next change may be of any size, so bounds are left empty.
LARGE_SHORTFALL = 0.15
# Without drift, bounds are kept for at most as long again as training spans.
STEADY_HORIZON = 1.0
# Errors that lean one way show a trend. Bounds are kept only until it may lean by this many
# deviations on average, but for at least twice as long as they were seen to hold.
MOST_LEAN = 0.4


def later_dates(
    tested: Dataset, prediction: Predictive, calibration: Calibration, held_out: int, horizon: float
) -> Later | None:
    """`prediction` is for the test split, whose rows are later than the ones that were trained on.

    They speak for `horizon`, as in `Later`. Of several targets, the one that fares worst decides.
    `calibration` was fitted on `held_out` rows. Return None if they cannot be scored.
    """
    likelihood, targets, found = tested.likelihood, tested.targets("test", 1), []
    by_target = tested.rows_by_target("test") or [torch.arange(len(targets))]
    for at, rows in enumerate(by_target):
        if (limit := calibration.of_target(at).limit) is not None and len(rows):
            part, truth = likelihood.in_own_units(at, prediction[rows], targets[rows])
            own = likelihood.parts[at] if isinstance(likelihood, SeveralTargets) else likelihood
            slacks = part.slack_needed(limit, truth) / own.slack_unit(part)
            one = _judged(slacks, calibration.coverage, held_out, len(by_target), horizon)
            if isinstance(part, RegressionPrediction):
                steady = horizon * max(MOST_LEAN / _lean(part.cdf(truth)), 2)
                one = one._replace(horizon=min(one.horizon, steady))
            found.append(one)
    return max(found, key=_harm, default=None)


def _judged(slacks: Tensor, level: float, held_out: int, tests: int, horizon: float) -> Later:
    """`slacks` has the least slack at which each row's bounds would have held.

    A conformal threshold's own coverage has a Beta distribution (Vovk, 2012).
    """
    from scipy.stats import betabinom  # It takes a third of a second.

    rows, held, usual = len(slacks), int((slacks == 0).sum()), level * (1 - HANDICAP)
    coverage, shape = held / rows, ((held_out + 1) * usual, (held_out + 1) * (1 - usual))
    if betabinom.cdf(held, rows, *shape) > CHANCE / tests:
        return Later(rows, coverage, False, max(STEADY_HORIZON, horizon), 0.0)
    slack = conformal.quantile(slacks, level) if coverage >= level - LARGE_SHORTFALL else None
    return Later(rows, coverage, True, horizon, slack)


def _lean(levels: Tensor) -> float:
    """Return the size of the mean error in deviations, plus its standard error.

    `levels` has each target's place in its predicted distribution, from 0 to 1.
    """
    errors = torch.special.ndtri(levels.clamp(0.001, 0.999))
    return abs(float(errors.mean())) + 1 / math.sqrt(len(errors))


def _harm(one: Later) -> tuple[float, ...]:
    return one.drifts, math.inf if one.slack is None else one.slack, -one.horizon, -one.coverage

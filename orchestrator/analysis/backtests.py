"""Read from a backtest whether bounds hold for dates after the training rows'."""

import math

import torch
from scipy.special import bdtr

from members import Calibration
from members.deploy.bounds import Later
from members.evaluation.calibration import conformal
from members.likelihoods import Predictive, SeveralTargets
from orchestrator.data import Dataset

# The latest rows have drifted if coverage is this far below its level, and chance would do that
# this seldom.
SHORTFALL, CHANCE = 0.03, 0.01
# After a larger shortfall, the next change may be of any size, so bounds are left empty.
LARGE_SHORTFALL = 0.15
# Without drift, bounds are kept for as long again as training spans.
STEADY_HORIZON = 1.0


def later_dates(
    tested: Dataset, prediction: Predictive, calibration: Calibration, horizon: float
) -> Later | None:
    """`prediction` is for the test split, whose rows are later than the ones that were trained on.

    `horizon` is as in `Later`, if they have drifted. Return None if they cannot be scored.
    """
    likelihood, needed = tested.likelihood, []
    targets = tested.targets("test", 1)
    for at, rows in enumerate(tested.rows_by_target("test") or [torch.arange(len(targets))]):
        if (limit := calibration.of_target(at).limit) is not None and len(rows):
            part, truth = likelihood.in_own_units(at, prediction[rows], targets[rows])
            own = likelihood.parts[at] if isinstance(likelihood, SeveralTargets) else likelihood
            needed.append(part.slack_needed(limit, truth) / own.slack_unit(part))
    if not needed:
        return None
    slacks, level, count = torch.cat(needed), calibration.coverage, tested.rows("test")
    coverage = float((slacks == 0).double().mean())
    if coverage >= level - SHORTFALL or bdtr(math.floor(coverage * count), count, level) > CHANCE:
        return Later(count, coverage, False, STEADY_HORIZON, 0.0)
    slack = conformal.quantile(slacks, level) if coverage >= level - LARGE_SHORTFALL else None
    return Later(count, coverage, True, horizon, slack)

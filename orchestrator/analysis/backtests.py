"""Read from a backtest whether bounds hold for dates after the training rows'."""

import math

import numpy as np
import torch
from scipy.special import bdtr

from members import Calibration
from members.deploy.bounds import Later
from members.evaluation.calibration import conformal
from members.likelihoods import Predictive, SeveralTargets
from orchestrator.data import Dataset
from orchestrator.data.tables.loading import TableData
from orchestrator.planning.refits import Refit, time_feature

# The latest rows have drifted if coverage is this far below its level, and chance would do that
# this seldom.
SHORTFALL, CHANCE = 0.03, 0.01
# After a larger shortfall, the next change may be of any size, so bounds are left empty.
LARGE_SHORTFALL = 0.15
# Without drift, bounds are kept for as long again as training spans.
STEADY_HORIZON = 1.0


def later_dates(
    refit: Refit, data: Dataset, prediction: Predictive, calibration: Calibration
) -> Later | None:
    """`prediction` is for the refit's latest rows. Return None if they cannot be scored."""
    assert isinstance(data, TableData) and refit.column is not None
    tested, likelihood, needed = refit.data_from(data), data.likelihood, []
    targets = tested.targets("test", 1)
    for at, rows in enumerate(tested.rows_by_target("test") or [torch.arange(len(targets))]):
        if (limit := calibration.of_target(at).limit) is not None and len(rows):
            part, truth = likelihood.in_own_units(at, prediction[rows], targets[rows])
            own = likelihood.parts[at] if isinstance(likelihood, SeveralTargets) else likelihood
            needed.append(part.slack_needed(limit, truth) / own.slack_unit(part))
    if not needed:
        return None
    slacks, level, rows = torch.cat(needed), calibration.coverage, len(refit.held)
    coverage = float((slacks == 0).double().mean())
    if coverage >= level - SHORTFALL or bdtr(math.floor(coverage * rows), rows, level) > CHANCE:
        return Later(rows, coverage, False, STEADY_HORIZON, 0.0)
    times = time_feature(data, refit.column)
    horizon = float((times.max() - times[refit.trained].max()) / np.ptp(times))
    slack = conformal.quantile(slacks, level) if coverage >= level - LARGE_SHORTFALL else None
    return Later(rows, coverage, True, horizon, slack)

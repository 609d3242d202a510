"""Compare the stored trials with the search space, which may have changed since they ran."""

import math
from typing import Any

from orchestrator.settings.tuning import Range
from orchestrator.store.searches import TrialRecord
from orchestrator.tuning.space import Slice, Space


def trials_of(space: Space, stored: list[TrialRecord]) -> list[TrialRecord]:
    """Return the space's trials in running order, with a new record for each untried one."""
    if (rates := space.rates()) is None:
        assert isinstance(space.lr, Range)
        return [record for record in stored if space.lr.min <= record.lr <= space.lr.max]
    by_rate = {record.lr: record for record in stored}
    return [by_rate.get(lr, TrialRecord(lr)) for lr in rates]


def scores_of(record: TrialRecord) -> dict[Slice, dict[str, Any]]:
    """Return the metrics of each slice that was scored. They are empty if its draws diverged."""
    return {Slice(**row["slice"]): row["metrics"] for row in record.scores}


def is_due(space: Space, record: TrialRecord) -> bool:
    """Whether the trial has work left."""
    if record.status == "finished":
        return not scores_of(record).keys() >= set(space.slices)
    return record.status == "unfinished" or (record.status == "stopped" and not space.rungs)


def rates_left(space: Space, trials: list[TrialRecord]) -> int:
    unproposed = max(space.budget - len(trials), 0) if space.rates() is None else 0
    return unproposed + sum(is_due(space, record) for record in trials)


def trial_loss(space: Space, record: TrialRecord) -> float:
    """Return the loss for Optuna to minimise: that of the best slice within `tune.max_cost`."""
    scores = scores_of(record)
    sign = -1 if space.tune.metric == "accuracy" else 1
    eligible = [one for one in space.slices if scores.get(one) and space.affordable(one.branchout)]
    return min((sign * space.objective(scores[one]) for one in eligible), default=math.inf)

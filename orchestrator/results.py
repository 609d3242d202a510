"""The table of scores: each method at each ensemble size under each shift."""

from collections.abc import Iterator, Sequence

import pandas as pd
from torch import Tensor

from members.averaging import Average, Predictive
from members.likelihoods import Task
from members.metrics import METRICS, Score
from orchestrator.data import Dataset
from orchestrator.plan import Condition, Plan
from orchestrator.store.runs import RunFolder

COLUMNS = ["method", "members", "samples", "shift", "severity", "metric", "value", "low", "high"]


def tabulate(plan: Plan, data: Dataset, folder: RunFolder, members: list[int]) -> pd.DataFrame:
    """The ensemble of size m is the first m of `members`. Predictions are read one at a time."""
    targets, task = data.targets("test", plan.experiment.evaluate.batch_size), data.likelihood.task
    rows = []
    for method in plan.experiment.ensemble.methods:
        average = Average()
        for size, member in enumerate(members, 1):
            average.add(folder.read_prediction(method, member))
            found = scores(average.result(), targets, task, plan.conditions)
            rows += [
                (method, size, plan.draws(method), *condition, metric, *score)
                for condition, metric, score in found
            ]
    return pd.DataFrame(rows, columns=COLUMNS)


def scores(
    prediction: Predictive, targets: Tensor, task: Task, conditions: Sequence[Condition]
) -> Iterator[tuple[Condition, str, Score]]:
    """Every metric, for a prediction whose rows are the conditions' laid end to end."""
    for index, condition in enumerate(conditions):
        part = prediction[index * len(targets) : (index + 1) * len(targets)]
        for name, metric in METRICS[task].items():
            yield condition, name, metric(part, targets)

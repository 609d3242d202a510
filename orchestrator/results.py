"""The table of scores: each method at each ensemble size under each shift."""

from collections.abc import Iterator, Sequence

import pandas as pd
import torch
from torch import Tensor

from members import Prediction
from members.metrics import METRICS, Score
from members.prediction import Average
from orchestrator.data import Dataset
from orchestrator.plan import Condition, Plan
from orchestrator.store.runs import RunFolder

COLUMNS = ["method", "members", "samples", "shift", "severity", "metric", "value", "low", "high"]


def tabulate(plan: Plan, data: Dataset, folder: RunFolder, members: list[int]) -> pd.DataFrame:
    """The ensemble of size m is the first m of `members`. Predictions are read one at a time."""
    labels = torch.from_numpy(data.splits["test"].labels)
    rows = []
    for method in plan.experiment.ensemble.methods:
        average = Average()
        for size, member in enumerate(members, 1):
            average.add(folder.read_prediction(method, member))
            rows += [
                (method, size, plan.draws(method), *condition, metric, *score)
                for condition, metric, score in scores(average.result(), labels, plan.conditions)
            ]
    return pd.DataFrame(rows, columns=COLUMNS)


def scores(
    prediction: Prediction, labels: Tensor, conditions: Sequence[Condition]
) -> Iterator[tuple[Condition, str, Score]]:
    """Every metric, for a prediction whose rows are the conditions' laid end to end."""
    for index, condition in enumerate(conditions):
        part = prediction[index * len(labels) : (index + 1) * len(labels)]
        for name, metric in METRICS.items():
            yield condition, name, metric(part, labels)

"""Each likelihood's metrics, wrapped to accept any targets and leave out the missing ones."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from members.evaluation.calibration.targets import paired
from members.evaluation.selective import risks
from members.likelihoods import LIKELIHOODS, Predictive
from members.likelihoods.scores import Score


def _on_labelled(metric: Callable[..., Score]) -> Callable[..., Score]:
    """Give the metric one row for each labelled target. Without any, it is not applicable."""

    def score(prediction: Predictive, targets: Any, *args: Any, **options: Any) -> Score:
        prediction, targets = paired(prediction, targets)
        return metric(prediction, targets, *args, **options) if len(targets) else Score(None)

    return score


def _aurc(prediction: Predictive, targets: Tensor) -> Score:
    """Return the area under the risk-coverage curve (Geifman et al., 2019)."""
    return Score(float(risks(prediction, targets).mean()))


METRICS = {
    task: {name: _on_labelled(f) for name, f in {**likelihood.metrics, "aurc": _aurc}.items()}
    for task, likelihood in LIKELIHOODS.items()
}
SCORES = {task: likelihood.main_metrics for task, likelihood in LIKELIHOODS.items()}


def nll(prediction: Predictive, targets: Any) -> Score:
    return METRICS[prediction.task]["nll"](prediction, targets)

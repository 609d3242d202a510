"""Score a prediction: by its likelihood's metrics, its conformal regions, and its rejected rows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from members.evaluation.calibration import Calibration
from members.evaluation.calibration.targets import paired
from members.likelihoods import LIKELIHOODS, Predictive
from members.likelihoods.scores import PLAIN, Score, WeightsAndGroups, mean_score, share_score


class LabelledRows(NamedTuple):
    """A prediction with one row for each of `targets`, and those rows' weights and groups."""

    prediction: Any
    targets: Tensor
    sample: WeightsAndGroups = PLAIN

    def subset(self, rows: Tensor) -> "LabelledRows":
        return LabelledRows(self.prediction[rows], self.targets[rows], self.sample[rows])

    def score(self, metric: str) -> Score:
        return METRICS[self.prediction.task][metric](self.prediction, self.targets, self.sample)

    def region_scores(
        self, calibration: Calibration, by_target: Sequence[Tensor] = ()
    ) -> dict[str, Score]:
        """Return the coverage and size of conformal regions. As in the guarantee, rows count alike.

        `by_target` has the rows of each of several targets. Those without a threshold are left out.
        """
        count = len(self.targets)
        hits, sizes = torch.zeros(count, dtype=torch.bool), torch.zeros(count).double()
        known = torch.zeros_like(hits)
        for at, rows in enumerate(by_target or [torch.arange(count)]):
            if (limit := calibration.of_target(at).limit) is not None and len(rows):
                prediction = self.prediction if len(rows) == count else self.prediction[rows]
                inside, size = prediction.region_stats(limit, self.targets[rows])
                hits[rows], sizes[rows], known[rows] = inside.flatten(), size.double(), True
        coverage, size, sample = Score(None), Score(None), self.sample.unweighted()[known]
        if known.any():
            coverage, size = share_score(hits[known], sample), mean_score(sizes[known], sample)
        return {"conformal_coverage": coverage, self.prediction.region_metric: size}


def risk_curve(
    prediction: Predictive, targets: Tensor, sample: WeightsAndGroups = PLAIN
) -> tuple[Tensor, WeightsAndGroups]:
    """Return the error of the 1, 2, 3, ... most certain rows, and `sample` in that order.

    This is the risk-coverage curve of selective prediction (Geifman and El-Yaniv, 2017).
    """
    order = prediction.rejection_scores().flatten().argsort(stable=True)
    errors, sample = prediction.errors(targets).flatten()[order], sample[order]
    weights = torch.ones_like(errors) if sample.weights is None else sample.weights
    means = (weights * errors).cumsum(0) / weights.cumsum(0)
    return LIKELIHOODS[prediction.task].from_mean(means), sample


def auroc(clean: Tensor, shifted: Tensor) -> float:
    """Return the probability that a shifted input is more uncertain than a clean one.

    This is the AUROC of Hendrycks and Gimpel (2017). Ties count half.
    """
    ordered = clean.sort().values
    below, not_above = (torch.searchsorted(ordered, shifted, right=side) for side in (False, True))
    return float((below + not_above).double().mean()) / (2 * len(clean))


def fpr95(clean: Tensor, shifted: Tensor) -> float:
    """Return the false positive rate when 95% of clean inputs are accepted (Liang et al., 2018)."""
    threshold = clean.kthvalue(-(-95 * len(clean) // 100)).values
    return float((shifted <= threshold).double().mean())


def _aurc(prediction: Predictive, targets: Tensor, sample: WeightsAndGroups) -> Score:
    """Return the area under the risk-coverage curve (Geifman et al., 2019)."""
    risks, ordered = risk_curve(prediction, targets, sample)
    return Score(float(ordered.mean(risks)))


def _on_labelled(metric: Callable[..., Score]) -> Callable[..., Score]:
    """Let a metric take any targets, and leave out the missing ones. `sample` is of the others."""

    def score(prediction: Predictive, targets: Any, sample: WeightsAndGroups = PLAIN) -> Score:
        prediction, targets = paired(prediction, targets)
        return metric(prediction, targets, sample) if len(targets) else Score(None)

    return score


METRICS = {
    task: {name: _on_labelled(f) for name, f in {**likelihood.metrics, "aurc": _aurc}.items()}
    for task, likelihood in LIKELIHOODS.items()
}
SCORES = {task: likelihood.main_metrics for task, likelihood in LIKELIHOODS.items()}


def nll(prediction: Predictive, targets: Any, sample: WeightsAndGroups = PLAIN) -> Score:
    return METRICS[prediction.task]["nll"](prediction, targets, sample)

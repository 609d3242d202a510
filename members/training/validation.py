"""Quick scores of the current weights, computed during training."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from members.inference.summarising import summary_of_outputs
from members.likelihoods import Likelihood
from members.likelihoods.summaries import needs_summaries
from members.nn.models import Batch, evaluating
from members.training.trainer import Trainer


class ValidationScores(NamedTuple):
    """A count of targets, and the sums of their scores. An error is a miss, or a squared error."""

    targets: int
    log_likelihood: float
    errors: float

    def scores(self, likelihood: Likelihood) -> dict[str, float]:
        if not self.targets:
            return {}
        point = likelihood.from_mean(likelihood.point_sum(self.errors, self.targets) / self.targets)
        return {"nll": -self.log_likelihood / self.targets, likelihood.main_metrics[1]: point}


def validation_scores(
    trainer: Trainer, rows: Iterable[Batch], likelihood: Likelihood, weights: Tensor | None = None
) -> list[ValidationScores]:
    """Score each of the trainer's members on `rows`. Each labelled target may have a weight."""
    count, sums = 0, torch.zeros((), dtype=torch.float64)
    weights = None if weights is None else weights / weights.mean()
    with evaluating(trainer.model):
        for inputs, targets in rows:
            outputs, labelled = trainer.outputs(inputs), likelihood.labelled(targets)
            keep = labelled.expand(len(outputs), *labelled.shape)
            truth = likelihood.labelled_targets(targets).cpu().expand(len(outputs), -1)
            if needs_summaries(likelihood, truth.numel()):
                prediction: Any = summary_of_outputs(outputs, keep, truth.flatten())
            else:
                prediction = likelihood.predict_labelled([(outputs, keep)])
            sums_of = (prediction.log_prob, prediction.errors)
            each = torch.stack([one(truth.flatten()).view(truth.shape) for one in sums_of], dim=1)
            if weights is not None:
                each = each * weights[count : count + truth.shape[1]]
            count, sums = count + truth.shape[1], sums + each.sum(dim=-1)
    return [ValidationScores(count, *own) for own in sums.tolist()]

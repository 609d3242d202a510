"""What a network's outputs say about a target: its training loss, and one draw's prediction.

Outputs have one more dimension than targets, the last. So a row may have one target, or one for
each token or node; those marked `UNLABELLED`, or NaN in regression, count for nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional

from members.errors import InputError
from members.likelihoods.classification import UNLABELLED, Prediction, from_logits
from members.likelihoods.regression import RegressionPrediction, log_density

Task = Literal["classification", "regression"]

# Keeps the likelihood bounded where a network fits its training rows exactly.
LEAST_STD = 1e-4


@dataclass(frozen=True)
class Categorical:
    """A logit for each class."""

    task: ClassVar[Task] = "classification"
    classes: Sequence[str] = ()

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def labelled(self, targets: Tensor) -> Tensor:
        return targets != UNLABELLED

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        mean = functional.cross_entropy(outputs.flatten(end_dim=-2), targets.flatten())
        return mean.where(self.labelled(targets).any(), 0)

    def predict(self, outputs: Tensor) -> Prediction:
        return from_logits(outputs)

    def describe(self) -> dict[str, Any]:
        return {"task": self.task, "classes": list(self.classes)}


@dataclass(frozen=True)
class Gaussian:
    """A mean, and a number whose softplus is the noise, for `(target − centre) / spread`."""

    task: ClassVar[Task] = "regression"
    classes: ClassVar[Sequence[str]] = ()
    outputs: ClassVar[int] = 2
    centre: float = 0.0
    spread: float = 1.0

    def labelled(self, targets: Tensor) -> Tensor:
        return ~targets.isnan()

    def loss(self, outputs: Tensor, targets: Tensor, beta: float = 0.0) -> Tensor:
        """The mean NLL. Its gradient weighs each target by its predicted variance to the `beta`.

        That is β-NLL (Seitzer et al., 2022). Without it a network takes what is hard to fit for
        noise, and stops learning it. The weights average 1, so the prior keeps its strength.
        """
        means, stds = _parts(outputs.to(torch.promote_types(outputs.dtype, torch.float32)))
        if targets.shape != means.shape:
            raise InputError(
                f"outputs shaped {list(outputs.shape)} need targets shaped {list(means.shape)}; "
                f"got {list(targets.shape)}"
            )
        labelled = self.labelled(targets)
        scaled = ((targets - self.centre) / self.spread).where(labelled, 0).to(means.dtype)
        each, count = log_density(scaled, means, stds).where(labelled, 0), labelled.sum()
        if beta:
            weights = stds.detach().pow(2 * beta).where(labelled, 0)
            weights = weights * count / weights.sum().where(count > 0, 1)
            each = each.detach() + weights * (each - each.detach())
        return -each.sum() / count.clamp_min(1)

    def predict(self, outputs: Tensor) -> RegressionPrediction:
        """In float64 on the CPU."""
        means, stds = (part[..., None] for part in _parts(outputs.cpu().double()))
        one = means.new_ones(1)
        return RegressionPrediction(self.centre + self.spread * means, self.spread * stds, one)

    def describe(self) -> dict[str, Any]:
        return {"task": self.task, "classes": [], "centre": self.centre, "spread": self.spread}


Likelihood = Categorical | Gaussian


def likelihood_of(description: dict[str, Any]) -> Likelihood:
    """The inverse of `describe`."""
    if description["task"] == Gaussian.task:
        return Gaussian(description["centre"], description["spread"])
    return Categorical(description["classes"])


def gaussian_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """The mean negative log likelihood that `Mixture.predict(task="regression")` expects."""
    return Gaussian().loss(outputs, targets)


def _parts(outputs: Tensor) -> tuple[Tensor, Tensor]:
    if outputs.ndim < 2 or outputs.shape[-1] != 2:
        raise InputError(
            f"the model's output has shape {list(outputs.shape)}; regression needs two numbers "
            "last, a mean and a noise"
        )
    means, noise = outputs.unbind(-1)
    return means, functional.softplus(noise) + LEAST_STD

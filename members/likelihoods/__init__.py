"""Likelihoods: how a network's outputs give a training loss and a predictive distribution.

To add one, implement the two protocols of `interface` in a new module, and add it to `Task` there
and to `LIKELIHOODS` here. The report also needs a template named after its task.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from members.likelihoods.classification import UNLABELLED, Categorical
from members.likelihoods.interface import Likelihood, Predictive, Task
from members.likelihoods.mixture_density import GaussianMixture
from members.likelihoods.multilabel import MultiLabel
from members.likelihoods.regression import Gaussian
from members.likelihoods.several_targets import SeveralTargets, single_target

__all__ = [
    "UNLABELLED",
    "Categorical",
    "Gaussian",
    "GaussianMixture",
    "Likelihood",
    "MultiLabel",
    "Predictive",
    "SeveralTargets",
    "Task",
]

LIKELIHOODS: dict[Task, type[Likelihood]] = {
    "classification": Categorical,
    "regression": Gaussian,
    "multilabel": MultiLabel,
}


def likelihood_of(description: Mapping[str, Any]) -> Likelihood:
    """Rebuild a likelihood from what its `describe` returned."""
    if "parts" in description:
        return SeveralTargets.from_description(description)
    if description["task"] == "regression":
        return single_target(description)
    return LIKELIHOODS[description["task"]].from_description(description)


def gaussian_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """The mean negative log likelihood that `Mixture.predict(task="regression")` expects."""
    return Gaussian().loss(outputs, targets)

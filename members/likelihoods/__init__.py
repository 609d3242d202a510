"""Likelihoods: how a network's outputs give a training loss and a predictive distribution.

To add one, implement the protocols `Likelihood` and `Predictive` in a new module. Then add it to
`TaskKind` and `LIKELIHOODS`. The report also needs a template named after its task.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, cast

from torch import Tensor

from members.likelihoods.classification import UNLABELLED, Categorical
from members.likelihoods.distilled import Distilled
from members.likelihoods.interface import Likelihood, Predictive, TaskKind
from members.likelihoods.log_mixture import LogMixture
from members.likelihoods.mixture_density import GaussianMixture
from members.likelihoods.multilabel import MultiLabel
from members.likelihoods.regression import Gaussian
from members.likelihoods.several_targets import SeveralTargets

__all__ = [
    "UNLABELLED",
    "Categorical",
    "Gaussian",
    "GaussianMixture",
    "Likelihood",
    "MultiLabel",
    "Predictive",
    "SeveralTargets",
    "TaskKind",
]

LIKELIHOODS: dict[TaskKind, type[Likelihood]] = {
    "classification": Categorical,
    "regression": Gaussian,
    "multilabel": MultiLabel,
}


def likelihood_of(description: Mapping[str, Any]) -> Likelihood:
    """Rebuild a likelihood from what its `describe` returned."""
    if description.get("distilled"):
        return cast(Likelihood, Distilled(likelihood_of({**description, "distilled": False})))
    if "parts" in description:
        parts: list[Any] = list(map(likelihood_of, description["parts"]))
        return SeveralTargets(description["targets"], parts)
    kind: Any = LIKELIHOODS[description["task"]]
    if "components" in description:
        kind = LogMixture if "origin" in description else GaussianMixture
    return kind(**{one.name: description[one.name] for one in fields(kind) if not one.kw_only})


def gaussian_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """The mean negative log likelihood that `Mixture.predict(task="regression")` expects."""
    return Gaussian().loss(outputs, targets)

"""Measure whether a prediction is better than the best constant prediction."""

import math
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import TypeVar

import torch
from torch import Tensor

from members.likelihoods import Predictive
from members.likelihoods.classification import Prediction

# A squared error is an outlier if it is this many times the 90th percentile.
OUTLIER_ERROR = 100.0
# A prediction whose `variation` is below this counts as constant.
LEAST_VARIATION = 1e-5
# The gains, in standard errors, that count as `SOME` and as `CLEAR`.
SOME_GAIN, CLEAR_GAIN = 1.0, 2.0
# The minimum covariance of probabilities and labels, as a share of the labels' variance.
LEAST_COVARIANCE = 0.01

# The prediction and the true values of one quantity or label.
Part = tuple[Predictive, Tensor]
# A method, or a member.
Key = TypeVar("Key")


class Skill(IntEnum):
    """How much better than a constant a prediction is. `SLIGHT` is within noise."""

    CONSTANT = 0
    NONE = 1
    SLIGHT = 2
    SOME = 3
    CLEAR = 4

    @property
    def learned(self) -> bool:
        return self >= Skill.SOME


def skill_of(prediction: Predictive, targets: Tensor, by_target: Sequence[Tensor] = ()) -> Skill:
    """Compare with the best constant: the class frequencies, or the targets' mean and variance.

    Either a lower NLL or a lower error counts. A model of a rare class may have only the first, and
    an overconfident one only the second. If all targets are equal, every model passes.
    `by_target` has the rows of each of several quantities or labels, which each get a constant.
    """
    each = [(prediction[rows], targets[rows]) for rows in by_target] or [(prediction, targets)]
    if not (parts := _varied(each)):
        return Skill.SOME
    if all(part.variation(truth) < LEAST_VARIATION for part, truth in parts):
        return Skill.CONSTANT
    skill = _against_constant(parts)
    # A few outliers would otherwise hide what was learned about the other rows.
    if not prediction.discrete and (usual := _varied(map(_without_outliers, parts))):
        skill = max(skill, _against_constant(usual))
    return skill


def without_skill(skills: Mapping[Key, Skill]) -> list[Key]:
    """Return those with constant outputs, and those without skill if another has clear skill."""
    worst = Skill.NONE if Skill.CLEAR in skills.values() else Skill.CONSTANT
    return [key for key, skill in skills.items() if skill <= worst]


def ranks_classes(prediction: Predictive, labels: Tensor) -> bool:
    """Whether a class gets a clearly higher probability in its own rows than in all rows.

    Only a prediction that has every class's probability can show that.
    """
    if not isinstance(prediction, Prediction):
        return False
    chances = prediction.mean.double()
    centred = chances - chances.mean(dim=0)
    shares = labels.long().bincount(minlength=chances.shape[-1]).double() / len(labels)
    # Each row's part of the covariance between the probabilities and the one-hot labels.
    parts = centred.gather(-1, labels[:, None].long())[:, 0] - centred @ shares
    is_large = parts.mean() > LEAST_COVARIANCE * (1 - shares.square().sum())
    return bool(is_large) and _in_standard_errors(parts) > CLEAR_GAIN


def outlying_errors(squared: Tensor) -> Tensor:
    """True for each row whose squared error is far above that of nine rows in ten."""
    return squared > OUTLIER_ERROR * squared.kthvalue(max(len(squared) * 9 // 10, 1)).values


def _varied(parts: Iterable[Part]) -> list[Part]:
    """Leave out those whose true values are all equal, since nothing beats a constant there."""
    return [(part, truth) for part, truth in parts if len(truth.unique()) > 1]


def _without_outliers(part: Part) -> Part:
    prediction, truth = part
    usual = ~outlying_errors(prediction.errors(truth))
    return prediction[usual], truth[usual]


def _against_constant(parts: list[Part]) -> Skill:
    each = ((*part.against_constant(truth), part.errors(truth)) for part, truth in parts)
    gains, base_errors, errors = map(torch.cat, zip(*each, strict=True))
    in_nll, in_error = _in_standard_errors(gains), _in_standard_errors(base_errors - errors)
    if in_nll > CLEAR_GAIN or in_error > CLEAR_GAIN:
        return Skill.CLEAR
    # Among a few rows even a large gain is within noise.
    if in_nll > SOME_GAIN or errors.mean() < base_errors.mean() / 2:
        return Skill.SOME
    return Skill.SLIGHT if in_nll > 0 or in_error > SOME_GAIN else Skill.NONE


def _in_standard_errors(gains: Tensor) -> float:
    error = float(gains.double().std()) / math.sqrt(len(gains))
    return float(gains.double().mean()) / max(error, 1e-12)

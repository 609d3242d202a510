"""Whether a prediction knows more about its targets than one answer for every row would."""

import math
from enum import IntEnum

from torch import Tensor

from members import Prediction
from members.likelihoods import Likelihood, Predictive

# A squared error this many times the 90th percentile of them all is wild.
WILD_ERROR = 100.0
# Outputs that vary by less than this, in probability or in the targets' deviations, are constant.
LEAST_VARIATION = 1e-5
# In standard errors: a gain in NLL that counts, and any gain that is beyond noise.
SOME_GAIN, CLEAR_GAIN = 1.0, 2.0
# The share of the labels' variance that probabilities must follow to be of use.
LEAST_COVARIANCE = 0.01


class Skill(IntEnum):
    """`SLIGHT` is a gain that noise alone would often give."""

    CONSTANT = 0
    NONE = 1
    SLIGHT = 2
    SOME = 3
    CLEAR = 4

    @property
    def learned(self) -> bool:
        return self >= Skill.SOME


def skill_of(prediction: Predictive, targets: Tensor) -> Skill:
    """Against the best constant answer: the classes' shares, or the targets' mean and variance.

    Either a lower NLL or a lower error counts. A model of a rare class may have only the first, and
    an overconfident one only the second. Targets that are all the same count against no model.
    """
    if (targets == targets[0]).all():
        return Skill.SOME
    if prediction.variation(targets) < LEAST_VARIATION:
        return Skill.CONSTANT
    skill = _against_constant(prediction, targets)
    if not prediction.discrete:
        # A few wild rows would otherwise hide what was learned about all the others.
        usual = ~wild_errors(prediction.errors(targets))
        if not usual.all() and len(targets[usual].unique()) > 1:
            skill = max(skill, _against_constant(prediction[usual], targets[usual]))
    return skill


def ranks_classes(prediction: Predictive, labels: Tensor) -> bool:
    """Whether a class gets a clearly higher probability in its own rows than in all rows."""
    if not isinstance(prediction, Prediction):
        return False
    chances = prediction.mean.double()
    centred = chances - chances.mean(dim=0)
    shares = labels.long().bincount(minlength=chances.shape[-1]).double() / len(labels)
    # Each row's part of the covariance between the probabilities and the one-hot labels.
    parts = centred.gather(-1, labels[:, None].long())[:, 0] - centred @ shares
    is_large = parts.mean() > LEAST_COVARIANCE * (1 - shares.square().sum())
    return bool(is_large) and _in_standard_errors(parts) > CLEAR_GAIN


def wild_losses(losses: Tensor, likelihood: Likelihood) -> Tensor:
    """True for each row whose NLL is far above the median row's."""
    return losses - losses.median() > likelihood.predictive.outlier_nll


def wild_errors(squared: Tensor) -> Tensor:
    """True for each row whose squared error is far above that of nine rows in ten."""
    return squared > WILD_ERROR * squared.kthvalue(max(len(squared) * 9 // 10, 1)).values


def _against_constant(prediction: Predictive, targets: Tensor) -> Skill:
    gains, base_errors = prediction.against_constant(targets)
    errors = prediction.errors(targets)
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

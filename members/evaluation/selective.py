"""How well uncertainty ranks inputs: mistakes after right answers, the strange after the usual."""

import torch
from torch import Tensor

from members.likelihoods.averaging import Predictive
from members.likelihoods.classification import Prediction


def doubt(prediction: Predictive) -> Tensor:
    """What rows are declined by: minus the top class's log probability, or the deviation."""
    if isinstance(prediction, Prediction):
        return -prediction.log_mean.amax(dim=-1)
    return prediction.std


def errors(prediction: Predictive, targets: Tensor) -> Tensor:
    """For each row, 1 if its class is wrong and else 0; or its squared error."""
    if isinstance(prediction, Prediction):
        return (prediction.log_mean.argmax(dim=-1) != targets).double()
    return (prediction.mean - targets).square()


def risks(prediction: Predictive, targets: Tensor) -> Tensor:
    """The error rate, or the RMSE, of the 1, 2, 3, ... rows that are doubted least."""
    order = doubt(prediction).flatten().argsort(stable=True)
    ordered = errors(prediction, targets).flatten()[order]
    means = ordered.cumsum(0) / torch.arange(1, len(ordered) + 1, device=ordered.device)
    return means if isinstance(prediction, Prediction) else means.sqrt()


def auroc(usual: Tensor, strange: Tensor) -> float:
    """The chance that a strange input is more uncertain than a usual one. Ties count half."""
    ordered = usual.sort().values
    below, not_above = (torch.searchsorted(ordered, strange, right=side) for side in (False, True))
    return float((below + not_above).double().mean()) / (2 * len(usual))


def fpr95(usual: Tensor, strange: Tensor) -> float:
    """The share of strange inputs that pass the lowest threshold that 95% of usual ones pass."""
    threshold = usual.kthvalue(-(-95 * len(usual) // 100)).values
    return float((strange <= threshold).double().mean())

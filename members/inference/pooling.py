"""Average the predictions of all draws in a few tensor operations, and not one draw at a time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from members.likelihoods.averaging import Predictive, concatenate, mean_of
from members.likelihoods.classification import Prediction


def pooled(each: Predictive, weights: Tensor) -> Predictive:
    """Average single draws. `each` has all rows of the first draw, then of the second, and so on.

    `weights` has a float64 for each draw, and sums to one.
    """
    if len(weights) == 1:
        return each
    return _classes(each, weights) if each.discrete else _quantities(each, weights)


def of_members(members: Sequence[Any]) -> Predictive:
    """Average members as `mean_of` does, but without NumPy, so that it converts to ONNX."""
    if len(members) == 1 or not isinstance(members[0], Prediction):
        return mean_of(members)
    weights = torch.full((len(members),), 1 / len(members), dtype=torch.float64)
    between = _classes(concatenate([replace(one, variance=None) for one in members]), weights)
    within = sum(one.variance for one in members if one.variance is not None) / len(members)
    draws = sum(one.draws for one in members)
    return replace(between, draws=draws, variance=between.variance + within)


def _classes(each: Any, weights: Tensor) -> Any:
    logs, entropies = (_by_draw(one, weights) for one in (each.log_mean, each.aleatoric))
    shares = weights.view(-1, *[1] * (logs.ndim - 1))
    log_mean = (logs + shares.log()).logsumexp(dim=0)
    return replace(
        each,
        log_mean=log_mean,
        aleatoric=(entropies * weights.view(-1, *[1] * (entropies.ndim - 1))).sum(dim=0),
        draws=len(weights),
        variance=((logs.exp() - log_mean.exp()).square() * shares).sum(dim=0),
    )


def _quantities(each: Any, weights: Tensor) -> Any:
    def draws_at(place: int, values: Tensor) -> Tensor:
        return torch.movedim(_by_draw(values.squeeze(place), weights), 0, place).contiguous()

    shapes = None if each.shapes is None else draws_at(-2, each.shapes)
    means, stds = draws_at(-1, each.means), draws_at(-1, each.stds)
    floor = each.floor
    if floor is not None and floor.ndim:
        floor = _by_draw(floor, weights)[0]
    weights = weights.clone()
    return replace(each, means=means, stds=stds, weights=weights, shapes=shapes, floor=floor)


def _by_draw(values: Tensor, weights: Tensor) -> Tensor:
    return values.unflatten(0, (len(weights), -1))

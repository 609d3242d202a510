"""NLL against the number of members and of draws, averaged over subsets of them."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from members.evaluation.resampling import Subsets, log_mean, nll_of_draws, subsets
from members.likelihoods.averaging import Predictive, to_temper
from orchestrator.analysis.predictions import StoredPredictions
from orchestrator.conditions import CLEAN
from orchestrator.evaluator.scoring import LEAST_LOG

MEMBER_SUBSETS, DRAW_SUBSETS = 32, 10
# Larger predictions are read again for each subset.
MOST_VALUES_KEPT = 2**25


def by_size(predictions: StoredPredictions, method: str) -> Iterator[dict[str, Any]]:
    """Yield the NLL at each size m. All subsets use the temperature fitted for the first m."""
    count, targets = len(predictions.members), torch.cat(list(predictions.targets.values()))

    @cache
    def plain() -> Tensor:
        each = [log_mean(one.each, one.shares) for one in predictions.scored(method)]
        return torch.stack(each, 1)

    def read(at: int) -> Predictive:
        return predictions.of_member(method, predictions.members[at]).prediction

    values = len(targets) * predictions.likelihood.outputs * predictions.plan.draws(method)
    member = cache(read) if count * values <= MOST_VALUES_KEPT else read

    def log_likelihoods(some: Sequence[int], temperature: float | None) -> Tensor:
        if not temperature:
            return log_mean(plain()[:, list(some)])
        chosen = to_temper(map(member, some), predictions.pooled)
        each = [one.tempered(temperature).log_prob(targets) for one in chosen]
        return log_mean(torch.stack(each, 1).clamp_min(LEAST_LOG))

    for size in _steps(count, every=10):
        temperature = predictions.temperature(method, size)
        chosen = subsets(count, size, MEMBER_SUBSETS)
        losses = torch.stack([-log_likelihoods(some, temperature) for some in chosen])
        start = {"method": method, "members": size, "samples": predictions.plan.draws(method)}
        for condition in predictions.tested:
            means = predictions.samples[condition].mean(losses[:, predictions.spans[condition]].T)
            yield start | condition._asdict() | _spread(means)


def by_draws(predictions: StoredPredictions, method: str) -> Iterator[dict[str, Any]]:
    """Yield the clean NLL of the whole ensemble at each number of draws."""
    if (count := predictions.plan.draws(method)) == 1:
        return
    chosen = {size: subsets(count, size, DRAW_SUBSETS) for size in _steps(count, every=3)}
    found = clean_nll(predictions, method, [some for group in chosen.values() for some in group])
    for size, values in zip(chosen, found.split(list(map(len, chosen.values()))), strict=True):
        start = {"method": method, "members": len(predictions.members), "samples": size}
        yield start | CLEAN._asdict() | _spread(values)


def clean_nll(predictions: StoredPredictions, method: str, draws: Subsets) -> Tensor:
    rows = predictions.spans[CLEAN]
    members = ((one.each[rows], one.shares) for one in predictions.scored(method))
    return nll_of_draws(members, draws, predictions.samples[CLEAN])


def _steps(count: int, every: int) -> list[int]:
    """Return every number up to `every`, then geometrically spaced ones up to `count`."""
    later = np.geomspace(min(every, count), count, 6).round().astype(int).tolist()
    return sorted({*range(1, min(every, count)), *later})


def _spread(values: Tensor) -> dict[str, float]:
    mean, lowest, highest = (float(f(values)) for f in (torch.mean, torch.min, torch.max))
    return {"subsets": len(values), "nll": mean, "lowest": lowest, "highest": highest}

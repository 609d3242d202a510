"""Divide predictions into shards, and merge the shards' results. Neither changes a number."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import torch

from members.likelihoods.averaging import average_by_halves, concatenate, halves
from orchestrator.store.runs import Scored


@dataclass(frozen=True)
class Shard:
    """Some of a member's draws for one method, on a range of the batches of all conditions."""

    method: str
    member: int
    draws: range
    batches: range


def plan_shards(
    member: int, draws: Mapping[str, int], batches: Mapping[str, int], workers: int
) -> dict[str, list[Shard]]:
    """Divide each method's prediction into as few shards as keep `workers` busy, longest first.

    Dividing draws repeats the trunk, and dividing rows also repeats each batch-norm refresh. So
    draws are divided only if there are fewer long predictions than workers, and rows only if there
    are fewer draws in all.
    """
    longest = max(draws.values())
    draw_parts = math.ceil(workers / sum(count == longest for count in draws.values()))
    row_parts = math.ceil(workers / sum(draws.values()))
    return {
        method: [
            Shard(method, member, some_draws, some_batches)
            for some_draws in _halved(range(draws[method]), draw_parts)
            for some_batches in cut(batches[method], row_parts)
        ]
        for method in sorted(draws, key=lambda method: -draws[method])
    }


def merge(parts: Mapping[Shard, Scored]) -> Scored:
    """Return a prediction from all its shards. Sums are in float64."""
    by_draws: dict[range, list[Scored]] = defaultdict(list)
    for shard in sorted(parts, key=lambda shard: (shard.draws.start, shard.batches.start)):
        by_draws[shard.draws].append(parts[shard])
    means = {draws: concatenate([one.prediction for one in by_draws[draws]]) for draws in by_draws}
    each = torch.cat([torch.cat([one.each for one in rows]) for rows in by_draws.values()], dim=1)
    shares = torch.cat([rows[0].shares for rows in by_draws.values()])
    prediction = average_by_halves(range(len(shares)), means.get, shares.tolist())
    return Scored(prediction.compact(), each, shares)


def _halved(draws: range, parts: int) -> list[range]:
    if parts == 1 or len(draws) == 1:
        return [draws]
    return [part for half in halves(draws) for part in _halved(half, math.ceil(parts / 2))]


def cut(count: int, parts: int) -> list[range]:
    """Divide `range(count)` into at most that many ranges, of nearly equal length."""
    parts = min(parts, count)
    return [range(a, b) for a, b in pairwise(count * part // parts for part in range(parts + 1))]

"""Candidates: sets of values for the searched settings, on a grid or at random."""

import json
import math
from collections.abc import Iterable
from itertools import islice, product
from typing import Any

import numpy as np

from members.seeds import derive_seed
from orchestrator.search.axes import Axis, is_whole
from orchestrator.settings.tuning import Range, rounded

# Values by dotted key.
Candidate = dict[str, Any]


def key_of(candidate: Candidate) -> str:
    return json.dumps(candidate, sort_keys=True)


def distinct(candidates: Iterable[Candidate]) -> list[Candidate]:
    return list({key_of(one): one for one in candidates}.values())


def combinations(axes: dict[str, Axis]) -> float:
    """Count the candidates. A range of real numbers has infinitely many."""
    return math.prod(
        len(one) if isinstance(one, list) else one.max - one.min + 1 if is_whole(one) else math.inf
        for one in axes.values()
    )


def on_grid(axes: dict[str, list[Any]], count: int) -> list[Candidate]:
    return [dict(zip(axes, one, strict=True)) for one in islice(product(*axes.values()), count)]


def at_random(axes: dict[str, Axis], count: int, seed: int) -> list[Candidate]:
    """Draw `count` candidates, less any repeats. A larger count keeps the first ones."""
    generator = np.random.default_rng(derive_seed(seed, "rates"))
    lists = {key: axis for key, axis in axes.items() if isinstance(axis, list)}
    if len(lists) == len(axes):
        every = on_grid(lists, int(combinations(axes)))
        return [every[index] for index in generator.permutation(len(every))[:count]]
    return distinct(
        {key: _at(axes[key], share) for key, share in zip(axes, shares, strict=True)}
        for shares in generator.random((count, len(axes))).tolist()
    )


def _at(axis: Axis, share: float) -> Any:
    """Return the value that far along the axis, in the logarithm if a range is above 0."""
    if isinstance(axis, list):
        return axis[int(share * len(axis))]
    margin = 0.5 if is_whole(axis) else 0  # So that the ends are as likely as their neighbours.
    low, high = axis.min - margin, axis.max + margin
    return tidied(axis, low * (high / low) ** share if low > 0 else low + (high - low) * share)


def tidied(axis: Range[Any], value: float) -> Any:
    return min(max(round(value) if is_whole(axis) else rounded(value), axis.min), axis.max)

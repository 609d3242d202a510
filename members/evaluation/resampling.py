"""The bootstrap, subsampling, the jackknife and Student's t, for the sampling error of a score."""

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from members.likelihoods.averaging import to_temper
from members.likelihoods.scores import PLAIN, WeightsAndGroups, widening
from members.seeds import derive_seed, seeded_generator

RESAMPLES = 2000
# With fewer, a percentile interval is far too narrow.
LEAST_ITEMS = 30
# Grouped rows need only this many groups, since `widening` corrects their interval.
LEAST_GROUPS = 5
# Resamples are drawn this many items at a time.
_BLOCK = 2**22
# More items than this are resampled in as many random groups, whose mean varies just as much.
_MOST_ITEMS = 10_000
# The subsets of one size hold about this many members in all. Larger subsets differ less.
_USES = 64

Subsets = Sequence[Sequence[int]]


def least_items(sample: WeightsAndGroups) -> int:
    return LEAST_ITEMS if sample.groups is None else LEAST_GROUPS


def resampled_means(values: Tensor, sizes: Tensor, sample: WeightsAndGroups = PLAIN) -> Tensor:
    """Return each column's mean in each bootstrap resample (Efron, 1979) of the items.

    All columns share the resamples. An item is a group of consecutive rows, such as a sentence's
    tokens, and `sizes` has their lengths. With too few items the means are NaN.
    """
    if (items := len(sizes)) < least_items(sample):
        return torch.full((1, values.shape[1]), math.nan, dtype=torch.float64)
    numbers = torch.repeat_interleave(sizes)
    if items > _MOST_ITEMS:
        order = torch.randperm(items, generator=seeded_generator(0, "groups"))
        numbers, items = order[numbers] % _MOST_ITEMS, _MOST_ITEMS
    sums = torch.zeros(items, values.shape[1], dtype=torch.float64)
    weights = torch.ones(len(values)).double() if sample.weights is None else sample.weights
    sums.index_add_(0, numbers, values.double() * weights[:, None])
    totals = numbers.bincount(weights, items)
    generator, means = np.random.default_rng(derive_seed(0, "bootstrap")), []
    at_once = max(_BLOCK // items, 1)
    for start in range(0, RESAMPLES, at_once):
        picks = generator.integers(items, size=(min(at_once, RESAMPLES - start), items))
        counts = torch.from_numpy(np.stack([np.bincount(one, minlength=items) for one in picks]))
        means.append(counts.double() @ sums / (counts.double() @ totals)[:, None])
    if sample.groups is None:
        return torch.cat(means)
    return sample.mean(values).lerp(torch.cat(means), widening(items))


def percentile_interval(resampled: Tensor) -> Tensor:
    """The 2.5% and 97.5% points along the first dimension."""
    return resampled.quantile(torch.tensor([0.025, 0.975], dtype=resampled.dtype), dim=0)


def subsets(count: int, size: int, most: int) -> list[tuple[int, ...]]:
    """Return all subsets of that size, or `most` of them if there are more.

    Among those that are returned, each item occurs equally often, to within one.
    """
    if math.comb(count, size) <= most:
        return list(combinations(range(count), size))
    generator = np.random.default_rng(derive_seed(0, "subsets", size))
    found: list[tuple[int, ...]] = []
    while len(found) < most:
        order = np.tile(generator.permutation(count), 2).tolist()
        starts = range(0, math.lcm(count, size), size)
        found += [tuple(order[at % count :][:size]) for at in starts]
    return found[:most]


def sizes_up_to(count: int, every: int) -> list[int]:
    """Return every number up to `every`, then geometrically spaced ones up to `count`."""
    later = np.geomspace(min(every, count), count, 6).round().astype(int).tolist()
    return sorted({*range(1, min(every, count)), *later})


def ensemble_subsets(members: int, most: int) -> dict[int, list[tuple[int, ...]]]:
    """Return the subsets of members at each size of a curve of NLL against the ensemble's size."""

    def count(size: int) -> int:
        """Return whole rounds, in each of which every member occurs equally often."""
        a_round = members // math.gcd(members, size)
        return min(most, a_round * math.ceil(_USES / size / a_round))

    return {size: subsets(members, size, count(size)) for size in sizes_up_to(members, every=10)}


def log_mean(logs: Tensor, shares: Tensor | None = None) -> Tensor:
    """Compute log(weighted mean(exp(logs))) along the last dimension."""
    weights = torch.ones(logs.shape[-1]) if shares is None else shares
    return (logs.double() + weights.double().log()).logsumexp(-1) - weights.double().sum().log()


def tempered_log_probs(
    members: Sequence[Any],
    targets: Tensor,
    chosen: Subsets,
    temperatures: Sequence[float],
    pooled: bool,
) -> Tensor:
    """Return the targets' log likelihoods under each subset of members, at its own temperature."""
    is_quick = pooled and members[0].discrete  # Probabilities add up far quicker than predictions.
    probabilities = [one.log_mean.double().exp() for one in members] if is_quick else []

    def of_subset(some: Sequence[int], temperature: float) -> Tensor:
        if is_quick:
            total = reduce(torch.add, (probabilities[at] for at in some))
            logs = (total.clamp_min(1e-300).log() / temperature).log_softmax(dim=-1)
            return logs.gather(-1, targets.long()[:, None])[:, 0]
        parts = to_temper((members[at] for at in some), pooled)
        each = [one.tempered(temperature).log_prob(targets) for one in parts]
        return log_mean(torch.stack(each, dim=1))

    return torch.stack(list(map(of_subset, chosen, temperatures)))


def nll_of_draws(
    members: Iterable[tuple[Tensor, Tensor]], chosen: Subsets, sample: WeightsAndGroups = PLAIN
) -> Tensor:
    """Return the mixture's NLL for each subset of draws, which all members use.

    Each member is given as its draws' log likelihoods, shaped (rows, draws), and their weights.
    """
    total, count = torch.tensor(-math.inf), 0
    for each, shares in members:
        logs = torch.stack([log_mean(each[:, list(some)], shares[list(some)]) for some in chosen])
        total, count = torch.logaddexp(total, logs), count + 1
    return math.log(count) - sample.mean(total.T)


def jackknife_subsets(count: int, groups: int = 10) -> list[list[int]]:
    """Return all indices, followed by the indices without each group in turn."""
    groups = min(groups, count)
    without = [[n for n in range(count) if n % groups != group] for group in range(groups)]
    return [list(range(count)), *without]


def jackknife(values: Tensor) -> tuple[float, float]:
    """The bias and the standard error of a statistic, from its values on `jackknife_subsets`."""
    whole, rest = values[0], values[1:]
    others = len(rest) - 1
    return float(others * (rest.mean() - whole)), math.sqrt(others * rest.var(correction=0))


def t_quantile(repeats: Any, tail: float = 0.025) -> Any:
    """Return how many standard errors Student's interval reaches on each side of a mean."""
    from scipy.special import stdtrit

    return stdtrit(repeats - 1, 1 - tail)

"""The gap between two methods that were tested on the same rows, with its 95% interval."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import torch

from members.evaluation.resampling import percentile_interval, resampled_means, t_quantile
from orchestrator.conditions import CLEAN
from orchestrator.store.runs import RunFolder

SCORE = ["shift", "severity", "metric"]
KEYS = ["method", "other", *SCORE]
COLUMNS = [*KEYS, "value", "low", "high"]


def paired_gaps(scores: pd.DataFrame) -> pd.DataFrame:
    """Return the mean of `method` minus `other` over the repeats that have both, for every pair.

    `scores` has a `value` for each `repeat`, `method` and score. The result has `COLUMNS`, and
    `repeats`. With one repeat it has no interval.
    """
    repeat, repeats = pd.factorize(scores["repeat"])
    method, methods = pd.factorize(scores["method"])
    score, names = scores.groupby(SCORE, sort=False).ngroup(), scores[SCORE].drop_duplicates()
    values = np.full((len(repeats), len(methods), len(names)), np.nan)
    values[repeat, method, score] = scores["value"]
    first, other = np.nonzero(~np.eye(len(methods), dtype=bool))
    with np.errstate(invalid="ignore", divide="ignore"):
        each = values[:, first] - values[:, other]
        count = (~np.isnan(each)).sum(0)
        mean = np.nansum(each, 0) / count
        variance = np.nansum((each - mean) ** 2, 0) / (count - 1)
        half = np.where(np.isfinite(mean), t_quantile(count) * np.sqrt(variance / count), np.nan)
    pair, at = np.nonzero(count)
    columns: dict[str, Any] = {"method": methods[first[pair]], "other": methods[other[pair]]}
    columns |= {key: names[key].to_numpy()[at] for key in SCORE}
    numbers = {"value": mean, "low": mean - half, "high": mean + half, "repeats": count}
    gaps = pd.DataFrame(columns | {name: one[pair, at] for name, one in numbers.items()})
    return gaps.astype(dict.fromkeys(("method", "other", "shift", "metric"), "category"))


def with_bootstrap(gaps: pd.DataFrame, folders: Sequence[RunFolder]) -> pd.DataFrame:
    """Give the gaps of a single repeat the intervals of a paired bootstrap over its test rows."""
    known = {}
    for method, other, *score, low, high in _bootstrapped(folders):
        if low is not None and high is not None:
            known[method, other, *score] = low, high
            known[other, method, *score] = -high, -low
    ends = [known.get(key, (np.nan, np.nan)) for key in gaps[KEYS].itertuples(index=False)]
    low, high = np.reshape(ends, (-1, 2)).T
    return gaps.assign(low=low, high=high)


def _bootstrapped(folders: Sequence[RunFolder]) -> Iterator[tuple[Any, ...]]:
    """A run stores its own intervals. Winners of searches are paired by their clean losses."""
    analyses = [folder.read_analysis() for folder in folders]
    for analysis in analyses:
        for one in analysis["differences"]:
            yield tuple(one[key] for key in (*KEYS, "low", "high"))
    if len(folders) < 2 or len({analysis["targets"] for analysis in analyses}) > 1:
        return
    if not (stored := [losses for folder in folders if (losses := folder.read_losses())]):
        return
    nll = {method: each for losses in stored for method, each in losses.nll.items()}
    means = resampled_means(torch.stack([*nll.values()], 1), stored[0].sizes, stored[0].sample)
    for (method, ours), (other, theirs) in combinations(zip(nll, means.T, strict=True), 2):
        yield method, other, *CLEAN, "nll", *percentile_interval(ours - theirs).tolist()

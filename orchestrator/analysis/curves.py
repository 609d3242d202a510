"""NLL against the number of members and of draws, averaged over subsets of them."""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from members.evaluation.resampling import ensemble_subsets, log_mean, sizes_up_to, subsets
from members.likelihoods.scores import Score
from orchestrator.analysis.predictions import StoredPredictions
from orchestrator.conditions import CLEAN
from orchestrator.methods import METHODS
from orchestrator.store.runs import EQUIVALENT

MEMBER_SUBSETS, DRAW_SUBSETS = 32, 10


def by_size(run: StoredPredictions, method: str) -> Iterator[dict[str, Any]]:
    """Yield the NLL at each size m. All subsets use the temperature fitted for the first m."""
    tempers = METHODS[method].tempers
    chosen = ensemble_subsets(
        len(run.members), run.source.MOST_SUBSETS if tempers else MEMBER_SUBSETS
    )
    every = [some for group in chosen.values() for some in group]
    if tempers:
        temperatures = [run.temperature(method, len(some)) or 1.0 for some in every]
        found = run.source.tempered_subsets(method, every, temperatures)
    else:
        each = torch.stack([log_mean(one.each, one.shares) for one in run.scored(method)], dim=1)
        found = torch.stack([log_mean(each[:, list(some)]) for some in every])
    for size, losses in zip(chosen, (-found).split(list(map(len, chosen.values()))), strict=True):
        start = {"method": method, "members": size, "samples": run.plan.draws(method)}
        for condition in run.tested:
            means = run.samples[condition].mean(losses[:, run.spans[condition]].T)
            yield start | condition._asdict() | _spread(means)


def by_draws(run: StoredPredictions, method: str) -> Iterator[dict[str, Any]]:
    """Yield the clean NLL of the whole ensemble at each number of draws."""
    if (count := run.plan.draws(method)) == 1:
        return
    chosen = {size: subsets(count, size, DRAW_SUBSETS) for size in sizes_up_to(count, every=3)}
    found = run.nll_of_draws(method, CLEAN, [some for group in chosen.values() for some in group])
    for size, values in zip(chosen, found.split(list(map(len, chosen.values()))), strict=True):
        start = {"method": method, "members": len(run.members), "samples": size}
        yield start | CLEAN._asdict() | _spread(values)


def members_to_match(ensemble: Mapping[int, float], nll: float) -> Score:
    """Interpolate the size at which an ensemble reaches `nll`. If none does, only `low` is known.

    An average of m members has an NLL near a + b / m, so the interpolation is linear in 1 / m.
    """
    sizes = sorted(ensemble)
    if ensemble[sizes[0]] <= nll:
        return Score(float(sizes[0]))
    for fewer, more in pairwise(sizes):
        if ensemble[more] <= nll:
            share = (ensemble[fewer] - nll) / (ensemble[fewer] - ensemble[more])
            return Score(1 / ((1 - share) / fewer + share / more))
    return Score(None, float(sizes[-1]))


def yardstick(run: StoredPredictions) -> str | None:
    """Return the deep ensemble to compare with: the tempered one, if there are validation rows."""
    if "deep_ensemble" not in run.plan.scored:
        return None
    return "deep_ensemble_temp" if run.validated else "deep_ensemble"


def equivalents(run: StoredPredictions, points: list[dict[str, Any]]) -> Iterator[tuple[Any, ...]]:
    """Yield the deep-ensemble equivalent of each point of `by_size`, as a row of `results.csv`.

    It is the least number of members with which a tempered deep ensemble matches a method's NLL
    (Ashukha et al., 2020): DEE = min{m ≥ 1 : NLL_ensemble(m) ≤ NLL_method}.
    """
    if not (name := yardstick(run)):
        return
    # A temperature from few rows can do harm, which must not count as the other methods' gain.
    # So at each size the ensemble keeps the better of its NLLs, with the temperature and without.
    ensemble: dict[tuple[str, int], dict[int, float]] = {}
    for method in dict.fromkeys((name, "deep_ensemble")):
        for row in [one for one in points if one["method"] == method] or by_size(run, method):
            curve = ensemble.setdefault((row["shift"], row["severity"]), {})
            curve[row["members"]] = min(row["nll"], curve.get(row["members"], math.inf))
    for row in points:
        condition = row["shift"], row["severity"]
        score = members_to_match(ensemble[condition], row["nll"])
        yield row["method"], row["members"], row["samples"], *condition, EQUIVALENT, *score


def _spread(values: Tensor) -> dict[str, float]:
    mean, lowest, highest = (float(f(values)) for f in (torch.mean, torch.min, torch.max))
    return {"subsets": len(values), "nll": mean, "lowest": lowest, "highest": highest}

"""Compare methods by a paired bootstrap: on validation rows to choose one, and on test rows."""

from collections.abc import Collection, Iterator, Mapping
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from members.evaluation.resampling import log_mean, percentile_interval, resampled_means
from members.likelihoods.scores import PLAIN, WeightsAndGroups
from orchestrator.analysis.finding import NEGLIGIBLE
from orchestrator.analysis.scores import ScoredRun
from orchestrator.analysis.skill import without_skill
from orchestrator.conditions import ALL_SHIFTS, CLEAN, SECOND_TEST, VALIDATION, Condition
from orchestrator.methods import METHODS

DIFFERENCE = ("method", "other", "shift", "severity", "metric", "value", "low", "high")
# Fewer validation rows may well hold none on which the members disagree.
LEAST_ROWS = 20


def choice(run: ScoredRun) -> dict[str, Any] | None:
    """Choose the method to recommend, if there are validation rows. Test rows must not choose."""
    if not (losses := run.validation_losses()):
        return None
    # At scale 0 these are one method, which should go by its plainer name.
    for drawn, mean in (("multiswag", "multiswa"), ("multiswag_temp", "multiswa_temp")):
        if run.plan.scale(drawn) == 0 and {drawn, mean} <= losses.keys():
            losses[drawn] = losses[mean]
    costs = {name: (run.costs.passes(name), run.costs.epochs(name) or 0) for name in losses}
    skills = run.skills(VALIDATION)
    # If no method shows skill, the rows may be too few to show it.
    excluded = without_skill(skills) if max(skills.values()).learned else []
    return choose(losses, run.item_sizes("validation"), costs, excluded, run.samples[VALIDATION])


def choose(
    losses: Mapping[str, Tensor],
    sizes: Tensor,
    costs: Mapping[str, tuple[float, float]],
    excluded: Collection[str] = (),
    sample: WeightsAndGroups = PLAIN,
) -> dict[str, Any]:
    """Return the cheapest `method` of those `tied` with the lowest NLL, and every method's gap.

    `losses` has each method's NLL for each validation target, and `sizes` the targets in each
    item. `costs` are forward passes and then epochs: passes weigh more, since every prediction pays
    them. At equal cost the plainer method wins, which is the earlier in `METHODS`.
    """
    values = torch.stack([one.double() for one in losses.values()], 1)
    nll = dict(zip(losses, sample.mean(values).tolist(), strict=True))
    eligible = [name for name in METHODS if name in losses and name not in excluded]
    lowest = min(nll[name] for name in eligible)
    tied = [name for name in eligible if nll[name] <= lowest + NEGLIGIBLE]
    method = min(tied, key=costs.__getitem__)
    gaps = values - losses[method].double()[:, None]
    intervals = percentile_interval(resampled_means(gaps, sizes, sample)).T.tolist()
    return {
        "method": method,
        "tied": [name for name in tied if name != method],
        "excluded": list(excluded),
        "validation": {
            name: {"nll": nll[name], "gap": nll[name] - nll[method], "low": low, "high": high}
            for name, (low, high) in zip(losses, intervals, strict=True)
        },
    }


def one_member(run: ScoredRun, method: str) -> dict[str, Any] | None:
    """Return how far a lone member's NLL is above the ensemble's, and whether one `would_do`.

    Validation rows decide that. They cannot speak for shifted or unknown inputs, so a run that
    tests any keeps its members.
    """
    if len(run.members) < 2 or run.validated < LEAST_ROWS:
        return None
    each = torch.stack([log_mean(one.each, one.shares) for one in run.scored(method)], 1).double()
    found: dict[str, Any] = {}
    for split, condition in (("validation", VALIDATION), ("test", CLEAN)):
        own, sample = each[run.spans[condition]], run.samples[condition]
        gaps = log_mean(own) - own.mean(dim=1)
        means = resampled_means(gaps[:, None], run.item_sizes(split), sample)
        low, high = percentile_interval(means).flatten().tolist()
        found[split] = {"gap": float(sample.mean(gaps)), "low": low, "high": high}
    is_alike = run.targets.keys() <= {VALIDATION, CLEAN}
    return found | {"would_do": is_alike and found["validation"]["gap"] <= NEGLIGIBLE}


def differences(run: ScoredRun) -> Iterator[dict[str, Any]]:
    """Yield `method` minus `other` for each pair. A row and its shifts are resampled together."""
    # For each condition and metric, the rows' values under each method, shaped (rows, methods).
    blocks, point_metric = {}, run.likelihood.main_metrics[1]
    for one in run.tested:
        blocks[one, "nll"] = torch.stack([m.losses[one] for m in run.by_method.values()], 1)
        errors = torch.stack([m.errors[one] for m in run.by_method.values()], 1)
        blocks[one, point_metric] = run.likelihood.point_sum(errors, 1)
    if shifted := [one for one in run.tested if one.severity]:
        for metric in ("nll", point_metric):
            blocks[ALL_SHIFTS, metric] = torch.stack([blocks[c, metric] for c in shifted]).mean(0)
    apart = {key: blocks.pop(key) for key in list(blocks) if key[0] == SECOND_TEST}
    for split, some in (("test", blocks), (SECOND_TEST.shift, apart)):
        if some and len(run.methods) > 1:
            yield from _paired(run, split, some)


def _paired(
    run: ScoredRun, split: str, blocks: dict[tuple[Condition, str], Tensor]
) -> Iterator[dict[str, Any]]:
    sizes, sample, methods = run.item_sizes(split), run.data.sample(split), list(run.by_method)
    values, pairs = torch.cat(list(blocks.values()), 1), list(combinations(methods, 2))
    # The first row is the estimate itself.
    means = torch.cat([sample.mean(values)[None], resampled_means(values, sizes, sample)])
    first, other = ([methods.index(pair[side]) for pair in pairs] for side in (0, 1))
    for (condition, metric), scores in zip(blocks, means.split(len(methods), 1), strict=True):
        scores = scores if metric == "nll" else run.likelihood.from_mean(scores)
        gaps = scores[:, first] - scores[:, other]
        found = torch.cat([gaps[:1], percentile_interval(gaps[1:])]).T.tolist()
        for pair, numbers in zip(pairs, found, strict=True):
            yield dict(zip(DIFFERENCE, (*pair, *condition, metric, *numbers), strict=True))

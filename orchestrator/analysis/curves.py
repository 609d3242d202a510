"""NLL against the number of members and of draws, averaged over subsets of them."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from members.resampling import Subsets, log_mean, nll_of_draws, subsets
from orchestrator.analysis.evidence import Evidence
from orchestrator.conditions import CLEAN
from orchestrator.scoring import LEAST_LOG

MEMBER_SUBSETS, DRAW_SUBSETS = 32, 10


def by_size(evidence: Evidence, method: str) -> Iterator[dict[str, Any]]:
    """Subsets of one size share the temperature that was fitted for the first members."""
    count, targets = len(evidence.members), torch.cat(list(evidence.targets.values()))

    @cache
    def plain() -> Tensor:
        return torch.stack([log_mean(one.each, one.shares) for one in evidence.scored(method)], 1)

    def tempered(heat: float) -> Tensor:
        each = (one.prediction.tempered(heat).log_prob(targets) for one in evidence.scored(method))
        return torch.stack(list(each), 1).clamp_min(LEAST_LOG)

    for size in _steps(count, every=10):
        logs = tempered(heat) if (heat := evidence.temperature(method, size)) else plain()
        chosen = subsets(count, size, MEMBER_SUBSETS)
        losses = torch.stack([-log_mean(logs[:, list(some)]) for some in chosen])
        for condition in evidence.tested:
            start = {"method": method, "members": size, "samples": evidence.plan.draws(method)}
            yield (
                start | condition._asdict() | _spread(losses[:, evidence.spans[condition]].mean(1))
            )


def by_draws(evidence: Evidence, method: str) -> Iterator[dict[str, Any]]:
    """On clean rows, with every member."""
    if (count := evidence.plan.draws(method)) == 1:
        return
    chosen = {size: subsets(count, size, DRAW_SUBSETS) for size in _steps(count, every=3)}
    found = clean_nll(evidence, method, [some for group in chosen.values() for some in group])
    for size, values in zip(chosen, found.split(list(map(len, chosen.values()))), strict=True):
        start = {"method": method, "members": len(evidence.members), "samples": size}
        yield start | CLEAN._asdict() | _spread(values)


def clean_nll(evidence: Evidence, method: str, draws: Subsets) -> Tensor:
    rows = evidence.spans[CLEAN]
    return nll_of_draws(((one.each[rows], one.shares) for one in evidence.scored(method)), draws)


def _steps(count: int, every: int) -> list[int]:
    """Each number up to `every`, and then ever longer steps."""
    later = np.geomspace(min(every, count), count, 6).round().astype(int).tolist()
    return sorted({*range(1, min(every, count)), *later})


def _spread(values: Tensor) -> dict[str, float]:
    mean, lowest, highest = (float(f(values)) for f in (torch.mean, torch.min, torch.max))
    return {"subsets": len(values), "nll": mean, "lowest": lowest, "highest": highest}

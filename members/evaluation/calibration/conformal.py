"""Split conformal prediction (Papadopoulos et al., 2002; Lei et al., 2018)."""

import math

import torch
from torch import Tensor

from members.evaluation.calibration.targets import rows_by_number
from members.likelihoods.classification import MAX_SCORE


def quantile(found: Tensor, coverage: float) -> float | None:
    """Return the ⌈(n + 1) · coverage⌉-th smallest of n scores, or None if n is too small."""
    rank = max(math.ceil(round((len(found) + 1) * coverage, 9)), 1)
    return found.kthvalue(rank).values.item() if rank <= len(found) else None


def by_class(
    found: Tensor, labels: Tensor, classes: int, coverage: float, pool_rare: bool = False
) -> list[float]:
    """Return a threshold for each class, from its own rows (Vovk, 2012; Sadinle et al., 2019).

    A class with too few rows is put in every set, since nothing else can promise to cover it.
    Several such classes would make the sets useless. So with `pool_rare` they share one threshold,
    from their rows together, or from all rows if those are still too few.
    """
    each = [quantile(found[rows], coverage) for rows in rows_by_number(labels, classes)]
    is_rare, of_rare = torch.tensor([one is None for one in each]), None
    if pool_rare and is_rare.sum() > 1:
        of_rare = quantile(found[is_rare[labels]], coverage)
        of_rare = quantile(found, coverage) if of_rare is None else of_rare
    return [next(one for one in (own, of_rare, MAX_SCORE) if one is not None) for own in each]


def least_rows(coverage: float) -> int:
    return math.ceil(round(coverage / (1 - coverage), 9))

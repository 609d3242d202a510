"""Split conformal prediction (Papadopoulos et al., 2002; Lei et al., 2018)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from members.evaluation.calibration.targets import paired, rows_by_number
from members.likelihoods import Predictive
from members.likelihoods.classification import MAX_SCORE
from members.likelihoods.interface import Threshold
from members.likelihoods.scores import Sample, Score, mean_score, share_score


def threshold(prediction: Predictive, targets: Tensor, coverage: float) -> float | None:
    prediction, targets = paired(prediction, targets)
    return quantile(prediction.conformal_scores(targets), coverage)


def quantile(found: Tensor, coverage: float) -> float | None:
    """Return the ⌈(n + 1) · coverage⌉-th smallest of n scores, or None if n is too small."""
    rank = max(math.ceil(round((len(found) + 1) * coverage, 9)), 1)
    return found.kthvalue(rank).values.item() if rank <= len(found) else None


def by_class(
    found: Tensor, labels: Tensor, classes: int, coverage: float, pool_rare: bool = False
) -> list[float]:
    """Return a threshold for each class, from its own rows (Vovk, 2012; Sadinle et al., 2019).

    Only a set that always holds it can promise to cover a class with too few rows. Several such
    classes would make the sets useless, so with `pool_rare` they share the threshold of their rows,
    or if those are still too few, of all rows.
    """
    each = [quantile(found[rows], coverage) for rows in rows_by_number(labels, classes)]
    is_rare, of_rare = torch.tensor([one is None for one in each]), None
    if pool_rare and is_rare.sum() > 1:
        of_rare = quantile(found[is_rare[labels]], coverage)
        of_rare = quantile(found, coverage) if of_rare is None else of_rare
    return [next(one for one in (own, of_rare, MAX_SCORE) if one is not None) for own in each]


def region_scores(
    prediction: Predictive, targets: Tensor, limit: Threshold | None, sample: Sample
) -> dict[str, Score]:
    """Return the regions' coverage and size. Rows count alike, as they do in the guarantee."""
    return pooled_scores(prediction, targets, [limit], [torch.arange(len(targets))], sample)


def pooled_scores(
    prediction: Predictive,
    targets: Tensor,
    limits: Sequence[Threshold | None],
    parts: Sequence[Tensor],
    sample: Sample,
) -> dict[str, Score]:
    """Return `region_scores` over all `parts`, each under its own limit. None skips a part."""
    hits, sizes = torch.zeros(len(targets), dtype=torch.bool), torch.zeros(len(targets)).double()
    known = torch.zeros_like(hits)
    for limit, rows in zip(limits, parts, strict=True):
        if limit is not None and len(rows):
            inside, size = (
                prediction if len(rows) == len(targets) else prediction[rows]
            ).region_stats(limit, targets[rows])
            hits[rows], sizes[rows], known[rows] = inside.flatten(), size.double(), True
    scores, sample = (Score(None), Score(None)), sample.unweighted()[known]
    if known.any():
        scores = share_score(hits[known], sample), mean_score(sizes[known], sample)
    return dict(zip(("conformal_coverage", prediction.region_metric), scores, strict=True))


def least_rows(coverage: float) -> int:
    return math.ceil(round(coverage / (1 - coverage), 9))

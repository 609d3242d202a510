"""Pick a candidate by its validation NLL, and measure how much that flatters the same rows."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from members.evaluation.calibration.cross_fitting import RowScores, folds
from members.likelihoods.scores import PLAIN, WeightsAndGroups

# A candidate replaces the default only if it gains this many standard errors. Clean rows cannot
# show what draws gain under a shift, so noise alone should not remove them.
LEAST_GAIN = 0.5


def select(
    scores: Sequence[RowScores],
    rows: Tensor | slice = slice(None),
    sample: WeightsAndGroups = PLAIN,
) -> int:
    """Return which candidate gains most on `rows` over the default, which is the first."""
    default = scores[0].nll[rows]
    sample = sample[rows]
    shares = sample.shares(len(default))

    def cautious_gap(at: int) -> float:
        gaps = scores[at].nll[rows] - default
        mean = sample.mean(gaps)
        return float(mean + LEAST_GAIN * sample.by_group(shares * (gaps - mean)).norm())

    return min(range(len(scores)), key=cautious_gap)


def held_out_minus_chosen(
    by_fold: Iterable[RowScores], chosen: RowScores, item_sizes: Tensor
) -> RowScores:
    """Take each fold's rows from the choice that was made without them, and subtract `chosen`."""
    gaps = RowScores(*map(torch.zeros_like, chosen))
    for fold, scores in zip(folds(item_sizes), by_fold, strict=True):
        for gap, held_out, own in zip(gaps, scores, chosen, strict=True):
            gap[fold] = (held_out - own)[fold]
    return gaps

"""Pick a candidate by its validation NLL, and measure how much that flatters the same rows."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from members.evaluation.calibration.cross_fitting import RowScores, folds
from members.likelihoods.scores import PLAIN, Sample
from orchestrator.search.unset import Candidate

# A candidate replaces the default only if it gains this many standard errors. Clean rows cannot
# show what draws gain under a shift, so noise alone should not remove them.
LEAST_GAIN = 0.5

Scores = Mapping[Candidate, RowScores]


def best(scores: Scores, rows: Tensor | slice = slice(None), sample: Sample = PLAIN) -> Candidate:
    """Return the candidate that gains most on `rows` over the default, which is the first."""
    default = next(iter(scores.values())).nll[rows]
    sample = sample[rows]
    shares = sample.shares(len(default))

    def cautious_gap(candidate: Candidate) -> float:
        gaps = scores[candidate].nll[rows] - default
        mean = sample.mean(gaps)
        return float(mean + LEAST_GAIN * sample.by_group(shares * (gaps - mean)).norm())

    return min(scores, key=cautious_gap)


def optimism(
    scores: Scores, item_sizes: Tensor, means: bool = False, sample: Sample = PLAIN
) -> RowScores:
    """Return each row's scores under the other folds' choice, minus those under all rows' choice.

    With `means`, score the mean weights at each choice's rate and window, where those were tried.
    """

    def scores_of(candidate: Candidate) -> RowScores:
        return scores.get(candidate._replace(scale=0.0) if means else candidate, scores[candidate])

    by_fold = (scores_of(best(scores, ~fold, sample)) for fold in folds(item_sizes))
    return held_out_minus_chosen(by_fold, scores_of(best(scores, sample=sample)), item_sizes)


def held_out_minus_chosen(
    by_fold: Iterable[RowScores], chosen: RowScores, item_sizes: Tensor
) -> RowScores:
    """Take each fold's rows from the choice that was made without them, and subtract `chosen`."""
    gaps = RowScores(*map(torch.zeros_like, chosen))
    for fold, scores in zip(folds(item_sizes), by_fold, strict=True):
        for gap, held_out, own in zip(gaps, scores, chosen, strict=True):
            gap[fold] = (held_out - own)[fold]
    return gaps

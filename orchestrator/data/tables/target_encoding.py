"""Target encoding (Micci-Barreca, 2001): describe a category by the targets of its training rows.

    encoding = (sum of the category's n targets) / (n + m),  for targets with a mean of 0

The smoothing m is the variance within categories over that between them, so this is the category's
expected effect under a random-effects model. A training row's own features leave out its fold, so
that the network cannot read the row's target from them.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import ndtri

from members.data.preprocessing.cells import texts
from members.data.preprocessing.columns import TargetEncoded
from members.likelihoods import UNLABELLED
from orchestrator.data.tables.outliers import Floats

FOLDS = 10
# The most classes or targets that describe a category.
MOST_SIGNALS = 10
# A category also gets a feature of its own if it has this many rows and is among the commonest.
LEAST_ROWS, MOST_ONE_HOT = 20, 50


def signals_of(targets: NDArray[Any]) -> Floats:
    """Return standardised columns to average: the commonest classes, or the targets' ranks.

    `targets` has labels, or floats with NaN for a missing one. Ranks resist a long tail.
    """
    if targets.ndim == 1 and targets.dtype.kind == "i":
        classes = np.argsort(-np.bincount(targets), kind="stable")[:-1]
        values = (targets[:, None] == classes[:MOST_SIGNALS]).astype(np.float64)
    else:
        frame = pd.DataFrame(targets.reshape(len(targets), -1)[:, :MOST_SIGNALS])
        frame = frame.mask(frame == UNLABELLED) if targets.dtype.kind == "i" else frame
        values = ndtri(((frame.rank() - 0.5) / frame.count()).to_numpy())
    centred = values - np.nanmean(values, axis=0)
    return np.nan_to_num(centred / np.maximum(np.nanstd(values, axis=0), 1e-12))


def fit_target_encoding(
    cells: pd.Series,
    signals: Floats,
    groups: NDArray[np.int64] | None = None,
    rare: Collection[str] = (),
) -> tuple[TargetEncoded, Floats]:
    """Return the column, and the cross-fitted statistics of the training rows `cells`.

    The rows of one of `groups` share a fold, since a new row's group will be unknown too. The
    `rare` categories are not stored, and their rows are encoded as an unknown value is.
    """
    names = texts(cells)
    counts = names.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    is_rare = counts.index.isin(list(rare))
    counts, stored = pd.concat([counts[~is_rare], counts[is_rare]]), int((~is_rare).sum())
    one_hot = min(int((counts.iloc[:stored] >= LEAST_ROWS).sum()), MOST_ONE_HOT)
    # In order of name, so that other rows of the same table give a category the same feature.
    counts = pd.concat([counts.iloc[:one_hot].sort_index(), counts.iloc[one_hot:]])
    codes, rows = counts.index.get_indexer(pd.Index(names)), np.asarray(counts, np.float64)

    def sums(chosen: Any) -> Floats:
        return np.column_stack(
            [np.bincount(codes[chosen], one, len(rows)) for one in signals[chosen].T]
        )

    totals = sums(slice(None))
    smoothing = _smoothing(signals, totals, rows)
    own, behind = np.empty_like(signals), rows[codes]
    folds = (np.arange(len(codes)) if groups is None else groups) % FOLDS
    for fold in (folds == number for number in range(FOLDS)):
        others = rows - np.bincount(codes[fold], minlength=len(rows))
        own[fold] = ((totals - sums(fold)) / (others[:, None] + smoothing))[codes[fold]]
        if groups is not None:
            behind[fold] = 1 + others[codes[fold]]
    # The last statistic is the log of how many rows the others were averaged over.
    own = np.column_stack([own, np.log(behind)])
    own[codes >= stored] = 0
    known = np.column_stack([totals / (rows[:, None] + smoothing), np.log1p(rows)])[:stored]
    known = np.vstack([known, np.zeros(known.shape[1])])
    # Effects keep the targets' scale, so that a column without any stays near zero.
    known[:, -1] -= own[:, -1].mean()
    own[:, -1] -= own[:, -1].mean()
    fields = list(counts.index[:stored]), not rare, one_hot, known.round(5).tolist()
    return TargetEncoded(str(cells.name), *fields, other_rows=int(rows[stored:].sum())), own


def _smoothing(signals: Floats, totals: Floats, rows: Floats) -> Floats:
    """Estimate both variances by one-way analysis of variance."""
    count, explained = len(signals), (totals**2 / rows[:, None]).sum(axis=0)
    within = ((signals**2).sum(axis=0) - explained) / max(count - len(rows), 1)
    between = (explained - (len(rows) - 1) * within) / (count - (rows**2).sum() / count)
    return np.maximum(within / np.maximum(between, 1e-4), 1e-3)

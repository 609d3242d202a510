"""Target encoding (Micci-Barreca, 2001): describe a category by the targets of its training rows.

    encoding = (sum of the category's n targets) / (n + m),  for targets with a mean of 0

The smoothing m is the variance within categories over that between them, so this is the category's
expected effect under a random-effects model. A training row's own features leave out its fold, so
that the network cannot read the row's target from them.
"""

from collections.abc import Collection
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from members.data.preprocessing.cells import texts
from members.data.preprocessing.columns import TargetEncoded
from members.likelihoods import UNLABELLED
from orchestrator.data.tables.outliers import Floats

FOLDS = 10
# The most classes or targets that describe a category.
MOST_SIGNALS = 10
# A category also gets a feature of its own if it has this many rows and is among the commonest.
LEAST_ROWS, MOST_ONE_HOT = 20, 50
# The most categories of a streamed table's column.
MOST_TALLIED = 200_000


def signals_of(targets: NDArray[Any]) -> Floats:
    """Return standardised columns to average: the commonest classes, or the targets' ranks.

    `targets` has labels, or floats with NaN for a missing one. Ranks resist a long tail.
    """
    if targets.ndim == 1 and targets.dtype.kind == "i":
        classes = np.argsort(-np.bincount(targets, minlength=2), kind="stable")[:-1]
        values = (targets[:, None] == classes[:MOST_SIGNALS]).astype(np.float64)
    else:
        frame = pd.DataFrame(targets.reshape(len(targets), -1)[:, :MOST_SIGNALS])
        frame = frame.mask(frame == UNLABELLED) if targets.dtype.kind == "i" else frame
        from scipy.special import ndtri

        values = ndtri(((frame.rank() - 0.5) / frame.count()).to_numpy())
    centred = values - np.nanmean(values, axis=0)
    return np.nan_to_num(centred / np.maximum(np.nanstd(values, axis=0), 1e-12))


def signals_like(targets: NDArray[Any], sampled: NDArray[Any], signals: Floats) -> Floats:
    """Give targets the signals of the nearest `sampled` ones, whose own are `signals`."""
    ours, theirs = (one.reshape(len(one), -1).astype(np.float64) for one in (targets, sampled))
    found = []
    for at, signal in enumerate(signals.T):
        column = min(at, theirs.shape[1] - 1)  # All the signals of classes come from one column.
        known, rows = np.unique(theirs[:, column], return_index=True)
        is_number = ~np.isnan(known)
        found.append(np.interp(ours[:, column], known[is_number], signal[rows[is_number]]))
    return np.nan_to_num(np.column_stack(found))


class Tally(NamedTuple):
    """What an encoding needs to know of training rows. The tallies of parts of a table add up.

    For each of the categories `names`, `rows` counts those in each fold, `sums` adds up their
    signals, and `totals` does so over all folds. `squares` sums the squared signals of all rows.
    `others` counts the rows whose category was dropped, to bound the memory.
    """

    names: pd.Index
    rows: Floats
    sums: Floats
    totals: Floats
    squares: Floats
    others: int = 0

    @classmethod
    def of(cls, names: pd.Series, signals: Floats, folds: NDArray[np.int64]) -> Self:
        codes, distinct = pd.factorize(names)
        cells, count = codes * FOLDS + folds, len(distinct)
        rows = np.bincount(cells, minlength=count * FOLDS).reshape(count, FOLDS).astype(np.float64)
        sums: Floats = np.column_stack(
            [np.bincount(cells, one, count * FOLDS) for one in signals.T]
        )
        totals: Floats = np.column_stack([np.bincount(codes, one, count) for one in signals.T])
        squares = (signals**2).sum(axis=0)
        return cls(pd.Index(distinct), rows, sums.reshape(count, FOLDS, -1), totals, squares)

    @property
    def counts(self) -> pd.Series:
        return pd.Series(self.rows.sum(axis=1), self.names)

    def plus(self, other: Self) -> Self:
        """Add another part's tally, and keep the commonest categories."""
        names, arrays = self.names.append(other.names).unique(), []
        for ours, theirs in zip(self[1:4], other[1:4], strict=True):
            arrays.append(both := np.zeros((len(names), *np.shape(ours)[1:])))
            both[: len(self.names)] = ours
            both[names.get_indexer(other.names)] += theirs
        counts = arrays[0].sum(axis=1)
        kept = np.sort(np.argsort(-counts, kind="stable")[:MOST_TALLIED])
        others = self.others + other.others + int(counts.sum() - counts[kept].sum())
        rows, sums, totals = (one[kept] for one in arrays)
        return type(self)(names[kept], rows, sums, totals, self.squares + other.squares, others)


class CrossFitted(NamedTuple):
    """The statistics that training rows get, by fold and category. The last is for any other."""

    categories: pd.Index
    statistics: Floats

    def of(self, cells: pd.Series, folds: NDArray[np.int64]) -> Floats:
        return self.statistics[self.categories.get_indexer(pd.Index(texts(cells))), folds]


def folds_of(rows: int, groups: NDArray[np.int64] | None) -> NDArray[np.int64]:
    """The rows of a group share a fold, since a new row's group will be unknown too."""
    return (np.arange(rows) if groups is None else groups) % FOLDS


def fit_target_encoding(
    cells: pd.Series,
    signals: Floats,
    groups: NDArray[np.int64] | None = None,
    rare: Collection[str] = (),
    tally: Tally | None = None,
) -> tuple[TargetEncoded, CrossFitted]:
    """Fit a column to the training rows `cells`. If those are a sample, `tally` is of all rows.

    The `rare` categories are not stored, and their rows are encoded as an unknown value is.
    """
    folds = folds_of(len(cells), groups)
    tally = tally or Tally.of(texts(cells), signals, folds)
    counts = tally.counts.sort_index().sort_values(ascending=False, kind="stable")
    is_rare = counts.index.isin(list(rare))
    counts, stored = pd.concat([counts[~is_rare], counts[is_rare]]), int((~is_rare).sum())
    one_hot = min(int((counts.iloc[:stored] >= LEAST_ROWS).sum()), MOST_ONE_HOT)
    # In order of name, so that other rows of the same table give a category the same feature.
    counts = pd.concat([counts.iloc[:one_hot].sort_index(), counts.iloc[one_hot:]])
    order, rows = tally.names.get_indexer(counts.index), np.asarray(counts, np.float64)
    totals, names = tally.totals[order], counts.index[:stored]
    squares = tally.squares * (rows.sum() / (rows.sum() + tally.others))
    smoothing = _smoothing(squares, totals, rows)

    # The last statistic is the log of how many rows the others were averaged over.
    others = (rows[:, None] - tally.rows[order])[:stored]
    own = np.zeros((stored + 1, FOLDS, len(squares) + 1))
    own[:-1, :, :-1] = totals[:stored, None] - tally.sums[order[:stored]]
    own[:-1, :, :-1] /= others[..., None] + smoothing
    own[:-1, :, -1] = np.log(rows[:stored, None] if groups is None else 1 + others)
    known = np.column_stack([totals / (rows[:, None] + smoothing), np.log1p(rows)])[:stored]
    known = np.vstack([known, np.zeros(known.shape[1])])
    # Effects keep the targets' scale, so that a column without any stays near zero.
    centre = CrossFitted(names, own).of(cells, folds)[:, -1].mean()
    known[:, -1] -= centre
    own[..., -1] -= centre
    fields = list(names), not (rare or tally.others), one_hot, known.round(5).tolist()
    unknown = int(rows[stored:].sum()) + tally.others
    return TargetEncoded(str(cells.name), *fields, other_rows=unknown), CrossFitted(names, own)


def _smoothing(squares: Floats, totals: Floats, rows: Floats) -> Floats:
    """Estimate both variances by one-way analysis of variance."""
    count, explained = rows.sum(), (totals**2 / rows[:, None]).sum(axis=0)
    within = (squares - explained) / max(count - len(rows), 1)
    between = (explained - (len(rows) - 1) * within) / (count - (rows**2).sum() / count)
    return np.maximum(within / np.maximum(between, 1e-4), 1e-3)

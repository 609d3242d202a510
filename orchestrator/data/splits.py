"""Divide rows into stratified splits by a seed, keeping the rows of a group or a time together."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from members.errors import InputError
from members.seeds import derive_seed
from orchestrator.settings.sections import Data

RowNumbers = NDArray[np.int64]

# The words that name each split in a folder's name or a table's cell.
SPLIT_NAMES = {
    "train": ("train", "training"),
    "test": ("test", "testing"),
    "validation": ("validation", "val", "valid"),
}
SPLIT_OF_WORD = {word: split for split, words in SPLIT_NAMES.items() for word in words}


class Keys(NamedTuple):
    """Each row's class, and perhaps its group's number and its time."""

    labels: RowNumbers
    groups: RowNumbers | None = None
    times: NDArray[np.float64] | None = None


def stratified_order(labels: RowNumbers, seed: int) -> RowNumbers:
    """Shuffle the rows so that every prefix and suffix has the classes in proportion.

    One row of each class comes first. A subset is a prefix, so smaller ones lie within larger
    ones; rows are held out from the far end, so no class leaves the training set.
    """
    generator = np.random.default_rng(seed)
    position = np.empty(len(labels))
    for label in np.unique(labels):
        rows = generator.permutation(np.flatnonzero(labels == label))
        position[rows] = (np.arange(len(rows)) + generator.random()) / len(rows)
        position[rows[0]] -= 1
    return np.argsort(position, kind="stable")


def choose_rows(
    pools: Mapping[str, Keys], settings: Data, seed: int, test: bool, has_test: bool, classes: int
) -> dict[str, tuple[str, RowNumbers]]:
    """Return, for each split, the name of the pool that it comes from and its rows there.

    A pool is the rows that the user gave for a split. Missing splits are held out of the pool
    "train": as single rows, or in blocks, which are random groups or the latest times.
    `test=False` skips only the test split.
    """
    if has_test and settings.folds:
        raise InputError("data.folds: this data has a test split of its own")
    if settings.fold is not None and not settings.folds and not settings.test_rows:
        raise InputError("data.fold: goes with data.folds or data.test_rows")

    def order(name: str) -> tuple[RowNumbers, RowNumbers]:
        return _ordered(pools[name], derive_seed(seed, "split", name))

    (train, blocks), tested = order("train"), {}
    in_blocks, fraction = bool(settings.group or settings.time), settings.validation_fraction
    draws_validation = "validation" not in pools and fraction > 0
    if in_blocks:
        _check_enough(int(blocks.max()) + 1, settings, has_test, draws_validation)
    if not has_test:
        if in_blocks:
            start, stop = _test_blocks(blocks, settings, kept=1 + draws_validation)
        else:
            start, stop = _test_rows(len(train), settings)
        if test:
            tested["test"] = "train", train[start:stop][::-1][: settings.test_examples]
        # What follows a fold in time must not be trained on.
        rest = np.r_[:start] if settings.time else np.r_[:start, stop : len(train)]
        train, blocks = train[rest], blocks[rest]
    elif test:
        given = order("test")[0]
        tested["test"] = "test", (given[::-1] if in_blocks else given)[: settings.test_examples]

    held = fraction * min(len(train), (settings.train_examples or len(train)) / (1 - fraction))
    cut = len(train)
    if draws_validation:
        cut = _nearest(_starts(blocks)[1:], cut - held) if in_blocks else cut - round(held)
    train, validation = train[:cut], ("train", train[cut:])
    if "validation" in pools:
        validation = "validation", order("validation")[0]
    most = settings.train_examples or len(train)
    train = train[-most:] if settings.time else train[:most]
    if len(train) < max(classes, 1):
        need = f" for {classes} classes" if classes else ""
        raise InputError(
            f"data: {len(train)} training examples are left{need}; add more, raise "
            "data.train_examples, or lower data.validation_fraction or data.test_fraction"
        )
    return {"train": ("train", train), "validation": validation} | tested


def drawn_splits(picked: Mapping[str, tuple[str, RowNumbers]]) -> tuple[str, ...]:
    """Return the splits that `choose_rows` held out of the training pool."""
    return tuple(split for split, (pool, _) in picked.items() if pool == "train" != split)


def gathered(splits: Mapping[str, Any], rows: Mapping[str, RowNumbers]) -> tuple[NDArray[Any], ...]:
    """Join those `rows` of several splits. Each split is a tuple of arrays, as the result is."""
    each = ([array[own] for array in splits[split]] for split, own in rows.items())
    return tuple(map(np.concatenate, zip(*each, strict=True)))


def fold_of(settings: Data, count: int) -> int:
    if (fold := settings.fold or 0) >= count:
        raise InputError(f"data.fold: there are {count} folds, from 0 to {count - 1}; got {fold}")
    return fold


def _ordered(keys: Keys, seed: int) -> tuple[RowNumbers, RowNumbers]:
    """Return the rows sorted by block, and each one's block. The last blocks are held out first.

    Groups are shuffled, and stratified by their rarest class. With times, they are then sorted by
    their earliest time. Without groups or times, each row is a block of its own.
    """
    labels, groups, times = keys
    if groups is None and times is None:
        return stratified_order(labels, seed), np.arange(len(labels))
    if groups is None:
        assert times is not None
        blocks = np.unique(times, return_inverse=True)[1]
    else:
        count, rarity = groups.max() + 1, np.bincount(labels).argsort(kind="stable").argsort()
        rarest = np.full(count, rarity.max())
        np.minimum.at(rarest, groups, rarity[labels])
        shuffled = stratified_order(rarest, seed)
        if times is not None:
            firsts = np.full(count, np.inf)
            np.minimum.at(firsts, groups, times)
            shuffled = shuffled[firsts[shuffled].argsort(kind="stable")]
        blocks = shuffled.argsort()[groups]
    rows = np.random.default_rng(seed).permutation(len(blocks))
    rows = rows[blocks[rows].argsort(kind="stable")]
    return rows, blocks[rows]


def _test_rows(rows: int, settings: Data) -> tuple[int, int]:
    """Return where the test rows start and stop."""
    if not settings.folds:
        return rows - max(round(settings.test_fraction * rows), 1), rows
    if settings.folds > rows:
        raise InputError(f"data.folds: {settings.folds} is more than the {rows} rows")
    held = np.array_split(np.arange(rows), settings.folds)[fold_of(settings, settings.folds)]
    return held[0], held[-1] + 1


def _test_blocks(blocks: RowNumbers, settings: Data, kept: int) -> tuple[int, int]:
    """Return where the test rows start and stop, between blocks. At least `kept` blocks remain."""
    starts, rows = _starts(blocks), len(blocks)
    if not settings.folds:
        return _nearest(starts[kept:], rows * (1 - settings.test_fraction)), rows
    # In time, the first part is only ever trained on, as in scikit-learn's TimeSeriesSplit.
    first = int(bool(settings.time))
    parts, edges = settings.folds + first, [0]
    for part in range(1, parts):
        later = starts[kept if first else 0 : len(starts) - (parts - 1 - part)]
        edges.append(_nearest(later[later > edges[-1]], rows * part / parts))
    fold = first + fold_of(settings, settings.folds)
    start, stop = [*edges, rows][fold : fold + 2]
    if ((starts < start) | (starts >= stop)).sum() < kept:
        raise InputError(
            f"data.group: fold {fold} holds all groups of '{settings.group}' but one, which cannot "
            "both train and validate; raise data.folds"
        )
    return start, stop


def _check_enough(blocks: int, settings: Data, has_test: bool, draws_validation: bool) -> None:
    tested = 0 if has_test else settings.folds or 1
    least = 1 + draws_validation + tested
    if settings.folds and not settings.time:  # A fold trains while another is tested on.
        least = max(settings.folds, 2 + draws_validation)
    if blocks < least:
        key, unit = ("group", "group(s)") if settings.group else ("time", "distinct time(s)")
        what = f"{settings.folds} folds" if settings.folds else "the splits"
        raise InputError(
            f"data.{key}: '{getattr(settings, key)}' has {blocks} {unit} to divide, and {what} "
            f"need at least {least}, since none may lie in two; name a column with more values, or "
            f"leave out data.{key}"
        )


def _starts(blocks: RowNumbers) -> RowNumbers:
    return np.flatnonzero(np.diff(blocks, prepend=-1))


def _nearest(positions: RowNumbers, wanted: float) -> int:
    return int(positions[np.abs(positions - wanted).argmin()])

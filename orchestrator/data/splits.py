"""Seeded, stratified splits and subsets."""

from collections.abc import Mapping, Sized

import numpy as np
from numpy.typing import NDArray

from members.errors import InputError
from members.seeds import derive_seed
from orchestrator.settings.sections import Data

Rows = NDArray[np.int64]


def stratified_order(labels: Rows, seed: int) -> Rows:
    """All rows, ordered so that each run from either end has the classes in proportion.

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


def hold_out(order: Rows, count: int) -> tuple[Rows, Rows]:
    """The rows that stay, and the last `count`."""
    cut = max(len(order) - count, 0)
    return order[:cut], order[cut:]


def choose_rows(
    strata: Mapping[str, Rows],
    settings: Data,
    seed: int,
    test: bool,
    has_test: bool,
    classes: Sized = (),
) -> dict[str, tuple[str, Rows]]:
    """For each split, a pool and its rows. `strata` has the labels of each pool that was given.

    What is not given is held out of the pool "train". Without `test`, the other splits are the
    same, and a test pool that the data has need not be opened.
    """

    def order(name: str) -> Rows:
        return stratified_order(strata[name], derive_seed(seed, "split", name))

    train, tested = order("train"), {}
    if has_test and settings.folds:
        raise InputError("data.folds: this data has a test split of its own")
    if settings.fold is not None and not settings.folds and not settings.test_rows:
        raise InputError("data.fold: goes with data.folds or data.test_rows")
    if not has_test:
        train, held = _without_test(train, settings)
        if test:
            tested["test"] = "train", held[::-1][: settings.test_examples]
    elif test:
        tested["test"] = "test", order("test")[: settings.test_examples]
    if "validation" in strata:
        validation = "validation", order("validation")
    else:
        fraction = settings.validation_fraction
        used = min(len(train), (settings.train_examples or len(train)) / (1 - fraction))
        train, held = hold_out(train, round(fraction * used))
        validation = "train", held
    train = train[: settings.train_examples]
    if len(train) < max(len(classes), 1):
        need = f" for {len(classes)} classes" if len(classes) else ""
        raise InputError(
            f"data: {len(train)} training examples are left{need}; add more, raise "
            "data.train_examples, or lower data.validation_fraction or data.test_fraction"
        )
    return {"train": ("train", train), "validation": validation} | tested


def drawn_splits(picked: Mapping[str, tuple[str, Rows]]) -> tuple[str, ...]:
    """Those of the splits from `choose_rows` that it held out of the training pool."""
    return tuple(split for split, (pool, _) in picked.items() if pool == "train" != split)


def _without_test(order: Rows, settings: Data) -> tuple[Rows, Rows]:
    if not settings.folds:
        return hold_out(order, max(round(settings.test_fraction * len(order)), 1))
    if settings.folds > len(order):
        raise InputError(f"data.folds: {settings.folds} is more than the {len(order)} rows")
    folds = np.array_split(order, settings.folds)
    held = folds.pop(fold_of(settings, len(folds)))
    return np.concatenate(folds), held


def fold_of(settings: Data, count: int) -> int:
    if (fold := settings.fold or 0) >= count:
        raise InputError(f"data.fold: there are {count} folds, from 0 to {count - 1}; got {fold}")
    return fold

"""Seeded, stratified splits and subsets."""

import numpy as np
from numpy.typing import NDArray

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

"""Redraw a share of the training and validation labels. A new label may equal the old one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from members.errors import InputError
from members.likelihoods import UNLABELLED, TaskKind
from members.seeds import derive_seed

NOISY_SPLITS = ("train", "validation")


def check_has_labels(share: float, task: TaskKind) -> None:
    if share and task == "regression":
        raise InputError("data.label_noise: goes with classes or labels, not regression")


def with_noise(
    labels: NDArray[Any], classes: int, share: float, seed: int, split: str
) -> NDArray[Any]:
    """Return a split's labels as the run uses them."""
    if not share or split not in NOISY_SPLITS:
        return labels
    return redrawn(labels, labels != UNLABELLED, classes, share, noise_generator(seed, split))


def noise_generator(seed: int, *path: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, "label noise", *path))


def redrawn(
    labels: NDArray[Any],
    labelled: NDArray[np.bool_],
    classes: int,
    share: float,
    generator: np.random.Generator,
    offset: float = 0.5,
) -> NDArray[Any]:
    """Draw that share of the `labelled` positions anew, with every class equally likely.

    A larger share keeps the new labels of a smaller one. The count is rounded up if its fraction
    exceeds `offset`.
    """
    positions = generator.permutation(np.flatnonzero(labelled))
    new = generator.integers(classes, size=len(positions))
    chosen = np.arange(len(positions)) + offset < share * len(positions)
    noisy = labels.copy()
    noisy.flat[positions[chosen]] = new[chosen]
    return noisy

"""Redraw a share of the training and validation labels. A new label may equal the old one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from members.data.datasets import TARGET_KEYS, Items
from members.errors import InputError
from members.likelihoods import UNLABELLED, TaskKind
from members.seeds import derive_seed
from orchestrator.data.splits import RowNumbers

NOISY_SPLITS = ("train", "validation")
_NOT_IN_ITEMS = (
    "data.label_noise needs each item to hold its labels as the batch has them: as its last "
    "entry, or under 'labels'. Add the noise in your function instead"
)


def check_has_labels(share: float, task: TaskKind) -> None:
    if share and task == "regression":
        raise InputError("data.label_noise: goes with classes or labels, not regression")


def with_noise(
    labels: NDArray[Any], classes: int, share: float, seed: int, split: str
) -> NDArray[Any]:
    """Return a split's labels as the run uses them."""
    if not share or split not in NOISY_SPLITS:
        return labels
    return _redrawn(labels, labels != UNLABELLED, classes, share, _generator(seed, split))


def _generator(seed: int, *path: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, "label noise", *path))


def _redrawn(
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


class Relabelled(torch.utils.data.Dataset[Any]):
    """A user's `dataset`, with that share of the labels of its `rows` redrawn, unless masked."""

    def __init__(
        self,
        dataset: Any,
        rows: RowNumbers,
        classes: int,
        share: float,
        seed: int,
        split: str,
        ignore_index: int | None,
    ) -> None:
        self._dataset, self._classes, self._share = dataset, classes, share
        self._stream = seed, split
        self._masks = [UNLABELLED] if ignore_index is None else [UNLABELLED, ignore_index]
        # Evenly spread offsets make the share exact, though each item is redrawn on its own.
        self._offsets = np.ones(len(dataset))
        self._offsets[rows] = (_generator(seed, split).permutation(len(rows)) + 0.5) / len(rows)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        item = self._dataset[index]
        key, labels = _labels_in(item)
        generator, labelled = _generator(*self._stream, index), ~np.isin(labels, self._masks)
        offset = self._offsets[index]
        new = _redrawn(labels, labelled, self._classes, self._share, generator, offset)
        if isinstance(item[key], Tensor):
            value: Any = torch.from_numpy(new).to(item[key].device)
        else:
            value = new if isinstance(item[key], np.ndarray) else new.tolist()
        if isinstance(item, Mapping):
            return {**item, key: value}
        return getattr(item, "_make", type(item))([*item[:-1], value])


def check_items_hold_labels(items: Items) -> None:
    """Refuse data whose labels come from its `collate`, which would hide or distort the noise."""
    first = [items.dataset[index] for index in items.indices[: items.batch_size].tolist()]
    own = np.concatenate([_labels_in(item)[1].ravel() for item in first])
    once = replace(items, dataset=first, indices=torch.arange(len(first)))
    batched = once.batch(slice(None))[1].cpu().numpy()
    # Padding may add labels to the batch.
    if not np.isin(own[own != UNLABELLED], batched).all():
        raise InputError(_NOT_IN_ITEMS)


def _labels_in(item: Any) -> tuple[Any, NDArray[Any]]:
    key: Any = -1 if isinstance(item, tuple | list) and len(item) > 1 else None
    if isinstance(item, Mapping):
        key = next((name for name in TARGET_KEYS if name in item), None)
    value = None if key is None else item[key]
    labels = np.asarray(value.cpu() if isinstance(value, Tensor) else value)
    if labels.dtype.kind not in "biuf":
        raise InputError(_NOT_IN_ITEMS)
    return key, labels

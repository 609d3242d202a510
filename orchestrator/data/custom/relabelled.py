"""Give the items of a user's dataset noisy labels, without changing that dataset."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from members.data.datasets import TARGET_KEYS, Items
from members.errors import InputError
from members.likelihoods import UNLABELLED
from orchestrator.data.label_noise import noise_generator, redrawn
from orchestrator.data.splits import RowNumbers

_NOT_IN_ITEMS = (
    "data.label_noise needs each item to hold its labels as the batch has them: as its last "
    "entry, or under 'labels'. Add the noise in your function instead"
)


class Relabelled(torch.utils.data.Dataset[Any]):
    """`dataset`, with that share of the labels of its `rows` redrawn. Masked ones stay masked."""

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
        self._offsets[rows] = (noise_generator(seed, split).permutation(len(rows)) + 0.5) / len(
            rows
        )

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        item = self._dataset[index]
        key, labels = _labels_in(item)
        generator, labelled = noise_generator(*self._stream, index), ~np.isin(labels, self._masks)
        new = redrawn(labels, labelled, self._classes, self._share, generator, self._offsets[index])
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

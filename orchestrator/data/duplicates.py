"""Find held-out rows that are in another split too: as copies, or as items of one dataset."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Subset

from members.nn.models import Batch, tensors_held

Fingerprints = NDArray[np.int64]


def fingerprints(*arrays: np.ndarray) -> Fingerprints:
    """Hash each row of the arrays together, to 64 bits. The hashes hold within one process."""
    contents = (
        map(tuple, array) if array.dtype == object else map(np.ndarray.tobytes, array[:, None])
        for array in arrays
    )
    return np.fromiter(map(hash, zip(*contents, strict=True)), np.int64)


def item_fingerprints(batch: Batch, items: int) -> Fingerprints:
    """Hash each item's inputs and targets. Return none if a collate function has joined them."""
    tensors = tensors_held(batch)
    is_by_item = all(t.shape[:1] == (items,) and t.layout == torch.strided for t in tensors)
    if len(tensors) < 2 or not is_by_item:
        return fingerprints()
    flat = (
        t.detach().cpu().flatten().clone(memory_format=torch.contiguous_format) for t in tensors
    )
    return fingerprints(
        *(t.view(torch.uint8).numpy().reshape(items, t.nbytes // items) for t in flat)
    )


def copies_note(
    held: Fingerprints, seen: Fingerprints, what: str, others: str, least_share: float = 0
) -> list[str]:
    """Return a note if rows of `held` are among those `seen`. `what` and `others` name the two."""
    copies = np.isin(held, seen).sum()
    if not copies or copies < least_share * len(held):
        return []
    return [
        f"{copies:,} of {len(held):,} {what} are identical to {others}; unless such repeats are "
        "natural in this data, remove them, since they flatter the scores"
    ]


def overlap(datasets: Mapping[str, Any]) -> str | None:
    """Return a message if two splits are the same dataset, or overlapping subsets of one."""
    origins = {split: _origins(dataset) for split, dataset in datasets.items()}
    for first, second in combinations(origins, 2):
        ours, theirs = origins[first], origins[second]
        shared = sum(
            len(np.intersect1d(ours[ours[:, 0] == base, 1], theirs[theirs[:, 0] == base, 1]))
            for base in np.intersect1d(ours[:, 0], theirs[:, 0])
        )
        if shared:
            absent = "validation" if "validation" in (first, second) else second
            return (
                f"the {first} and {second} splits share {shared:,} item(s), so scores would be too "
                f"good; give each item to one split, or leave '{absent}' out, and it is held out "
                "of 'train'"
            )
    return None


def _origins(dataset: Any) -> NDArray[np.int64]:
    """For each item, the identity of the dataset that holds it, and its index there."""
    if type(dataset) is ConcatDataset:
        return np.concatenate([_origins(one) for one in dataset.datasets])
    if isinstance(dataset, Subset) and hasattr(dataset.dataset, "__len__"):
        origins, indices = _origins(dataset.dataset), np.asarray(dataset.indices)
        # A dataset may also be indexed by keys of its own.
        if indices.ndim == 1 and indices.dtype.kind in "iu" and indices.max() < len(origins):
            return origins[indices]
    return np.stack([np.full(len(dataset), id(dataset)), np.arange(len(dataset))], axis=1)

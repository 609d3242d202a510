"""Detect items of user-defined datasets that are in two splits."""

import hashlib
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, Subset

from members.nn.models import Batch, tensors_held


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


def fingerprints(batch: Batch, items: int) -> list[bytes]:
    """A digest of each item's inputs and targets; empty if a collate has joined the items."""
    tensors = tensors_held(batch)
    if len(tensors) < 2 or any(
        t.shape[:1] != (items,) or t.layout != torch.strided for t in tensors
    ):
        return []
    digests = [hashlib.sha256() for _ in range(items)]
    for tensor in tensors:
        flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        rows = flat.view(torch.uint8).numpy().reshape(items, flat.nbytes // items)
        for digest, row in zip(digests, rows, strict=True):
            digest.update(row.data)
    return [digest.digest()[:12] for digest in digests]


def copy_notes(prints: Mapping[str, list[bytes]]) -> Iterator[str]:
    """Warn about equal items. They are no error: data with few possible inputs repeats them."""
    for first, second in combinations(prints, 2):
        known = set(prints[first])
        if copies := sum(one in known for one in prints[second]):
            yield (
                f"{copies:,} of the {len(prints[second]):,} {second} items equal a {first} item in "
                "inputs and targets: unless such repeats are natural in this data, scores are too "
                "good"
            )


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

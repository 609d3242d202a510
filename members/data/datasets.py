"""Serve batches from a torch `Dataset`, with its random transforms seeded."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from members.data.batches import Batches
from members.errors import InputError
from members.likelihoods import TaskKind
from members.likelihoods.classification import UNLABELLED
from members.nn.models import Batch
from members.nn.transfer import send
from members.seeds import seeded

TARGET_KEYS = ("labels", "label", "targets", "target")
# Regression targets of any other type, such as bool or bfloat16, lack some arithmetic.
NUMBERS = (
    *(torch.float16, torch.float32, torch.float64),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)


@dataclass(frozen=True, eq=False)
class Items(Batches):
    """Batches of the items of `dataset` at `indices`.

    `squeeze` drops a last target dimension of size 1. With a `task`, targets are cast to the type
    that its likelihood takes, and those that equal `ignore_index` are masked.

    Random transforms use the global generators, so items are loaded on the calling thread. Copies
    to a GPU are only queued, so it works on earlier batches while the next is loaded.
    """

    PER_ROW = ("indices",)
    dataset: Any
    indices: Tensor
    collate: Callable[[list[Any]], Any]
    batch_size: int
    squeeze: bool = False
    task: TaskKind | None = None
    ignore_index: int | None = None
    device: torch.device | str = "cpu"

    def batch(self, rows: slice) -> Batch:
        return self._collated(self.indices[rows], "in order", rows.start or 0)

    def epoch(self, seed: int, start: int = 0) -> Iterator[Batch]:
        indices = self.indices[self._order(seed)]
        for number, rows in enumerate(self._slices(start), start):
            yield self._collated(indices[rows], seed, number)

    def _collated(self, indices: Tensor, *seed: int | str) -> Batch:
        with seeded("items", *seed):
            inputs, targets = _as_pair(self.collate([self.dataset[i] for i in indices.tolist()]))
        targets = targets.squeeze(-1) if self.squeeze else targets
        return send(inputs, self.device), send(self._typed(targets), self.device)

    def _typed(self, targets: Tensor) -> Tensor:
        if self.task is None:
            return targets
        ignored = self.ignore_index
        if self.task == "classification":
            labels = targets.long()
            return labels if ignored is None else labels.masked_fill(labels == ignored, UNLABELLED)
        if targets.dtype not in NUMBERS or (
            ignored is not None and not targets.is_floating_point()
        ):
            targets = targets.float() if targets.itemsize <= 2 else targets.double()
        if ignored is None:
            return targets
        return targets.masked_fill(targets.double() == ignored, math.nan)


def _as_pair(batch: Any) -> Batch:
    inputs: Any = None
    targets = None
    if isinstance(batch, Mapping):
        inputs = dict(batch)
        targets = inputs.pop(next((key for key in TARGET_KEYS if key in batch), ""), None)
    elif isinstance(batch, tuple | list) and len(batch) > 1:
        inputs, targets = batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]
    if not isinstance(targets, Tensor) or targets.is_complex():
        raise InputError(
            "a batch must be (inputs, targets) or a dict with 'labels', and its targets a tensor "
            f"of numbers; got {batch!r:.60}"
        )
    return inputs, targets.detach()

"""Serve batches from shards. Only a window of rows is in memory, while the next one is read."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from members.data.batches import Batches
from members.data.shards import BlockOrder, Fields, Shards, is_weighted
from members.nn.models import Batch
from members.seeds import derive_seed

# However large its rows are, a window has about this many batches or more.
LEAST_BATCHES = 4


@dataclass(frozen=True, eq=False)
class Streamed(Batches):
    """`in_memory(inputs, targets, first_row)` makes the batches of some rows that were read."""

    shards: Shards
    batch_size: int
    in_memory: Callable[[Tensor, Tensor, int], Batches]

    @property
    def rows(self) -> int:
        return self.shards.rows

    @property
    def is_weighted(self) -> bool:
        return is_weighted(self.shards.record)

    def batch(self, rows: slice) -> Batch:
        return self._range(rows).batch(slice(None))

    def shifted(self, rows: slice, shift: str, severity: int, seed: int) -> Batch:
        return self._range(rows).shifted(slice(None), shift, severity, seed)

    def subset(self, rows: Tensor) -> Any:
        return self._loaded(self.shards.take(rows.numpy()))

    def sample(self, rows: int, seed: int) -> Any:
        """Draw from the first window of an epoch, or from as many as that takes."""
        windows = math.ceil(rows / self.shards.window_rows)
        stop = min(windows * self.shards.window_rows, self.rows)
        first = BlockOrder(self.shards, derive_seed(seed, "rows")).read(0, stop)
        return self._loaded(first).sample(rows, seed)

    def __iter__(self) -> Iterator[Batch]:
        for _, _, window in self._windows(lambda a, b: self.shards.take(np.arange(a, b)), 0):
            yield from window

    def epoch(self, seed: int, start: int = 0) -> Iterator[Batch]:
        for number, first, window in self._windows(BlockOrder(self.shards, seed).read, start):
            yield from window.epoch(derive_seed(seed, "window", number), max(start - first, 0))

    def _windows(
        self, read: Callable[[int, int], Fields], start: int
    ) -> Iterator[tuple[int, int, Batches]]:
        """Yield the windows from batch `start` on, each after its number and its first batch's.

        They are of one size, since a small last window would be badly mixed.
        """
        batches, size = len(self), self.batch_size
        count = math.ceil(batches / max(self.shards.window_rows // size, LEAST_BATCHES))
        firsts = [batches * number // count for number in range(count)]
        spans = list(pairwise([*(first * size for first in firsts), self.rows]))
        if start >= batches:
            return
        begun = int(np.searchsorted(firsts, start, "right")) - 1
        thread = ThreadPoolExecutor(1)
        try:
            reading = thread.submit(read, *spans[begun])
            for number in range(begun, count):
                fields = reading.result()
                if number + 1 < count:
                    reading = thread.submit(read, *spans[number + 1])
                yield number, firsts[number], self._loaded(fields)
        finally:  # A read may be waiting for a store that is away.
            thread.shutdown(wait=False)

    def _range(self, rows: slice) -> Batches:
        start, stop, step = rows.indices(self.rows)
        return self._loaded(self.shards.take(np.arange(start, stop, step)), start)

    def _loaded(self, fields: Fields, first_row: int = 0) -> Batches:
        inputs, targets = (torch.from_numpy(fields[name]) for name in ("inputs", "targets"))
        return self.in_memory(inputs, targets, first_row)

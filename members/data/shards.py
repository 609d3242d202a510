"""Rows that lie in files, called shards, and an order that reads them in large pieces.

A shard holds records of one size. It is read a block at a time, and each block has a checksum.
"""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

BLOCK_BYTES = 2**18
# The rows of this many blocks are shuffled together.
WINDOW_BLOCKS = 128
READING_THREADS = 8
# `start` is a block's first row within its shard, and `weight` the sum of its rows' weights.
BLOCK = np.dtype(
    [("shard", "<i4"), ("start", "<i4"), ("rows", "<i4"), ("checksum", "<u4"), ("weight", "<f8")]
)
WEIGHT = "weight"
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2

Numbers = NDArray[np.int64]
# Some rows: an array for each field of their records.
Fields = dict[str, NDArray[Any]]


class ShardFiles(Protocol):
    def read(self, name: str, start: int, count: int) -> bytes:
        """Return those bytes of a shard. Several threads call this at once."""

    def damaged(self, name: str) -> Exception:
        """Return the error for a shard that fails its checksum."""


def rows_per_block(record: np.dtype[Any]) -> int:
    return max(BLOCK_BYTES // record.itemsize, 1)


def blocks_of(records: NDArray[Any]) -> NDArray[Any]:
    """Describe the blocks of one shard, which gets the number 0."""
    size, found = rows_per_block(records.dtype), []
    for start in range(0, len(records), size):
        some = records[start : start + size]
        weight = some[WEIGHT].sum(dtype=np.float64) if is_weighted(some.dtype) else len(some)
        found.append((0, start, len(some), zlib.crc32(some.data), weight))
    return np.array(found, BLOCK)


def is_weighted(record: np.dtype[Any]) -> bool:
    return WEIGHT in (record.names or ())


@dataclass(frozen=True, eq=False)
class Shards:
    """The rows of one split. `blocks` are in the order of the files that the rows came from."""

    record: np.dtype[Any]
    names: Sequence[str]
    blocks: NDArray[Any]
    files: ShardFiles

    @cached_property
    def _ends(self) -> Numbers:
        return self.blocks["rows"].cumsum(dtype=np.int64)

    @property
    def rows(self) -> int:
        return int(self._ends[-1]) if len(self.blocks) else 0

    @property
    def window_rows(self) -> int:
        return WINDOW_BLOCKS * rows_per_block(self.record)

    def block(self, number: int) -> NDArray[Any]:
        shard, start, rows, checksum, _ = self.blocks[number].item()
        name, size = self.names[shard], self.record.itemsize
        content = self.files.read(name, start * size, rows * size)
        if len(content) != rows * size or zlib.crc32(content) != checksum:
            raise self.files.damaged(name)
        return np.frombuffer(content, self.record)

    def take(self, rows: Numbers) -> Fields:
        """Read the rows with those numbers, and each of their blocks once."""
        numbers = self._ends.searchsorted(rows, "right")
        order = numbers.argsort(kind="stable")
        parts = np.split(order, 1 + np.flatnonzero(np.diff(numbers[order]))) if len(rows) else []

        def read(at: int) -> tuple[Numbers, NDArray[Any]]:
            records = self.block(number := numbers[parts[at][0]])
            return parts[at], records[rows[parts[at]] - self._ends[number]]

        return self.gathered(len(rows), range(len(parts)), read)

    def gathered(
        self, rows: int, parts: range, read: Callable[[int], tuple[Any, NDArray[Any]]]
    ) -> Fields:
        """Join `rows` rows. For each of `parts`, `read` returns some records and their places."""
        fields = {name: np.empty(rows, self.record[name]) for name in self.record.names or ()}

        def fill(part: int) -> None:
            places, records = read(part)
            for name, values in fields.items():
                values[places] = records[name]

        if len(parts) == 1:
            fill(parts[0])
            return fields
        with ThreadPoolExecutor(READING_THREADS) as threads:
            list(threads.map(fill, parts))
        return fields

    def in_order(self) -> Iterator[Fields]:
        """Yield all rows, a window at a time."""
        for start in range(0, self.rows, self.window_rows):
            yield self.take(np.arange(start, min(start + self.window_rows, self.rows)))


class BlockOrder:
    """One epoch's rows, as a sequence of visits to blocks. It depends only on the seed.

    Visits are ordered by multiples of the golden ratio. So any run of them is spread evenly over
    the files, and holds the classes and times in proportion even if the files were sorted.

    With weights, rows are drawn in proportion to them, and a heavy block is visited several times.
    """

    def __init__(self, shards: Shards, seed: int, by_weight: bool = True) -> None:
        self._shards, self._seed = shards, seed
        self._by_weight = by_weight and is_weighted(shards.record)
        generator, most = np.random.default_rng(seed), rows_per_block(shards.record)
        draws = shards.blocks["rows"].astype(np.int64)
        if self._by_weight:
            draws = _systematic(shards.blocks["weight"], shards.rows, generator)
        visits = -(-draws // most)
        blocks = np.repeat(np.arange(len(draws)), visits)
        earlier = np.arange(len(blocks)) - (visits.cumsum() - visits)[blocks]
        rows = np.minimum(draws[blocks] - earlier * most, most)
        # Neighbours change places, or each block would always come after the same other one.
        count = len(blocks)
        near = np.argsort(np.arange(count) + generator.random(count) * count / WINDOW_BLOCKS * 4)
        order = near[np.argsort((generator.random() + np.arange(count) * GOLDEN_RATIO) % 1)]
        self._blocks, self._rows = blocks[order], rows[order]
        self._ends = self._rows.cumsum()

    def read(self, start: int, stop: int) -> Fields:
        """Return the epoch's rows from `start` up to `stop`. They are not yet shuffled."""
        first, last = self._ends.searchsorted([start, stop - 1], "right")

        def read(visit: int) -> tuple[slice, NDArray[Any]]:
            records, rows = self._shards.block(self._blocks[visit]), self._rows[visit]
            if self._by_weight:
                generator = np.random.default_rng([self._seed, visit])
                records = records.repeat(_systematic(records[WEIGHT], rows, generator))
            begins = self._ends[visit] - rows
            low, high = max(begins, start), min(begins + rows, stop)
            return slice(low - start, high - start), records[low - begins : high - begins]

        return self._shards.gathered(stop - start, range(first, last + 1), read)


def _systematic(weights: NDArray[Any], draws: int, generator: np.random.Generator) -> Numbers:
    """Share out the draws in proportion to the weights, each rounded up or down at random."""
    ends = weights.cumsum(dtype=np.float64)
    reached = np.floor(ends / ends[-1] * draws + generator.random()).clip(max=draws)
    return np.diff(reached.astype(np.int64), prepend=0)

"""What preparing a table and preparing images share: the workers, held-out shares, and mixing."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from members.data.shards import BlockOrder, Shards
from members.seeds import derive_seed
from orchestrator.data.rules import Rules
from orchestrator.progress import Display
from orchestrator.settings.sections import Data
from orchestrator.streaming.cache import (
    Prepared,
    Shard,
    ShardWriter,
    SourceCache,
    relayed,
    rows_per_shard,
)
from orchestrator.streaming.workers import R, T, Workers

# Unless the user sets their share, the validation and the test split each get about this many rows.
# The scores of every one are held in memory, and more would hardly narrow their intervals.
HELD_ROWS = 50_000
# A table's split is fitted to a sample, which must have some rows of each.
LEAST_FRACTION = 0.0005


class Preparation(NamedTuple):
    settings: Data
    seed: int
    rules: Rules
    workers: Workers
    display: Display

    def each(self, doing: str, work: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
        """Yield the results of the workers in order, and show how far they are."""
        try:
            self.display.count(doing, 0, len(items), "parts")
            for done, result in enumerate(self.workers.map(work, items), 1):
                self.display.count(doing, done, len(items), "parts")
                yield result
        finally:
            self.display.drop_bar(doing)


def held_fractions(settings: Data, rows: float, given: Collection[str]) -> dict[str, float]:
    """Return lower values for the unset fractions that would hold out too many of the rows."""
    most = float(f"{max(HELD_ROWS / rows, LEAST_FRACTION):.2g}")
    drawn = [split for split in ("validation", "test") if split not in given]
    keys = (f"{split}_fraction" for split in drawn if not (split == "test" and settings.folds))
    unset = (key for key in keys if key not in settings.model_fields_set)
    return {key: most for key in unset if getattr(settings, key) > most}


def mixed(prepared: Prepared, cache: SourceCache, write: ShardWriter, job: Preparation) -> Prepared:
    """Shuffle the training rows between any unmixed shards, which each hold rows of only one file.

    A member's window has few blocks. If the files were one for each of many classes, most classes
    would be missing from it. So each window of one epoch is shuffled and written anew. A block then
    has rows from as many files as a window has blocks, and a member's window the square of that.
    """
    record, written = prepared.shards["train"]
    if not any(one.name.startswith(write.unmixed_folder) for one in written):
        return prepared
    shards = relayed(cache.shards(record, written), job.workers.relay_to)
    count = math.ceil(shards.rows / shards.window_rows)
    spans = list(pairwise(shards.rows * number // count for number in range(count + 1)))
    order = BlockOrder(shards, derive_seed(job.seed, "mixing"), by_weight=False)
    each = job.each("mixing", partial(_mix, shards, order, write, job.seed), spans)
    return prepared._replace(shards={**prepared.shards, "train": (record, [*chain(*each)])})


def _mix(
    shards: Shards, order: BlockOrder, write: ShardWriter, seed: int, span: tuple[int, int]
) -> list[Shard]:
    fields, rows = order.read(*span), span[1] - span[0]
    shuffled = np.random.default_rng(derive_seed(seed, "mixing", *span)).permutation(rows)
    written = []
    for some in np.array_split(shuffled, math.ceil(rows / rows_per_shard(shards.record))):
        records = np.empty(len(some), shards.record)
        for name, values in fields.items():
            records[name] = values[some]
        written.append(write.final(records))
    return written

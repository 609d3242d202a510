"""Shuffle training rows between shards, which at first each hold rows of only one file.

A member's window has few blocks. If the files were one for each of many classes, most classes would
be missing from it. So each window of one epoch is shuffled and written anew. A block then has rows
from as many files as a window has blocks, and a member's window from the square of that.
"""

import math
from functools import partial
from itertools import chain, pairwise

import numpy as np

from members.data.shards import BlockOrder, Shards
from members.seeds import derive_seed
from orchestrator.streaming.cache import (
    Prepared,
    Shard,
    ShardWriter,
    SourceCache,
    relayed,
    rows_per_shard,
)
from orchestrator.streaming.preparation import Preparation


def mixed(prepared: Prepared, cache: SourceCache, write: ShardWriter, job: Preparation) -> Prepared:
    """Replace any training shards that were written as unmixed ones."""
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

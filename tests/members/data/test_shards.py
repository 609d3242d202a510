"""Streamed batches, against the rows that were written."""

import threading
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from members.data import shards as sharding
from members.data.batches import Vectors, batch_slices
from members.data.shards import Shards, blocks_of
from members.data.streamed import Streamed


@dataclass
class InMemory:
    contents: dict
    reads: list = field(default_factory=list)

    def read(self, name, start, count):
        self.reads.append((name, start))
        return self.contents[name][start : start + count]

    def damaged(self, name):
        return ValueError(f"{name} is damaged")


@pytest.fixture(autouse=True, scope="module")
def _small_blocks():
    """A block has 8 rows without weights, and a window 16 blocks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharding, "BLOCK_BYTES", 96)
        patch.setattr(sharding, "WINDOW_BLOCKS", 16)
        yield


def streamed(sizes, batch_size, weights=None):
    """Each row's input and target are its number."""
    fields = [("inputs", "<f4", (1,)), ("targets", "<i8")]
    records = np.empty(sum(sizes), fields + [("weight", "<f4")] * (weights is not None))
    records["targets"] = records["inputs"][:, 0] = np.arange(len(records))
    if weights is not None:
        records["weight"] = weights
    parts = np.split(records, np.cumsum(sizes)[:-1])
    blocks = [blocks_of(part) for part in parts]
    for number, own in enumerate(blocks):
        own["shard"] = number
    files = InMemory({str(number): part.tobytes() for number, part in enumerate(parts)})
    shards = Shards(records.dtype, list(files.contents), np.concatenate(blocks), files)
    return Streamed(shards, batch_size, lambda x, y, _: Vectors(x, y, batch_size))


def rows_of(batches):
    batches = list(batches)
    assert all(inputs[:, 0].tolist() == targets.tolist() for inputs, targets in batches)
    return [targets.tolist() for _, targets in batches]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 150), min_size=1, max_size=6), st.integers(2, 70), st.data())
def test_an_epoch_has_each_row_once_and_resumes_at_any_batch(sizes, batch_size, data):
    rows, every = streamed(sizes, batch_size), list(range(sum(sizes)))
    expected = [every[part] for part in batch_slices(len(every), batch_size)]
    epoch = rows_of(rows.epoch(3))
    assert rows_of(rows) == expected and len(rows) == len(expected)
    assert list(map(len, epoch)) == list(map(len, expected))
    assert sorted(row for batch in epoch for row in batch) == every
    start = data.draw(st.integers(0, len(epoch)))
    assert rows_of(streamed(sizes, batch_size).epoch(3, start)) == epoch[start:]
    chosen = data.draw(st.lists(st.sampled_from(every), max_size=20))
    assert rows.subset(torch.tensor(chosen, dtype=torch.int64)).targets.tolist() == chosen


def test_another_seed_gives_other_batches_and_a_stack_gets_each_seeds_own():
    rows = streamed([500, 500], 10)
    first, second = (rows_of(rows.epoch(seed)) for seed in (1, 2))
    assert len(set(first[0]) & set(second[0])) < 4
    stacked = [targets.tolist() for _, targets in rows.epochs([1, 2])]
    assert stacked == [list(pair) for pair in zip(first, second, strict=True)]


@pytest.mark.parametrize("seed", range(3))
def test_every_part_of_an_epoch_has_sorted_classes_in_proportion(seed):
    """Four classes lie one after the other, in 64 windows. Each batch here is a window."""
    shares = [
        np.bincount(np.array(one) // 2048, minlength=4) / len(one)
        for one in rows_of(streamed([512] * 16, 32).epoch(seed))
    ]
    windows = np.reshape(shares, (-1, 4, 4)).mean(axis=1)
    # Windows of 16 blocks that were drawn at random would deviate by 0.11.
    assert windows.std() < 0.08 and (windows > 0).mean() > 0.99


def test_a_resumed_epoch_reads_only_the_rest_and_the_next_window_is_read_ahead():
    rows = streamed([1280], 8)
    files, read, reads = rows.shards.files, rows.shards.files.read, threading.Semaphore(0)
    rows_of(rows.epoch(0, start=len(rows) - 3))
    assert len(files.reads) == 16
    files.read = lambda *call: (read(*call), reads.release())[0]
    next(epoch := rows.epoch(0))
    assert all(reads.acquire(timeout=30) for _ in range(32))
    epoch.close()
    assert len(files.reads) == 16 + 32


def test_rows_are_drawn_by_their_weights_and_a_heavy_one_throughout_the_epoch():
    weights = np.repeat([1.0, 3.0], 600)
    weights[7] = 600
    rows = streamed([400] * 3, 12, weights)
    epochs = [rows_of(rows.epoch(seed)) for seed in range(20)]
    counts = Counter(row for epoch in epochs for batch in epoch for row in batch)
    expected = 20 * 1200 * weights / weights.sum()
    found = np.array([counts[row] for row in range(1200)])
    assert found[7] == pytest.approx(expected[7], rel=0.02)
    assert found[600:].mean() == pytest.approx(expected[600], rel=0.02)
    assert np.abs(found - expected)[8:].max() < 15
    quarters = [
        sum(batch.count(7) for batch in epochs[0][at : at + 25]) for at in range(0, 100, 25)
    ]
    assert min(quarters) > 0.6 * expected[7] / 20 / 4
    assert rows.is_weighted and rows_of(rows.epoch(0, 41)) == epochs[0][41:]


def test_a_sample_comes_from_all_over_the_files_and_starts_a_larger_one():
    rows = streamed([512] * 8, 8)
    small, large = (rows.sample(count, 5).targets.tolist() for count in (40, 100))
    assert large[:40] == small and len(set(large)) == 100
    assert {row // 1024 for row in small} == {0, 1, 2, 3}
    assert sorted(rows.sample(10**6, 5).targets.tolist()) == list(range(4096))


@pytest.mark.parametrize("damage", [lambda good: good[:-1], lambda good: b"\1" + good[1:]])
def test_a_damaged_shard_is_named(damage):
    rows = streamed([20, 20], 4)
    rows.shards.files.contents["1"] = damage(rows.shards.files.contents["1"])
    with pytest.raises(ValueError, match=r"^1 is damaged"):
        list(rows.epoch(0))

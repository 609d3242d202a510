"""Read the inputs of a caller's `DataLoader` once, so that every draw gets the same rows."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SubsetRandomSampler

from members.data.datasets import TARGET_KEYS
from members.errors import InputError
from members.nn.models import Inputs, cloned
from members.seeds import seeded


def inputs_of(loader: DataLoader[Any], seed: int) -> list[Inputs]:
    """Return each batch without its targets. The seed decides any random transforms."""
    with seeded(seed, "loader", alone=False):
        # A copy, since each tensor from a worker process keeps a file open.
        batches = [cloned(_without_targets(batch)) for batch in _in_order(loader)]
    if not batches:
        raise InputError("there are no inputs to predict")
    return batches


def _in_order(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Undo `shuffle` and `drop_last`, or the caller could not match predictions to their items."""
    if type(batches := loader.batch_sampler) is not BatchSampler:
        return loader
    order: Any = batches.sampler
    if isinstance(order, SubsetRandomSampler):
        order = order.indices
    elif isinstance(order, RandomSampler) and len(order) == len(order.data_source):
        order = range(len(order))
    if order is batches.sampler and not (batches.drop_last and hasattr(order, "__len__")):
        return loader
    kept = "num_workers", "collate_fn", "worker_init_fn", "multiprocessing_context"
    options = {name: getattr(loader, name) for name in kept}
    return DataLoader(loader.dataset, batches.batch_size, sampler=order, **options)


def _without_targets(batch: Any) -> Inputs:
    if isinstance(batch, Mapping):
        return {key: one for key, one in batch.items() if key not in TARGET_KEYS}
    if isinstance(batch, tuple | list):
        return batch[0] if len(batch) <= 2 else tuple(batch[:-1])
    return batch

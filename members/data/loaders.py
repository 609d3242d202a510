"""Read the inputs of a caller's `DataLoader` once, so that every draw gets the same rows."""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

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
    batches: Any = loader.batch_sampler
    kept = "num_workers", "collate_fn", "worker_init_fn", "multiprocessing_context"
    options = {name: getattr(loader, name) for name in kept}
    if isinstance(loader.dataset, IterableDataset):
        is_whole, options["batch_size"] = not loader.drop_last, loader.batch_size
    else:
        # Without a batch sampler, each item is a batch.
        key, given = ("sampler", loader.sampler) if batches is None else ("batch_sampler", batches)
        options |= {key: (order := _unshuffled(given))}
        options |= {"batch_size": None} if batches is None else {}
        is_whole = order is given
    is_ready = is_whole and getattr(loader, "in_order", True)
    return loader if is_ready else DataLoader(loader.dataset, **options)


def _unshuffled(sampler: Any) -> Any:
    """Return what one of PyTorch's random samplers draws from, or any other sampler as it is."""
    if type(sampler) is BatchSampler:
        order = _unshuffled(sampler.sampler)
        if order is not sampler.sampler or (sampler.drop_last and hasattr(order, "__len__")):
            return BatchSampler(order, sampler.batch_size, drop_last=False)
    if isinstance(sampler, SubsetRandomSampler):
        return sampler.indices
    if isinstance(sampler, RandomSampler):
        return range(len(sampler.data_source))
    if isinstance(sampler, WeightedRandomSampler):
        return range(len(sampler.weights))
    return sampler


def _without_targets(batch: Any) -> Inputs:
    if isinstance(batch, Mapping):
        return {key: one for key, one in batch.items() if key not in TARGET_KEYS}
    if isinstance(batch, tuple | list):
        return batch[0] if len(batch) <= 2 else tuple(batch[:-1])
    return batch

"""Move tensors to a GPU without making the host wait for it."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from members.nn.devices import is_gpu
from members.nn.models import Inputs, as_tree, to_device

# The batches that are loaded ahead of the one in use.
AHEAD = 2


def send(inputs: Inputs, device: torch.device | str) -> Inputs:
    """Like `to_device`, but a copy to a GPU goes through pinned memory and is only queued."""

    def queued(tensor: Tensor) -> Tensor:
        if not tensor.is_cpu or tensor.layout != torch.strided:
            return tensor
        # What `expand` made cannot be pinned.
        dense = tensor.contiguous() if 0 in tensor.stride() else tensor
        return dense.pin_memory().to(device, non_blocking=True)

    if is_gpu(torch.device(device)):
        inputs = tree_map_only(Tensor, queued, as_tree(inputs))
    return to_device(inputs, device)


def constants(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a few numbers as a tensor.

    A GPU fills them in, since a copy from the host would wait for it, and cannot be in a graph.
    """
    if not is_gpu(device):
        return torch.tensor(values, dtype=dtype, device=device)
    runs = ((len(list(run)), value) for value, run in groupby(values))
    return torch.cat([torch.full((size,), one, dtype=dtype, device=device) for size, one in runs])


def gathered(
    source: Tensor, order: Tensor, batches: list[slice], device: torch.device
) -> Iterator[Tensor]:
    """Yield the rows `order[:, batch]` of `source` on `device`, flattened, for each batch.

    If a GPU does not hold `source`, a thread loads ahead into pinned memory.
    """
    if source.device == device:
        order = send(order, device)
        yield from (source.index_select(0, order[:, rows].flatten()) for rows in batches)
        return

    def load(rows: slice) -> Tensor:
        loaded = source[order[:, rows].flatten()]
        return loaded.pin_memory() if is_gpu(device) else loaded

    if not is_gpu(device):
        yield from (load(rows).to(device) for rows in batches)
        return
    with ThreadPoolExecutor(1) as thread:
        loading: deque[Future[Tensor]] = deque()
        for rows in batches:
            loading.append(thread.submit(load, rows))
            if len(loading) > AHEAD:
                yield send(loading.popleft().result(), device)
        while loading:
            yield send(loading.popleft().result(), device)

"""A second device, which computes on the CPU and otherwise behaves as a GPU does.

Its tensors are ordinary ones of PyTorch's spare back end, whose storage points into a CPU tensor's.
Mixing them with the CPU's raises, as does `numpy()`. Each operation that would make the host wait
for a GPU is added to `waits`. Registering a back end is permanent, so import this only in a
process of its own.
"""

import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves


class Module(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


backend_registration._setup_privateuseone_for_python_backend("simulated", Module())
DEVICE, CPU = torch.device("simulated", 0), torch.device("cpu")
aten, ON_CPU = torch.ops.aten, DispatchKeySet(DispatchKey.CPU)

waits = []
# Calls by operation, and the bytes copied from the host.
counts = Counter()
memory = SimpleNamespace(total=2**34, used=0, peak=0)

# Their results, or the shapes of those, depend on values on the device.
WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "allclose"}
# Their indices may be on the CPU.
INDEXING = {"index", "index_put_", "_index_put_impl_"}
# They change a tensor's description and not its values, so the CPU's kernels serve.
VIEWS = ["as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"]


def on_host(tensor):
    """A CPU tensor on the same memory."""
    storage = getattr(tensor.untyped_storage(), "host", None) or torch.UntypedStorage(0)
    found = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return found.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def on_device(tensor, target=None):
    """A tensor of the device, on a CPU tensor's memory."""
    host = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    storage.host = host
    memory.used += host.nbytes()
    memory.peak = max(memory.peak, memory.used)
    weakref.finalize(storage, _release, host.nbytes())
    if memory.used > memory.total:
        raise torch.OutOfMemoryError("the simulated device is out of memory")
    if target is None:
        target = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(ON_CPU, target, storage, *layout)


def _release(size):
    memory.used -= size


class Graph:
    """Stands in for a CUDA graph. Its capture has to compute, and so undoes what it changes."""

    capturing = None

    def __init__(self):
        self.kernels, self.before = [], {}

    @contextmanager
    def capture(self, **_):
        Graph.capturing, noted = self, (len(waits), counts["uploaded"])
        random = torch.get_rng_state()
        try:
            yield
        finally:
            Graph.capturing = None
        assert noted == (len(waits), counts["uploaded"]), "a graph cannot involve the host"
        torch.set_rng_state(random)
        for storage, values in self.before.values():
            storage.copy_(values)

    @torch.no_grad()
    def replay(self):
        counts["graph"] += 1
        for kernel, results in self.kernels:
            for result, new in zip(results, tree_leaves(kernel()), strict=True):
                if isinstance(result, Tensor) and result is not new:
                    result.copy_(new)


class Stream:
    def __init__(self, device):
        self.wait_stream = lambda other: None


def launch(kernel):
    if not (graph := Graph.capturing):
        return kernel()
    for one in tree_leaves([kernel.args, getattr(kernel.func, "__self__", None)]):
        if isinstance(one, Tensor) and (storage := one.untyped_storage()).nbytes():
            graph.before.setdefault(storage.data_ptr(), (storage, storage.clone()))
    graph.kernels.append((kernel, tree_leaves(result := kernel())))
    return result


def compute(op, *args, **kwargs):
    """Run an operation on the CPU, if a GPU would accept its arguments."""
    name, given = op._opname, []
    counts[name] += 1
    if name in WAITING:
        waits.append(name)

    def lowered(value, is_index=False):
        if isinstance(value, list | tuple):
            return [lowered(one, name in INDEXING) for one in value]
        if isinstance(value, torch.device):
            return CPU
        if isinstance(value, torch._C.Generator):
            raise RuntimeError(f"{op} got a CPU generator for a tensor on {DEVICE}")
        if not isinstance(value, Tensor):
            return value
        if is_index and (value.is_cpu or value.dtype == torch.bool):
            waits.append(f"{name} by a mask, or by indices on the host")
        if not value.is_cpu:
            given.append((on_host(value), value))
            return given[-1][0]
        if value.ndim and not is_index:
            raise RuntimeError(f"{op} got tensors on two devices, {DEVICE} and cpu")
        return value

    def raised(value):
        if isinstance(value, list | tuple):
            return type(value)(map(raised, value))
        if not isinstance(value, Tensor):
            return value
        for host, original in given:
            if value is host:
                return original if host.shape == original.shape else on_device(host, original)
        return on_device(value)

    if name in INDEXING and args[0].is_cpu:
        raise RuntimeError(f"{op} got indices on {DEVICE} for a tensor on the cpu")
    kernel = partial(op, *map(lowered, args), **{key: lowered(one) for key, one in kwargs.items()})
    found = raised(launch(kernel))
    given.clear()  # The functions above are in a cycle, which would keep the tensors alive.
    return found


def copy(source, target, non_blocking=False):
    if source.is_cpu != target.is_cpu:
        counts["uploaded"] += source.nbytes * source.is_cpu
        if not (non_blocking and hasattr(source.untyped_storage(), "pinned")):
            waits.append(f"a copy to {target.device}")
    into, values = (one if one.is_cpu else on_host(one) for one in (target, source))
    launch(partial(into.copy_, values))
    return target


def pin_memory(tensor):
    pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)
    pinned.untyped_storage().pinned = True
    return pinned


def deep_copy(tensor, memo, on_cpu=Tensor.__deepcopy__):
    """PyTorch would copy the storage, which this device cannot allocate."""
    return on_cpu(tensor, memo) if tensor.is_cpu else tensor.detach().clone()


def in_bfloat16(op, *args, **kwargs):
    def cast(one):
        return one.bfloat16() if isinstance(one, Tensor) and one.dtype == torch.float32 else one

    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastPrivateUse1)):
        counts["autocast"] += 1
        return op(*map(cast, args), **kwargs)


_every, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_every.fallback(compute, "PrivateUse1")
_aten.impl("_copy_from", copy, "PrivateUse1")
for _name in [*VIEWS, "set_.source_Storage", "set_.source_Storage_storage_offset"]:
    _op = getattr(getattr(aten, _name.partition(".")[0]), _name.partition(".")[2] or "default")
    _aten.impl(_op, partial(_op.redispatch, ON_CPU), "PrivateUse1")
# By default these would go to operations that only a compiled back end has.
for _op in (aten.convolution.default, aten.convolution_backward.default):
    _aten.impl(_op, partial(compute, _op), "PrivateUse1")
_every.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _name in ("convolution", "conv2d", "linear", "addmm", "mm", "bmm"):
    _op = getattr(aten, _name).default
    _aten.impl(_op, partial(in_bfloat16, _op), "AutocastPrivateUse1")


def stand_in_for_cuda(patch):
    """Make multiswag take the device for a GPU, and PyTorch answer for it."""
    from members.nn import devices

    patch.setattr(devices, "GPU", DEVICE.type)
    patch.setattr(Tensor, "pin_memory", pin_memory)
    patch.setattr(Tensor, "__deepcopy__", deep_copy)
    for name, answer in {
        "is_bf16_supported": lambda **_: True,
        "mem_get_info": lambda _: (memory.total - memory.used, memory.total),
        "memory_reserved": lambda _: memory.used,
        "memory_allocated": lambda _: memory.used,
        "max_memory_reserved": lambda _: memory.peak,
        "CUDAGraph": Graph,
        "graph": Graph.capture,
        "Stream": Stream,
        "current_stream": Stream,
        "stream": nullcontext,
        "reset_peak_memory_stats": lambda _: setattr(memory, "peak", memory.used),
    }.items():
        patch.setattr(torch.cuda, name, answer)

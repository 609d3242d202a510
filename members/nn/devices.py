"""Memory checks, and process-wide settings that speed up computation."""

import ctypes
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD.
_MALLOC = {-1: 2**30, -3: 2**28}
_OMP_PAUSE_SOFT = 1
# The type of device that counts as a GPU. PyTorch gives AMD's this name too.
GPU = "cuda"

T = TypeVar("T")


def dedicate_process() -> None:
    """Tune a worker process. Call it first: PyTorch's threads inherit the denormal setting.

    Weight decay takes a dead unit's weights below 1e-38, where Intel's arithmetic is many times
    slower, so such numbers are flushed to zero.
    """
    torch.set_flush_denormal(True)
    keep_freed_memory()


def keep_freed_memory() -> None:
    """Make glibc keep freed memory. This is permanent, so never call it in a user's process.

    By default a freed activation goes back to the kernel, which must zero and map it again for the
    next batch.
    """
    if _GLIBC:
        for option, size in _MALLOC.items():
            _GLIBC.mallopt(option, size)


def threads_for(cpus: float | None) -> int:
    """Return a worker's number of PyTorch threads, which decides how sums are rounded."""
    return max(int(cpus or 1), 1)


@contextmanager
def worker_numerics(cpus: float | None) -> Iterator[None]:
    """Compute as a worker with that many CPUs does, so that the block's results match exactly.

    That means its number of threads, denormals flushed to zero, and cuDNN free to benchmark.
    """
    flushes = sys.float_info.min / 2 == 0  # PyTorch has no getter for it.
    callers = torch.get_num_threads(), flushes, torch.backends.cudnn.benchmark
    _set_numerics(threads_for(cpus), flush_denormals=True, benchmark=True)
    try:
        yield
    finally:
        _set_numerics(*callers)


# Many tiny steps are faster on one thread, if the machine is busy.
one_thread = partial(worker_numerics, 1)


def _set_numerics(threads: int, flush_denormals: bool, benchmark: bool) -> None:
    if threads != torch.get_num_threads():
        torch.set_num_threads(threads)
    torch.set_flush_denormal(flush_denormals)
    torch.backends.cudnn.benchmark = benchmark
    # GNU OpenMP's threads keep the flushing mode that they were started with. Pausing ends them,
    # and the next parallel operation starts new ones, which inherit this thread's mode.
    if sys.platform == "linux" and (
        pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    ):
        pause(_OMP_PAUSE_SOFT)


def release_free_memory() -> None:
    """Return free heap pages to the kernel. glibc cannot reuse them for aligned tensors."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def is_gpu(device: torch.device) -> bool:
    return device.type == GPU


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies in bfloat16 without emulating it."""
    if is_gpu(device):
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def has_room(device: torch.device, size: int) -> bool:
    """Whether that many bytes leave half of a GPU's free memory to activations."""
    return not is_gpu(device) or 2 * size <= free_memory(device)


def free_memory(device: torch.device) -> int:
    """The bytes that this process can still allocate on a GPU."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def peak_memory(work: Callable[[], T], device: torch.device) -> tuple[T, int]:
    """Return the result of `work`, and the most bytes that it takes from a GPU at once.

    This empties PyTorch's cache of memory, and resets its record of the peak. cuDNN does not
    benchmark meanwhile, since that takes memory, and it keeps the kernels that it then chooses.
    """
    benchmark, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_reserved(device)
    try:
        return work(), torch.cuda.max_memory_reserved(device) - before
    finally:
        torch.backends.cudnn.benchmark = benchmark

"""What fits on a device, and the settings of a process that is there only to compute."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# Its M_TRIM_THRESHOLD and M_MMAP_THRESHOLD.
_MALLOC = {-1: 2**30, -3: 2**28}


def dedicate_process() -> None:
    """Before any work: threads that PyTorch starts later inherit how numbers are flushed.

    Weight decay takes a dead unit's weights below 1e-38, where Intel's arithmetic is many times
    slower. Such numbers become zero.
    """
    torch.set_flush_denormal(True)
    keep_freed_memory()


def keep_freed_memory() -> None:
    """For a process of our own. It lasts, so the library never does it to a user's.

    By default glibc gives a freed activation back to the kernel, which then has to zero and map
    it again for the next batch, a page at a time.
    """
    if _GLIBC:
        for option, size in _MALLOC.items():
            _GLIBC.mallopt(option, size)


@contextmanager
def one_thread() -> Iterator[None]:
    """For many tiny operations. On a busy machine, threads spend ten times as long waiting."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def release_holes() -> None:
    """Give freed pages back, once. glibc cannot fit an aligned block in a hole of its own size."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def has_room(device: torch.device, size: int) -> bool:
    """Whether that many bytes leave half of a GPU's free memory to activations."""
    if device.type != "cuda":
        return True
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return 2 * size <= torch.cuda.mem_get_info(device)[0] + cached

"""Give the calling thread a Ray worker's arithmetic for a while, so that results match exactly."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from members.nn.devices import flushes_denormals

_OMP_PAUSE_SOFT = 1


def threads_for(cpus: float | None) -> int:
    """Return a worker's number of PyTorch threads, which decides how sums are rounded."""
    return max(int(cpus or 1), 1)


@contextmanager
def worker_numerics(cpus: float | None) -> Iterator[None]:
    """Use a worker's threads, flush denormals to zero and let cuDNN benchmark, for the block."""
    callers = torch.get_num_threads(), flushes_denormals(), torch.backends.cudnn.benchmark
    _apply(threads_for(cpus), flush_denormals=True, benchmark=True)
    try:
        yield
    finally:
        _apply(*callers)


def _apply(threads: int, flush_denormals: bool, benchmark: bool) -> None:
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

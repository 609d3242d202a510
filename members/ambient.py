"""Keep the caller's global PyTorch and NumPy settings, and its other threads, out of results."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Literal

import numpy as np
import torch

# Each process has its own locks, since a fork may copy one that another thread holds.
_locks: dict[tuple[int, str], AbstractContextManager[object]] = {}


@contextmanager
def in_turn(kind: Literal["workflow", "seeding"]) -> Iterator[None]:
    """Run a block, or a decorated function, while no other thread runs one of that kind.

    A workflow sets PyTorch's threads, the warning filters and Ray's environment for the whole
    process. Seeding sets the global generators, and users' code is imported under it.
    """
    with _locks.setdefault((os.getpid(), kind), threading.RLock()):
        yield


@contextmanager
def default_state(
    dtype: torch.dtype = torch.float32, keep_autocast: bool = False
) -> Iterator[None]:
    """Run a block, or a decorated function, with the settings of a fresh process.

    Autocast and inference mode are off, gradients are on, new tensors are `dtype` on the CPU, and
    NumPy treats floating-point errors in its usual way. The caller's settings come back afterwards.
    `keep_autocast` is for a block that decides on autocast itself.
    """
    with (
        nullcontext() if keep_autocast else without_autocast(),
        torch.inference_mode(False),
        torch.enable_grad(),
        default_device("cpu"),
        np.errstate(all="warn", under="ignore"),
        ExitStack() as restore,
    ):
        # All threads share this setting, so it is touched only if it must be.
        if (callers := torch.get_default_dtype()) != dtype:
            restore.callback(torch.set_default_dtype, callers)
            torch.set_default_dtype(dtype)
        yield


@contextmanager
def variables(changes: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables, and restore the whole environment after the block."""
    before = dict(os.environ)
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def autocast_devices() -> list[str]:
    """The types of device on which autocast is switched on."""
    return [kind for kind in ("cpu", "cuda", "mps", "xpu") if torch.is_autocast_enabled(kind)]


@contextmanager
def without_autocast() -> Iterator[None]:
    """Switch autocast off, since its rounding can exceed a posterior's spread."""
    with ExitStack() as stack:
        for kind in autocast_devices():
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def default_device(device: torch.device | str) -> AbstractContextManager[object]:
    """Override the default device, but only if the caller has changed it from the CPU."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device(device)

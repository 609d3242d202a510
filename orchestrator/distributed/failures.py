"""Tell a lost worker, whose task is retried, from an error in the task, which would repeat."""

import textwrap
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
import torch
from ray.exceptions import (
    ObjectLostError,
    OutOfMemoryError,
    RayActorError,
    RayError,
    RayTaskError,
    WorkerCrashedError,
)

from members.errors import LostWorker, MultiswagError
from members.usercode import one_line
from orchestrator.lacking import naming_lacks


class GPUFailed(LostWorker):
    """A GPU failed during a task."""


class UnusableGPU(MultiswagError):
    """A worker's GPU cannot run the simplest kernel."""

    node = ""


def last_line(message: object) -> str:
    """Return a message's last line, which is where Ray puts the cause."""
    return str(message).strip().rpartition("\n")[2]


def short_cause(error: object) -> str:
    return textwrap.shorten(last_line(error), 200, placeholder=" ...")


@contextmanager
def as_multiswag_error(who: str) -> Iterator[None]:
    """Convert a worker's errors to multiswag's own, since the driver may lack other classes."""
    try:
        with naming_lacks(who):
            yield
    except (MultiswagError, LostWorker):
        raise
    except (Exception, SystemExit) as error:
        text = one_line(error)
        # A failed assertion on the device is the code's fault; the rest may be the device's.
        if isinstance(error, torch.AcceleratorError) and "device-side assert" not in str(error):
            raise GPUFailed(text) from None
        if isinstance(error, torch.distributed.DistError) or "/gloo/" in str(error):
            raise LostWorker(str(error)) from None  # Another process of its group has ended.
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            text += "; lower train.batch_size or evaluate.batch_size"
        plain = MultiswagError(f"{who} failed with {text} (run.log has the details)")
        plain.add_note(traceback.format_exc())
        raise plain from None


def fetch(reference: ray.ObjectRef) -> Any:
    """Call `ray.get`, and raise any failure as a `LostWorker` or a `MultiswagError`."""
    try:
        return ray.get(reference)
    except RayError as error:
        cause = error.cause if isinstance(error, RayTaskError) else error
        if isinstance(cause, MultiswagError | LostWorker):
            raise cause from None
        died = isinstance(cause, RayActorError) and not cause.actor_init_failed
        if died or isinstance(cause, OutOfMemoryError | ObjectLostError | WorkerCrashedError):
            raise LostWorker(str(cause)) from error
        raise MultiswagError(
            f"a worker failed with {last_line(cause)} (run.log has the details)"
        ) from error

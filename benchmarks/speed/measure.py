"""One measurement, in a process of its own: `python -m benchmarks.speed.measure JSON`.

This and the baselines need only PyTorch and torchvision, so that another environment can run them.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

Figures = dict[str, float]
Labelled = tuple[NDArray[np.uint8], NDArray[np.int64]]

RANK, BATCH, CIFAR_BATCHES = 20, 128, 391
MEAN, STD = (0.491, 0.482, 0.447), (0.247, 0.243, 0.262)


def timed(work: Callable[[], object]) -> float:
    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    start = now()
    work()
    return now() - start


def noise(rows: int, size: int = 32) -> Labelled:
    """The time does not depend on what the images show."""
    generator = np.random.default_rng(rows)
    pixels = generator.integers(256, size=(rows, size, size, 3), dtype=np.uint8)
    return pixels, generator.integers(10, size=rows)


def table(rows: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    generator = np.random.default_rng(0)
    inputs = generator.standard_normal((rows, 8), np.float32)
    return inputs, np.sin(inputs).sum(1) / 2 + 0.3 * generator.standard_normal(rows, np.float32)


def megabytes(process: int | str = "self", kind: str = "VmHWM") -> float:
    """By default the peak. Unlike `getrusage`, it leaves out the process it was forked from."""
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.split(f"{kind}:")[1].split()[0]) * 1024 / 1e6


if __name__ == "__main__":
    name, cores, options = json.loads(sys.argv[1])
    if cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-cores:])
        torch.set_num_threads(cores)
    torch.manual_seed(0)
    if options.pop("dedicated", False):
        import_module("members.nn.devices").dedicate_process()
    module, function = name.split(".")
    figures = getattr(import_module(f"benchmarks.speed.{module}"), function)(**options)
    on_gpu = torch.cuda.is_initialized() and torch.cuda.max_memory_reserved() / 1e6
    print(json.dumps({"peak": on_gpu or megabytes()} | figures))

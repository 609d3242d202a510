"""The user's own network in `soak_hosts`. Files in a worker's home slow it down or hang it."""

import os
import secrets
import time
from contextlib import suppress
from pathlib import Path

from torch import nn


class Net(nn.Sequential):
    def forward(self, inputs):
        if self.training:
            step()
        return super().forward(inputs)


def step():
    # A process may import this file again, and process ids repeat after a power cut.
    if "SOAK_PROCESS" not in os.environ:
        os.environ["SOAK_PROCESS"] = secrets.token_hex(4)
        print("The user's network takes its first step in this process")
    home = Path.home()
    with (home / "steps").open("a") as steps:
        print(os.environ["SOAK_PROCESS"], file=steps)
    if (home / "hang").exists():
        (home / "hang").unlink()
        time.sleep(1e9)
    with suppress(FileNotFoundError, ValueError):
        time.sleep(float((home / "pause").read_text()))


def build(num_classes, input_shape):
    return Net(
        nn.Linear(input_shape[0], 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, num_classes)
    )

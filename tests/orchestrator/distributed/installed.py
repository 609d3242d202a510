"""A module that the driver and the workers each import for themselves."""

import os

from torch import nn

SLOPE = 0.1
# These differ between processes, which is no change of code.
PROCESS, BUILT = os.getpid(), {}
LAST = None


def build(num_classes, input_shape):
    global LAST
    LAST = BUILT.setdefault(PROCESS, input_shape)
    return nn.Sequential(nn.Linear(*input_shape, 4), nn.LeakyReLU(SLOPE), nn.Linear(4, num_classes))

"""A module that the driver and the workers each import for themselves."""

from torch import nn

SLOPE = 0.1


def build(num_classes, input_shape):
    return nn.Sequential(nn.Linear(*input_shape, 4), nn.LeakyReLU(SLOPE), nn.Linear(4, num_classes))

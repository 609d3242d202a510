"""Networks small enough for a laptop."""

import math
from collections import OrderedDict

from torch import nn


def cnn(shape: tuple[int, int, int], classes: int) -> nn.Module:
    """Three convolutions with batch norm, of which the last two halve the image."""

    def stage(inputs: int, outputs: int, stride: int) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        return nn.Sequential(
            OrderedDict(conv=conv, bn=nn.BatchNorm2d(outputs), relu=nn.ReLU(inplace=True))
        )

    return nn.Sequential(
        OrderedDict(
            layer1=stage(shape[0], 16, 1),
            layer2=stage(16, 32, 2),
            layer3=stage(32, 64, 2),
            pool=nn.AdaptiveAvgPool2d(2),
            flatten=nn.Flatten(),
            fc=nn.Linear(64 * 2 * 2, classes),
        )
    )


def mlp(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Two hidden layers of 128 units, without batch norm."""
    return nn.Sequential(
        OrderedDict(
            flatten=nn.Flatten(),
            layer1=nn.Linear(math.prod(shape), 128),
            relu1=nn.ReLU(),
            layer2=nn.Linear(128, 128),
            relu2=nn.ReLU(),
            fc=nn.Linear(128, classes),
        )
    )

"""The built-in networks that are one sequence of layers, for small images and for rows."""

import math
from collections import OrderedDict

from torch import nn

# The width of each stage, and its number of convolutions.
VGG_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))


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


def vgg16(shape: tuple[int, int, int], classes: int) -> nn.Module:
    """Thirteen convolutions without batch norm, and three narrow layers."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    channels = shape[0]
    for number, (width, depth) in enumerate(VGG_STAGES, 1):
        stage = layers[f"layer{number}"] = nn.Sequential()
        for _ in range(depth):
            stage.extend(
                [_for_relu(nn.Conv2d(channels, width, 3, padding=1)), nn.ReLU(inplace=True)]
            )
            channels = width
        stage.append(nn.MaxPool2d(2, ceil_mode=True))
    layers["pool"], layers["flatten"] = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    for name in ("dense1", "dense2"):
        layers[name] = nn.Sequential(
            nn.Dropout(), _for_relu(nn.Linear(512, 512)), nn.ReLU(inplace=True)
        )
    layers["fc"] = nn.Linear(512, classes)
    return nn.Sequential(layers)


def _for_relu(layer: nn.Conv2d | nn.Linear) -> nn.Module:
    """Apply Kaiming initialisation. Without batch norm, smaller weights let the signal vanish."""
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer

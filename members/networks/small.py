"""The built-in networks that are one sequence of layers, for small images and for rows."""

import math
from collections import OrderedDict

from torch import nn

# The width of each stage, as a multiple of the first's, and its number of convolutions.
VGG_STAGES = ((1, 2), (2, 2), (4, 3), (8, 3), (8, 3))


def cnn(shape: tuple[int, int, int], classes: int, width: int = 16) -> nn.Module:
    """Three convolutions with batch norm, of which the last two halve the image."""

    def stage(inputs: int, outputs: int, stride: int) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        return nn.Sequential(
            OrderedDict(conv=conv, bn=nn.BatchNorm2d(outputs), relu=nn.ReLU(inplace=True))
        )

    return nn.Sequential(
        OrderedDict(
            layer1=stage(shape[0], width, 1),
            layer2=stage(width, 2 * width, 2),
            layer3=stage(2 * width, 4 * width, 2),
            pool=nn.AdaptiveAvgPool2d(2),
            flatten=nn.Flatten(),
            fc=nn.Linear(4 * width * 2 * 2, classes),
        )
    )


def mlp(shape: tuple[int, ...], classes: int, width: int = 128, depth: int = 2) -> nn.Module:
    """`depth` hidden layers of `width` units, without batch norm."""
    layers = dense_layers(math.prod(shape), classes, width, depth)
    return nn.Sequential(OrderedDict(flatten=nn.Flatten(), **layers))


def dense_layers(inputs: int, outputs: int, width: int, depth: int) -> dict[str, nn.Module]:
    layers: dict[str, nn.Module] = {}
    for number, size in enumerate([inputs, *[width] * (depth - 1)], 1):
        layers |= {f"layer{number}": nn.Linear(size, width), f"relu{number}": nn.ReLU()}
    return layers | {"fc": nn.Linear(width, outputs)}


def vgg16(shape: tuple[int, int, int], classes: int, width: int = 64) -> nn.Module:
    """Thirteen convolutions without batch norm, and three narrow layers."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    channels = shape[0]
    for number, (factor, depth) in enumerate(VGG_STAGES, 1):
        stage = layers[f"layer{number}"] = nn.Sequential()
        for _ in range(depth):
            stage.append(_for_relu(nn.Conv2d(channels, factor * width, 3, padding=1)))
            stage.append(nn.ReLU(inplace=True))
            channels = factor * width
        stage.append(nn.MaxPool2d(2, ceil_mode=True))
    layers["pool"], layers["flatten"] = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    for name in ("dense1", "dense2"):
        layers[name] = nn.Sequential(
            nn.Dropout(), _for_relu(nn.Linear(channels, channels)), nn.ReLU(inplace=True)
        )
    layers["fc"] = nn.Linear(channels, classes)
    return nn.Sequential(layers)


def _for_relu(layer: nn.Conv2d | nn.Linear) -> nn.Module:
    """Apply Kaiming initialisation. Without batch norm, smaller weights let the signal vanish."""
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer

"""VGG-16 for small images: thirteen convolutions without batch norm, and three narrow layers."""

from collections import OrderedDict

from torch import nn

STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))


def vgg16(shape: tuple[int, int, int], classes: int) -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    channels = shape[0]
    for number, (width, depth) in enumerate(STAGES, 1):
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

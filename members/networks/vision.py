"""torchvision's classifiers, untrained, fitted to the data's size, channels and classes."""

from typing import Any

from torch import Tensor, nn
from torchvision import models

from members.errors import InputError


def check_classifier(name: str) -> None:
    names = models.list_models(module=models)
    if name not in names:
        raise InputError(f"torchvision has no classifier '{name}'; choose from {', '.join(names)}")


def classifier(name: str, shape: tuple[int, int, int], classes: int, small_stem: bool) -> nn.Module:
    """`small_stem` gives a ResNet a 3×3 first convolution and no pooling; others ignore it."""
    options: dict[str, Any] = {}
    if name in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": True}
    elif name.startswith("vit_"):
        options = {"image_size": shape[1]}
    model = models.get_model(name, weights=None, num_classes=classes, **options)
    if small_stem and isinstance(model, models.ResNet):
        model.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
        model.maxpool = nn.Identity()
    if shape[0] == 1:
        # A hook rather than a wrapper, so that layers keep torchvision's names.
        model.register_forward_pre_hook(_grey_as_colour)
    return model


def _grey_as_colour(_: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
    return (args[0].expand(-1, 3, -1, -1),)

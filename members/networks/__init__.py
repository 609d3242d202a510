"""Classifiers by name."""

from collections.abc import Callable
from functools import partial

from torch import nn

from members.errors import InputError
from members.networks.preresnet import PreResNet
from members.networks.small import cnn, mlp

# Channels, height, width.
Shape = tuple[int, int, int]

TORCHVISION = "torchvision:"

BUILT_IN: dict[str, Callable[[Shape, int], nn.Module]] = {
    **{f"preresnet{depth}": partial(PreResNet, depth) for depth in (8, 20, 56, 110, 164)},
    "cnn": cnn,
    "mlp": mlp,
}


def check_name(name: str) -> str:
    if name.startswith(TORCHVISION):
        from members.networks.vision import check_classifier

        check_classifier(name.removeprefix(TORCHVISION))
    elif name not in BUILT_IN:
        raise InputError(
            f"'{name}' is not a network; choose from {', '.join(BUILT_IN)}, or {TORCHVISION}NAME"
        )
    return name


def build_network(name: str, shape: Shape, classes: int, small_stem: bool = False) -> nn.Module:
    """A network with fresh weights from the global generator."""
    if check_name(name) in BUILT_IN:
        return BUILT_IN[name](shape, classes)
    # Imported here because torchvision takes seconds to load, in every worker.
    from members.networks.vision import classifier

    return classifier(name.removeprefix(TORCHVISION), shape, classes, small_stem)

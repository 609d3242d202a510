"""torchvision's classifiers, fitted to the data's size, channels and classes.

A name may end in the tag of published weights, as in `resnet50.IMAGENET1K_V1`.
"""

from typing import Any

from torch import Tensor, nn
from torchvision import models

from members.data.preprocessing.images import ImageFormat
from members.errors import InputError
from members.files import Tensors
from members.networks import preresnet


def check_name(tagged: str) -> None:
    name, dot, tag = tagged.partition(".")
    names = models.list_models(module=models)
    if name not in names:
        raise InputError(f"torchvision has no classifier '{name}'; choose from {', '.join(names)}")
    tags = models.get_model_weights(name).__members__
    if dot and tag.upper() not in tags:
        raise InputError(f"{name} has no weights '{tag}'; choose from {', '.join(tags)}")


def classifier(
    tagged: str, shape: tuple[int, ...], classes: int, small_stem: bool, pretrained: bool
) -> nn.Module:
    name = tagged.partition(".")[0]
    options: dict[str, Any] = {}
    if name in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": True, "transform_input": pretrained}
    elif name.startswith("vit_"):
        options = {"image_size": shape[1]}
    model = models.get_model(name, weights=None, num_classes=classes, **options)
    if small_stem:
        _keep_resolution(model)
    if shape[0] == 1:
        # A hook rather than a wrapper, so that layers keep torchvision's names.
        model.register_forward_pre_hook(_grey_as_colour)
    return model


def published_format(tagged: str) -> ImageFormat:
    steps = _weights(tagged).transforms()
    size, resized = steps.crop_size[0], steps.resize_size[0]
    mean, std = ([255 * value for value in values] for values in (steps.mean, steps.std))
    return ImageFormat(size, 3, size / resized, steps.interpolation.value, mean, std)


def published_weights(tagged: str) -> Tensors:
    """Download the weights. The model loads them, since it renames some old files' tensors."""
    return models.get_model(tagged.partition(".")[0], weights=_weights(tagged)).state_dict()


def _weights(tagged: str) -> Any:
    name, _, tag = tagged.partition(".")
    return models.get_model_weights(name)[tag.upper() or "DEFAULT"]


def _keep_resolution(model: nn.Module) -> None:
    """Leave out the first two halvings of the image."""
    if isinstance(model, models.ResNet):
        model.conv1, model.maxpool = preresnet.conv(3, 64, 3), nn.Identity()
    elif isinstance(model, models.DenseNet):
        model.features.conv0 = preresnet.conv(3, model.features.conv0.out_channels, 3)
        model.features.pool0 = nn.Identity()
    elif isinstance(model, models.MobileNetV2):
        for conv in [m for m in model.modules() if getattr(m, "stride", None) == (2, 2)][:2]:
            conv.stride = (1, 1)


def _grey_as_colour(_: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
    return (args[0].expand(-1, 3, -1, -1),)

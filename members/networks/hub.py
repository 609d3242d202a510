"""timm's classifiers. A name may end in the tag of published weights, as in `resnet18.a1_in1k`."""

import difflib
from typing import Any

from torch import nn

from members.data.preprocessing.images import ImageFormat
from members.errors import InputError
from members.files import Tensors

try:
    import timm
except ImportError as error:
    raise InputError(
        f"timm is missing from this machine: run `pip install timm` ({error})"
    ) from None


def check_name(tagged: str) -> None:
    """Accept only registered names, since timm would fetch a configuration for any other."""
    name, dot, _ = tagged.partition(".")
    if not timm.is_model(name):
        close = ", ".join(difflib.get_close_matches(name, timm.list_models(), n=5, cutoff=0))
        raise InputError(f"timm has no network '{name}'; choose from {close} and many more")
    tags = timm.list_pretrained(f"{name}.*")
    if dot and tagged not in tags:
        raise InputError(f"timm has no weights '{tagged}'; choose from {', '.join(tags) or name}")


def classifier(
    tagged: str, shape: tuple[int, ...], classes: int, small_stem: bool, pretrained: bool
) -> nn.Module:
    return timm.create_model(tagged, pretrained=False, num_classes=classes, in_chans=shape[0])


def published_format(tagged: str) -> ImageFormat:
    config: Any = timm.get_pretrained_cfg(tagged)
    if not config or not config.has_weights:
        raise InputError(f"timm has no weights for {tagged}: set model.pretrained = false")
    channels, size, _ = config.input_size
    mean, std = ([255 * value for value in values] for values in (config.mean, config.std))
    return ImageFormat(size, channels, config.crop_pct, config.interpolation, mean, std)


def published_weights(tagged: str) -> Tensors:
    return timm.create_model(tagged, pretrained=True).state_dict()

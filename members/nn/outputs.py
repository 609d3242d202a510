"""Check the layout of a model's outputs when there are no targets to compare it with."""

import warnings
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from members.errors import InputError
from members.nn.models import Inputs, cloned, device_of, forward, preserving_weights, to_device


def check_classes_last(model: nn.Module, example: Inputs) -> None:
    """Raise or warn if the outputs have a convolution's channels second, instead of last."""
    if not any(isinstance(module, _ConvNd) for module in model.modules()):
        return
    last: list[tuple[nn.Module, Tensor]] = []

    def remember(layer: nn.Module, _: object, output: Tensor) -> None:
        last[:] = [(layer, output)]

    with preserving_weights(model), ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, _ConvNd | nn.Linear):
                hooks.enter_context(module.register_forward_hook(remember))
        torch.clear_autocast_cache()
        outputs = forward(model, cloned(to_device(example, device_of(model))))
    if not last:
        return
    layer, convolved = last[0]
    # A further dimension, such as that of a mean and a noise, comes after the channels.
    if not isinstance(layer, _ConvNd) or outputs.ndim > 2 + len(layer.kernel_size):
        return
    channels = layer.out_channels
    # If channels and columns are equally many, only an unchanged torch.nn output is proof.
    untouched = outputs is convolved and type(layer).__module__.startswith("torch.nn")
    if outputs.shape[1] == channels and (outputs.shape[-1] != channels or untouched):
        message = (
            f"the model's output has shape {list(outputs.shape)}, with a convolution's channels "
            "second; it must be (rows, positions, classes), with any number of dimensions for the "
            "positions: end it with .movedim(1, -1), or the same permute"
        )
        if outputs.ndim > 3:
            raise InputError(message)
        # A convolution over one dimension may be meant to mix positions.
        warnings.warn(message, stacklevel=3)

"""Outputs that `Mixture.predict` would misread, since no targets tell it what they should be."""

import warnings

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from members.errors import InputError
from members.nn.models import Inputs, borrowed, cloned, device_of, forward, to_device


def check_classes_last(model: nn.Module, example: Inputs) -> None:
    """A convolution leaves its channels second, where they would be read as positions."""
    if not any(isinstance(module, _ConvNd) for module in model.modules()):
        return
    last: list[tuple[nn.Module, Tensor]] = []

    def remember(layer: nn.Module, _: object, output: Tensor) -> None:
        last[:] = [(layer, output)]

    layers = [module for module in model.modules() if isinstance(module, _ConvNd | nn.Linear)]
    hooks = [layer.register_forward_hook(remember) for layer in layers]
    try:
        with borrowed(model):
            outputs = _outputs(model, example)
    finally:
        for hook in hooks:
            hook.remove()
    if not last:
        return
    layer, convolved = last[0]
    # A further dimension, such as that of a mean and a noise, comes after the channels.
    if not isinstance(layer, _ConvNd) or outputs.ndim > 2 + len(layer.kernel_size):
        return
    channels = layer.out_channels
    # With as many channels as columns, only PyTorch's own layer, returned as it is, settles it.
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


def _outputs(model: nn.Module, example: Inputs) -> Tensor:
    torch.clear_autocast_cache()
    return forward(model, cloned(to_device(example, device_of(model))))

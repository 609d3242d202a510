"""Check that a classifier returns logits, with the classes last.

Probabilities that are taken for logits keep the right order, so accuracy looks fine, but a second
softmax flattens them: no class can be more than e times as likely as another.
"""

import math
import warnings
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from members.errors import InputError
from members.nn.models import (
    Inputs,
    device_of,
    perturb,
    preserving_weights,
    tensors_in,
    trial_outputs,
    unwrap,
)
from members.seeds import global_seed

# PyTorch's functions that give probabilities, by the name that an error calls them.
_SQUASHING = {
    "softmax": "a softmax",
    "special_softmax": "a softmax",
    "softmin": "a softmin",
    "sigmoid": "a sigmoid",
    "special_expit": "a sigmoid",
    "hardsigmoid": "a sigmoid",
}
# Those that give probabilities if every tensor that they are given holds probabilities.
_PRESERVING = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "__getitem__"),
    *("permute", "transpose", "movedim", "contiguous", "clone", "cat", "stack"),
    *("to", "float", "double", "dropout", "mean", "clamp", "interpolate"),
}


def check_logits(model: nn.Module, inputs: Inputs) -> None:
    """Refuse a classifier whose outputs are probabilities. The model is left as it was.

    The values alone prove nothing, since logits may lie between 0 and 1. The evidence is the
    function that made them, or else that they sum to 1 whatever the weights are.
    """
    model = unwrap(model)
    with _Origins() as origins:
        outputs = trial_outputs(model, inputs)
    if not ((outputs >= 0) & (outputs <= 1)).all():
        return
    if origin := origins.squashed.get(outputs):
        raise InputError(
            f"the network ends in {origin}, so its outputs are probabilities and a second "
            "softmax would flatten them; remove that step and return the logits"
        )
    if _sum_to_one(outputs):
        with preserving_weights(model), global_seed("logits", device=device_of(model)):
            perturb(model.parameters(), 1.0)
            if _sum_to_one(trial_outputs(model, inputs)):
                raise InputError(
                    "the network's outputs are probabilities, which sum to 1, and a softmax "
                    "would flatten them; return their logarithm"
                )


def check_if_flat(model: nn.Module, inputs: Inputs, probabilities: Tensor) -> None:
    """Run `check_logits` only if the `probabilities` are as flat as a second softmax gives."""
    if (probabilities.amax(-1) <= 1.001 * math.e * probabilities.amin(-1)).all():
        check_logits(model, inputs)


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
        outputs = trial_outputs(model, example)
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


def _sum_to_one(outputs: Tensor) -> bool:
    tolerance = max(4 * torch.finfo(outputs.dtype).eps, 1e-4)
    errors = (outputs.double().sum(-1) - 1).abs()
    return bool((outputs >= 0).all() and (errors < tolerance).all())


class _Origins(TorchFunctionMode):
    """Follows probabilities through a forward pass. `squashed` says what made each such tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.squashed = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            name = getattr(func, "__name__", "")
            origin = _SQUASHING.get(name.removesuffix("_"))
            if name in _PRESERVING:
                given = [self.squashed.get(one) for one in tensors_in(args[:1])]
                origin = given[0] if given and all(given) else None
            self.squashed[result] = origin
        return result

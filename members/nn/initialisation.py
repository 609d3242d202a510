"""Build a network without the random numbers that stored weights will replace."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from members.nn.models import parameters_of

# Smaller tensors cost little, and often have the shape of a head or an adapter.
LEAST_SKIPPED = 2**14
_RANDOM_FILLS = ("normal_", "uniform_", "kaiming_uniform_")


def built_for(make: Callable[[], nn.Module], shapes: Mapping[str, torch.Size]) -> nn.Module:
    """Call `make`, but leave the large weights that `shapes` names at zero.

    While it runs they are known only by shape. If another tensor had one, `make` is called again.
    """
    if not (large := {shape for shape in shapes.values() if shape.numel() >= LEAST_SKIPPED}):
        return make()
    with _ZerosForRandom(large) as mode:
        model = make()
    others = [weight for name, weight in parameters_of(model).items() if name not in shapes]
    needed = {tensor.data_ptr() for tensor in (*others, *model.buffers())}
    return make() if any(tensor.data_ptr() in needed for tensor in mode.zeroed) else model


class _ZerosForRandom(TorchFunctionMode):
    """Unlike transformers' `no_init_weights`, this affects no other thread."""

    def __init__(self, shapes: set[torch.Size]) -> None:
        super().__init__()
        self._shapes = shapes
        self.zeroed: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _RANDOM_FILLS:
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.shape in self._shapes:
                self.zeroed.append(tensor.detach().zero_())
                return tensor
        return func(*args, **kwargs or {})

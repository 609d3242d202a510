"""Keep float32 where a GPU would use fewer bits."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from members.ambient import without_autocast
from members.nn.devices import is_gpu


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """Switch off TF32, which rounds a GPU's float32 products to 10 bits, for the block."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    # PyTorch has two sets of switches, and raises on reading older ones that disagree.
    newer: list[Any] = [matmul, cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
    with ExitStack() as restore:
        # All threads share the switches, so only the first to arrive saves and restores them.
        if is_gpu(device) and any(one.fp32_precision != "ieee" for one in newer):
            for one in [*newer, torch.backends.mkldnn.matmul]:  # type: ignore[attr-defined]
                restore.callback(setattr, one, "fp32_precision", one.fp32_precision)
            with suppress(RuntimeError):
                precision = torch.get_float32_matmul_precision()
                restore.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
            with suppress(RuntimeError):
                restore.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
                cudnn.allow_tf32 = False
            for one in newer:
                one.fp32_precision = "ieee"
        yield


@contextmanager
def autocast_except(layers: Iterable[nn.Module], device: torch.device) -> Iterator[None]:
    """Autocast to bfloat16, but run `layers` in the precision of their own tensors."""
    running: list[ExitStack] = []

    def before(layer: nn.Module, args: Any, kwargs: Any) -> Any:
        running.append(ExitStack())
        running[-1].enter_context(without_autocast())
        dtype = next(chain(layer.parameters(), layer.buffers()), torch.empty(0)).dtype
        return tree_map_only(
            Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs)
        )

    def after(*_: Any) -> None:
        if running:
            running.pop().close()

    with torch.autocast(device.type, torch.bfloat16), ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(after, always_call=True))
        yield

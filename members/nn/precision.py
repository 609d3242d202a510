"""Keep float32 where a GPU, a checkpoint or a trainer would use fewer bits."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from members.ambient import without_autocast
from members.errors import InputError
from members.nn.devices import is_gpu
from members.nn.models import state_of

_HALVES = (torch.float16, torch.bfloat16)


def check_resolved(weights: Mapping[str, Tensor], variance: Mapping[str, Tensor]) -> None:
    """Refuse snapshots of 16-bit weights if most of their steps were rounded away."""
    halves = [name for name in variance if weights[name].dtype in _HALVES]
    # Tensors are counted, since most rows of a large embedding stay still at any precision.
    still = [name for name in halves if 2 * variance[name].count_nonzero() < variance[name].numel()]
    if 2 * len(still) > len(halves):
        raise InputError(
            f"most weights in {len(still)} of {len(halves)} sampled tensors are the same in every "
            f"snapshot, since {weights[still[0]].dtype} rounds small steps away: keep the weights "
            "that train in float32, with model.float() or from_pretrained(..., dtype=torch.float32)"
            ", and use autocast for speed"
        )


def is_narrow(model: nn.Module) -> bool:
    """Whether `in_float32` changes anything."""
    return bool(_autocasting(model)) or any(one.dtype in _HALVES for one in model.parameters())


@contextmanager
def in_float32(model: nn.Module) -> Iterator[None]:
    """Widen 16-bit tensors for the block, and leave out the autocast that Accelerate put in.

    Rounding to 16 bits differs from draw to draw, and would count as uncertainty.
    """
    with ExitStack() as restore:
        for own in _autocasting(model):
            restore.callback(own.update, forward=own["forward"])
            own["forward"] = own["_original_forward"]
        for tensor in _halves(model):
            restore.callback(setattr, tensor, "data", tensor.data)
            # A tensor that was made outside inference mode must stay so.
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = _in_32_bits(tensor.data)
        yield


def match_precision(model: nn.Module, stored: Mapping[str, Tensor]) -> None:
    """Prepare a model to take `stored` weights, and remove the autocast that Accelerate put in.

    A 16-bit model is widened for good if it is pretrained, or if it would round those weights.
    """
    for own in _autocasting(model):
        own["forward"] = own.pop("_original_forward")
    ours = state_of(model)
    if _pretrained_halves(model) or any(
        ours[name].dtype in _HALVES and one.dtype == torch.float32 for name, one in stored.items()
    ):
        _widen(model)


def widen_pretrained(model: nn.Module) -> None:
    """Widen a model that would train in the 16 bits that `from_pretrained` found in its files."""
    if any(tensor.requires_grad for tensor in _pretrained_halves(model)):
        _widen(model)


def _pretrained_halves(model: nn.Module) -> list[Tensor]:
    loaded = (module for module in model.modules() if hasattr(module, "save_pretrained"))
    return [tensor for module in loaded for tensor in _halves(module)]


def _widen(model: nn.Module) -> None:
    """Widen the model for good, with its layers' inputs, which other code may cast to 16 bits."""
    for layer in model.modules():
        if any(weight.dtype in _HALVES for weight in layer.parameters(recurse=False)):
            layer.register_forward_pre_hook(_widen_inputs)
    for tensor in _halves(model):
        tensor.data = _in_32_bits(tensor.data)


def _widen_inputs(_: nn.Module, inputs: Any) -> Any:
    return tree_map_only(Tensor, lambda one: one.float() if one.dtype in _HALVES else one, inputs)


def _in_32_bits(tensor: Tensor) -> Tensor:
    try:
        return tensor.float()
    except torch.OutOfMemoryError:
        raise InputError(
            f"{tensor.device} has no room for the model in float32, and the rounding of "
            f"{tensor.dtype} would count as epistemic uncertainty: predict on the CPU, or on a "
            "larger GPU"
        ) from None


def _halves(model: nn.Module) -> list[Tensor]:
    """Return the 16-bit tensors, but no subclasses: those may be packed, quantised weights."""
    tensors = chain(model.parameters(), model.buffers())
    return [one for one in tensors if one.dtype in _HALVES and type(one) in (Tensor, nn.Parameter)]


def _autocasting(model: nn.Module) -> list[dict[str, Any]]:
    """The attributes of each module whose `forward` Accelerate replaced."""
    return [own for own in map(vars, model.modules()) if {"forward", "_original_forward"} <= {*own}]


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

    # Inside a caller's own autocast, the cache of cast weights would outlive the step.
    with torch.autocast(device.type, torch.bfloat16, cache_enabled=False), ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(after, always_call=True))
        yield

"""Bring a caller's inputs, such as NumPy arrays or lists, into a form that their network takes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from members.ambient import autocast_devices, without_autocast
from members.errors import InputError, first_line, whole_number
from members.nn.models import (
    Inputs,
    as_tree,
    assign,
    buffers_of,
    cloned,
    device_of,
    evaluating,
    forward,
    in_batches,
    tensors_held,
    to_device,
)
from members.nn.precision import in_float32, is_narrow

Conversion = Callable[[Inputs], Inputs]


def as_numbers(values: Any, name: str) -> Tensor:
    """Convert an array, column, number or nested lists to a tensor. Floats keep their precision."""
    if isinstance(values, Tensor):
        return values
    try:
        array = np.asarray(values)
        # A copy, since PyTorch takes neither negative strides nor a foreign byte order.
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{name} must be a tensor, an array, or lists of numbers that are equally long; got "
            + " ".join(f"{values!r:.60}".split())
        ) from error


def as_targets(values: Any, name: str) -> Tensor:
    """Convert targets to float64, with NaN for missing ones. A real tensor is returned as it is."""
    if isinstance(values, Tensor) and not values.is_complex():
        return values
    advice = f"{name} must be an array of real numbers; give a class as its index, not its name"
    try:
        array = np.asanyarray(values)
        if array.dtype == object and hasattr(values, "isna"):  # pandas.NA is no float.
            array = np.where(values.isna(), None, array)
        is_text = array.dtype == object and any(isinstance(one, str | bytes) for one in array.flat)
        if array.dtype.kind in "biufO" and not is_text:
            return torch.from_numpy(np.ma.filled(array.astype(np.float64), np.nan))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(advice) from error
    raise InputError(advice)


def checked_batch_size(size: object) -> int:
    return whole_number(size, "batch_size", 1)


@contextmanager
def feeding(
    model: nn.Module, parts: list[Any], batch_size: int | None, widen: bool = False
) -> Iterator[list[Inputs]]:
    """Yield the inputs, which come in `parts` of one form, as batches that the model accepts.

    Inside the block the caller's autocast is off, and with `widen` the model runs `in_float32`. If
    the model fails that way, both are left as the caller had them.
    """
    batch_size = None if batch_size is None else checked_batch_size(batch_size)
    autocast, widen = bool(autocast_devices()), widen and is_narrow(model)
    with ExitStack() as stack:
        stack.enter_context(without_autocast())
        if widen:
            stack.enter_context(in_float32(model))
        try:
            convert = conversion_for(model, parts[0], batch_size, always_try=autocast or widen)
        except InputError:
            if not (autocast or widen):
                raise
            stack.close()
            convert = conversion_for(model, parts[0], batch_size, always_try=True)
        yield [batch for part in parts for batch in _batches(convert(part), batch_size)]


def conversion_for(
    model: nn.Module, inputs: Any, batch_size: int | None = None, always_try: bool = False
) -> Conversion:
    """Find, by trial, the smallest conversion after which the model accepts these inputs.

    Only a trial shows whether integers are tokens or features, or whether float64 must be kept.
    Tensors that already have the model's precision need none.
    """
    dtype = next((w.dtype for w in model.parameters() if w.is_floating_point()), torch.float32)
    if not always_try and _are_ready(inputs, dtype):
        return _unchanged
    changes: list[Conversion] = [
        partial(_as_tensor, lists=False),
        _as_tensor,
        partial(_as_tensor, lists=False, floats=dtype),
        partial(_as_tensor, floats=dtype),
        partial(_as_tensor, floats=dtype, integers=dtype),
    ]
    conversions: list[Conversion] = [partial(_mapped, change) for change in changes]
    # A list of arrays is tried as several arguments first, and then as the rows of one.
    conversions += [partial(_as_tensor, floats=dtype), _unchanged]
    failures = []
    for convert in conversions:
        try:
            _try(model, _batches(convert(inputs), batch_size))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # The user's network can raise anything.
            failures.append(error)
        else:
            return convert
    failure = failures[len(changes) - 1]
    if isinstance(failure, InputError):
        raise failure
    raise InputError(
        f"the model cannot take these inputs ({type(failure).__name__}: {first_line(failure)}); "
        "give tensors of the shapes and types that it was trained on"
    ) from failure


def _try(model: nn.Module, batches: list[Inputs]) -> None:
    buffers = cloned(buffers_of(model))
    try:
        with evaluating(model):
            for batch in batches[:1]:
                forward(model, cloned(to_device(batch, device_of(model))))
    finally:
        assign(buffers_of(model), buffers)


def _batches(inputs: Inputs, size: int | None) -> list[Inputs]:
    return [inputs] if size is None else in_batches(inputs, size)


def _unchanged(inputs: Inputs) -> Inputs:
    return inputs


def _mapped(change: Callable[[Any], Any], inputs: Any) -> Inputs:
    return tree_map(change, as_tree(inputs), is_leaf=_is_list_of_numbers)


def _are_ready(inputs: Any, dtype: torch.dtype) -> bool:
    plain = as_tree(inputs)
    if isinstance(plain, list) or not tensors_held(plain):
        return False
    leaves = tree_leaves(plain, is_leaf=_is_list_of_numbers)
    return not any(_may_need_change(leaf, dtype) for leaf in leaves)


def _is_list_of_numbers(value: Any) -> bool:
    """Whether the first entry of a list, at any depth, is a number."""
    if not isinstance(value, list):
        return False
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, Number | np.bool_)


def _may_need_change(leaf: Any, dtype: torch.dtype) -> bool:
    if isinstance(leaf, Tensor):
        return leaf.is_floating_point() and leaf.dtype != dtype
    return isinstance(leaf, list) or _is_array(leaf)


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "__array__") and not isinstance(leaf, Tensor | np.generic)


def _as_tensor(
    leaf: Any,
    lists: bool = True,
    floats: torch.dtype | None = None,
    integers: torch.dtype | None = None,
) -> Any:
    if _is_array(leaf) or (lists and isinstance(leaf, list)):
        with suppress(InputError):  # Text and ragged lists stay, for a model that takes them.
            leaf = as_numbers(leaf, "inputs")
            # Bytes are left alone: they are usually pixels, which would need scaling too.
            if integers and leaf.dtype in (torch.int16, torch.int32, torch.int64):
                leaf = leaf.to(integers)
    is_float = isinstance(leaf, Tensor) and leaf.is_floating_point()
    return leaf.to(floats) if floats and is_float else leaf

"""Weights from users' own checkpoints, read without running any code in them."""

import io
import re
import warnings
from argparse import Namespace
from collections.abc import Mapping
from pathlib import PosixPath
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from members.errors import InputError
from members.files import Tensors
from members.models import check_match, plain_name, state_of, unwrap

# Where training scripts keep a state dict beside the optimiser's, the likeliest first.
_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "weights")


def weights_for(model: nn.Module, content: bytes, name: str) -> Tensors:
    """Every parameter and buffer of `model`, from a `torch.save` or safetensors file's bytes."""
    stored = {plain_name(key): value for key, value in _state(_loaded(content, name), name).items()}
    tensors = state_of(model)
    first_name = {id(tensor): key for key, tensor in tensors.items()}
    # A tied weight may be stored under any of its names, or all of them.
    aliases = {
        plain_name(key): first_name[id(tensor)]
        for key, tensor in unwrap(model).state_dict(keep_vars=True).items()
        if id(tensor) in first_name
    }
    # Wrappers, such as DDP and a Lightning module, put their own name before each tensor's.
    prefixes = sorted({key.removesuffix(end) for key in stored for end in list(aliases)[:1]})
    for prefix in ["", *(prefix for prefix in prefixes if prefix.endswith("."))]:
        inside = {k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)}
        if {aliases.get(key) for key in inside} >= tensors.keys():
            stored = inside
            break
    weights = {aliases.get(key, key): value for key, value in stored.items()}
    check_match(tensors, weights, "the network", name)
    return weights


def _loaded(content: bytes, name: str) -> Any:
    try:
        if name.endswith(".safetensors"):
            return safetensors.torch.load(content)
        with warnings.catch_warnings(), torch.serialization.safe_globals(_inert_types()):
            warnings.simplefilter("ignore")
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        found = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"holds a {found[1]}, which would run code" if found else "is damaged"
        raise InputError(
            f"{name} {cause}; save the weights alone, with torch.save(model.state_dict(), path)"
        ) from error


def _inert_types() -> list[Any]:
    """What training scripts save beside the weights: their arguments, paths and NumPy scores."""
    scalar = np.float64().__reduce__()[0]
    numbers = [type(np.dtype(code)) for code in "?ilefd"]
    return [
        Namespace,
        PosixPath,
        np.dtype,
        scalar,
        (scalar, "numpy.core.multiarray.scalar"),
        *numbers,
    ]


def _state(found: Any, name: str) -> Tensors:
    if isinstance(found, Mapping):
        for key in _KEYS:
            if isinstance(found.get(key), Mapping):
                return _state(found[key], name)
        if tensors := {str(k): v for k, v in found.items() if isinstance(v, Tensor)}:
            return tensors
    raise InputError(f"{name} holds no state dict, bare or under one of {', '.join(_KEYS)}")

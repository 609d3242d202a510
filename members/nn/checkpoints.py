"""Weights from users' own checkpoints, read without running any code in them."""

import io
import re
import warnings
from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import PosixPath
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from members.errors import InputError
from members.files import Tensors
from members.nn.models import check_match, plain_name, state_of, unwrap

# Where training scripts keep a state dict beside the optimiser's, the likeliest first.
_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "weights")
# Dicts are searched to this depth, since a pickled one may hold itself.
_DEEPEST = 6


class ChosenWeights(NamedTuple):
    """The weights chosen from a file, their prefix, and the prefixes of other sets that fit."""

    weights: Tensors
    prefix: str
    others: list[str]


def choose_weights(
    model: nn.Module, content: bytes, name: str, prefix: str | None = None
) -> ChosenWeights:
    """Read `model`'s weights under `prefix` from the bytes of a `torch.save` or safetensors file.

    A nested dict's key counts as a prefix too. The default is the alphabetically first set under
    the likeliest key. Stored runs depend on that order, so it must not change.
    """
    loaded = _loaded(content, name)
    stored, tensors = dict(_flattened(loaded)), state_of(model)
    if not stored:
        raise InputError(f"{name} holds no state dict, bare or inside a dict")
    first_name = {id(tensor): key for key, tensor in tensors.items()}
    # A tied weight may be stored under any of its names, or all of them.
    aliases = {
        plain_name(key): first_name[id(tensor)]
        for key, tensor in unwrap(model).state_dict(keep_vars=True).items()
        if id(tensor) in first_name
    }

    def under(start: str) -> Tensors:
        inside = {k.removeprefix(start): v for k, v in stored.items() if k.startswith(start)}
        return {aliases.get(key, key): value for key, value in inside.items()}

    # Wrappers, such as DDP and a Lightning module, put their own name before each tensor's.
    ends = [alias for alias, first in aliases.items() if first == next(iter(tensors))]
    starts = {k.removesuffix(end) for k in stored for end in ends if f".{k}".endswith(f".{end}")}
    likeliest, beside = _likeliest(loaded)
    complete = sorted(
        (start for start in starts if under(start).keys() >= tensors.keys()),
        key=lambda start: (start.startswith(beside), start),
    )
    fitting = [
        start
        for start in complete
        if all(under(start)[key].shape == tensor.shape for key, tensor in tensors.items())
    ]
    if prefix is not None and complete:
        chosen = _named(prefix, complete, name)
    else:
        chosen = next((one for one in fitting + complete if one.startswith(likeliest)), likeliest)
    # Tensors of another set, or of a dict such as an optimiser's, are no mismatch.
    apart = tuple(one for one in (*complete, *beside) if not chosen.startswith(one))
    stored = {key: value for key, value in stored.items() if not key.startswith(apart)}
    check_match(tensors, weights := under(chosen), "the network", name)
    others = [start.removesuffix(".") for start in fitting if start != chosen]
    return ChosenWeights(weights, chosen.removesuffix("."), others)


def _named(prefix: str, starts: list[str], name: str) -> str:
    """Return the entry of `starts` that equals `prefix`, else ends with it, else contains it."""
    wanted = f".{plain_name(prefix).strip('.')}."
    found = (
        [start for start in starts if f".{start or '.'}" == wanted]
        or [start for start in starts if f".{start}".endswith(wanted)]
        or [start for start in starts if wanted in f".{start}"]
    )
    if len(found) != 1:
        choices = ", ".join(f'"{start.removesuffix(".")}"' for start in found or starts)
        raise InputError(
            f'{name} has {"several sets of" if found else "no"} weights under "{prefix}"; set '
            f"model.checkpoint_prefix to one of {choices}"
        )
    return found[0]


def _flattened(found: Any, start: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """The tensors in nested dicts, each named by its keys joined with dots."""
    if isinstance(found, Mapping) and depth < _DEEPEST:
        for key, value in found.items():
            if isinstance(value, Tensor):
                yield plain_name(f"{start}{key}"), value
            else:
                yield from _flattened(value, f"{start}{key}.", depth + 1)


def _likeliest(found: Mapping[Any, Any]) -> tuple[str, tuple[str, ...]]:
    """The prefix of the dict that most likely holds the weights, and those of dicts inside it."""
    start = ""
    for _ in range(_DEEPEST):
        if key := next((key for key in _KEYS if isinstance(found.get(key), Mapping)), None):
            found, start = found[key], f"{start}{key}."
    return start, tuple(f"{start}{k}." for k, value in found.items() if isinstance(value, Mapping))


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
    scalar_of_numpy_1 = scalar, "numpy.core.multiarray.scalar"
    return [Namespace, PosixPath, np.dtype, scalar, scalar_of_numpy_1, *numbers]

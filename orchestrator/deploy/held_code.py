"""Give a predictor the code of a network whose function was given as a Python object."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from members.errors import InputError
from members.networks import Network
from members.nn.models import Inputs, cloned, evaluating, forward, state_of, tensors_held
from members.seeds import seeded
from members.usercode import Code, one_line
from members.usercode.digests import digest_of
from members.usercode.rewritten import FILE, as_sources
from members.usercode.sources import HELD


def outline_of(inputs: Inputs) -> Any:
    """Describe a batch as JSON that has each tensor's type and shape, but none of its values."""
    if isinstance(inputs, Tensor):
        return " ".join(map(str, [inputs.dtype, *inputs.shape])).removeprefix("torch.")
    if isinstance(inputs, Mapping):
        return {str(name): outline_of(one) for name, one in inputs.items()}
    return list(map(outline_of, inputs)) if isinstance(inputs, tuple | list) else None


def exportable(network: Network, outline: Any, real_example: Callable[[], Inputs]) -> Network:
    """Return the network with its code as files. Failing that, it is named as one of `__main__`.

    The files are tried on a made-up batch with that `outline`, if the network accepts one.
    """
    if not (code := network.code) or not code.held:
        return network
    try:
        with seeded("export"):
            example = tree_map_only(str, _made_up, outline)
        expected = _behaviour(network, example)
    except Exception:  # The user's code can raise anything.
        expected = _behaviour(network, example := real_example())
    try:
        files = Code(f"{HELD}/{FILE}", code.function, as_sources(code.find(), code.function))
        _check_same(written := replace(network, code=files), example, expected)
    except InputError as error:
        warnings.warn(
            f"The predictor does not hold the code of {code.function}, since {error}. Load it "
            "with model=, or with trust_code=True where that function is defined",
            stacklevel=5,
        )
        code = replace(code, path="__main__", digest=digest_of(code.find(), "__main__"))
        return replace(network, code=code)
    return written


def _made_up(outline: str) -> Tensor:
    """Whole numbers are all 1, which suits a token, a length and a mask alike."""
    kind, *sizes = outline.split()
    ones = torch.ones(list(map(int, sizes)), dtype=getattr(torch, kind))
    return torch.rand_like(ones) if ones.is_floating_point() else ones


def _check_same(written: Network, example: Inputs, expected: list[object]) -> None:
    """A class may have been changed since its cell ran, which its text does not show."""
    try:
        found = _behaviour(written, example)
    except Exception as error:  # The user's code can raise anything.
        raise InputError(f"its text alone fails with {one_line(error)}") from error
    try:
        torch.testing.assert_close(found, expected, equal_nan=True)
    except AssertionError as error:
        raise InputError("its text alone builds another network") from error


def _behaviour(network: Network, example: Inputs) -> list[object]:
    """Run the network with its weights disturbed, since a branch may start at zero."""
    model = network.build()
    with seeded("export"), evaluating(model):
        state = cloned(state_of(model))
        for weight in (one for one in model.parameters() if one.requires_grad):
            weight.data.add_(0.05 * torch.randn_like(weight))
        return [state, list(tensors_held(forward(model, cloned(example))))]

"""Give a predictor the code of a network whose function was given as a Python object."""

import warnings
from dataclasses import replace

import torch

from members.errors import InputError
from members.networks import Network
from members.nn.models import Inputs, cloned, evaluating, forward, state_of, tensors_held
from members.seeds import seeded
from members.usercode import Code, one_line
from members.usercode.imported import digest_of
from members.usercode.rewritten import FILE, as_sources
from members.usercode.sources import HELD
from orchestrator.data import Dataset


def exportable(network: Network, data: Dataset) -> Network:
    """Return the network with its code as files. Failing that, it is named as one of `__main__`."""
    if not (code := network.code) or not code.held:
        return network
    example = data.batches("train", 2).batch(slice(2))[0]
    try:
        files = Code(f"{HELD}/{FILE}", code.function, as_sources(code.find(), code.function))
        _check_same(network, written := replace(network, code=files), example)
    except InputError as error:
        warnings.warn(
            f"The predictor does not hold the code of {code.function}, since {error}. Load it "
            "with model=, or with trust_code=True where that function is defined",
            stacklevel=5,
        )
        code = replace(code, path="__main__", digest=digest_of(code.find(), "__main__"))
        return replace(network, code=code)
    return written


def _check_same(live: Network, written: Network, example: Inputs) -> None:
    """A class may have been changed since its cell ran, which its text does not show."""
    expected = _behaviour(live, example)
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

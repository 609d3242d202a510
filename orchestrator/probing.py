"""What a network shows when it is tried on a few rows, before any training."""

import warnings
from functools import partial

import torch
from torch import nn

from members import stacking
from members.branching import observed_order
from members.errors import InputError
from members.models import (
    Inputs,
    cloned,
    evaluating,
    forward,
    load_weights,
    parameters_of,
    state_of,
    tensors_held,
)
from members.networks import Network
from members.splitting import SlowSplitWarning, split
from members.swag import sampled_names
from members.usercode import one_line, seeded
from orchestrator.data import Dataset
from orchestrator.data.images import ImageData
from orchestrator.data.own import OwnData


def probe(network: Network, data: Dataset, seed: int) -> tuple[nn.Module, Inputs]:
    """An untrained network, and a small batch that it is known to accept."""
    example, targets = data.batches("train", 2).batch(slice(2))
    name, sides = network.name, "×".join(map(str, data.shape or ()))
    try:
        model = network.build(seed)
        with evaluating(model):
            outputs = forward(model, cloned(example))
    except InputError as error:
        raise InputError(f"model.name: {error}") from error
    except (Exception, SystemExit) as error:
        if network.code or not isinstance(data, ImageData):
            doubles = any(one.dtype == torch.float64 for one in tensors_held(example))
            raise InputError(
                f"model.name: {name} failed with {one_line(error)}; it was tried on two inputs"
                + f" of {sides}" * bool(sides)
                + ", in float64, where networks usually take float32" * doubles
            ) from error
        raise InputError(
            f"model.name: {name} cannot take images of {sides.partition('×')[2]} "
            f"({one_line(error)}); raise data.image_size or choose another network"
        ) from error
    if list(outputs.shape) != (wanted := [*targets.shape, network.outputs]):
        each = (
            "a mean and a noise"
            if data.likelihood.task == "regression"
            else "a logit for each class"
        )
        raise InputError(
            f"model.name: {name} gives outputs shaped {list(outputs.shape)} for targets shaped "
            f"{list(targets.shape)}; it must give {wanted}, with {each} last"
        )
    return model, example


def branch_of(model: nn.Module, example: Inputs, branchout: str | None) -> list[str]:
    """The names of the parameters that are sampled."""
    if branchout is None:
        return sampled_names(model, parameters_of(model))
    return sampled_names(model, observed_order(model, example).branch(branchout))


def split_warnings(model: nn.Module, example: Inputs, sampled: list[str]) -> list[str]:
    """What workers would warn of, unheard, when the trunk cannot run once."""
    with warnings.catch_warnings(record=True) as caught, evaluating(model):
        warnings.simplefilter("always", SlowSplitWarning)
        split(model, sampled, [example])
    return [str(warning.message) for warning in caught if warning.category is SlowSplitWarning]


def is_its_weights(model: nn.Module, second: nn.Module, example: Inputs) -> bool:
    """Whether another member's network gives the same outputs once it has the same weights."""
    try:
        load_weights(second, state_of(model), "another member's network")
    except InputError:  # Even its shapes are random.
        return False
    outputs = []
    for one in (model, second):
        with evaluating(one), seeded("portable"):
            outputs.append(forward(one, cloned(example)))
    return torch.allclose(outputs[0], outputs[1], atol=1e-5, equal_nan=True)


def against_stacking(network: Network, data: Dataset) -> str:
    """Why members cannot train in one loop; empty if they can."""
    if isinstance(data, OwnData) and data.collates:
        return "batches from your own collate may differ in shape"
    rows = data.batches("train", 8).subset(torch.arange(min(data.rows("train"), 8)))
    return stacking.obstacle(partial(network.build, 0), rows, data.likelihood, data.loss)

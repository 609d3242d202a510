"""Check a network by running it on a few rows, before any training."""

import warnings
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from members.errors import InputError
from members.files import check_types
from members.networks import Network
from members.nn.branching import observed_order
from members.nn.models import (
    Batch,
    Inputs,
    check_modes_keep_weights,
    check_storable,
    evaluating,
    load_weights,
    parameters_of,
    state_of,
    tensors_held,
    trial_outputs,
)
from members.nn.precision import without_tf32
from members.nn.splitting import SlowSplitWarning, split
from members.posteriors.swag import sampled_names
from members.training.stacking import Stack
from members.training.trainer import Recipe, Trainer
from members.training.validation import validation_scores
from members.usercode import one_line
from orchestrator.data import Dataset
from orchestrator.data.custom.labels import LIKE_SOFT_LABELS, sums_to_one
from orchestrator.data.dataset import Device


def first_rows(data: Dataset, count: int) -> Batch:
    return data.batches("train", count).batch(slice(count))


def probe(
    network: Network, data: Dataset, seed: int, batch_size: int | None = None
) -> tuple[nn.Module, Inputs]:
    """Build and check an untrained network. Return it, and a small batch that it accepts.

    `batch_size` is used to explain the failure of a network that accepts only that size.
    """
    example, targets = first_rows(data, 2)
    model = None
    try:
        model = network.build(seed)
        outputs = trial_outputs(model, example)
        check_storable(model)
        check_modes_keep_weights(model)
        check_types(state_of(model))
        if not any(weight.requires_grad for weight in model.parameters()):
            raise InputError("there is nothing to train or sample: every weight is frozen")
        check_outputs(network, data, outputs, targets)
    except InputError as error:
        raise InputError(f"model.name: {error}") from error
    except (Exception, SystemExit) as error:
        failure = _failure(network, data, model, batch_size, error)
        raise InputError(f"model.name: {failure}") from error
    return model, example


def _failure(
    network: Network,
    data: Dataset,
    model: nn.Module | None,
    batch_size: int | None,
    error: BaseException,
) -> str:
    """Explain why the network could not be built, or failed on two rows."""
    sides = "×".join(map(str, data.shape or ()))
    if not network.code and data.image_size:
        return (
            f"{network.name} cannot take images of {sides.partition('×')[2]} ({one_line(error)}); "
            "raise data.image_size or choose another network"
        )
    failure = f"{network.name} failed with {one_line(error)}"
    if model is None:
        return failure
    if batch_size:
        batch = first_rows(data, batch_size)[0]
        with suppress(Exception, SystemExit):  # The user's code can raise anything.
            trial_outputs(model, batch)
            return (
                f"{failure}; it takes a batch of {batch_size} rows and not one of 2, and must take "
                "any number"
            )
    failure += "; it was tried on two inputs" + (f" of {sides}" if sides else "")
    given = {one.dtype for one in tensors_held(first_rows(data, 2)[0])}
    weights = {one.dtype for one in model.parameters() if one.is_floating_point()}
    if torch.float64 in given - weights:
        return f"{failure}, in float64, where networks usually take float32"
    if weights and torch.float32 in given - weights:
        return f"{failure}, in float32, and its weights are {weights.pop()}"
    return f"{failure}, in evaluation mode and without gradients"


def check_outputs(network: Network, data: Dataset, outputs: Tensor, targets: Tensor) -> None:
    """Raise unless the outputs' shape and type suit the likelihood and the targets."""
    positions = targets.shape[:-1] if data.likelihood.target_names else targets.shape
    found, wanted = list(outputs.shape), [*positions, network.outputs]
    if found != wanted:
        each, discrete = data.likelihood.output_meaning, data.likelihood.predictive.discrete
        second = outputs.ndim > 2 and list(outputs.movedim(1, -1).shape) == wanted
        remedy = f", not second: return {permuted(outputs.ndim)}" if second else ""
        if not discrete and found == list(targets.shape) and sums_to_one(targets):
            remedy = f". The targets are {LIKE_SOFT_LABELS}"
        raise InputError(
            f"{network.name} gives outputs shaped {found} for targets shaped "
            f"{list(targets.shape)}; it must give {wanted}, with {each} last{remedy}"
        )
    if not outputs.is_floating_point():
        raise InputError(
            f"{network.name} gives outputs of type {outputs.dtype}; they must be real floating-"
            "point numbers, such as logits"
        )


def permuted(dimensions: int) -> str:
    """Return the code that moves the second of that many axes to the end, for a message."""
    return f"outputs.permute{(0, *range(2, dimensions), 1)}"


def branch_of(model: nn.Module, example: Inputs, branchout: str | None) -> list[str]:
    """Return the names of the parameters that are sampled."""
    if branchout is None:
        return sampled_names(model, parameters_of(model))
    return sampled_names(model, observed_order(model, example).branch(branchout))


def split_warnings(model: nn.Module, example: Inputs, sampled: list[str]) -> list[str]:
    """Collect the warnings about a slow split, which the user would not see from a worker."""
    with warnings.catch_warnings(record=True) as caught, evaluating(model):
        warnings.simplefilter("always", SlowSplitWarning)
        split(model, sampled, [example])
    return [str(warning.message) for warning in caught if warning.category is SlowSplitWarning]


def is_portable(model: nn.Module, second: nn.Module, example: Inputs) -> bool:
    """Whether another member's network gives the same outputs once it has the same weights."""
    try:
        load_weights(second, state_of(model), "another member's network")
    except InputError:  # Even its shapes are random.
        return False
    ours, theirs = trial_outputs(model, example), trial_outputs(second, example)
    return torch.allclose(ours, theirs, atol=1e-5, equal_nan=True)


def why_not_stackable(network: Network, data: Dataset, device: Device = "cpu") -> str:
    """Return why members cannot train in one loop, or "" if a stacked step matches a lone one.

    vmap misses hooks on weights, buffers that are reassigned, and weights held in plain lists.
    """
    if data.uneven_batches:
        return "batches of text, or from your own collate, may differ in shape"
    rows = data.batches("train", 8, device).subset(torch.arange(min(data.rows("train"), 8)))

    def trainer(member: int) -> Trainer:
        model = network.build(0, member, device)
        for layer in model.modules():  # A stack would draw different dropout masks.
            if isinstance(layer, _DropoutNd):
                layer.p = 0.0
            elif isinstance(layer, nn.MultiheadAttention):
                layer.dropout = 0.0
        return Trainer(model, rows, Recipe(2, lambda _: 0.01), member, loss=data.loss)

    with without_tf32(torch.device(device)):
        alone, pair = trainer(1), [trainer(0), trainer(1)]
        before = alone.state()["model"]
        try:
            next(alone.steps())
            next((stack := Stack(pair)).steps())
            validation_scores(stack, rows, data.likelihood)
            found = [one.state()["model"] for one in pair][1]
        except Exception as error:  # vmap runs the user's code, which can raise anything.
            return one_line(error)
    for name, expected in alone.state()["model"].items():
        step, miss = ((expected.double() - one[name].double()).norm() for one in (before, found))
        if miss > 0.05 * step + 1e-6 * (1 + expected.double().norm()):
            return f"'{name}' takes another step than it does alone"
    return ""

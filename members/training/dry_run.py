"""Train a throwaway copy of a network for a few steps, to find errors before a run starts."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from members.data.batches import Batches
from members.errors import DivergedError, InputError
from members.nn.models import (
    Inputs,
    check_match,
    cloned,
    evaluating,
    forward,
    load_weights,
    modules_of,
    state_of,
    with_rows,
)
from members.training.trainer import Loss, Recipe, Trainer
from members.usercode import one_line, seeded

# Too small to diverge, so that a failure cannot be due to the learning rate.
TINY_LR = 1e-6
# A larger network's dry run uses plain SGD, which needs no memory for optimiser state.
MANY_WEIGHTS = 50_000_000


@dataclass(frozen=True)
class DryRun:
    """A few checked training steps. `check_outputs(outputs, targets)` raises on a mismatch.

    Set `finite=False` to allow NaN when real training will start from other weights.
    """

    recipe: Recipe
    loss: Loss
    check_outputs: Callable[[Tensor, Tensor], None]
    finite: bool = True

    def train(self, model: nn.Module, rows: Batches) -> None:
        """Take a step on each batch of `rows`, or refuse with the cause."""
        recipe = replace(self.recipe, epochs=2, schedule=lambda _: TINY_LR)
        if sum(weight.numel() for weight in model.parameters()) > MANY_WEIGHTS:
            recipe = replace(recipe, optimizer="sgd", momentum=0.0)
        steps = Trainer(model, rows, recipe, 0, loss=self._checked_loss).steps()
        for _ in range(len(rows)):
            try:
                next(steps, None)
            except DivergedError:
                pass  # The checks of the loss and of the weights name the cause.
            except InputError as error:
                raise InputError(f"in training mode, {error}") from error
            except (Exception, SystemExit) as error:
                raise InputError(f"a trial training step failed with {one_line(error)}") from error
            if self.finite:
                _check_finite(model)

    def _checked_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        self.check_outputs(outputs, targets)
        if not outputs.requires_grad:
            raise InputError(
                "the network's outputs have no gradient, so nothing can be trained; look for "
                "detach(), no_grad(), argmax() or a detour through NumPy"
            )
        try:
            loss = self.loss(outputs, targets)
        except Exception as error:
            raise InputError(
                f"the loss failed with {one_line(error)}; it was given outputs shaped "
                f"{list(outputs.shape)} and {targets.dtype} targets shaped {list(targets.shape)}"
            ) from error
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            raise InputError(
                f"the loss returned a {type(loss).__name__} without a gradient; it must return a "
                "tensor computed from the outputs, without item() or detach()"
            )
        if loss.numel() != 1:
            raise InputError(
                f"the loss returned a tensor shaped {list(loss.shape)}; it must return one number, "
                "the mean over the batch"
            )
        if self.finite and not math.isfinite(value := loss.item()):
            cause = (
                "the outputs are finite, so look at the loss function and the targets"
                if outputs.isfinite().all()
                else "the network's outputs are not finite; look for NaN in the inputs, or for a "
                "logarithm, root or division in the network"
            )
            raise InputError(f"the loss is {value} from the start: {cause}")
        return loss


def _check_finite(model: nn.Module) -> None:
    for name, weight in model.named_parameters():
        if weight.requires_grad and not weight.isfinite().all():
            remedy = (
                "float16 is too coarse for the optimiser, so keep the weights in float32"
                if weight.dtype == torch.float16
                else "look for a gradient that is NaN, such as that of a root or a logarithm at 0"
            )
            raise InputError(f"'{name}' is not finite after one tiny training step; {remedy}")


def check_reloads(trained: nn.Module, fresh: nn.Module, inputs: Inputs) -> None:
    """Raise unless `fresh`, given the trained tensors, reproduces the trained network's outputs.

    It is loaded as for a draw: in evaluation mode, after it has predicted with other weights.
    """
    try:
        check_match(state_of(fresh), state_of(trained), "a new network", "a trained one")
    except InputError as error:
        raise InputError(
            f"training adds or reshapes a tensor ({error}); give each parameter and buffer its "
            "final shape when the network is built"
        ) from error
    with evaluating(trained), evaluating(fresh):
        _seeded_outputs(fresh, inputs)
        load_weights(fresh, state_of(trained), "a trained network")
        suspects = [f"'{name}'" for name in _differing_attributes(trained, fresh)]
        if _alike(_seeded_outputs(trained, inputs), _seeded_outputs(fresh, inputs)):
            return
    where = f" (see {', '.join(suspects[:3])})" if suspects else ""
    raise InputError(
        f"the network's outputs depend on state outside its parameters and persistent buffers"
        f"{where}, so stored weights would predict something else; keep what training changes with "
        "register_buffer, and cache nothing that is computed from weights"
    )


def is_repeatable(model: nn.Module, inputs: Inputs) -> bool:
    """Whether three passes in evaluation mode, with different seeds, give the same outputs."""
    with evaluating(model):
        first = _seeded_outputs(model, inputs)
        return all(_alike(first, _seeded_outputs(model, inputs, seed)) for seed in (1, 2))


def mixes_rows(model: nn.Module, inputs: Inputs) -> bool:
    """Whether a row's outputs depend on the rest of its batch. `inputs` must be three rows."""
    if not _are_rows(inputs, 3):
        return False
    with evaluating(model):
        among_others = _seeded_outputs(model, inputs)
        among_copies = _seeded_outputs(model, tree_map(lambda rows: rows[[1, 1, 1]], inputs))
    return len(among_others) == 3 and not _alike(among_others[1], among_copies[1])


def one_row_failure(model: nn.Module, inputs: Inputs) -> str:
    """Return why a batch of one row fails, or "". `inputs` must be two rows."""
    if not _are_rows(inputs, 2):
        return ""
    with evaluating(model):
        pair = _seeded_outputs(model, inputs)
        try:
            lone = _seeded_outputs(model, with_rows(inputs, slice(1)))
        except Exception as error:  # The user's code can raise anything.
            return one_line(error)
    return f"its outputs are then shaped {list(lone.shape)}" if lone.ndim != pair.ndim else ""


def _are_rows(inputs: Inputs, count: int) -> bool:
    leaves = tree_leaves(inputs)
    return all(isinstance(leaf, Tensor) and leaf.shape[:1] == (count,) for leaf in leaves)


def _seeded_outputs(model: nn.Module, inputs: Inputs, seed: int = 0) -> Tensor:
    with seeded("rehearsal", seed):
        return forward(model, cloned(inputs))


def _alike(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors are equal up to rounding."""
    tolerance = max(4 * torch.finfo(one.dtype).eps, 1e-4)
    size = float(one.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(one, other, rtol=0, atol=tolerance * max(size, 1), equal_nan=True)


def _differing_attributes(one: nn.Module, other: nn.Module) -> Iterator[str]:
    """Yield the names of the numeric attributes and buffers in which two networks differ."""
    others = modules_of(other)
    for name, module in modules_of(one).items():
        theirs = vars(others[name]) | others[name]._buffers if name in others else {}
        for key, value in (vars(module) | module._buffers).items():
            if _differ(value, theirs.get(key)):
                yield f"{name}.{key}".removeprefix(".")


def _differ(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return not one.to_dense().equal(other.to_dense())
    if isinstance(one, int | float) and isinstance(other, int | float):
        return one != other
    return isinstance(one, Tensor) or isinstance(other, Tensor)

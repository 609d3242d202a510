"""Train a throwaway copy of a user's network for a few steps, to find errors before a run."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from members.ambient import default_state
from members.errors import DivergedError, InputError, error_context
from members.networks import Network
from members.nn.models import (
    Inputs,
    check_match,
    cpu_copy,
    evaluating,
    load_weights,
    modules_of,
    perturb,
    state_of,
    trial_outputs,
    with_rows,
)
from members.nn.outputs import check_logits
from members.seeds import seeded
from members.training.trainer import Recipe, Trainer
from members.usercode import one_line
from orchestrator.data import Dataset
from orchestrator.methods import PRETRAIN
from orchestrator.planning.probing import check_outputs, first_rows, permuted
from orchestrator.settings import Experiment

# Three rather than the probe's two, so that no other axis is mistaken for the rows.
FEW_ROWS = 3
# Too small to diverge, so that a failure cannot be due to the learning rate.
TINY_LR = 1e-6
# A larger network's dry run uses plain SGD, which needs no memory for optimiser state.
MANY_WEIGHTS = 50_000_000


def dry_run_notes(
    network: Network, data: Dataset, experiment: Experiment, recipes: dict[str, Recipe]
) -> list[str]:
    """Raise for what would fail or mislead in a run, and return notes on what is doubtful.

    It uses its own copies of the network and its own seeds, so it changes no result.
    """
    batch_size, seed = experiment.train.batch_size, experiment.seed
    if not (network.code or data.USER_DEFINED):
        return []
    assert batch_size
    with error_context("model.name"), _plain_training():
        model, example = network.build(seed), first_rows(data, 2)[0]
        notes = _axis_notes(network, model, example)
        if data.likelihood.predictive.discrete:
            check_logits(model, example)
        with _restoring(model) as restore:
            if any(recipe.epochs for recipe in recipes.values()):
                trial = _TrialSteps(network, data, model, not experiment.model.checkpoints)
                trial.take(recipes[PRETRAIN], batch_size, restore)
            # As after real training: a head that starts at zero would hide all that feeds it.
            fresh = network.build(seed)
            for one in (model, fresh):
                perturb((weight for weight in one.parameters() if weight.requires_grad), 0.1)
            with evaluating(model), evaluating(fresh):
                _check_reloads(model, fresh, example)
                return [*notes, *_prediction_notes(model, example, data, experiment)]


@contextmanager
def _plain_training() -> Iterator[None]:
    """Enable gradients, whatever the caller has set, and skip the slow `torch.compile`."""
    compiles = "torch._dynamo" in sys.modules
    with (
        default_state(),
        torch.compiler.set_stance("force_eager") if compiles else nullcontext(),
        seeded("rehearsal"),
    ):
        yield


@contextmanager
def _restoring(model: nn.Module) -> Iterator[Callable[[], None]]:
    """Restore the weights afterwards: a user's function may return layers that are shared."""
    tensors = state_of(model)
    saved = cpu_copy(tensors)

    def restore() -> None:
        model.zero_grad()
        for name, tensor in tensors.items():
            tensor.data = saved[name].clone()

    try:
        yield restore
    finally:
        restore()


@dataclass(frozen=True)
class _TrialSteps:
    """Checked training steps. NaN is allowed if real training will start from other weights."""

    network: Network
    data: Dataset
    model: nn.Module
    must_be_finite: bool

    def take(self, recipe: Recipe, batch_size: int, restore: Callable[[], None]) -> None:
        """Train on a few rows. If that fails, retry on full batches, which a loss may need."""
        recipe = replace(recipe, epochs=2, schedule=lambda _: TINY_LR)
        if sum(weight.numel() for weight in self.model.parameters()) > MANY_WEIGHTS:
            recipe = replace(recipe, optimizer="sgd", momentum=0.0)
        try:
            self._train(recipe, min(batch_size, FEW_ROWS), FEW_ROWS)
        except InputError as error:
            restore()
            if "cuda" in str(error).lower() and torch.cuda.is_available():
                return  # Its loss may hold a tensor on the device that it will train on.
            # One whole batch, and one of the size of an epoch's last.
            self._train(recipe, batch_size, batch_size + self.data.rows("train") % batch_size)

    def _train(self, recipe: Recipe, batch_size: int, rows: int) -> None:
        """Take a step on each batch of the first `rows`, or refuse with the cause."""
        first = torch.arange(min(self.data.rows("train"), rows))
        batches = self.data.batches("train", batch_size).subset(first)
        steps = Trainer(self.model, batches, recipe, 0, loss=self._checked_loss).steps()
        for _ in range(len(batches)):
            try:
                next(steps, None)
            except DivergedError:
                pass  # The checks of the loss and of the weights name the cause.
            except InputError as error:
                raise InputError(f"in training mode, {error}") from error
            except (Exception, SystemExit) as error:
                raise InputError(f"a trial training step failed with {one_line(error)}") from error
            if self.must_be_finite:
                _check_finite(self.model)

    def _checked_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        check_outputs(self.network, self.data, outputs, targets)
        if not outputs.requires_grad:
            raise InputError(
                "the network's outputs have no gradient, so nothing can be trained; look for "
                "detach(), no_grad(), argmax() or a detour through NumPy"
            )
        try:
            loss = self.data.loss(outputs, targets)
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
        if self.must_be_finite and not math.isfinite(value := loss.item()):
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


def _check_reloads(trained: nn.Module, fresh: nn.Module, inputs: Inputs) -> None:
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
    trial_outputs(fresh, inputs)
    load_weights(fresh, state_of(trained), "a trained network")
    suspects = [f"'{name}'" for name in _differing_attributes(trained, fresh)]
    if _alike(trial_outputs(trained, inputs), trial_outputs(fresh, inputs)):
        return
    where = f" (see {', '.join(suspects[:3])})" if suspects else ""
    raise InputError(
        f"the network's outputs depend on state outside its parameters and persistent buffers"
        f"{where}, so stored weights would predict something else; keep what training changes with "
        "register_buffer, and cache nothing that is computed from weights"
    )


def _axis_notes(network: Network, model: nn.Module, example: Inputs) -> list[str]:
    """If the class axis is ambiguous, find it by building the network with one more class."""
    shape = trial_outputs(model, example).shape
    if len(shape) < 3 or len(set(shape[1:])) > 1:
        return []
    wider = shape
    with suppress(Exception):  # The user's code can raise anything.
        wider = trial_outputs(replace(network, outputs=network.outputs + 1).build(), example).shape
    if wider[-1] != shape[-1]:
        return []
    if wider[1] != shape[1]:
        raise InputError(
            f"{network.name} gives its classes second, and they must be last: return "
            f"{permuted(len(shape))}"
        )
    return [
        f"The axis of classes is ambiguous in outputs shaped {list(shape)}, and the last is taken. "
        f"If they are second, as a convolution gives them, return {permuted(len(shape))}; a "
        "network that is built from num_classes is checked for this"
    ]


def _prediction_notes(
    model: nn.Module, example: Inputs, data: Dataset, experiment: Experiment
) -> Iterator[str]:
    first = trial_outputs(model, example)
    if not all(_alike(first, trial_outputs(model, example, seed)) for seed in (1, 2)):
        yield (
            "The network gives other outputs each time in evaluation mode, so scores and "
            "predictions are not repeatable, and that noise counts as epistemic uncertainty; look "
            "for F.dropout without training=self.training, or a buffer that each call changes"
        )
    elif not data.uneven_batches and data.rows("train") >= FEW_ROWS and _mixes_rows(model, data):
        yield (
            "A row's outputs depend on the other rows of its batch, so scores and "
            "predictions change with batch size and order; look for batch norm without "
            "running statistics, a softmax over rows, or a missing batch_first=True"
        )
    if _are_rows(example, 2) and (failure := _one_row_failure(model, example, first.ndim)):
        cause = f"cannot take a batch of one row ({failure})"
        if experiment.evaluate.batch_size == 1 or 1 in data.sizes.values():
            raise InputError(
                f"the network {cause}, and a split or evaluate.batch_size has only one"
            )
        yield f"The network {cause}, so its predictor cannot either"


def _mixes_rows(model: nn.Module, data: Dataset) -> bool:
    """Whether a row's outputs depend on the rest of its batch."""
    with suppress(RuntimeError):  # It may take only the sizes of batch that the run has.
        if _are_rows(inputs := first_rows(data, FEW_ROWS)[0], FEW_ROWS):
            among_others = trial_outputs(model, inputs)
            among_copies = trial_outputs(model, tree_map(lambda rows: rows[[1] * FEW_ROWS], inputs))
            return len(among_others) == FEW_ROWS and not _alike(among_others[1], among_copies[1])
    return False


def _one_row_failure(model: nn.Module, inputs: Inputs, dimensions: int) -> str:
    """Return why the first row alone does not give outputs of that many dimensions, or ""."""
    try:
        lone = trial_outputs(model, with_rows(inputs, slice(1)))
    except Exception as error:  # The user's code can raise anything.
        return one_line(error)
    return f"its outputs are then shaped {list(lone.shape)}" if lone.ndim != dimensions else ""


def _are_rows(inputs: Inputs, count: int) -> bool:
    leaves = tree_leaves(inputs)
    return all(isinstance(leaf, Tensor) and leaf.shape[:1] == (count,) for leaf in leaves)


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

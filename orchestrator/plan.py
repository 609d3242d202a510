"""An experiment with every default filled in and checked against its data and network."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from members import schedules
from members.branching import observed_order
from members.errors import InputError
from members.images import batch_slices
from members.models import evaluating, forward, parameters_of
from members.networks import build_network
from members.posterior import default_scale
from members.splitting import SlowSplitWarning, split
from members.swag import sampled_names, summary_bytes
from members.training import Recipe
from orchestrator.data import Dataset, load_dataset
from orchestrator.methods import ANNEAL, METHODS, PRETRAIN, SWAG
from orchestrator.settings import Experiment
from orchestrator.usercode import Code, one_line, seeded, split_reference

USUAL_LR = {"sgd": 0.1, "adam": 1e-3, "adamw": 1e-3}
# A summary is held as moments, as a checkpoint's tensors and as that checkpoint's bytes.
SUMMARY_COPIES = 3


class Condition(NamedTuple):
    shift: str = "none"
    severity: int = 0


@dataclass(frozen=True)
class Plan:
    """`recipes` holds pretraining, then the tails that the methods need.

    A posterior will hold `rank` columns for the parameters named in `sampled`, and collecting it
    takes `member_bytes` of memory. `code` builds the network, if that is the user's own.
    """

    experiment: Experiment
    recipes: dict[str, Recipe]
    batch_size: int
    rank: int
    sampled: list[str]
    member_bytes: int
    notes: list[str]
    code: Code | None = None

    @property
    def conditions(self) -> list[Condition]:
        return conditions(self.experiment.evaluate.shifts, self.experiment.evaluate.severities)

    def draws(self, method: str) -> int:
        return self.experiment.evaluate.samples if METHODS[method].sampled else 1


def conditions(shifts: list[str], severities: list[int]) -> list[Condition]:
    """Clean data, then each shift at each severity."""
    return [Condition(), *(Condition(shift, n) for shift in shifts for n in sorted(severities))]


def make_plan(experiment: Experiment, data: Dataset) -> Plan:
    """Everything that can be refused without training is refused here."""
    train, swag, rows = experiment.train, experiment.swag, data.rows("train")
    lr = train.lr or USUAL_LR[train.optimizer]
    final_lr = train.final_lr or lr / 2
    optimizer = swag.optimizer or train.optimizer
    swag_lr = swag.lr or (final_lr if optimizer == train.optimizer else USUAL_LR[optimizer] / 2)
    batch_size = train.batch_size or (32 if rows < 2000 else 64 if rows < 20_000 else 128)
    small_stem = experiment.model.small_stem
    experiment = experiment.override(
        {
            "data.image_size": data.shape[1],
            "data.augment": data.augment,
            "model.small_stem": data.shape[1] <= 64 if small_stem is None else small_stem,
            "train.lr": lr,
            "train.final_lr": final_lr,
            "train.batch_size": batch_size,
            "swag.optimizer": optimizer,
            "swag.lr": swag_lr,
            "swag.scale": default_scale(swag.rank) if swag.scale is None else swag.scale,
        }
    )
    recipe = partial(
        Recipe,
        optimizer=train.optimizer,
        momentum=train.momentum,
        weight_decay=train.weight_decay,
        clip_norm=train.clip_norm,
    )
    tail = partial(recipe, swag.epochs, first_epoch=train.epochs)
    recipes = {
        PRETRAIN: recipe(train.epochs, partial(schedules.hold_then_fall, lr=lr, final_lr=final_lr)),
        ANNEAL: tail(partial(schedules.anneal, lr=final_lr)),
        SWAG: tail(
            partial(schedules.constant, lr=swag_lr),
            optimizer=optimizer,
            snapshot_every=swag.snapshot_every,
        ),
    }
    needed = {PRETRAIN, *(METHODS[method].tail for method in experiment.ensemble.methods)}
    recipes = {phase: recipes[phase] for phase in recipes if phase in needed}
    rank = 0
    if SWAG in recipes:
        with blame("swag.epochs, swag.snapshot_every"):
            rank = min(swag.rank, recipes[SWAG].snapshots(len(batch_slices(rows, batch_size))))

    code = code_of(experiment)
    model, example = probe(experiment, data, code)
    with blame("swag.branchout"):
        sampled = branch_of(model, example, swag.branchout)
    size = SUMMARY_COPIES * summary_bytes(model, sampled if SWAG in recipes else (), rank)
    notes = split_warnings(model, example, sampled)
    if code and experiment.ensemble.members > 1:
        second = parameters_of(new_network(experiment, data, 1, code=code)).values()
        if all(map(torch.equal, parameters_of(model).values(), second)):
            notes.append(
                f"All members start from the same weights; unless {code.function} loads them, it "
                "sets a seed, which it should leave to multiswag"
            )
    return Plan(experiment, recipes, batch_size, rank, sampled, size, notes, code)


def branch_of(model: nn.Module, example: Tensor, branchout: str | None) -> list[str]:
    """The names of the parameters that are sampled."""
    if branchout is None:
        return sampled_names(model, parameters_of(model))
    return sampled_names(model, observed_order(model, example).branch(branchout))


def split_warnings(model: nn.Module, example: Tensor, sampled: list[str]) -> list[str]:
    """What workers would warn of, unheard, when the trunk cannot run once."""
    with warnings.catch_warnings(record=True) as caught, evaluating(model):
        warnings.simplefilter("always", SlowSplitWarning)
        split(model, sampled, [example])
    return [str(warning.message) for warning in caught if warning.category is SlowSplitWarning]


def code_of(experiment: Experiment) -> Code | None:
    with blame("model.name"):
        return Code.named(experiment.model.name)


def data_of(experiment: Experiment, test: bool = True) -> Dataset:
    data = load_dataset(experiment.data, experiment.seed, test)
    # Many networks call `view` on their activations, which fails with channels last.
    return replace(data, channels_last=not split_reference(experiment.model.name))


def new_network(
    experiment: Experiment,
    data: Dataset,
    member: int = 0,
    device: torch.device | str = "cpu",
    code: Code | None = None,
) -> nn.Module:
    """A member's network before training. It is initialised on the CPU, so alike on any device."""
    name, shape, classes = experiment.model.name, data.shape, len(data.classes)
    if code:
        with seeded(experiment.seed, "import", member):
            function = code.load()
        build = partial(function, num_classes=classes, in_channels=shape[0], input_shape=shape)
    else:
        build = partial(build_network, name, shape, classes, bool(experiment.model.small_stem))
    with seeded(experiment.seed, "weights", member):
        model = build()
    if not isinstance(model, nn.Module) or not parameters_of(model):
        raise InputError(f"{name} must return an nn.Module with parameters; got {model!r:.60}")
    layout = torch.channels_last if data.channels_last else torch.preserve_format
    return model.to(device, memory_format=layout)  # type: ignore[call-overload]


def probe(experiment: Experiment, data: Dataset, code: Code | None) -> tuple[nn.Module, Tensor]:
    """An untrained network, and a small batch that it is known to accept."""
    example = data.images("train", 2).inputs(slice(2))
    name, (channels, height, width) = experiment.model.name, data.shape
    try:
        model = new_network(experiment, data, code=code)
        with evaluating(model):
            shape = list(forward(model, example).shape)
    except InputError as error:
        raise InputError(f"model.name: {error}") from error
    except (Exception, SystemExit) as error:
        if code:
            raise InputError(
                f"model.name: {name} failed with {one_line(error)}; it was tried on two images of "
                f"{channels}×{height}×{width}"
            ) from error
        raise InputError(
            f"model.name: {name} cannot take images of {height}×{width} ({one_line(error)}); "
            "raise data.image_size or choose another network"
        ) from error
    if shape != [2, len(data.classes)]:
        raise InputError(
            f"model.name: {name} gives outputs shaped {shape} for 2 images of "
            f"{len(data.classes)} classes; it must give a logit for each class"
        )
    return model, example


@contextmanager
def blame(key: str) -> Iterator[None]:
    """Name the setting behind an error from `members`, which knows no settings."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from error

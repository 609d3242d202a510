"""An experiment with every default filled in and checked against its data and network."""

import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from members import schedules
from members.batches import batch_slices
from members.branching import observed_order
from members.errors import InputError, blame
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
from members.networks import Network, published_format
from members.splitting import SlowSplitWarning, split
from members.swag import sampled_names, summary_bytes
from members.training import Recipe
from members.usercode import Code, Sources, is_own, one_line, seeded
from orchestrator.data import Dataset, load_dataset
from orchestrator.data.images import ImageData
from orchestrator.data.own import OwnData
from orchestrator.defaults import pretrained, resolved
from orchestrator.methods import ANNEAL, METHODS, PRETRAIN, SWAG
from orchestrator.settings import Experiment

# A summary is held as moments, as a checkpoint's tensors and as that checkpoint's bytes.
SUMMARY_COPIES = 3
# A rate that spares a published trunk would leave a fresh head untrained on a small folder.
HEAD_FACTOR = 25
NOT_PORTABLE = (
    "the network depends on something random that is not in its state dict; keep such a tensor "
    "with register_buffer"
)


class Condition(NamedTuple):
    shift: str = "none"
    severity: int = 0


@dataclass(frozen=True)
class Plan:
    """`recipes` holds pretraining, then the tails that the methods need.

    A posterior will hold `rank` columns for the parameters named in `sampled`, and collecting it
    takes `member_bytes` of memory. `sources` holds the user's files behind network and data.
    A network is `portable` if any member's weights may be loaded into any member's build of it.
    """

    experiment: Experiment
    network: Network
    recipes: dict[str, Recipe]
    batch_size: int
    rank: int
    sampled: list[str]
    member_bytes: int
    notes: list[str]
    sources: Sources
    portable: bool

    @property
    def conditions(self) -> list[Condition]:
        return conditions(self.experiment.evaluate.shifts, self.experiment.evaluate.severities)

    def draws(self, method: str) -> int:
        return self.experiment.evaluate.samples if METHODS[method].sampled else 1

    def new_network(self, member: int = 0, device: torch.device | str = "cpu") -> nn.Module:
        return self.network.build(self.experiment.seed, member, device)


def conditions(shifts: list[str], severities: list[int]) -> list[Condition]:
    """Clean data, then each shift at each severity."""
    return [Condition(), *(Condition(shift, n) for shift in shifts for n in sorted(severities))]


def make_plan(experiment: Experiment, data: Dataset) -> Plan:
    """Everything that can be refused without training is refused here."""
    experiment = resolved(experiment, data)
    _check_combinations(experiment, data)
    swag, batch_size = experiment.swag, experiment.train.batch_size
    assert batch_size
    recipes, rank = _recipes(experiment), 0
    if SWAG in recipes:
        batches = len(batch_slices(data.rows("train"), batch_size))
        with blame("swag.epochs, swag.snapshot_every"):
            rank = min(swag.rank, recipes[SWAG].snapshots(batches))

    network = network_of(experiment, data)
    model, example = probe(network, data, experiment.seed)
    if network.pretrained and not experiment.model.checkpoints:
        factors = dict.fromkeys(network.head(model), HEAD_FACTOR)
        recipes[PRETRAIN] = replace(recipes[PRETRAIN], factors=factors)
    with blame("swag.branchout"):
        sampled = branch_of(model, example, swag.branchout)
    size = SUMMARY_COPIES * summary_bytes(model, sampled if SWAG in recipes else (), rank)
    notes, portable = split_warnings(model, example, sampled), True
    members, count = experiment.ensemble.members, len(experiment.model.checkpoints)
    if count and count != members:
        notes.append(f"{members} member(s) take {count} checkpoint(s) in turn")
    if network.code:
        second, function = network.build(experiment.seed, 1), network.code.function
        pairs = parameters_of(model).values(), parameters_of(second).values()
        if members > 1 and not count and all(map(torch.equal, *pairs)):
            notes.append(
                f"All members start from the same weights; unless {function} loads them, it sets a "
                "seed, which it should leave to multiswag"
            )
        if not (portable := _is_its_weights(model, second, example)):
            notes.append(f"This run cannot be exported: {NOT_PORTABLE}")
    sources = {**(network.code.sources if network.code else {}), **data.sources}
    facts = batch_size, rank, sampled, size, notes, sources, portable
    return Plan(experiment, network, recipes, *facts)


def _is_its_weights(model: nn.Module, second: nn.Module, example: Inputs) -> bool:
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


def _recipes(experiment: Experiment) -> dict[str, Recipe]:
    train, swag = experiment.train, experiment.swag
    assert train.lr and train.final_lr and swag.lr and swag.optimizer
    recipe = partial(
        Recipe,
        optimizer=train.optimizer,
        momentum=train.momentum,
        weight_decay=train.weight_decay,
        clip_norm=train.clip_norm,
    )
    tail = partial(recipe, first_epoch=train.epochs)
    falling = partial(schedules.hold_then_fall, lr=train.lr, final_lr=train.final_lr)
    recipes = {
        PRETRAIN: recipe(train.epochs, falling),
        # Checkpoints that are trained no further are themselves the deep ensemble.
        ANNEAL: tail(train.epochs and swag.epochs, partial(schedules.anneal, lr=train.final_lr)),
        SWAG: tail(
            swag.epochs,
            partial(schedules.constant, lr=swag.lr),
            optimizer=swag.optimizer,
            snapshot_every=swag.snapshot_every,
        ),
    }
    needed = {PRETRAIN, *(METHODS[method].tail for method in experiment.ensemble.methods)}
    return {phase: recipes[phase] for phase in recipes if phase in needed}


def _check_combinations(experiment: Experiment, data: Dataset) -> None:
    if not experiment.train.epochs and not experiment.model.checkpoints:
        raise InputError("train.epochs: must be 1 or more, unless model.checkpoints are given")
    if experiment.model.small_stem and pretrained(experiment):
        raise InputError("model.small_stem: published weights need the network's own stem")
    for key in ("evaluate.shifts", "tune.shifts"):
        if experiment.flat()[key] and not isinstance(data, ImageData):
            raise InputError(f"{key}: shifts corrupt a folder of images or a known set only")
    if isinstance(data, OwnData) and data.collates and experiment.resources.workers_per_member > 1:
        raise InputError(
            "resources.workers_per_member: batches from your own collate cannot be cut into parts"
        )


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


def data_of(experiment: Experiment, test: bool = True) -> Dataset:
    name, published = experiment.model.name, None
    if pretrained(experiment):
        with blame("model.name"):
            published = published_format(name)
    data = load_dataset(experiment.data, experiment.seed, test, published)
    return replace(data, channels_last=not is_own(name)) if isinstance(data, ImageData) else data


def network_of(experiment: Experiment, data: Dataset) -> Network:
    model = experiment.model
    with blame("model.name"):
        code = Code.named(model.name)
    options = bool(model.small_stem), pretrained(experiment), code
    return Network(model.name, data.shape, data.likelihood.outputs, *options)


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

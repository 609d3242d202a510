"""Build the plan of an experiment, by trying its network on its data."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from members.data.batches import batch_count
from members.errors import InputError, error_context
from members.likelihoods.summaries import SUMMARISED, needs_summaries
from members.networks import BUILT_IN, TABULAR, Network
from members.nn.batchnorm import batch_norms, check_refreshable
from members.nn.branching import observed_order
from members.nn.models import Inputs, convolves, parameters_of
from members.posteriors.base import frozen_weights
from members.posteriors.swag import sampled_names, summary_bytes
from members.training.trainer import Recipe
from members.usercode import Code
from members.usercode.modules import module_digests, modules_behind
from orchestrator.data import Dataset
from orchestrator.methods import METHODS, PHASES, PRETRAIN, SWAG, phases_for
from orchestrator.methods.interface import Method, Phase, TrainingSize, UntrainedNetwork
from orchestrator.planning.checks import check_built_anew, check_combinations, check_complex
from orchestrator.planning.loading import network_of
from orchestrator.planning.own_training import (
    SUPPLIED,
    lightning_objection,
    own_training_notes,
    training_function,
)
from orchestrator.planning.plan import NOT_PORTABLE, NOT_STACKED, Plan, longest_window, recipe_of
from orchestrator.planning.probing import (
    branch_of,
    is_portable,
    probe,
    split_warnings,
    why_not_stackable,
)
from orchestrator.planning.probing.checkpoints import checkpoint_notes
from orchestrator.planning.probing.dry_run import dry_run_notes
from orchestrator.settings import Experiment
from orchestrator.store.folder import TRAINING_CODE

# Beside a weight that trains, a member holds its gradient, Adam's two moments, and a checkpoint's
# copies of the weight and the moments.
TRAINING_COPIES = 6
# A new head gets a higher learning rate: one that suits a pretrained trunk barely trains it.
HEAD_FACTOR = 25
# Limits for `_is_small`: weights times input size, rows to score, and their outputs.
SMALL_WORK, SMALL_ROWS, SMALL_OUTPUTS = 10**7, 10_000, 100_000
SURFACE_POINTS = 11
# Weights times rows. A larger step gains little from a recording, which holds all its memory.
REPLAYED_WORK = 2**25
# In a batch of fewer pixels, a CPU spends more on converting to bfloat16 than that saves.
AUTOCAST_PIXELS = 2**14


def make_plan(experiment: Experiment, data: Dataset, dry_run: bool = True) -> Plan:
    """Plan a resolved experiment, and raise for every error that can be found without training.

    `dry_run` says whether a user's network is also tried for a few training steps, and their
    training function read. An export needs neither.
    """
    check_combinations(experiment, data)
    swag, batch_size = experiment.swag, experiment.train.batch_size
    assert batch_size
    batches = batch_count(data.rows("train"), batch_size)
    own_training = experiment.own_training
    phases = phases_for(experiment.ensemble.methods, own_training)
    training_size = TrainingSize(data.training_targets, batches)
    recipes = {phase.name: recipe_of(phase, experiment, training_size) for phase in phases}
    ranks = {} if own_training else _ranks(experiment, recipes, batches)
    most = longest_window(experiment, ranks)
    if swag.window and SWAG in recipes and swag.window > most:
        raise InputError(
            f"swag.window: is {swag.window}, and can be {most} at most. It needs that many "
            "snapshots within swag.rank, from multiswag's own loop, with no swag.branchout and "
            'with swag.centre = "final"'
        )
    function = training_function(experiment) if dry_run else None

    network = network_of(experiment, data)
    model, example = probe(network, data, experiment.seed, batch_size)
    check_built_anew(network, model)
    fresh_head = network.pretrained and not experiment.model.starts_trained
    if fresh_head and experiment.model.lora is None and not own_training:
        factors = dict.fromkeys(network.head(model), HEAD_FACTOR)
        recipes[PRETRAIN] = replace(recipes[PRETRAIN], factors=factors)
    if ranks:
        with error_context("model.name"):
            check_refreshable(model)
    notes = dry_run_notes(network, data, experiment, recipes) if dry_run else []
    notes += own_training_notes(experiment, data) if own_training else ()
    with error_context("swag.branchout"):
        sampled = branch_of(model, example, None if own_training else swag.branchout)
    every = branch_of(model, example, None)
    frozen = list(frozen_weights(model))
    sizes = [
        summary_bytes(model, sampled if phase == SWAG else every, rank, frozen)
        for phase, rank in ranks.items()
    ]
    weights, trained = summary_bytes(model, (), 0), summary_bytes(model, (), 0, frozen)
    extra = max(phase.extra_copies for phase in phases) * trained
    size = max([*sizes, extra]) + weights + TRAINING_COPIES * trained
    with error_context("ensemble.methods"):
        inspected = _inspect(UntrainedNetwork(experiment, model, example, notes), phases)
    usable = [name for name in experiment.ensemble.methods if METHODS[name] in inspected]
    if usable != experiment.ensemble.methods:
        experiment = experiment.override({"ensemble.methods": usable})
    small = _is_small(network, model, data)
    with error_context("evaluate.branchouts"):
        sweep = _sweep(experiment, model, example, sampled, small and not own_training)
    points = experiment.evaluate.surface_points
    if points is None or SWAG not in recipes:
        points = SURFACE_POINTS if small and SWAG in recipes else 0
    check_complex(model, recipes, points)
    notes += split_warnings(model, example, sampled)
    portable = True
    members = experiment.ensemble.members
    notes += checkpoint_notes(experiment, data, model)
    if network.code:
        second, builder = network.build(experiment.seed, 1), network.code.function
        pairs = parameters_of(model).values(), parameters_of(second).values()
        is_given = experiment.model.starts_trained or experiment.model.posteriors
        if members > 1 and not is_given and all(map(torch.equal, *pairs)):
            notes.append(
                f"All members start from the same weights; unless {builder} loads them, it sets a "
                "seed, which it should leave to multiswag"
            )
        if not (portable := is_portable(model, second, example)):
            notes.append(f"This run cannot be exported: {NOT_PORTABLE}")
    stack = min(experiment.resources.members_per_worker or 1, members)
    if stack > 1 and (obstacle := why_not_stackable(network, data) if portable else NOT_PORTABLE):
        notes.append(f"{NOT_STACKED}: {obstacle}")
        stack = 1
    if summarises := needs_summaries(data.likelihood, _scored_targets(experiment, data)):
        notes.append(SUMMARISED)
    fixed_steps = experiment.model.name in BUILT_IN and not data.USER_DEFINED
    pixels = batch_size * math.prod((data.shape or ())[1:])
    sources = {**(network.code.content() if network.code else {}), **data.sources}
    if function:
        sources |= {TRAINING_CODE + name: text for name, text in function.code.content().items()}
    return Plan(
        experiment=experiment,
        network=network,
        size=training_size,
        recipes=recipes,
        batch_size=batch_size,
        ranks=ranks,
        sampled=sampled,
        posterior_bytes=stack * max(sizes, default=0),
        member_bytes=stack * size,
        notes=list(dict.fromkeys(notes)),
        sources=sources,
        installed=_installed(experiment, network.code, function.code if function else None),
        portable=portable,
        inspected=inspected,
        sweep=sweep,
        surface_points=points,
        splits=[split for split in data.sizes if data.rows(split)],
        summarises=summarises,
        stack=stack,
        frozen=frozen,
        old_features=data.old_features,
        function=function,
        objection="" if own_training else lightning_objection(model),
        snapshots=recipes[SWAG].snapshots(batches) if SWAG in ranks else 0,
        fixed_steps=fixed_steps,
        cpu_autocasts=fixed_steps and convolves(model) and pixels >= AUTOCAST_PIXELS,
        small_and_dense=fixed_steps and _is_small_and_dense(experiment, model, batch_size),
        has_batch_norm=not all(is_frozen for *_, is_frozen in batch_norms(model)),
    )


def _installed(experiment: Experiment, *codes: Code | None) -> dict[str, str]:
    """Describe the modules that Ray's workers must import for themselves."""
    on_ray = experiment.resources.engine != "local"
    named = (code.path for code in codes if code and not (code.sources or code.held) and on_ray)
    return module_digests(name for module in named for name in modules_behind(module))


def _ranks(experiment: Experiment, recipes: dict[str, Recipe], batches: int) -> dict[str, int]:
    """Return the number of snapshots for each phase that keeps some."""
    with error_context("swag.epochs, swag.snapshot_every"):
        found = {name: PHASES[name].rank(experiment, one, batches) for name, one in recipes.items()}
    return {name: rank for name, rank in found.items() if rank is not None}


def _inspect(network: UntrainedNetwork, phases: list[Phase]) -> dict[Method | Phase, Any]:
    """If all methods were asked for, one that does not suit the network is left out."""
    inspected: dict[Method | Phase, Any] = {phase: phase.inspect(network) for phase in phases}
    names = network.experiment.ensemble.methods
    for name in names:
        try:
            inspected[METHODS[name]] = METHODS[name].inspect(network)
        except InputError as error:
            if names not in (list(METHODS), SUPPLIED):
                raise
            network.notes.append(f"The method {name} is left out: {error}")
    return inspected


def _scored_targets(experiment: Experiment, data: Dataset) -> int:
    """Count the targets of a prediction. A search has no test rows, and shifts the validation's."""
    counts = {split: data.target_count(split) for split in data.sizes if split != "train"}
    is_run = bool(counts.get("test"))
    section = experiment.evaluate if is_run else experiment.tune
    shifts = len(section.shifts) * len(section.severities)
    return sum(counts.values()) + shifts * counts["test" if is_run else "validation"]


def _is_small(network: Network, model: nn.Module, data: Dataset) -> bool:
    """Whether a branchout sweep and loss surfaces take seconds, and so are made by default."""
    weights = sum(weight.numel() for weight in model.parameters())
    scored = data.sizes.get("test", 0) + data.rows("validation")
    built_in = not (network.code or data.USER_DEFINED or data.uneven_batches)
    few = scored <= min(SMALL_ROWS, SMALL_OUTPUTS / network.outputs)
    return built_in and few and weights * math.prod(data.shape or ()) <= SMALL_WORK


def _is_small_and_dense(experiment: Experiment, model: nn.Module, batch_size: int) -> bool:
    work = max(batch_size, 32) * sum(weight.numel() for weight in model.parameters())
    return experiment.model.name in (TABULAR, "mlp") and work <= REPLAYED_WORK


def _sweep(
    experiment: Experiment, model: nn.Module, example: Inputs, sampled: list[str], small: bool
) -> dict[str, list[str]]:
    """Return the sampled parameters of each branchout to score, in order of execution."""
    asked = experiment.evaluate.branchouts
    if not (small if asked is None else asked):
        return {}
    order = observed_order(model, example)
    for point in asked or ():
        if not set(sampled_names(model, order.branch(point))) <= set(sampled):
            raise InputError(f"'{point}' runs before swag.branchout, so its variance was not kept")
    if "multiswag" not in experiment.ensemble.methods:
        return {}
    sweep = {experiment.swag.branchout or next(iter(order.points)): sampled}
    for point in order.points:
        if point in asked if asked else "." not in point:
            branch = sampled_names(model, order.branch(point))
            if len(branch) < min(map(len, sweep.values())):
                sweep[point] = branch
    return sweep if len(sweep) > 1 else {}

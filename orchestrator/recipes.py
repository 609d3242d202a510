"""Each phase of training, as a recipe for the one loop. All tails are equally long."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from members import schedules
from members.diffusions import Langevin
from members.errors import InputError
from members.schedules import Cycles
from members.training import Recipe
from orchestrator.methods import (
    ANNEAL,
    CYCLIC,
    DROPOUT,
    DROPOUT_SWA,
    METHODS,
    PHASES,
    PRETRAIN,
    SAMPLERS,
    SWAG,
    Sampler,
)
from orchestrator.settings import Experiment

# Over a tail, the step of SGLD and SGHMC falls to about a thirteenth.
DECAY_OFFSET = 0.01
# In nats. Dropout and a sampler's noise are meant to raise the training loss.
NOISY_SLACK = 10.0


def recipes_of(experiment: Experiment, targets: int, batches: int) -> dict[str, Recipe]:
    """Pretraining, then the tails that the methods need.

    `targets` counts the labelled training targets. The loss is a mean over them, so that number,
    and not the number of rows, scales a sampler's noise.
    """
    train, swag = experiment.train, experiment.swag
    assert train.lr and train.final_lr and swag.lr and swag.optimizer
    falling = partial(schedules.hold_then_fall, lr=train.lr, final_lr=train.final_lr)
    first = Recipe(
        train.epochs, falling, train.optimizer, train.momentum, train.weight_decay, train.clip_norm
    )
    annealing = partial(schedules.anneal, lr=train.final_lr)
    annealed = replace(first, epochs=swag.epochs, schedule=annealing, first_epoch=train.epochs)
    constant = replace(
        annealed,
        schedule=partial(schedules.constant, lr=swag.lr),
        optimizer=swag.optimizer,
        snapshot_every=swag.snapshot_every,
    )
    makers: dict[str, Callable[[], Recipe]] = {
        PRETRAIN: lambda: first,
        # Checkpoints that are trained no further are themselves the deep ensemble.
        ANNEAL: lambda: replace(annealed, epochs=train.epochs and swag.epochs),
        SWAG: lambda: constant,
        CYCLIC: lambda: _cyclic(experiment, constant, batches),
        DROPOUT: lambda: replace(annealed, slack=NOISY_SLACK),
        DROPOUT_SWA: lambda: replace(constant, slack=NOISY_SLACK),
    }
    for name, sampler in SAMPLERS.items():
        makers[name] = partial(_sampling, experiment, annealed, sampler, targets, batches)
    needed = {PRETRAIN, *(METHODS[method].tail for method in experiment.ensemble.methods)}
    return {phase: makers[phase]() for phase in PHASES if phase in needed}


def _cyclic(experiment: Experiment, tail: Recipe, batches: int) -> Recipe:
    cyclic = experiment.cyclic
    assert cyclic.lr and cyclic.final_lr is not None
    if cyclic.final_lr > cyclic.lr:
        raise InputError(f"cyclic.final_lr: {cyclic.final_lr:g} is above cyclic.lr, {cyclic.lr:g}")
    cycles = _cycles("cyclic.cycles", tail.epochs * batches, cyclic.cycles)
    schedule = partial(cycles.linear, lr=cyclic.lr, final_lr=cyclic.final_lr)
    return replace(tail, schedule=schedule, snapshot_steps=cycles.sample_steps(1))


def _sampling(
    experiment: Experiment, tail: Recipe, sampler: Sampler, targets: int, batches: int
) -> Recipe:
    settings, steps = experiment.sampler, tail.epochs * batches
    assert settings.lr and settings.temperature is not None
    cycles = _cycles("sampler.cycles", steps, settings.cycles, settings.sampling_share)
    samples = cycles.sample_steps(settings.samples_per_cycle)
    if len(samples) < 2:
        raise InputError(
            "sampler.samples_per_cycle: a chain needs at least 2 samples, and gets 1; raise this, "
            "sampler.cycles or sampler.sampling_share"
        )
    friction, heat = settings.friction if sampler.momentum else 1.0, settings.temperature / targets
    if sampler.cyclical:
        schedule = partial(cycles.cosine, lr=settings.lr)
    else:  # As many samples, after a burn-in of up to half the tail.
        schedule = partial(schedules.power_decay, lr=settings.lr, offset=DECAY_OFFSET)
        late = range(min(steps // 2, steps - len(samples)), steps)
        samples = tuple(schedules.spread(late, len(samples)))
    langevin = Langevin(friction, heat, cycles.is_sampling if sampler.cyclical else None)
    return replace(
        tail, schedule=schedule, langevin=langevin, snapshot_steps=samples, slack=NOISY_SLACK
    )


def _cycles(key: str, steps: int, count: int, sampling: float = 1.0) -> Cycles:
    if steps < 2 * count:
        raise InputError(
            f"{key}: {count} cycles need at least {2 * count} steps, and the tail has {steps}; "
            "lower this, or raise swag.epochs"
        )
    return Cycles(steps, count, sampling)

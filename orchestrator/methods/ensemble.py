"""Pretraining, and the deep ensemble (Lakshminarayanan et al., 2017, section 2.4).

It averages M independently trained members: p(y | x) = (1 / M) Σₘ p(y | x, θₘ).
"""

from dataclasses import replace
from functools import partial

from members.networks import TABULAR
from members.training import schedules
from members.training.trainer import Recipe
from orchestrator.methods.interface import Method, Phase, TrainingSize
from orchestrator.settings import Experiment


def pretraining_recipe(experiment: Experiment) -> Recipe:
    train = experiment.train
    assert train.lr and train.final_lr
    falling = partial(schedules.hold_then_fall, lr=train.lr, final_lr=train.final_lr)
    optimizer = train.optimizer, train.momentum, train.weight_decay, train.clip_norm
    return Recipe(train.epochs, falling, *optimizer, fused=experiment.model.name == TABULAR)


def annealing_recipe(experiment: Experiment) -> Recipe:
    """Continues pretraining for `swag.epochs`, as long as every other later phase."""
    train = experiment.train
    assert train.final_lr
    return replace(
        pretraining_recipe(experiment),
        epochs=experiment.swag.epochs,
        schedule=partial(schedules.anneal, lr=train.final_lr),
        first_epoch=train.epochs,
    )


class Pretraining(Phase):
    stages = ()

    def recipe(self, experiment: Experiment, size: TrainingSize) -> Recipe:
        return pretraining_recipe(experiment)


class Annealing(Phase):
    def recipe(self, experiment: Experiment, size: TrainingSize) -> Recipe:
        recipe = annealing_recipe(experiment)
        # Checkpoints that are trained no further are themselves the deep ensemble.
        return recipe if experiment.train.epochs else replace(recipe, epochs=0)


class OwnTraining(Phase):
    """The user's function, or training that was done elsewhere. It has no recipe to follow."""

    stages = ()

    def recipe(self, experiment: Experiment, size: TrainingSize) -> Recipe:
        return Recipe(0, partial(schedules.constant, lr=0.0))


OWN_TRAINING = OwnTraining("own", "Your training", "train.lr")
PRETRAINING = Pretraining("pretrain", "Pretraining", "train.lr")
ANNEALING = Annealing("anneal", "Annealed", "train.lr")
DEEP_ENSEMBLE = Method("deep_ensemble", "Deep ensemble", ANNEALING)

"""MC dropout (Gal and Ghahramani, 2016, eq. 6), on an annealed network or on SWA's mean.

It averages over S dropout masks mₛ: p(y | x) = (1 / S) Σₛ p(y | x, θ ⊙ mₛ / (1 − rate)).
"""

from dataclasses import replace
from typing import ClassVar

from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from members.nn.models import Inputs, parameters_of
from members.posteriors import dropout
from members.posteriors.stored import StoredPosterior
from members.training.trainer import NOISY_SLACK, Recipe
from orchestrator.methods.ensemble import annealing_recipe
from orchestrator.methods.interface import Method, Phase, Setup, TrainingSize, UntrainedNetwork
from orchestrator.methods.swag import constant_lr_recipe
from orchestrator.settings import Experiment
from orchestrator.stages import Stage


class DropoutPhase(Phase):
    stages: ClassVar[tuple[Stage, ...]] = (Stage.LATER_PHASES, Stage.DROPOUT)

    def recipe(self, experiment: Experiment, size: TrainingSize) -> Recipe:
        return replace(annealing_recipe(experiment), slack=NOISY_SLACK)

    def inspect(self, network: UntrainedNetwork) -> dropout.DropoutLayers:
        experiment, model, example, notes = network
        layers = dropout.dropped_layers(model, example, experiment.dropout.rate)
        if layers.added and any(isinstance(one, _DropoutNd) for one in model.modules()):
            notes.append(
                "The network's own dropout feeds no linear layer, so MC dropout adds its own, at "
                "dropout.rate"
            )
        return layers

    def prepare(self, plan: Setup, model: nn.Module) -> None:
        if (layers := plan.inspected[self]).added:
            dropout.add_dropout(model, layers.rates)


class DropoutSwaPhase(DropoutPhase):
    stages = (*DropoutPhase.stages, Stage.OPTIMIZER, Stage.CONSTANT_LR)

    def recipe(self, experiment: Experiment, size: TrainingSize) -> Recipe:
        return replace(constant_lr_recipe(experiment), slack=NOISY_SLACK)

    def rank(self, experiment: Experiment, recipe: Recipe, batches: int) -> int:
        recipe.snapshots(batches)  # Refuses too few.
        return 0


class DropoutMethod(Method):
    is_random = True
    spread_settings = ("dropout.rate",)

    def distribution(self, plan: Setup, stored: StoredPosterior) -> dropout.DropoutPosterior:
        rates, _ = plan.inspected[self.phase]
        return dropout.DropoutPosterior(stored.at_mean(), rates)

    def branch(self, plan: Setup, model: nn.Module, example: Inputs) -> tuple[str, list[str]]:
        rates = plan.inspected[self.phase].rates
        return next(iter(rates)), dropout.names_in_layers(parameters_of(model), rates)


MC_DROPOUT = DropoutMethod(
    "mc_dropout", "MC dropout", DropoutPhase("dropout", "Annealed, with dropout", "train.lr")
)
MULTISWA_DROPOUT = DropoutMethod(
    "multiswa_dropout",
    "MultiSWA with dropout",
    DropoutSwaPhase("dropout_swa", "Constant rate, with dropout", "swag.lr"),
)

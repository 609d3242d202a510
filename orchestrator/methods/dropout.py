"""MC dropout (Gal and Ghahramani, 2016, eq. 6), on an annealed network or on SWA's mean."""

from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from members.nn.models import Inputs
from members.posteriors.dropout import (
    DropoutPosterior,
    Dropped,
    add_dropout,
    dropped_layers,
    thinned_names,
)
from members.posteriors.posterior import Posterior
from members.training.trainer import NOISY_SLACK, Recipe
from orchestrator.methods.ensemble import annealing_recipe
from orchestrator.methods.interface import Method, Phase, TrainingSize, Untrained
from orchestrator.methods.swag import constant_lr_recipe
from orchestrator.stages import Stage

if TYPE_CHECKING:
    from orchestrator.planning.plan import Plan
    from orchestrator.settings import Experiment


class DropoutPhase(Phase):
    stages: ClassVar[tuple[Stage, ...]] = (Stage.LATER_PHASES, Stage.DROPOUT)

    def recipe(self, experiment: "Experiment", size: TrainingSize) -> Recipe:
        return replace(annealing_recipe(experiment), slack=NOISY_SLACK)

    def inspect(self, network: Untrained) -> Dropped:
        dropout = dropped_layers(network.model, network.example, network.experiment.dropout.rate)
        if dropout.added and any(isinstance(one, _DropoutNd) for one in network.model.modules()):
            network.notes.append(
                "The network's own dropout feeds no linear layer, so MC dropout adds its own, at "
                "dropout.rate"
            )
        return dropout

    def prepare(self, plan: "Plan", model: nn.Module) -> None:
        if (dropout := plan.inspected[self]).added:
            add_dropout(model, dropout.rates)


class DropoutSwaPhase(DropoutPhase):
    stages = (*DropoutPhase.stages, Stage.OPTIMIZER, Stage.CONSTANT_LR)

    def recipe(self, experiment: "Experiment", size: TrainingSize) -> Recipe:
        return replace(constant_lr_recipe(experiment), slack=NOISY_SLACK)

    def rank(self, experiment: "Experiment", recipe: Recipe, batches: int) -> int:
        recipe.snapshots(batches)  # Refuses too few.
        return 0


class DropoutMethod(Method):
    is_random = True
    spread_settings = ("dropout.rate",)

    def distribution(self, plan: "Plan", stored: Posterior) -> DropoutPosterior:
        return DropoutPosterior(stored, plan.inspected[self.phase].rates)

    def branch(self, plan: "Plan", model: nn.Module, example: Inputs) -> tuple[str, list[str]]:
        rates = plan.inspected[self.phase].rates
        return next(iter(rates)), thinned_names(model, rates)


MC_DROPOUT = DropoutMethod(
    "mc_dropout", "MC dropout", DropoutPhase("dropout", "Annealed, with dropout", "train.lr")
)
MULTISWA_DROPOUT = DropoutMethod(
    "multiswa_dropout",
    "MultiSWA with dropout",
    DropoutSwaPhase("dropout_swa", "Constant rate, with dropout", "swag.lr"),
)

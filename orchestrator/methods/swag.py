"""MultiSWA and MultiSWAG (Wilson and Izmailov, 2020): mixtures over M independent members.

    p(y | x) = (1 / M) Σₘ (1 / S) Σₛ p(y | x, θₘₛ)

SWA (Izmailov et al., 2018) has one draw, the mean of a member's n snapshots: θ̄ = (1 / n) Σᵢ θᵢ.
SWAG (Maddox et al., 2019) takes S draws from N(θ̄, scale · (Σ_diag + D Dᵀ / (k − 1))), where Σ_diag
is the snapshots' variance and D has their last k deviations. Diagonal SWAG uses N(θ̄, Σ_diag).

With a branchout, only the later layers are drawn: Branch-SWAG ("Towards Scalable Bayesian Deep
Learning with Sampled Branching Networks", algorithms 1 and 2).
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from torch import nn

from members.errors import InputError
from members.nn.branching import observed_order
from members.nn.models import Inputs, parameters_of
from members.posteriors.posterior import Posterior
from members.posteriors.stored import StoredPosterior
from members.posteriors.swag import Collector, sampled_names
from members.training import schedules
from members.training.trainer import Recipe, Trainer
from orchestrator.methods.ensemble import annealing_recipe
from orchestrator.methods.interface import Method, Phase, Setup, TrainingSize
from orchestrator.settings import Experiment
from orchestrator.stages import Stage


def constant_lr_recipe(experiment: Experiment) -> Recipe:
    swag = experiment.swag
    assert swag.lr and swag.optimizer
    return replace(
        annealing_recipe(experiment),
        schedule=partial(schedules.constant, lr=swag.lr),
        optimizer=swag.optimizer,
        snapshot_every=swag.snapshot_every,
    )


class SwagPhase(Phase):
    stages = (Stage.LATER_PHASES, Stage.OPTIMIZER, Stage.CONSTANT_LR, Stage.SWAG)

    def recipe(self, experiment: Experiment, size: TrainingSize) -> Recipe:
        return constant_lr_recipe(experiment)

    def rank(self, experiment: Experiment, recipe: Recipe, batches: int) -> int:
        return min(experiment.swag.rank, recipe.snapshots(batches))

    def collector(self, plan: Setup, model: nn.Module, example: Inputs) -> Collector:
        swag = plan.experiment.swag
        return Collector(
            model,
            plan.rank,
            swag.branchout,
            centre=swag.centre,
            example_inputs=example,
            store_frozen=False,
        )

    def finish(
        self, plan: Setup, member: int, trainer: Trainer, found: Posterior, scores: list[float]
    ) -> Posterior:
        # A loss surface needs one member's last weights.
        return replace(found, last=parameters_of(trainer.model)) if member == 0 else found

    def used_part(self, experiment: Experiment, stored: StoredPosterior) -> StoredPosterior:
        return stored.windowed(window) if (window := experiment.swag.window) else stored


@dataclass(frozen=True)
class GaussianMethod(Method):
    """Draws from the phase's Gaussian, from `branchout` on if that is later than the run's own."""

    branchout: str | None = None

    is_random = True
    mean_method = "multiswa"

    def accepts(self, stored: StoredPosterior) -> bool:
        return bool(stored.sampled)

    def branch(
        self, plan: Setup, model: nn.Module, example: Inputs
    ) -> tuple[str, list[str]] | None:
        point = self.branchout or plan.experiment.swag.branchout
        if point and (self.branchout or not plan.experiment.own_training):
            return point, sampled_names(model, observed_order(model, example).branch(point))
        # Frozen layers come first, or the user's own SWAG had a branchout.
        if len(plan.sampled) < len(parameters_of(model)):
            with suppress(InputError):  # TorchScript hides the order.
                order = observed_order(model, example)
                first = next((name for name in order.parameters if name in plan.sampled), "")
                if (owner := first.rpartition(".")[0]) in order.points:
                    return owner, plan.sampled
        return None


class LowRankSwag(GaussianMethod):
    uses_scale = True
    spread_settings = ("swag.scale",)
    wide_draws_remedy = "Lower swag.scale or swag.lr, or choose a later swag.branchout."

    def num_draws(self, plan: Setup) -> int:
        """Take a single draw if the run chose scale 0, at which all draws are the same.

        A lone member keeps its draws, so that its epistemic uncertainty is 0 and not None.
        """
        is_mean = plan.experiment.swag.scale == 0 == plan.chosen.get("swag.scale")
        return 1 if is_mean and plan.experiment.ensemble.members > 1 else super().num_draws(plan)

    def distribution(self, plan: Setup, stored: StoredPosterior) -> Posterior:
        if self.branchout:
            later = [name for name in plan.sweep[self.branchout] if name in stored.lazy.variance]
            stored = stored.sliced(stored.rank, later)
        return stored.load()


class DiagonalSwag(GaussianMethod):
    wide_draws_remedy = "Lower swag.lr, or choose a later swag.branchout."

    def distribution(self, plan: Setup, stored: StoredPosterior) -> Posterior:
        return stored.sliced(0, stored.sampled).load()


SWAG_PHASE = SwagPhase("swag", "Constant rate", "swag.lr")
MULTISWA = Method("multiswa", "MultiSWA", SWAG_PHASE)
MULTISWAG = LowRankSwag("multiswag", "MultiSWAG", SWAG_PHASE)
DIAGONAL_MULTISWAG = DiagonalSwag("multiswag_diag", "Diagonal MultiSWAG", SWAG_PHASE)

"""The interface of a method: a phase of training, and a distribution over the resulting weights."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import nn

from members.inference.draws import WeightDistribution
from members.nn.models import Inputs
from members.posteriors.posterior import Posterior
from members.posteriors.stored import Snapshots, StoredPosterior
from members.posteriors.swag import Collector
from members.training.trainer import Recipe, Trainer
from orchestrator.data import Dataset
from orchestrator.settings import Experiment
from orchestrator.stages import Stage


class TrainingSize(NamedTuple):
    """The number of labelled training targets, and of batches in an epoch."""

    targets: int
    batches: int


class UntrainedNetwork(NamedTuple):
    """An untrained network and a batch that it accepts. Remarks for the user go into `notes`."""

    experiment: Experiment
    model: nn.Module
    example: Inputs
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The part of a run's `Plan` that phases and methods read.

    An export gives `Method.distribution` only the `experiment`, and its phase's `inspected`.
    """

    experiment: Experiment
    batch_size: int = 0
    # The number of snapshots that each phase keeps, if it takes any.
    ranks: dict[str, int] = field(default_factory=dict)
    # The parameters for which the SWAG phase keeps them.
    sampled: list[str] = field(default_factory=list)
    # The sampled parameters of each branchout that is scored.
    sweep: dict[str, list[str]] = field(default_factory=dict)
    # The result of each method's and phase's `inspect`.
    inspected: "dict[Method | Phase, Any]"
    # The settings that validation rows chose.
    chosen: dict[str, Any] = field(default_factory=dict)

    @property
    def rank(self) -> int:
        return self.ranks.get("swag", 0)


class MemberContext(NamedTuple):
    """What a worker has for one member. `model` has the member's architecture, on `device`."""

    plan: Setup
    data: Dataset
    member: int
    model: nn.Module
    device: torch.device


@dataclass(frozen=True)
class Phase(ABC):
    """One period of training, with one recipe. Every later phase starts from pretraining's end.

    `lr_setting` is the setting to lower if it diverges.
    """

    name: str
    label: str
    lr_setting: str

    # The stages whose settings affect this phase, besides pretraining's.
    stages: ClassVar[tuple[Stage, ...]] = (Stage.LATER_PHASES,)
    needs_pretraining: ClassVar[bool] = True
    # The copies of the trained weights that it holds in memory, beyond those of plain training.
    extra_copies: ClassVar[int] = 0
    # Whether it stores a variance for each weight although it takes no snapshots.
    fits_variance: ClassVar[bool] = False
    # Whether it needs the gradient of the true likelihood, as a sampler and the ELBO do.
    needs_plain_nll: ClassVar[bool] = False

    @abstractmethod
    def recipe(self, experiment: Experiment, size: TrainingSize) -> Recipe:
        """Return the settings for the training loop."""

    def rank(self, experiment: Experiment, recipe: Recipe, batches: int) -> int | None:
        """How many snapshots are kept beside their mean. None if the phase takes no snapshots."""
        return len(recipe.snapshot_steps) or None

    def inspect(self, network: UntrainedNetwork) -> Any:
        """Refuse a network that does not suit the phase. The result goes into `Plan.inspected`.

        An export gets it back from JSON, so a `distribution` must take a list for a tuple.
        """
        return None

    def prepare(self, plan: Setup, model: nn.Module) -> None:
        """Change a member's network before the phase starts."""
        return

    def beta_nll(self, experiment: Experiment) -> float:
        return 0 if self.needs_plain_nll else experiment.train.beta_nll

    def collector(self, plan: Setup, model: nn.Module, example: Inputs) -> Collector:
        """Return the object that takes snapshots. It is called only if `rank` is not None."""
        return Collector(model, plan.ranks[self.name], example_inputs=example, store_frozen=False)

    def scores_snapshots(self, experiment: Experiment) -> bool:
        """Whether `finish` needs the log likelihood of the training rows under each snapshot."""
        return False

    def finish(
        self, plan: Setup, member: int, trainer: Trainer, found: Posterior, scores: list[float]
    ) -> Posterior:
        """Return the posterior to store, given the collector's or else the last weights.

        `scores` are the snapshots', if `scores_snapshots`.
        """
        return found

    def used_part(self, experiment: Experiment, stored: StoredPosterior) -> StoredPosterior:
        """Return what the phase's methods draw from, if the settings leave some snapshots out."""
        return stored


@dataclass(frozen=True)
class Method:
    """A way to predict from a phase. By default each member predicts with its mean weights.

    A method that `tempers` another reuses that one's predictions, and adds a temperature.
    """

    name: str
    label: str
    phase: Phase
    tempers: str | None = None

    # Whether a member takes `evaluate.samples` random draws.
    is_random: ClassVar[bool] = False
    uses_scale: ClassVar[bool] = False
    # Whether `fit` reads the data. A run then stores the draws, for its export.
    fits_on_data: ClassVar[bool] = False
    # Settings that ruin the draws if they are too high, beside the phase's learning rate.
    spread_settings: ClassVar[tuple[str, ...]] = ()
    # The method that predicts with this one's mean, and advice for draws that are far worse.
    mean_method: ClassVar[str | None] = None
    wide_draws_remedy: ClassVar[str] = ""

    @property
    def stored_as(self) -> str:
        """The name under which its predictions are stored."""
        return self.tempers or self.name

    def pools(self, experiment: Experiment) -> bool:
        """Whether calibration needs only the members' average, and not each one's prediction."""
        return bool(experiment.evaluate.pooled_temperature or not self.tempers)

    def tempered(self, label: str) -> Self:
        """Add temperature scaling (Guo et al., 2017, eq. 9): softmax(z / T), for a fitted T."""
        return replace(self, name=f"{self.name}_temp", label=label, tempers=self.name)

    def inspect(self, network: UntrainedNetwork) -> Any:
        """Refuse a network that does not suit the method. The result goes into `Plan.inspected`."""
        return None

    def accepts(self, stored: StoredPosterior) -> bool:
        """Whether it can predict from a posterior that the user gave for its phase."""
        return True

    def num_draws(self, plan: Setup) -> int:
        """Return the number of draws for each member."""
        return plan.experiment.evaluate.samples if self.is_random else 1

    def distribution(self, plan: Setup, stored: StoredPosterior) -> WeightDistribution:
        """Read what is needed of the stored posterior, and return what to draw from."""
        return stored.at_mean()

    def fit(self, distribution: Any, context: MemberContext) -> WeightDistribution:
        """Complete `distribution`, for a method that `fits_on_data`."""
        return distribution

    def branch(
        self, plan: Setup, model: nn.Module, example: Inputs
    ) -> tuple[str, list[str]] | None:
        """The first layer that differs between draws, and the sampled parameters.

        None means that each draw needs the whole network.
        """
        return None


@dataclass(frozen=True)
class SnapshotMethod(Method):
    """Each of the phase's snapshots is a draw."""

    def num_draws(self, plan: Setup) -> int:
        return plan.ranks[self.phase.name]

    def distribution(self, plan: Setup, stored: StoredPosterior) -> WeightDistribution:
        return Snapshots(stored)

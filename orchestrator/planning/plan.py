"""An experiment with every default filled in and checked against its data and network."""

import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn

from members import Posterior
from members.errors import InputError
from members.inference.draws import WeightDistribution
from members.networks import Network
from members.nn.devices import has_bfloat16, is_gpu
from members.nn.precision import match_precision
from members.posteriors.base import Base
from members.posteriors.stored import StoredPosterior
from members.training.trainer import NOISY_SLACK, Recipe
from members.usercode import Sources
from members.usercode.modules import module_digests
from orchestrator.conditions import CLEAN, OOD, SECOND_TEST, VALIDATION, Condition, conditions
from orchestrator.data import Dataset
from orchestrator.methods import (
    METHODS,
    OWN,
    PHASES,
    PRETRAIN,
    SWAG,
    branching_at,
    method_named,
    phase_named,
)
from orchestrator.methods.interface import Phase, Setup, TrainingSize
from orchestrator.planning.own_training import SUPPLIED, TrainingFunction
from orchestrator.settings import Experiment

NOT_STACKED = "Members are trained one at a time, since they cannot be stacked"
NOT_PORTABLE = (
    "the network depends on something random that is not in its state dict; keep such a tensor "
    "with register_buffer"
)


@dataclass(frozen=True, kw_only=True)
class Plan(Setup):
    """Everything that workers need to know about a run. It never changes."""

    network: Network
    function: TrainingFunction | None
    size: TrainingSize
    # Pretraining, and then the later phases that the methods need.
    recipes: dict[str, Recipe]
    # The number of snapshots that SWAG takes.
    snapshots: int
    # `resources.members_per_worker`, or 1 if that is unset or impossible.
    stack: int
    # The size of a stack's largest posteriors, and an estimate of all that its training takes.
    posterior_bytes: int
    member_bytes: int
    # The names of the weights that do not train.
    frozen: list[str]
    has_batch_norm: bool
    # As in `Dataset`.
    old_features: list[int] | None
    # Whether every step runs the same operations, so that a `Recording` can replay it.
    fixed_steps: bool
    # Whether the network is also a small `tabular` or `mlp`. A CPU gains from replaying only those.
    small_and_dense: bool
    # Whether a CPU that has bfloat16 trains the network faster in it.
    cpu_autocasts: bool
    # Whether any member's weights can be loaded into any member's build of the network.
    portable: bool
    # The user's source files, and the digests of their modules that are not sent to workers.
    sources: Sources
    installed: dict[str, str]
    # The splits that have rows.
    splits: list[str]
    # Whether predictions are too large to keep, so that only a summary of each row is.
    summarises: bool
    surface_points: int
    notes: list[str]
    # A reason to refuse a new run. One that has begun may go on.
    objection: str

    def replays_on(self, device: torch.device) -> bool:
        return self.fixed_steps if is_gpu(device) else self.small_and_dense

    def autocasts_on(self, device: torch.device) -> bool:
        """Small dense networks keep float32, since rounding would blur a precise table."""
        gains = not self.small_and_dense if is_gpu(device) else self.cpu_autocasts
        return self.experiment.train.autocast and gains and has_bfloat16(device)

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """Return the plan at other learning rates of the later phases, or other draws."""
        experiment = self.experiment.override(settings)
        later = (name for name in self.recipes if name != PRETRAIN)
        recipes = {name: recipe_of(PHASES[name], experiment, self.size) for name in later}
        return replace(self, experiment=experiment, recipes=self.recipes | recipes)

    def training(self, phases: Mapping[str, "Plan"]) -> Self:
        """Return a plan that trains only these phases, each as in its own plan.

        A phase's name may end in a variant, as "swag-0.01" does. Its files get that name.
        """
        kinds = {name: phase_named(name).name for name in phases}
        recipes = {name: phases[name].recipes[kind] for name, kind in kinds.items()}
        ranks = {name: self.ranks[kind] for name, kind in kinds.items() if kind in self.ranks}
        return replace(self, recipes=recipes, ranks=self.ranks | ranks)

    @property
    def trained_phases(self) -> list[str]:
        """The phases that must be stored before a member counts as trained."""
        return [OWN] if OWN in self.recipes else list(self.recipes)

    @property
    def methods_given(self) -> bool:
        """Whether the user listed the methods, and did not leave them to the default or "all"."""
        ensemble = self.experiment.ensemble
        return "methods" in ensemble.model_fields_set and ensemble.methods != SUPPLIED

    @property
    def conditions(self) -> list[Condition]:
        """The conditions to score, in the order of a stored prediction's rows."""
        evaluate = self.experiment.evaluate
        clean, *shifted = conditions(evaluate.shifts, evaluate.severities)
        every = [clean, VALIDATION, *shifted, SECOND_TEST, OOD]
        return [one for one in every if one.split("test") in self.splits]

    @property
    def scored(self) -> list[str]:
        """The names under which each member's predictions are stored."""
        methods = [METHODS[name] for name in self.experiment.ensemble.methods]
        names = [method.stored_as for method in methods]
        # A health check compares draws with their mean.
        names += [method.mean_method for method in methods if method.mean_method]
        later = [point for point, sampled in self.sweep.items() if sampled != self.sampled]
        return list(dict.fromkeys([*names, *map(branching_at, later)]))

    def scored_on(self, name: str) -> list[Condition]:
        """Return the conditions for that name. The branchout sweep uses only uncorrupted data."""
        clean = [one for one in self.conditions if one in (CLEAN, VALIDATION)]
        return clean if name not in METHODS else self.conditions

    def scored_rows(self, name: str, data: Dataset) -> int:
        return sum(data.rows(one.split("test")) for one in self.scored_on(name))

    def draws(self, name: str) -> int:
        return method_named(name).num_draws(self)

    def scale(self, name: str) -> float | None:
        return self.experiment.swag.scale if method_named(name).uses_scale else None

    def distribution(self, name: str, posterior: StoredPosterior) -> WeightDistribution:
        """What that method draws from, given the posterior that its phase stored."""
        method = method_named(name)
        return method.distribution(self, method.phase.used_part(self.experiment, posterior))

    def refreshed_rows(self, data: Dataset) -> int:
        """Count the training rows that pass through the network to refresh a draw's batch norm."""
        most, rows = self.experiment.evaluate.bn_examples, data.rows("train")
        return (rows if most == "all" else min(most, rows)) if self.has_batch_norm else 0

    def summarising_bytes(self, data: Dataset) -> int:
        """What a worker holds to summarise: every member, and its probabilities for a batch."""
        if not self.summarises:
            return 0
        members, size = self.experiment.ensemble.members, self.experiment.evaluate.batch_size
        split = "test" if "test" in self.splits else "validation"
        targets = int(data.target_count(split) * min(size / data.rows(split), 1))
        posteriors = members * self.posterior_bytes // self.stack
        return posteriors + 4 * (members + 1) * targets * data.likelihood.outputs

    def with_kind(self, phase: str, posterior: Posterior) -> Posterior:
        """Mark a posterior whose snapshots are themselves the draws, so that its file says so."""
        is_snapshots = bool(self.recipes[phase].snapshot_steps)
        return replace(posterior, kind="snapshots") if is_snapshots else posterior

    def check_installed(self) -> None:
        """Refuse a worker's copy of a module, unless it is the driver's. Modules are not sent."""
        for name, digest in module_digests(self.installed).items():
            if digest != self.installed[name]:
                raise InputError(
                    f"the module {name} on {socket.gethostname()} differs from the driver's: "
                    "install one version on every node, and restart the driver if you have edited "
                    "it or set its constants; or name its file as file.py:function"
                )

    def new_network(
        self, member: int = 0, device: torch.device | str = "cpu", base: Base | None = None
    ) -> nn.Module:
        return self.network.build(self.experiment.seed, member, device, base)

    def predicting_network(self, member: int, device: torch.device, base: Base | None) -> nn.Module:
        """Build the network in the precision in which its exported predictor will run."""
        match_precision(model := self.new_network(member, device, base), {})
        return model


def recipe_of(phase: Phase, experiment: Experiment, size: TrainingSize) -> Recipe:
    if experiment.own_training:
        return PHASES[OWN].recipe(experiment, size)
    recipe = phase.recipe(experiment, size)
    # One row far from a narrow component lifts an epoch's loss, and so may a continuation's start.
    is_noisy = experiment.model.components or experiment.model.start_from
    return replace(recipe, slack=NOISY_SLACK) if is_noisy else recipe


def longest_window(experiment: Experiment, ranks: dict[str, int]) -> int:
    """Return how many of the last snapshots can be recovered whole from a stored posterior."""
    swag = experiment.swag
    is_whole = swag.centre == "final" and not (swag.branchout or experiment.own_training)
    return ranks.get(SWAG, 0) if is_whole else 0

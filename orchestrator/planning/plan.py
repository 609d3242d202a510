"""An experiment with every default filled in and checked against its data and network."""

import socket
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from members import Posterior
from members.errors import InputError
from members.inference.draws import WeightDistribution
from members.networks import Network
from members.nn.precision import match_precision
from members.posteriors.base import Base
from members.posteriors.stored import StoredPosterior
from members.training import schedules
from members.training.trainer import Recipe
from members.usercode import Sources
from members.usercode.imported import module_digests
from orchestrator.conditions import CLEAN, OOD, SECOND_TEST, VALIDATION, Condition, conditions
from orchestrator.data import Dataset
from orchestrator.methods import (
    METHODS,
    OWN,
    PHASES,
    SWAG,
    branching_at,
    method_named,
)
from orchestrator.methods.interface import Method, Phase
from orchestrator.planning.own_training import (
    SUPPLIED,
    TrainingFunction,
)
from orchestrator.settings import Experiment
from orchestrator.stages import Stage

NOT_STACKED = "Members are trained one at a time, since they cannot be stacked"
NOT_PORTABLE = (
    "the network depends on something random that is not in its state dict; keep such a tensor "
    "with register_buffer"
)


@dataclass(frozen=True)
class Plan:
    """Everything that workers need to know about a run.

    `recipes` has pretraining, then the later phases that the methods need. `ranks` has the number
    of snapshots that each phase keeps, if any. The SWAG phase keeps them for the parameters in
    `sampled`. `posterior_bytes` is the size of a stack's largest posteriors, and `member_bytes`
    estimates all that training the stack takes. `sweep` has the sampled parameters of each
    branchout that is scored, and `splits` the splits that have rows. `sources` has the user's
    source files, and `installed` the digests of their modules that are not sent to workers.
    A network is `portable` if any member's weights can be loaded into any member's build of it.
    `inspected` has the result of each method's and phase's `inspect`. `stack` is
    `resources.members_per_worker`, or 1 if that is unset or impossible. `frozen` names the weights
    that do not train. `objection` is a reason to refuse a new run, though an old one may go on.
    `snapshots` counts those that SWAG takes, and `chosen` has the settings that the run chose.
    """

    experiment: Experiment
    network: Network
    recipes: dict[str, Recipe]
    batch_size: int
    ranks: dict[str, int]
    sampled: list[str]
    posterior_bytes: int
    member_bytes: int
    notes: list[str]
    sources: Sources
    installed: dict[str, str]
    portable: bool
    inspected: dict[Method | Phase, Any]
    sweep: dict[str, list[str]]
    surface_points: int
    splits: list[str]
    stack: int
    frozen: list[str]
    function: TrainingFunction | None
    objection: str
    snapshots: int
    has_batch_norm: bool
    chosen: dict[str, Any] = field(default_factory=dict)

    @property
    def trained_phases(self) -> list[str]:
        """The phases that make a member complete. The user's training decides on its others."""
        return [OWN] if OWN in self.recipes else list(self.recipes)

    @property
    def methods_given(self) -> bool:
        """Whether the user listed the methods, and did not leave them to the default or "all"."""
        ensemble = self.experiment.ensemble
        return "methods" in ensemble.model_fields_set and ensemble.methods != SUPPLIED

    @property
    def rank(self) -> int:
        return self.ranks.get(SWAG, 0)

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

    def draws(self, name: str) -> int:
        return method_named(name).num_draws(self)

    def scale(self, name: str) -> float | None:
        return self.experiment.swag.scale if method_named(name).uses_scale else None

    def distribution(self, name: str, posterior: StoredPosterior) -> WeightDistribution:
        """What that method draws from, given the posterior that its phase stored."""
        method, window = method_named(name), self.experiment.swag.window
        if window and method.phase.name == SWAG:
            posterior = posterior.windowed(window)
        return method.distribution(self, posterior)

    def refreshed_rows(self, data: Dataset) -> int:
        """Count the training rows that pass through the network to refresh a draw's batch norm."""
        most, rows = self.experiment.evaluate.bn_examples, data.rows("train")
        return (rows if most == "all" else min(most, rows)) if self.has_batch_norm else 0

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


def at_learning_rate(plan: Plan) -> Plan:
    """Return the plan with the recipes that follow from its experiment's `swag.lr`."""
    schedule = partial(schedules.constant, lr=plan.experiment.swag.lr or 0)
    constant = (name for name in plan.recipes if Stage.CONSTANT_LR in PHASES[name].stages)
    changed = {name: replace(plan.recipes[name], schedule=schedule) for name in constant}
    return replace(plan, recipes=plan.recipes | changed)


def longest_window(experiment: Experiment, ranks: dict[str, int]) -> int:
    """Return how many of the last snapshots can be recovered whole from a stored posterior."""
    swag = experiment.swag
    is_whole = swag.centre == "final" and not (swag.branchout or experiment.own_training)
    return ranks.get(SWAG, 0) if is_whole else 0

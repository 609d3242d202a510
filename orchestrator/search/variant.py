"""A variant: the plan for one candidate, and the slices at which its phases are scored.

A setting is free if varying it needs no new training, as with SWAG's rank and scale. A slice has
one value for each free setting.
"""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from members.data.batches import batch_count
from members.errors import InputError, error_context
from members.nn.branching import BranchPoint, describe_points
from orchestrator.data import Dataset
from orchestrator.methods import METHODS, PHASES, SWAG
from orchestrator.methods.interface import TrainingSize
from orchestrator.planning.building import make_plan
from orchestrator.planning.loading import network_of
from orchestrator.planning.plan import Plan
from orchestrator.planning.probing import branch_of, probe, split_warnings
from orchestrator.search.axes import grid_of, is_free, reads
from orchestrator.search.branchouts import points_of
from orchestrator.search.candidates import Candidate
from orchestrator.settings import Experiment
from orchestrator.settings.limits import MOST_SETTINGS_PER_RATE, check_at_most
from orchestrator.settings.tuning import Tune


@dataclass(frozen=True)
class Variant:
    """`plan` trains at the largest rank and the earliest branchout, which slices then cut down.

    `free` has each free setting's values, and `limits` the most extreme that are possible. For
    each branchout, `branches` has the names of its sampled weights and `shares` its part of a
    forward pass. `swept` is like `branches`, for `evaluate.branchouts`.
    """

    plan: Plan
    free: dict[str, list[Any]]
    limits: dict[str, tuple[object, ...]]
    branches: dict[str, list[str]]
    shares: dict[str, float]
    swept: dict[str, list[str]]

    @property
    def widest(self) -> Candidate:
        """The settings that decide how much the SWAG phase stores."""
        places = {"swag.rank": -1, "swag.branchout": 0}
        return {key: self.free[key][at] for key, at in places.items() if key in self.free}

    @property
    def slice_count(self) -> int:
        return math.prod(map(len, self.free.values()))

    def slices(self, method: str) -> list[Candidate]:
        axes = {key: values for key, values in self.free.items() if reads(METHODS[method], key)}
        return [dict(zip(axes, one, strict=True)) for one in product(*axes.values())]

    def cost(self, one: Candidate) -> float | None:
        """Return the forward passes of a member's prediction, if it has a branchout."""
        if "swag.branchout" not in one:
            return None
        samples: int = one.get("evaluate.samples", self.plan.experiment.evaluate.samples)
        return 1 + (samples - 1) * self.shares[one["swag.branchout"]]

    def swept_after(self, branchout: str) -> list[str]:
        """Return the `evaluate.branchouts` that a run at this branchout can still score."""
        sampled = set(self.branches[branchout])
        return [point for point, names in self.swept.items() if set(names) <= sampled]

    def at_rate(self, experiment: Experiment) -> "Variant":
        """Change `swag.lr` and the rates that follow it, without probing the network again."""
        changed = {key: getattr(experiment, key).model_dump() for key in ("cyclic", "sampler")}
        plan = self.plan.with_settings(changed | {"swag.lr": experiment.swag.lr})
        return replace(self, plan=plan)

    def plan_at(self, one: Candidate) -> Plan:
        """Return the plan of a run at that slice."""
        plan = self.plan.with_settings(one)
        if plan.experiment.own_training:
            return plan
        sampled = self.branches.get(one.get("swag.branchout", ""), plan.sampled)
        return replace(plan, ranks=plan.ranks | {SWAG: plan.experiment.swag.rank}, sampled=sampled)


def measure(experiment: Experiment, data: Dataset) -> tuple[list[BranchPoint], int]:
    """Return the network's branchout points, and the number of snapshots that SWAG takes."""
    points = describe_points(*probe(network_of(experiment, data), data, experiment.seed))
    return points, _snapshots(experiment, data)


def make_variant(experiment: Experiment, data: Dataset, tune: Tune, methods: list[str]) -> Variant:
    """Build and check the variant of a resolved experiment."""
    alone = {"ensemble.members": tune.members, "evaluate.branchouts": []}
    if methods != experiment.ensemble.methods:
        alone["ensemble.methods"] = methods
    scales = sorted(grid_of(tune.scale)) if tune.scale else [None]
    free = {key: grid_of(axis) for key, axis in tune.space.items() if is_free(key)}
    free = {"swag.scale": scales} | free
    limits: dict[str, tuple[object, ...]] = {"swag.scale": (0,)}
    if experiment.own_training:
        return Variant(make_plan(experiment.override(alone), data), free, limits, {}, {}, {})

    assert tune.rank
    model, example = probe(network_of(experiment, data), data, experiment.seed)
    points, snapshots = describe_points(model, example), _snapshots(experiment, data)
    ranks = sorted({min(rank, snapshots) for rank in grid_of(tune.rank)})
    with error_context("tune.branchout"):
        chosen = points_of(tune.branchout or [experiment.swag.branchout or points[0].name], points)
        branches = {point.name: branch_of(model, example, point.name) for point in chosen}
    with error_context("evaluate.branchouts"):
        swept = {p: branch_of(model, example, p) for p in experiment.evaluate.branchouts or ()}
    widest = {"swag.rank": ranks[-1], "swag.branchout": chosen[0].name}
    if window := max(free.get("swag.window", [experiment.swag.window or 0])):
        if chosen != points[:1] or experiment.swag.branchout or window > ranks[0]:
            raise InputError(
                f"swag.window: {window} needs no branchout, and every rank at least as high; the "
                f"lowest is {ranks[0]}, of {snapshots} snapshots"
            )
        widest |= {"swag.branchout": None, "swag.window": window}
    plan = make_plan(experiment.override(alone | widest), data)
    shares, notes = {}, list(plan.notes)
    for point in chosen:
        slow = split_warnings(model, example, branches[point.name])
        notes = [note for note in notes if note not in slow]
        notes += [f"At {point.name}: {warning}" for warning in slow]
        shares[point.name] = 1 if slow else point.operation_share
    ends = [p.name for p in chosen if p.weights in (points[0].weights, points[-1].weights)]
    limits |= {"swag.rank": (0, snapshots), "swag.branchout": tuple(ends)}
    limits["swag.window"] = (2, snapshots)
    free = {"swag.rank": ranks} | ({} if window else {"swag.branchout": list(branches)}) | free
    variant = Variant(replace(plan, notes=notes), free, limits, branches, shares, swept)
    _check_slices(variant, tune)
    return variant


def _check_slices(variant: Variant, tune: Tune) -> None:
    keys = "tune.space, " * bool(tune.space) + "tune.rank, tune.branchout, tune.scale"
    check_at_most(keys, variant.slice_count, MOST_SETTINGS_PER_RATE, "combinations")
    if tune.max_cost:
        cheapest = min(variant.cost(one) or 1 for one in variant.slices("multiswag"))
        if cheapest > tune.max_cost:
            raise InputError(
                f"tune.max_cost: the cheapest branchout costs {cheapest:.4g} forward "
                "passes; raise the bound, add a later branchout or lower evaluate.samples"
            )


def _snapshots(experiment: Experiment, data: Dataset) -> int:
    batches = batch_count(data.rows("train"), experiment.train.batch_size or 0)
    size = TrainingSize(data.training_targets, batches)
    with error_context("swag.epochs, swag.snapshot_every"):
        return PHASES[SWAG].recipe(experiment, size).snapshots(size.batches)

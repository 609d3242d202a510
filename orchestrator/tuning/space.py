"""The search space. Only the learning rate needs training; the other axes slice its result."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from members.data.batches import batch_slices
from members.errors import InputError, error_context
from members.evaluation.metrics import SCORES
from members.nn.branching import Point, check_point, describe_points
from members.seeds import derive_seed
from members.training import schedules
from orchestrator.conditions import Condition, conditions
from orchestrator.data import Dataset
from orchestrator.methods import SWAG
from orchestrator.planning.defaults import resolved
from orchestrator.planning.plan import Plan, make_plan
from orchestrator.planning.probing import branch_of, probe, split_warnings
from orchestrator.settings import Experiment
from orchestrator.settings.limits import (
    LARGEST_RATE,
    MOST_SEARCH_ROWS,
    MOST_SETTINGS_PER_RATE,
    check_at_most,
)
from orchestrator.settings.tuning import Range, Tune, rounded

USUAL_TRIALS = 8
MOST_TRIALS = 1000


class Slice(NamedTuple):
    """The settings that can be varied without training again."""

    rank: int
    branchout: str
    scale: float


def column(metric: str, condition: Condition) -> str:
    return metric if condition == Condition() else "{}_{}_{}".format(metric, *condition)


@dataclass(frozen=True)
class Space:
    """The settings that a search tries.

    `experiment` is resolved, with a list for each axis but the learning rate. `plan` trains at the
    largest rank and the earliest branchout. For each branchout, `branches` has the names of its
    sampled weights and `costs` the forward passes of a prediction. `limits` has each axis's
    extreme possible values. `swept` is like `branches`, for `evaluate.branchouts`.
    """

    experiment: Experiment
    plan: Plan
    lr: list[float] | Range[float]
    slices: list[Slice]
    branches: dict[str, list[str]]
    costs: dict[str, float]
    limits: dict[str, tuple[object, ...]]
    snapshot_epochs: float
    swept: dict[str, list[str]]

    @property
    def tune(self) -> Tune:
        return self.experiment.tune

    @property
    def conditions(self) -> list[Condition]:
        return conditions(self.tune.shifts, self.tune.severities)

    @property
    def budget(self) -> int:
        """The most learning rates that the settings allow."""
        if isinstance(self.lr, list):
            return min(self.tune.trials or len(self.lr), len(self.lr))
        return self.tune.trials or (MOST_TRIALS if self.tune.minutes else USUAL_TRIALS)

    @property
    def rungs(self) -> list[int]:
        """The SWAG epochs after which ASHA may stop a trial: near one third and two thirds."""
        epochs = self.experiment.swag.epochs
        first = int(np.ceil(max(epochs / 3, 2 * self.snapshot_epochs)))
        return [e for e in (first, 2 * first) if e < epochs and self.tune.early_stop]

    def rates(self) -> list[float] | None:
        """Return the learning rates in the order to try them, or None if Optuna proposes them."""
        generator = np.random.default_rng(derive_seed(self.experiment.seed, "rates"))
        if isinstance(self.lr, list):
            rates = (
                self.lr if self.tune.search == "grid" else generator.permutation(self.lr).tolist()
            )
            return rates[: self.budget]
        if self.tune.search == "optuna":
            return None
        logs = generator.uniform(np.log(self.lr.min), np.log(self.lr.max), self.budget)
        rates = np.clip([rounded(lr) for lr in np.exp(logs)], self.lr.min, self.lr.max).tolist()
        return list(dict.fromkeys(rates))

    def objective(self, scores: dict[str, Any], metric: str | None = None) -> float:
        """The metric's mean over clean data and the shifts."""
        return fmean(scores[column(metric or self.tune.metric, one)] for one in self.conditions)

    def plan_at(self, lr: float) -> Plan:
        recipe = replace(self.plan.recipes[SWAG], schedule=partial(schedules.constant, lr=lr))
        return replace(self.plan, recipes={SWAG: recipe})

    def swept_after(self, branchout: str) -> list[str] | None:
        """Return the `evaluate.branchouts` that a run at this branchout can still score."""
        sampled = set(self.branches[branchout])
        later = [point for point, names in self.swept.items() if set(names) <= sampled]
        return self.experiment.evaluate.branchouts and later

    def affordable(self, branchout: str) -> bool:
        return self.costs[branchout] <= (self.tune.max_cost or np.inf)


def make_space(experiment: Experiment, data: Dataset, earlier: Experiment | None = None) -> Space:
    """Build and check the space. `earlier` is the experiment of the search being resumed."""
    if not data.rows("validation"):
        raise InputError("data.validation_fraction: a search needs validation rows, and has none")
    if (metric := experiment.tune.metric) not in SCORES[task := data.likelihood.task]:
        raise InputError(f"tune.metric: {metric} does not score {task}")
    experiment = resolved(experiment, data, earlier)
    alone = {"ensemble.methods": ["multiswag"], "ensemble.members": experiment.tune.members}
    alone["evaluate.branchouts"] = []
    plan = make_plan(experiment.override(alone), data)
    model, example = probe(plan.network, data, experiment.seed)
    points = describe_points(model, example)
    batches = len(batch_slices(data.rows("train"), plan.batch_size))
    snapshots = plan.recipes[SWAG].snapshots(batches)

    tune = _with_all_axes(experiment, points, snapshots, earlier.tune if earlier else None)
    assert tune.lr and tune.rank and tune.branchout and tune.scale
    lr, notes = tune.lr, list(plan.notes)
    if isinstance(lr, Range) and tune.search == "grid":
        lr = lr.model_copy(update={"points": min(lr.points, tune.trials or lr.points)}).spaced()
    elif isinstance(lr, list) and tune.search == "optuna":
        notes.append("Optuna needs tune.lr to be a range; this list is tried in random order")
    ranks = sorted({min(round(rank), snapshots) for rank in _values(tune.rank)})
    scales = sorted(_values(tune.scale))
    with error_context("tune.branchout"):
        chosen = _points(tune.branchout, points)
        branches = {point.name: branch_of(model, example, point.name) for point in chosen}
    settings = len(ranks) * len(branches) * len(scales)
    keys = "tune.rank, tune.branchout, tune.scale"
    check_at_most(keys, settings, MOST_SETTINGS_PER_RATE, "combinations")
    with error_context("evaluate.branchouts"):
        swept = {p: branch_of(model, example, p) for p in experiment.evaluate.branchouts or ()}
    costs = {}
    for point in chosen:
        slow = split_warnings(model, example, branches[point.name])
        notes += [f"At {point.name}: {warning}" for warning in slow]
        share = 1 if slow else point.operation_share
        costs[point.name] = 1 + (experiment.evaluate.samples - 1) * share
    if tune.max_cost and min(costs.values()) > tune.max_cost:
        raise InputError(
            f"tune.max_cost: the cheapest branchout costs {min(costs.values()):.4g} forward "
            "passes; raise the bound, add a later branchout or lower evaluate.samples"
        )

    axes = {"rank": ranks, "branchout": list(branches), "scale": scales}
    experiment = experiment.override({"tune": tune.model_dump() | axes})
    widest = {"swag.rank": ranks[-1], "swag.branchout": chosen[0].name}
    ends = [p.name for p in chosen if p.weights in (points[0].weights, points[-1].weights)]
    space = Space(
        experiment,
        replace(make_plan(experiment.override(alone | widest), data), notes=notes),
        lr,
        [Slice(*values) for values in product(ranks, branches, scales)],
        branches,
        costs,
        {"lr": (), "rank": (0, snapshots), "branchout": tuple(ends), "scale": (0,)},
        (experiment.swag.snapshot_every or batches) / batches,
        swept,
    )
    rows = len(space.rates() or ()) * settings
    check_at_most(f"tune.lr, tune.trials, {keys}", rows, MOST_SEARCH_ROWS, "combinations")
    return space


def _with_all_axes(
    experiment: Experiment, points: list[Point], snapshots: int, earlier: Tune | None
) -> Tune:
    swag, tune = experiment.swag, experiment.tune
    assert swag.lr is not None
    branchout = swag.branchout or points[0].name
    axes = {"lr": [swag.lr], "rank": [swag.rank], "branchout": [branchout], "scale": [swag.scale]}
    given = tune.model_dump(exclude_none=True)
    if not axes.keys() & given.keys():
        rank = min(swag.rank or 20, snapshots)
        chosen = {
            "lr": {"min": rounded(swag.lr / 4), "max": rounded(min(swag.lr * 2, LARGEST_RATE))},
            "rank": [0, rank // 2, rank],
            "branchout": [branchout, *(point.name for point in _spread(points, 4))],
            "scale": [0.25, 0.5, 1.0, swag.scale],
        }
        return Tune.model_validate(chosen | given)
    kept = earlier.model_dump(include=set(axes)) if earlier else axes
    return Tune.model_validate(kept | given)


def _values(axis: list[float] | list[int] | Range[float] | Range[int]) -> list[float]:
    return axis.spaced() if isinstance(axis, Range) else list(axis)


def _points(axis: list[str] | Range[str], points: list[Point]) -> list[Point]:
    """Return the branchout points that the axis names, in order of execution."""
    names = [point.name for point in points]
    for name in axis if isinstance(axis, list) else (axis.min, axis.max):
        check_point(name, names)
    if isinstance(axis, list):
        return [point for point in points if point.name in axis]
    first, last = names.index(axis.min), names.index(axis.max)
    if first >= last:
        raise InputError(f"min must run before max, and '{axis.min}' does not precede '{axis.max}'")
    return _spread(points[first : last + 1], axis.points, last=points[last])


def _spread(points: list[Point], count: int, last: Point | None = None) -> list[Point]:
    """Choose `count` points evenly spaced in cost, with both ends, preferring outer modules."""
    distinct: dict[int, Point] = {}
    for point in sorted(points, key=lambda point: point.name.count(".")):
        distinct.setdefault(point.weights, point)
    first = points[0]
    last = last or distinct[points[-1].weights]
    between = [p for p in distinct.values() if last.weights < p.weights < first.weights]
    wanted = min(count - 2, len(between))
    depth = between[wanted - 1].name.count(".") if wanted else 0
    between = [point for point in between if point.name.count(".") <= depth]
    chosen = {first, last}
    for share in np.linspace(first.operation_share, last.operation_share, wanted + 2)[1:-1]:
        gaps = {
            point: abs(point.operation_share - share) for point in between if point not in chosen
        }
        chosen.add(min(gaps, key=gaps.__getitem__))
    return [point for point in points if point in chosen]

"""Count the work of a run or a search, in the order in which it is done, and price each part."""

import heapq
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from members.errors import InputError
from orchestrator.coordinator.disk import DiskUse
from orchestrator.costs.timing import Stopwatch
from orchestrator.data import Dataset
from orchestrator.evaluator import surfaces
from orchestrator.evaluator.refitting import MOST_STACKED
from orchestrator.methods import METHODS, PRETRAIN, SWAG, phases_for
from orchestrator.pipeline import prepare
from orchestrator.planning.building import make_plan
from orchestrator.planning.defaults import resolved
from orchestrator.planning.loading import data_of
from orchestrator.planning.plan import Plan
from orchestrator.planning.refits import refits_of
from orchestrator.search.axes import with_checked_space
from orchestrator.search.choice_space import LEAST_DRAWS, SCALE, ChoiceSpace, unset_keys
from orchestrator.search.disk import sampled_trials, trial_bytes
from orchestrator.search.pilot import keys_to_pilot
from orchestrator.search.space import Space
from orchestrator.search.spec import TrialSpec
from orchestrator.settings import Experiment

# These are not timed, since they need finished members. They are typical of a server.
REPORT_SECONDS, REPORT_BYTES = 4.0, 1_500_000
SEARCH_REPORT_SECONDS, SEARCH_REPORT_BYTES = 1.5, 200_000
# The analysis takes this long for each method under each condition, and for each predicted byte.
ANALYSIS_SECONDS, ANALYSIS_BYTE_SECONDS = 0.12, 1.7e-7
# A trial's metrics at one slice, under one condition.
METRICS_SECONDS = 0.02

# How many members can copy each phase from elsewhere.
Copied = Mapping[str, int]


@dataclass
class Step:
    """The seconds of tasks that may run side by side. Those that `divide` can use any workers."""

    name: str
    tasks: list[float]
    divide: bool = False

    def seconds(self, workers: int) -> float:
        if self.divide:
            return sum(self.tasks) / workers
        ends = [0.0] * min(workers, len(self.tasks))
        for task in self.tasks:
            heapq.heapreplace(ends, ends[0] + task)
        return max(ends, default=0)


@dataclass
class Work:
    """Steps that follow each other. `passing_bytes` are on the disk only for a while."""

    steps: list[Step] = field(default_factory=list)
    disk_bytes: int = 0
    passing_bytes: int = 0

    def add(self, name: str, *tasks: float, divide: bool = False) -> None:
        self.steps.append(Step(name, list(tasks), divide))

    def extend(self, other: "Work") -> None:
        self.steps += other.steps
        self.disk_bytes += other.disk_bytes
        self.passing_bytes = max(self.passing_bytes, other.passing_bytes)


@dataclass
class WorkCounter:
    """Counts anchored experiments' work. `workers_for` says how many workers fit a plan.

    `workers` is then the fewest for any plan, and `cached_bytes` the most inputs that a prediction
    has. `summarising_bytes` is the most of `Plan.summarising_bytes`.
    """

    watch: Stopwatch
    workers_for: Callable[[Plan], int]
    workers: int = 0
    cached_bytes: int = 0
    summarising_bytes: int = 0

    def run(self, given: Experiment, copied: Copied) -> Work:
        _check_timeable(given)
        (plan, data), seconds = self.watch.timed(partial(prepare, given))
        work = Work([Step("planning", [seconds])])
        if keys := keys_to_pilot(given, plan.experiment, data):
            found, seconds = self.watch.pilot(plan, data, keys)
            work.add("pilot", 0 if copied.get(PRETRAIN) else seconds)
            plan = make_plan(resolved(given.override(found), data), data, dry_run=False)
        space = ChoiceSpace(plan, data, unset_keys(given, plan, data))
        work.extend(self._planned_run(space, copied))
        return work

    def search(self, given: Experiment, copied: Copied, run_winners: bool = False) -> Work:
        """Count every trial to its end, since it is not known which of them will stop early."""
        _check_timeable(given := with_checked_space(given))
        space, seconds = self.watch.timed(lambda: Space(given, data_of(given, False)))
        work = Work([Step("planning", [seconds])])
        if space.to_pilot:
            found, seconds = self.watch.pilot(space.plan, space.data, space.to_pilot)
            work.add("pilot", seconds)
            space = Space(given, space.data, None, found)
        workers, members = self._admit(space.plan, space.data), space.tune.members
        if not space.varies_pretraining:
            seconds = self.watch.phase(space.plan, space.data, PRETRAIN)
            work.add("training", *[seconds] * (members - min(copied.get(PRETRAIN, 0), members)))
        trials, planning = self.watch.timed(partial(sampled_trials, space))
        specs = [spec for spec, _ in trials]
        tasks = [n * self._trial(one, space.data_for(one.settings), copied) for one, n in trials]
        most, share = max(count for _, count in trials), 1.0
        if most == 1 and not space.tune.minutes:
            work.add("trials", *tasks)
        else:  # The driver plans each candidate when its turn comes.
            if space.tune.minutes:
                share = min(60 * space.tune.minutes / (most * planning + sum(tasks) / workers), 1)
            work.add("planning", share * most * planning)
            work.add("trials", share * sum(tasks), divide=True)
        work.disk_bytes = int(share * trial_bytes(space)) + SEARCH_REPORT_BYTES
        work.add("report", SEARCH_REPORT_SECONDS)
        if run_winners:
            work.extend(self._winners(space, specs, copied))
        return work

    def _planned_run(self, space: ChoiceSpace, copied: Copied) -> Work:
        plan, data, watch = space.plan, space.data, self.watch
        experiment, work, disk = plan.experiment, Work(), DiskUse(plan, data)
        members, rates = experiment.ensemble.members, len(space.phases)
        work.add("training", *self._training(plan, data, rates, copied))
        if space.is_possible:
            work.add("choice", members * self._choice(space), divide=True)
        seconds = sum(
            watch.prediction(plan, data, name, plan.scored_rows(name, data), plan.draws(name))
            for name in plan.scored
        )
        work.add("evaluation", members * seconds, divide=True)
        refits = [self._refit(plan, data, len(one.predicted)) for one in refits_of(plan, data)]
        work.add("refits", *refits)
        if plan.surface_points:
            rows = sum(min(data.rows(split), surfaces.ROWS) for split in surfaces.SPLITS)
            refreshed = min(plan.refreshed_rows(data), surfaces.ROWS)
            point = watch.prediction_cost(plan, data, "multiswa").seconds(rows, refreshed, 1)
            work.add("surfaces", len(surfaces.PLANES) * plan.surface_points**2 * point, divide=True)
        predicted = members * sum(map(disk.prediction, plan.scored))
        tables = len(experiment.ensemble.methods) * len(plan.conditions)
        work.add("analysis", ANALYSIS_SECONDS * tables + ANALYSIS_BYTE_SECONDS * predicted)
        work.add("report", REPORT_SECONDS)
        work.disk_bytes = disk.unwritten() + REPORT_BYTES
        # The other rate's posteriors, and a checkpoint of the largest phase for each worker.
        checkpoint = disk.phase(PRETRAIN) + max(map(disk.phase, plan.recipes))
        work.passing_bytes = disk.unwritten(rates=rates) - disk.unwritten()
        work.passing_bytes += min(members, self.workers) * checkpoint
        return work

    def _training(self, plan: Plan, data: Dataset, rates: int, copied: Copied) -> list[float]:
        members, workers = plan.experiment.ensemble.members, self._admit(plan, data)
        stack = min(self.watch.stack(plan, data), -(-members // workers))
        seconds = {
            name: self.watch.phase(plan, data, name, stack) * (rates if name == SWAG else 1)
            for name in plan.recipes
            if copied.get(name, 0) < members
        }
        # A member on several workers is taken to gain in proportion, which is the best case.
        parts = plan.experiment.resources.workers_per_member
        return [
            sum(one for name, one in seconds.items() if copied.get(name, 0) <= first) / parts
            for first in range(0, members, stack)
            for _ in range(parts)
        ]

    def _choice(self, space: ChoiceSpace) -> float:
        first, draws = space.first_round(), max(space.draws, LEAST_DRAWS)
        predict = partial(self.watch.prediction, space.plan, space.data)
        rows = space.data.rows("validation")
        return sum(
            predict("multiswag", rows, draws) if one[SCALE] else predict("multiswa", rows, 1)
            for one in [*first, *space.second_round(first[-1])]
        )

    def _refit(self, plan: Plan, data: Dataset, rows: int) -> float:
        members, methods = plan.experiment.ensemble.members, plan.experiment.ensemble.methods
        stack = min(plan.stack if plan.network.code else MOST_STACKED, members)
        training = sum(
            self.watch.phase(plan, data, phase.name, stack, validates=False)
            for phase in phases_for(methods)
        )
        names = {METHODS[name].stored_as for name in methods}
        scoring = sum(self.watch.prediction(plan, data, n, rows, plan.draws(n)) for n in names)
        return members * (training / stack + scoring)

    def _trial(self, spec: TrialSpec, data: Dataset, copied: Copied) -> float:
        variant, members = spec.variant, spec.tune.members
        self._admit(variant.plan, data)
        untrained = max(members - copied.get(spec.phase, 0), 0)
        seconds = untrained * self.watch.phase(variant.plan, data, spec.phase)
        rows = data.rows("validation") * len(spec.conditions)
        scored = [(variant.plan, "multiswa")] * len(spec.rungs)
        for name in dict.fromkeys(METHODS[one].stored_as for one in spec.methods):
            scored += [(variant.plan_at(one), name) for one in variant.slices(name)]
        for plan, name in scored:
            seconds += members * self.watch.prediction(plan, data, name, rows, plan.draws(name))
        return seconds + len(scored) * len(spec.conditions) * METRICS_SECONDS

    def _winners(self, space: Space, specs: list[TrialSpec], copied: Copied) -> Work:
        """Count a run of each method, at its trial of middling length."""
        work, have = Work(), dict(copied)
        for method in space.experiment.ensemble.methods:
            own = [one for one in specs if method in one.methods]
            own.sort(key=lambda one: sum(r.epochs for r in one.variant.plan.recipes.values()))
            for spec in own[len(own) // 2 :][:1]:
                experiment, data = space.resolved(spec.settings), space.data_for(spec.settings)
                experiment = experiment.override({"ensemble.methods": [method]})
                plan, seconds = self.watch.timed(partial(make_plan, experiment, data))
                keys = unset_keys(experiment, plan, data) if space.leaves_scale else []
                stored = {name: max(have.get(name, 0), space.tune.members) for name in plan.recipes}
                work.add("planning", seconds)
                work.extend(self._planned_run(ChoiceSpace(plan, data, keys), stored))
                # Winners that differ in their pretraining cannot copy from each other.
                if not space.varies_pretraining:
                    have |= dict.fromkeys(plan.recipes, experiment.ensemble.members)
        return work

    def _admit(self, plan: Plan, data: Dataset) -> int:
        workers = self.workers_for(plan)
        self.workers = min(self.workers or workers, workers)
        rows = sum(data.rows(one.split("test")) for one in plan.conditions)
        inputs = 4 * math.prod(data.shape or ()) * (rows + plan.refreshed_rows(data))
        self.cached_bytes = max(self.cached_bytes, inputs)
        self.summarising_bytes = max(self.summarising_bytes, plan.summarising_bytes(data))
        return workers


def _check_timeable(experiment: Experiment) -> None:
    if experiment.own_training:
        key = "train.function" if experiment.train.function else "model.posteriors"
        raise InputError(
            f"{key}: only multiswag's own training can be estimated, since only its steps are known"
        )

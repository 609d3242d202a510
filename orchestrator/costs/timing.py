"""Time a few real steps of training and of prediction, and scale them to the whole."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from members.inference.summarising import Mix
from members.nn.devices import is_gpu
from members.posteriors.stored import StoredPosterior
from members.training.stacking import stack_of
from members.training.validation import validation_scores
from orchestrator.actor.loop import PhaseTrainer
from orchestrator.actor.stack_size import MeasureStack
from orchestrator.actor.worker import Worker
from orchestrator.data import Dataset
from orchestrator.evaluator.scoring import Scorer
from orchestrator.evaluator.shards import Shard
from orchestrator.methods import METHODS, PRETRAIN, SWAG, method_named, phase_named
from orchestrator.methods.interface import Method
from orchestrator.planning.plan import Plan
from orchestrator.search.pilot import RunPilot
from orchestrator.store.storage import DirectStorage

T = TypeVar("T")

# Steps are timed for this long, and a prediction on as many rows as one pass takes this long for.
STEP_SECONDS, PASS_SECONDS = 0.3, 0.05
# The draws of the longer of two timed predictions, and the rows of the shorter.
DRAWS, FEWEST_ROWS = 3, 4


class StepCost(NamedTuple):
    """The seconds of a training step, and of a forward pass for one row."""

    step: float
    row: float


class PredictionCost(NamedTuple):
    """A prediction takes `fixed`, and more for each draw, each row, and each row of each draw."""

    fixed: float
    draw: float
    row: float
    row_and_draw: float
    refreshes: bool

    def seconds(self, rows: int, refreshed_rows: int, draws: int) -> float:
        rows += refreshed_rows * self.refreshes
        return self.fixed + rows * self.row + (draws - 1) * (self.draw + rows * self.row_and_draw)


@dataclass
class Stopwatch:
    """Times work on `device`, and remembers it for other plans with the same network and data.

    `scratch` is an empty folder, which comes to hold one member's posteriors.
    """

    device: torch.device
    scratch: Path
    clock: Callable[[], float]
    _known: dict[Hashable, Any] = field(default_factory=dict)
    # Which plan's posterior of each phase is in `scratch`.
    _written: dict[str, Hashable] = field(default_factory=dict)

    def timed(self, work: Callable[[], T]) -> tuple[T, float]:
        start = self._now()
        return work(), self._now() - start

    def pilot(self, plan: Plan, data: Dataset, keys: list[str]) -> tuple[dict[str, Any], float]:
        """Run the whole pilot, since the number of epochs depends on it."""
        task, key = RunPilot(plan, keys), ("pilot", *_kind_of(plan, data), *keys)
        return self._once(key, lambda: self.timed(lambda: task.run(self._worker(data), _ignore)))

    def stack(self, plan: Plan, data: Dataset) -> int:
        """Return how many members a worker trains at once."""
        return MeasureStack(plan).run(self._worker(data), _ignore)[0]

    def phase(
        self, plan: Plan, data: Dataset, name: str, stack: int = 1, validates: bool = True
    ) -> float:
        """Return the seconds in which that many members train a phase together."""
        recipe, batches = plan.recipes[name], plan.size.batches
        step, row = self._steps(plan, data, name, stack)
        snapshots = recipe.snapshots(batches) if name in plan.ranks else 0
        rows = recipe.epochs * data.rows("validation") * validates
        rows += snapshots * data.rows("train") * phase_named(name).scores_snapshots(plan.experiment)
        key = "storing", name, *_kind_of(plan, data), plan.ranks.get(name), len(plan.sampled)
        once, snapshot = self._once(key, lambda: self._write(plan, data, name))
        return recipe.epochs * batches * step + rows * row + stack * (once + snapshots * snapshot)

    def prediction(self, plan: Plan, data: Dataset, name: str, rows: int, draws: int) -> float:
        """Return the seconds of one member's prediction of that many rows."""
        method, fitting = method_named(name), 0.0
        if type(method).fit is not Method.fit:  # It reads all training rows, too many to time.
            passed = data.rows("train") + data.rows("validation")
            fitting, draws = passed * self._steps(plan, data, PRETRAIN, 1).row, 1
            name = next(n for n, one in METHODS.items() if one.phase == method.phase)
        cost = self.prediction_cost(plan, data, name)
        return fitting + cost.seconds(rows, plan.refreshed_rows(data), draws)

    def prediction_cost(self, plan: Plan, data: Dataset, name: str) -> PredictionCost:
        sampled = len(plan.sampled) * (plan.draws(name) > 1)
        key = name, *_kind_of(plan, data), sampled, *plan.scored_on(name)
        return self._once(key, lambda: self._time_prediction(plan, data, name))

    def _steps(self, plan: Plan, data: Dataset, name: str, stack: int) -> StepCost:
        # Phases with the same optimiser, and the same changes to the network, take the same steps.
        recipe, prepare = plan.recipes[name], type(phase_named(name)).prepare
        key = *_kind_of(plan, data), stack, recipe.optimizer, bool(recipe.langevin), prepare
        return self._once(key, lambda: self._time_steps(plan, data, name, stack))

    def _time_steps(self, plan: Plan, data: Dataset, name: str, stack: int) -> StepCost:
        endless = replace(plan.recipes[name], epochs=10**6, slack=None)
        plan = replace(plan, recipes={name: endless}, ranks={})
        phases = [PhaseTrainer(plan, self._worker(data), name, member) for member in range(stack)]
        trainer = stack_of([one.trainer for one in phases]) if stack > 1 else phases[0].trainer
        steps = trainer.steps()
        next(steps)  # The first step also sets things up.
        start, count = self._now(), 0
        while count < 2 or self._now() - start < STEP_SECONDS:
            next(steps)
            count += 1
        step = (self._now() - start) / count
        rows = phases[0].rows["validation" if data.rows("validation") else "training"]
        scoring = self.timed(lambda: validation_scores(trainer, islice(rows, 1), data.likelihood))
        return StepCost(step, scoring[1] / min(rows.batch_size, rows.rows))

    def _write(self, plan: Plan, data: Dataset, name: str) -> tuple[float, float]:
        """Store an untrained member's result. Return the time of that, and of one snapshot."""
        phase, once = self.timed(lambda: PhaseTrainer(plan, self._worker(data), name, 0))
        snapshots = []
        while phase.swag and phase.swag.snapshots < max(plan.ranks[name], 2):
            snapshots.append(self.timed(phase.swag.collect)[1])
        phase.log_likelihoods += [0.0] * len(snapshots)
        upload, writing = self.timed(phase.write_result)
        (self.scratch / upload).replace(self.scratch / name)
        self._written[name] = _posterior_key(plan, data, name)
        return once + writing, min(snapshots, default=0)

    def _time_prediction(self, plan: Plan, data: Dataset, name: str) -> PredictionCost:
        """Time few and many draws, on few and many rows. Each is linear in the other."""
        phase = method_named(name).phase.name
        if self._written.get(phase) != _posterior_key(plan, data, phase):
            self._write(plan, data, phase)
        draws = min(plan.draws(name), DRAWS)
        refreshes = bool(self._distribution(plan, name).stale_norms)
        rows = plan.scored_rows(name, data)
        rows_per_pass = PASS_SECONDS / max(self._steps(plan, data, PRETRAIN, 1).row, 1e-9)
        most = max(rows_per_pass, 4 * FEWEST_ROWS)
        share = min(most / (rows + refreshes * plan.refreshed_rows(data)), 1)
        few, fixed, draw = self._time_share(plan, data, name, draws, 0, refreshes)
        many, first, later = self._time_share(plan, data, name, draws, share, refreshes)
        row, row_and_draw = (
            max(gap, 0) / max(many - few, 1) for gap in (first - fixed, later - draw)
        )
        return PredictionCost(fixed, draw, row, row_and_draw, refreshes)

    def _time_share(
        self, plan: Plan, data: Dataset, name: str, draws: int, share: float, refreshes: bool
    ) -> tuple[int, float, float]:
        """Predict a share of the rows. Return their number, and a first and a later draw's time."""
        conditions, wanted = plan.scored_on(name), share * plan.scored_rows(name, data)
        size = int(min(max(wanted, FEWEST_ROWS), plan.experiment.evaluate.batch_size))
        refreshed = max(int(share * plan.refreshed_rows(data)), FEWEST_ROWS)
        plan = plan.with_settings({"evaluate.batch_size": size, "evaluate.bn_examples": refreshed})
        scorer = Scorer(plan, self._worker(data), "test", conditions)
        count = len(scorer.batches)
        # The batches are spread over the conditions, since some corruptions are slow.
        batches = range(0, count, max(count // max(math.ceil(wanted / size), 1), 1))
        batches = range(count) if share == 1 else batches

        def predict(draws: int, distribution: Any) -> object:
            if not plan.summarises:
                return scorer.score(plan, Shard(name, 0, range(draws), batches), distribution)
            member = scorer.drawing(plan, name, 0, distribution, draws)
            # A run makes about two summaries for each member.
            mixes = dict.fromkeys(("alone", "together"), Mix((0,), "scores"))
            return scorer.summarise(name, {0: member}, [scorer.batches[i] for i in batches], mixes)

        def seconds(draws: int) -> float:
            return self.timed(lambda: predict(draws, self._distribution(plan, name)))[1]

        first = seconds(1)
        if first < 10 * PASS_SECONDS:  # A first call also sets things up, unless that is dwarfed.
            first = seconds(1)
        later = max(seconds(draws) - first, 0) / (draws - 1) if draws > 1 else 0
        rows = sum(part.stop - part.start for _, part in map(scorer.batches.__getitem__, batches))
        return rows + refreshes * refreshed, first, later

    def _distribution(self, plan: Plan, name: str) -> Any:
        phase = method_named(name).phase.name
        return plan.distribution(name, StoredPosterior.open(self.scratch / phase))

    def _worker(self, data: Dataset) -> Worker:
        return Worker(data, DirectStorage(self.scratch), self.device)

    def _once(self, key: Hashable, measure: Callable[[], T]) -> T:
        if key not in self._known:
            self._known[key] = measure()
        return self._known[key]

    def _now(self) -> float:
        if is_gpu(self.device):
            torch.cuda.synchronize(self.device)
        return self.clock()


def _kind_of(plan: Plan, data: Dataset) -> tuple[Hashable, ...]:
    """Return what decides the speed of a step or a pass."""
    experiment = plan.experiment
    sizes = plan.batch_size, experiment.evaluate.batch_size, experiment.train.autocast
    inputs = experiment.data.source, experiment.data.augment, str(data.shape)
    return repr(experiment.model), *inputs, *sizes


def _posterior_key(plan: Plan, data: Dataset, phase: str) -> Hashable:
    return *_kind_of(plan, data), plan.ranks.get(phase), len(plan.sampled) * (phase == SWAG)


def _ignore(update: object) -> None:
    pass

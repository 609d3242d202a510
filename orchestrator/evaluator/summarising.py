"""Compute one part of a pass that takes rows through all members, and summarises each row."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from members.inference.draws import WeightDistribution
from members.inference.summarising import DrawingMember, Mix, Summaries
from members.nn.devices import release_free_memory
from orchestrator.actor.worker import Send, Task, Worker
from orchestrator.conditions import Condition
from orchestrator.data import Dataset
from orchestrator.evaluator.scoring import Scorer, batches_under
from orchestrator.evaluator.shards import cut
from orchestrator.methods import method_named
from orchestrator.planning.plan import Plan
from orchestrator.store.phases import open_result, with_retrain_advice

# A part has about this many batches, unless that would make more than this many parts.
PART_BATCHES, MOST_PARTS = 16, 256


@dataclass(frozen=True)
class SummaryRequest:
    """Asks for `mixes` of those members under one method. `phase` is as in `PredictShard`."""

    method: str
    members: list[int]
    draws: int
    conditions: Sequence[Condition]
    mixes: Mapping[str, Mix]
    phase: str | None = None

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()

    def parts(self, plan: Plan, data: Dataset) -> list[range]:
        """Divide the batches. The workers have no say, so that any number of them can resume."""
        batches = len(batches_under(self.conditions, data, "test", plan))
        return cut(batches, min(math.ceil(batches / PART_BATCHES), MOST_PARTS))


@dataclass(frozen=True)
class SummarisePart(Task[Summaries | None]):
    plan: Plan
    request: SummaryRequest
    batches: range

    @property
    def label(self) -> str:
        return f"the evaluation of {self.request.method}"

    def run(self, worker: Worker, send: Send) -> Summaries | None:
        plan, request = self.plan, self.request
        name, phase = request.method, request.phase or method_named(request.method).phase.name

        def distribution(member: int) -> WeightDistribution:
            return plan.distribution(name, open_result(worker.storage, member, phase))

        def prepared() -> tuple[Scorer, dict[int, DrawingMember]]:
            scorer = Scorer(plan, worker, "test", plan.conditions)
            return scorer, {
                member: scorer.drawing(plan, name, member, distribution(member), request.draws)
                for member in request.members
            }

        settings = plan.scale(name), plan.experiment.swag.window, request.draws
        with with_retrain_advice():
            scorer, members = worker.hold((name, phase, *settings, *request.members), prepared)
        release_free_memory()  # A worker's heap would keep what each earlier method has freed.
        rows = batches_under(request.conditions, worker.data, "test", plan)
        return scorer.summarise(name, members, [rows[at] for at in self.batches], request.mixes)

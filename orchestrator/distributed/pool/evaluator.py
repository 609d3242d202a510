"""Shard Bayesian model averaging over workers, and store each member's prediction."""

from collections import defaultdict
from typing import Any

import ray

from members import Mixture, MultiswagError
from members.inference.draws import WeightDistribution
from orchestrator.data import Dataset
from orchestrator.distributed.pool.sharding import Sharded
from orchestrator.evaluation.scoring import Job, Shard, batches_under, merge, plan_shards
from orchestrator.methods import method_named
from orchestrator.store.folder import Folder
from orchestrator.store.phases import replaceable
from orchestrator.store.runs import Scored


def gather(folder: Folder, tail: str, members: int) -> Mixture:
    """The mixture of one tail's summaries. It loads them one at a time, as they are asked for."""
    return Mixture(folder.phase_path(member, tail) for member in range(members))


class Evaluator(Sharded):
    def evaluate(self, jobs: list[Job], data: Dataset) -> None:
        plan, slots = self.plan, self._slots()
        draws = {job: plan.draws(job[0]) for job in jobs}
        by_batches: dict[int, dict[Job, int]] = defaultdict(dict)
        for job in jobs:
            batches = batches_under(plan.scored_on(job[0]), data, "test", plan)
            by_batches[len(batches)][job] = draws[job]
        shards = [
            shard
            for batches, some in by_batches.items()
            for shard in plan_shards(some, batches, slots or 1)
        ]
        workers = f" on {min(slots, len(shards))} worker(s)" if slots else ""
        self.display.note(f"Evaluating {sum(draws.values())} draw(s){workers}")
        self._work(shards, draws, "draws")

    def _load(self, job: Job) -> WeightDistribution:
        name, member = job
        mixture = gather(
            self.folder, method_named(name).phase.name, self.plan.experiment.ensemble.members
        )
        with replaceable():
            return self.plan.view(name, mixture[member])

    def _call(self, actor: Any, shard: Shard, shared: ray.ObjectRef) -> ray.ObjectRef:
        return actor.score.remote(shard, shared)

    def _store(self, job: Job, parts: dict[Shard, Scored]) -> None:
        self.folder.write_scored(*job, merge(parts))
        self.display.detail(f"member {job[1]}: {job[0]} is evaluated")

    def _fail(self, member: int, error: MultiswagError) -> None:
        self.display.note(self.active_members.drop(member, "evaluate", error))

"""The two kinds of sharded work: each member's predictions, and one member's loss surfaces."""

from collections import defaultdict

import torch
from torch import Tensor

from members import MultiswagError
from members.evaluation.planes import Plane
from members.inference.draws import WeightDistribution
from orchestrator.data import Dataset
from orchestrator.evaluation.scoring import Job, Shard, batches_under, cut, merge, plan_shards
from orchestrator.evaluation.surfaces import described
from orchestrator.execution.sharding import ShardedWork
from orchestrator.execution.worker import Worker
from orchestrator.methods import method_named
from orchestrator.planning.plan import Plan
from orchestrator.progress import Display
from orchestrator.store.runs import RunFolder, Scored
from orchestrator.training.active_members import ActiveMembers


class Evaluation(ShardedWork):
    """Bayesian model averaging on the test data. A job is one method of one member."""

    UNIT, DESCRIPTION = "draws", "the evaluation"
    compute = staticmethod(Worker.score)

    def __init__(
        self,
        plan: Plan,
        data: Dataset,
        folder: RunFolder,
        display: Display,
        active_members: ActiveMembers,
        jobs: list[Job],
    ) -> None:
        super().__init__(plan, folder, display, {job: plan.draws(job[0]) for job in jobs})
        self._data, self._active_members = data, active_members

    def load(self, job: Job) -> WeightDistribution:
        name, member = job
        posterior = self.folder.read_posterior(member, method_named(name).phase.name)
        return self.plan.view(name, posterior)

    def _cut(self, slots: int) -> list[Shard]:
        by_batches: dict[int, dict[Job, int]] = defaultdict(dict)
        for job, draws in self.sizes.items():
            batches = batches_under(self.plan.scored_on(job[0]), self._data, "test", self.plan)
            by_batches[len(batches)][job] = draws
        shards = [
            shard
            for batches, jobs in by_batches.items()
            for shard in plan_shards(jobs, batches, slots or 1)
        ]
        workers = f" on {min(slots, len(shards))} worker(s)" if slots else ""
        self.display.note(f"Evaluating {sum(self.sizes.values())} draw(s){workers}")
        return shards

    def _store(self, job: Job, parts: dict[Shard, Scored]) -> None:
        self.folder.write_scored(*job, merge(parts))
        self.display.detail(f"member {job[1]}: {job[0]} is evaluated")

    def _fail(self, member: int, error: MultiswagError) -> None:
        self.display.note(self._active_members.drop(member, "evaluate", error))


class LossSurfaces(ShardedWork):
    """The loss on a grid in each plane. A shard's `draws` are points of the grid."""

    UNIT, DESCRIPTION = "points", "a loss surface"
    compute = staticmethod(Worker.surface_losses)

    def __init__(
        self, plan: Plan, folder: RunFolder, display: Display, planes: dict[Job, Plane]
    ) -> None:
        self._planes, self._points = planes, plan.surface_points**2
        super().__init__(plan, folder, display, dict.fromkeys(planes, self._points))

    def load(self, job: Job) -> Plane:
        return self._planes[job]

    def _cut(self, slots: int) -> list[Shard]:
        planes, points = self._planes, self._points
        self.display.note(f"Computing {len(planes)} loss surface(s) of {points} points each")
        return [Shard(job, part, range(1)) for job in planes for part in cut(points, slots or 1)]

    def _store(self, job: Job, parts: dict[Shard, Tensor]) -> None:
        losses = torch.cat([parts[one] for one in sorted(parts, key=lambda one: one.draws.start)])
        self.folder.write_surface(*job, losses, described(self._planes[job]))

    def _fail(self, member: int, error: MultiswagError) -> None:
        self.display.note(f"Going on without loss surfaces: {error}")

"""Sharded work: each member's predictions, refits, and one member's loss surfaces."""

from collections import defaultdict

import torch

from members import MultiswagError
from members.likelihoods import Predictive
from orchestrator.actor.worker import SurfacePart, Worker
from orchestrator.coordinator.active_members import ActiveMembers
from orchestrator.data import Dataset
from orchestrator.evaluator.refitting import RefitShard
from orchestrator.evaluator.scoring import Job, Shard, batches_under, cut, merge, plan_shards
from orchestrator.evaluator.sharding import ShardedWork
from orchestrator.planning.plan import Plan
from orchestrator.planning.refits import refit_basis
from orchestrator.progress import Display
from orchestrator.store.runs import RunFolder, Scored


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


class Refits(ShardedWork):
    """Each job is one refit, of all members. `shards` has those whose predictions are missing."""

    UNIT, DESCRIPTION = "refits", "a refit"
    compute = staticmethod(Worker.refit)

    def __init__(self, plan: Plan, folder: RunFolder, display: Display, shards: list[RefitShard]):
        super().__init__(plan, folder, display, {shard.job: 1 for shard in shards})
        self._shards = shards

    def _cut(self, slots: int) -> list[Shard]:
        if folds := sum(one.refit.column is None for one in self._shards):
            self.display.note(
                f"Training {folds} fold(s) again, since few rows are held out to calibrate"
            )
        if len(self._shards) > folds:
            self.display.note("Training again without the latest rows, to test on later dates")
        return list(self._shards)

    def _store(self, job: Job, parts: dict[Shard, dict[str, Predictive | None]]) -> None:
        ((shard, found),) = parts.items()
        assert isinstance(shard, RefitShard)
        if None in found.values():
            self.display.note(f"The training of {job[0]} diverged, so it does not calibrate")
        for name, prediction in found.items():
            basis = refit_basis(self.plan, self.folder, shard.refit, name, shard.members)
            self.folder.write_refit(job[0], name, basis, prediction)

    def _fail(self, member: int, error: MultiswagError) -> None:
        raise error


class LossSurfaces(ShardedWork):
    """The loss on a grid in each plane. A shard's `draws` are points of the grid."""

    UNIT, DESCRIPTION = "points", "a loss surface"
    compute = staticmethod(Worker.surface_losses)

    def __init__(self, plan: Plan, folder: RunFolder, display: Display, planes: list[Job]) -> None:
        super().__init__(plan, folder, display, dict.fromkeys(planes, plan.surface_points**2))

    def _cut(self, slots: int) -> list[Shard]:
        planes, points = self.sizes, self.plan.surface_points**2
        self.display.note(f"Computing {len(planes)} loss surface(s) of {points} points each")
        return [Shard(job, part, range(1)) for job in planes for part in cut(points, slots or 1)]

    def _store(self, job: Job, parts: dict[Shard, SurfacePart | None]) -> None:
        ordered = [parts[shard] for shard in sorted(parts, key=lambda shard: shard.draws.start)]
        found = [part for part in ordered if part]
        if len(found) == len(ordered):
            self.folder.write_surface(*job, torch.cat([losses for losses, _ in found]), found[0][1])

    def _fail(self, member: int, error: MultiswagError) -> None:
        self.display.note(f"Going on without loss surfaces: {error}")

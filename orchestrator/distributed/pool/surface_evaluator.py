"""Shard the points of loss surfaces over workers."""

from typing import Any

import ray
import torch
from torch import Tensor

from members import MultiswagError
from members.evaluation.planes import Plane
from orchestrator.distributed.pool.sharding import Sharded
from orchestrator.evaluation.scoring import Job, Shard, cut
from orchestrator.evaluation.surfaces import described


class LossSurfaceEvaluator(Sharded):
    """A shard's draws are points of the grid. A surface that fails is left out of the report."""

    def survey(self, planes: dict[str, Plane], member: int) -> None:
        self._planes, points = planes, self.plan.surface_points**2
        parts = cut(points, self._slots() or 1)
        self.display.note(f"Surveying {len(planes)} loss surface(s) of {points} points each")
        shards = [Shard((name, member), part, range(1)) for name in planes for part in parts]
        self._work(shards, {(name, member): points for name in planes}, "points")

    def _load(self, job: Job) -> Plane:
        return self._planes[job[0]]

    def _call(self, actor: Any, shard: Shard, shared: ray.ObjectRef) -> ray.ObjectRef:
        return actor.survey.remote(shard, shared)

    def _store(self, job: Job, parts: dict[Shard, Tensor]) -> None:
        losses = torch.cat([parts[one] for one in sorted(parts, key=lambda one: one.draws.start)])
        self.folder.write_surface(*job, losses, described(self._planes[job[0]]))

    def _fail(self, member: int, error: MultiswagError) -> None:
        self.display.note(f"Going on without loss surfaces: {error}")

"""The computation that a worker does, in a Ray actor or in the driver's own process."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from members.evaluation.planes import Plane
from members.inference.draws import WeightDistribution
from orchestrator.data import Dataset
from orchestrator.evaluation.scoring import Scorer, Shard
from orchestrator.evaluation.surfaces import LossSurface
from orchestrator.planning.plan import Plan
from orchestrator.store.phases import Resume
from orchestrator.store.runs import Scored
from orchestrator.training.member import TrainingUpdates, train_members


@dataclass
class Worker:
    """Trains and evaluates members on one device. It reads and writes no file of the run."""

    plan: Plan
    data: Dataset
    device: torch.device

    def train(self, resumes: dict[int, Resume]) -> Iterator[TrainingUpdates]:
        return train_members(self.plan, self.data, resumes, self.device)

    def score(self, shard: Shard, posterior: WeightDistribution) -> Scored:
        return self._scorer.score(shard, posterior, self.plan.scale(shard.job[0]))

    def surface_losses(self, shard: Shard, plane: Plane) -> Tensor:
        surface = LossSurface(self.plan, self.data, self.device)
        return surface.losses(plane, shard.job[1], shard.draws)

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.plan, self.data, "test", self.plan.conditions, self.device)

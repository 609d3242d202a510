"""The computation that a worker does, in a Ray actor or in the driver's own process."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from members.errors import DivergedError
from members.likelihoods import Predictive
from members.posteriors.base import Base
from orchestrator.actor.loop import TrainingUpdates, train_members
from orchestrator.actor.own.function import Send, call_function, in_thread
from orchestrator.actor.stack_size import stack_limit
from orchestrator.data import Dataset
from orchestrator.evaluator.refitting import RefitShard, refitted
from orchestrator.evaluator.scoring import CandidateShard, Scorer, Shard
from orchestrator.evaluator.surfaces import LossSurface, described, plane_of
from orchestrator.methods import method_named
from orchestrator.methods.swag import MULTISWAG
from orchestrator.planning.plan import Plan
from orchestrator.store.base_copies import fetch_base
from orchestrator.store.phases import Resume, open_result, with_retrain_advice
from orchestrator.store.runs import Scored
from orchestrator.store.storage import Storage

# The losses at some points, and a description of their plane.
SurfacePart = tuple[Tensor, dict[str, Any]]


@dataclass
class Worker:
    """Trains and evaluates members on one device."""

    plan: Plan
    data: Dataset
    device: torch.device
    _scorer: Scorer | None = field(default=None, init=False)
    _base: Base | None = field(default=None, init=False)

    def train(self, resumes: dict[int, Resume], storage: Storage) -> Iterator[TrainingUpdates]:
        """Train the members, pausing after each update until the next is asked for."""
        if self.plan.function:
            return in_thread(partial(self.train_and_send, resumes, storage), self.device)
        base = self._base_in(storage)
        return train_members(self.plan, self.data, resumes, storage, self.device, base=base)

    def train_and_send(self, resumes: dict[int, Resume], storage: Storage, send: Send) -> None:
        """Train the members in the calling thread, and pass each update to `send`."""
        if self.plan.function:
            ((member, resume),) = resumes.items()
            call_function(self.plan, self.data, member, resume, storage, self.device, send)
        else:
            for updates in self.train(resumes, storage):
                send(updates)

    def score(self, shard: Shard, storage: Storage) -> Scored:
        name, member = shard.job
        with with_retrain_advice():
            stored = open_result(storage, member, method_named(name).phase.name)
            posterior = self.plan.distribution(name, stored)
            return self._scorer_for(storage).score(shard, posterior, self.plan.scale(name))

    def predict_candidate(self, shard: Shard, storage: Storage) -> Predictive | None:
        """Return None if a draw is not finite, as at too large a scale."""
        assert isinstance(shard, CandidateShard)
        member = shard.job[1]
        with with_retrain_advice(), suppress(DivergedError):
            stored = open_result(storage, member, shard.phase)
            stored = stored.windowed(shard.window) if shard.window else stored
            posterior = stored.load() if shard.scale else stored.at_mean()
            plain = Shard((MULTISWAG.name, member), shard.draws, shard.batches)
            return (
                self._scorer_for(storage).score(plain, posterior, shard.scale).prediction.compact()
            )
        return None

    def refit(self, shard: Shard, storage: Storage) -> dict[str, Predictive | None]:
        assert isinstance(shard, RefitShard)
        given = shard.refit, shard.members, shard.methods
        return refitted(self.plan, self.data, *given, self.device)

    def _base_in(self, storage: Storage) -> Base:
        """Keep one base, so that every member, phase and evaluation shares its weights."""
        with with_retrain_advice():
            self._base = self._base or fetch_base(storage)
        return self._base

    def _scorer_for(self, storage: Storage) -> Scorer:
        plan = self.plan
        self._scorer = self._scorer or Scorer(
            plan, self.data, "test", plan.conditions, self.device, self._base_in(storage)
        )
        return self._scorer

    def surface_losses(self, shard: Shard, storage: Storage) -> SurfacePart | None:
        name, member = shard.job
        with with_retrain_advice():
            plane = plane_of(name, self.plan, storage, member)
        if not plane:
            return None
        self._scorer = None  # Its network would be a second copy.
        surface = LossSurface(self.plan, self.data, self.device, self._base_in(storage))
        return surface.losses(plane, member, shard.draws), described(plane)

    @cached_property
    def stack_limit(self) -> tuple[int, str]:
        """The most members to train at once, and any note for the user."""
        return stack_limit(self.plan, self.data, self.device)

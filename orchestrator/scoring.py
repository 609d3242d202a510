"""Evaluation cut into shards: how the work is divided, done and put together again."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import torch

from members import Posterior
from members.averaging import Predictive, average_by_halves, concatenate, halves
from members.batches import Batches, batch_slices
from members.draws import Masked, average_draws, draw_seeds
from members.errors import DivergedError
from members.images import Images
from members.models import Batch
from members.seeds import derive_seed, seeded_generator
from orchestrator.data import Dataset
from orchestrator.plan import Condition, Plan
from orchestrator.settings import Experiment

# A method and a member.
Job = tuple[str, int]


@dataclass(frozen=True)
class Shard:
    """Some draws of one job, on some of the batches of all conditions laid end to end."""

    job: Job
    draws: range
    batches: range


def plan_shards(draws: Mapping[Job, int], batches: int, workers: int) -> list[Shard]:
    """Cut as little as keeps `workers` busy, longest jobs first.

    A cut between draws repeats the trunk, and one between rows repeats each batch-norm refresh
    too. So draws are cut only when the long jobs are fewer than the workers, and rows only when
    all draws are.
    """
    longest = max(draws.values())
    draw_parts = math.ceil(workers / sum(count == longest for count in draws.values()))
    row_parts = math.ceil(workers / sum(draws.values()))
    return [
        Shard(job, some_draws, some_batches)
        for job in sorted(draws, key=lambda job: -draws[job])
        for some_draws in _halved(range(draws[job]), draw_parts)
        for some_batches in _cut(batches, row_parts)
    ]


def merge(parts: Mapping[Shard, Predictive]) -> Predictive:
    """One job's prediction from all its shards. Sums are in float64."""
    shards = sorted(parts, key=lambda shard: (shard.draws.start, shard.batches.start))
    means = {
        draws: concatenate([parts[shard] for shard in shards if shard.draws == draws])
        for draws in {shard.draws for shard in shards}
    }
    return average_by_halves(range(shards[-1].draws.stop), means.get).compact()


def batches_under(
    conditions: Sequence[Condition], rows: int, batch_size: int
) -> list[tuple[Condition, slice]]:
    return [
        (condition, part) for condition in conditions for part in batch_slices(rows, batch_size)
    ]


class Scorer:
    """A network and one split of the data on a device, ready for any member's draws."""

    def __init__(
        self,
        plan: Plan,
        data: Dataset,
        split: str,
        conditions: Sequence[Condition],
        device: torch.device,
    ) -> None:
        self.experiment = plan.experiment
        self.likelihood = data.likelihood
        self.train = data.batches("train", plan.batch_size, device)
        self.rows = data.batches(split, plan.experiment.evaluate.batch_size, device)
        self.model = plan.new_network(device=device)
        self._plan, self._device = plan, device
        self.batches = batches_under(conditions, data.rows(split), self.rows.batch_size)

    def score(self, shard: Shard, posterior: Posterior, scale: float | None) -> Predictive:
        method, member = shard.job
        seed = self.experiment.seed
        try:
            return average_draws(
                self.model if self._plan.portable else self._plan.new_network(member, self._device),
                posterior,
                (self._inputs(*self.batches[index]) for index in shard.batches),
                draw_seeds(seed, member, shard.draws),
                scale,
                Refresh.of(self.train, self.experiment, member),
                likelihood=self.likelihood,
            )
        except DivergedError:
            raise DivergedError(
                f"member {member}, {method}: outputs are not finite; lower swag.scale or swag.lr"
            ) from None

    def _inputs(self, condition: Condition, rows: slice) -> Masked:
        if condition == Condition():
            inputs, targets = self.rows.batch(rows)
            return Masked(inputs, self.likelihood.labelled(targets))
        assert isinstance(self.rows, Images)
        return Masked(self.rows.shifted_inputs(rows, *condition, self.experiment.seed))


@dataclass(frozen=True)
class Refresh:
    """A member's own sample of training rows, augmented as in training, alike at each reading."""

    rows: Batches
    seed: int

    @classmethod
    def of(cls, train: Batches, experiment: Experiment, member: int) -> Self:
        seed = derive_seed(experiment.seed, "refresh", member)
        if (count := experiment.evaluate.bn_examples) == "all":
            return cls(train, seed)
        rows = torch.randperm(train.rows, generator=seeded_generator(seed, "rows"))
        return cls(train.subset(rows[:count]), seed)

    def __iter__(self) -> Iterator[Batch]:
        return self.rows.epoch(self.seed)


def _halved(draws: range, parts: int) -> list[range]:
    if parts == 1 or len(draws) == 1:
        return [draws]
    return [part for half in halves(draws) for part in _halved(half, math.ceil(parts / 2))]


def _cut(count: int, parts: int) -> list[range]:
    parts = min(parts, count)
    return [range(a, b) for a, b in pairwise(count * part // parts for part in range(parts + 1))]

"""Evaluation cut into shards: how the work is divided, done and put together again."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from members import Posterior, Prediction
from members.draws import average_draws, draw_seeds
from members.errors import DivergedError
from members.images import Images, batch_slices
from members.models import Batch
from members.prediction import average_by_halves, concatenate, halves
from members.seeds import derive_seed, seeded_generator
from orchestrator.data import Dataset
from orchestrator.plan import Condition, Plan, new_network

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


def merge(parts: Mapping[Shard, Prediction]) -> Prediction:
    """One job's prediction from all its shards. Sums are in float64 and the result in float32."""
    shards = sorted(parts, key=lambda shard: (shard.draws.start, shard.batches.start))
    means = {
        draws: concatenate([parts[shard] for shard in shards if shard.draws == draws])
        for draws in {shard.draws for shard in shards}
    }
    return average_by_halves(range(shards[-1].draws.stop), means.get).to(torch.float32)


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
        self.model = new_network(plan.experiment, data, device=device, code=plan.code)
        self.train = data.images("train", plan.batch_size, device)
        self.images = data.images(split, plan.experiment.evaluate.batch_size, device)
        self.batches = batches_under(conditions, data.rows(split), self.images.batch_size)

    def score(self, shard: Shard, posterior: Posterior, scale: float | None) -> Prediction:
        method, member = shard.job
        seed = self.experiment.seed
        try:
            return average_draws(
                self.model,
                posterior,
                (self._inputs(*self.batches[index]) for index in shard.batches),
                draw_seeds(seed, member, shard.draws),
                scale,
                self.refresh_data(member),
            )
        except DivergedError:
            raise DivergedError(
                f"member {member}, {method}: outputs are not finite; lower swag.scale or swag.lr"
            ) from None

    def refresh_data(self, member: int) -> "_Refresh":
        """The member's own sample of training rows, augmented as in training."""
        seed = derive_seed(self.experiment.seed, "refresh", member)
        count = self.experiment.evaluate.bn_examples
        if count == "all":
            return _Refresh(self.train, seed)
        rows = torch.randperm(len(self.train.labels), generator=seeded_generator(seed, "rows"))
        return _Refresh(self.train.subset(rows[:count]), seed)

    def _inputs(self, condition: Condition, rows: slice) -> Tensor:
        if condition == Condition():
            return self.images.inputs(rows)
        return self.images.shifted_inputs(rows, *condition, self.experiment.seed)


@dataclass(frozen=True)
class _Refresh:
    images: Images
    seed: int

    def __iter__(self) -> Iterator[Batch]:
        return self.images.epoch(self.seed)


def _halved(draws: range, parts: int) -> list[range]:
    if parts == 1 or len(draws) == 1:
        return [draws]
    return [part for half in halves(draws) for part in _halved(half, math.ceil(parts / 2))]


def _cut(count: int, parts: int) -> list[range]:
    parts = min(parts, count)
    return [range(a, b) for a, b in pairwise(count * part // parts for part in range(parts + 1))]

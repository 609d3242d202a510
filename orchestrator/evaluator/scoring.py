"""Divide evaluation into shards, compute each shard's predictions, and merge them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Self, cast

import torch
from torch import Tensor

from members.data.batches import Batches, batch_slices
from members.errors import DivergedError
from members.inference.draws import CACHE_BYTES, Masked, WeightDistribution, average_draws
from members.inference.shared_trunk import SharedTrunk
from members.likelihoods.averaging import Predictive, average_by_halves, concatenate, halves
from members.nn.devices import is_gpu
from members.nn.models import Batch
from members.nn.precision import without_tf32
from members.posteriors.base import Base
from members.seeds import derive_seed, seeded_generator
from orchestrator.conditions import Condition
from orchestrator.data import Dataset
from orchestrator.methods import method_named
from orchestrator.methods.interface import MemberContext
from orchestrator.planning.plan import Plan
from orchestrator.settings import Experiment
from orchestrator.store.runs import Scored

# Keeps a log likelihood finite in float32.
LEAST_LOG = -1e30
# On a GPU, batches are joined up to this size, which is 1,365 colour images of 32 pixels.
JOINED_BYTES = 2**24

# A method's name, and a member.
Job = tuple[str, int]


@dataclass(frozen=True)
class Shard:
    """A unit of work: some draws of one job, on a range of the batches of all conditions."""

    job: Job
    draws: range
    batches: range


@dataclass(frozen=True)
class CandidateShard(Shard):
    """A shard that tries MultiSWAG at one `window` and `scale`, on the posterior of `phase`."""

    phase: str
    window: int | None
    scale: float


def plan_shards(draws: Mapping[Job, int], batches: int, workers: int) -> list[Shard]:
    """Divide the jobs into as few shards as keep `workers` busy, longest jobs first.

    Dividing draws repeats the trunk, and dividing rows also repeats each batch-norm refresh. So
    draws are divided only if there are fewer long jobs than workers, and rows only if there are
    fewer draws in all.
    """
    longest = max(draws.values())
    draw_parts = math.ceil(workers / sum(count == longest for count in draws.values()))
    row_parts = math.ceil(workers / sum(draws.values()))
    return [
        Shard(job, some_draws, some_batches)
        for job in sorted(draws, key=lambda job: -draws[job])
        for some_draws in _halved(range(draws[job]), draw_parts)
        for some_batches in cut(batches, row_parts)
    ]


def merge(parts: Mapping[Shard, Scored]) -> Scored:
    """One job's prediction from all its shards. Sums are in float64."""
    by_draws: dict[range, list[Scored]] = defaultdict(list)
    for shard in sorted(parts, key=lambda shard: (shard.draws.start, shard.batches.start)):
        by_draws[shard.draws].append(parts[shard])
    means = {draws: concatenate([one.prediction for one in by_draws[draws]]) for draws in by_draws}
    each = torch.cat([torch.cat([one.each for one in rows]) for rows in by_draws.values()], dim=1)
    shares = torch.cat([rows[0].shares for rows in by_draws.values()])
    prediction = average_by_halves(range(len(shares)), means.get, shares.tolist())
    return Scored(prediction.compact(), each, shares)


def batches_under(
    conditions: Sequence[Condition], data: Dataset, split: str, plan: Plan
) -> list[tuple[Condition, slice]]:
    size = plan.experiment.evaluate.batch_size
    return [
        (condition, part)
        for condition in conditions
        for part in batch_slices(data.rows(condition.split(split)), size)
    ]


class Scorer:
    """Holds a network and the data on a device, and predicts shards. Shifts apply to `split`."""

    def __init__(
        self,
        plan: Plan,
        data: Dataset,
        split: str,
        conditions: Sequence[Condition],
        device: torch.device,
        base: Base | None = None,
    ) -> None:
        self.experiment = plan.experiment
        self.likelihood = data.likelihood
        self.train = data.batches("train", plan.batch_size, device)
        self.rows = {
            name: data.batches(name, plan.experiment.evaluate.batch_size, device)
            for name in {condition.split(split) for condition in conditions}
        }
        self.model = plan.predicting_network(0, device, base)
        self._base = base
        self._shared = SharedTrunk(CACHE_BYTES) if plan.portable else None
        self._plan, self._data, self._device, self._split = plan, data, device, split
        self.batches = batches_under(conditions, data, split, plan)
        # The targets of a user's own datasets may depend on how they are batched.
        self._parts, self._cuts = 1, data.KIND != "own"
        self._joins = is_gpu(device) and self._cuts and plan.network.takes_floats

    def score(self, shard: Shard, posterior: WeightDistribution, scale: float | None) -> Scored:
        """Predict a shard. If a GPU runs out of memory, halve batches and the cache, and retry."""
        while True:
            try:
                with without_tf32(self._device):
                    return self._score(shard, posterior, scale)
            except torch.OutOfMemoryError:
                if self._parts >= self.experiment.evaluate.batch_size:
                    raise
            self._parts, self._shared = 2 * self._parts, None

    def _score(self, shard: Shard, posterior: WeightDistribution, scale: float | None) -> Scored:
        name, member = shard.job
        method, plan = method_named(name), self._plan
        model = self.model
        if not plan.portable:
            model = plan.predicting_network(member, self._device, self._base)
        posterior = method.fit(
            posterior, MemberContext(plan, self._data, member, model, self._device)
        )
        keys = posterior.draw_keys(self.experiment.seed, member, shard.draws)
        targets_seen: list[Tensor] = []
        each: list[list[Tensor]] = [[] for _ in keys]

        def inputs() -> Iterator[Masked]:
            for index in shard.batches:
                condition, rows = self.batches[index]
                for part in cut(rows.stop - rows.start, self._parts if self._cuts else 1):
                    some = slice(rows.start + part.start, rows.start + part.stop)
                    masked, targets = self._batch(condition, some)
                    targets_seen.append(targets.cpu())
                    yield replace(masked, key=(condition, some.start, some.stop))

        def observe(draw: int, prediction: Predictive) -> None:
            """Record a draw's log likelihood of the rows that have been read since its last."""
            targets = torch.cat(targets_seen)[sum(map(len, each[draw])) :]
            each[draw].append(prediction.log_prob(targets).clamp_min(LEAST_LOG).float())

        try:
            prediction = average_draws(
                model,
                posterior,
                _joined(inputs()) if self._joins and self._parts == 1 else inputs(),
                keys,
                scale,
                Refresh.of(self.train, self.experiment, member),
                CACHE_BYTES // self._parts,
                self.likelihood,
                observe,
                self._shared,
            )
        except DivergedError:
            remedy = " or ".join([*method.spread_settings, method.phase.lr_setting])
            raise DivergedError(
                f"member {member}, {name}: outputs are not finite; lower {remedy}"
            ) from None
        shares = torch.tensor(list(map(posterior.share, keys)), dtype=torch.float64)
        return Scored(prediction, torch.stack(list(map(torch.cat, each)), dim=1), shares)

    def _batch(self, condition: Condition, part: slice) -> tuple[Masked, Tensor]:
        rows = self.rows[condition.split(self._split)]
        if condition.severity:
            inputs, targets = rows.shifted(part, *condition, self.experiment.seed)
        else:
            inputs, targets = rows.batch(part)
        labelled = self.likelihood.labelled(targets)
        return Masked(inputs, labelled), self.likelihood.labelled_targets(targets)


@dataclass(frozen=True)
class Refresh:
    """The training rows for a member's batch-norm refresh. Every pass gives the same batches."""

    rows: Batches
    seed: int

    @classmethod
    def of(
        cls, train: Batches, experiment: Experiment, member: int, most: int | None = None
    ) -> Self:
        seed = derive_seed(experiment.seed, "refresh", member)
        count = experiment.evaluate.bn_examples
        if count == "all" and not most:
            return cls(train, seed)
        rows = torch.randperm(train.rows, generator=seeded_generator(seed, "rows"))
        return cls(train.subset(rows[: None if count == "all" else count][:most]), seed)

    def __iter__(self) -> Iterator[Batch]:
        return self.rows.epoch(self.seed)


def _joined(batches: Iterable[Masked]) -> Iterator[Masked]:
    """Join batches of small inputs, since a GPU would spend its time on launching kernels."""
    batches = iter(batches)
    for first in batches:
        parts = [first, *islice(batches, max(JOINED_BYTES // first.inputs.nbytes - 1, 0))]
        keep = torch.cat([cast(Tensor, one.keep) for one in parts])
        yield Masked(torch.cat([one.inputs for one in parts]), keep, (first.key, parts[-1].key))


def _halved(draws: range, parts: int) -> list[range]:
    if parts == 1 or len(draws) == 1:
        return [draws]
    return [part for half in halves(draws) for part in _halved(half, math.ceil(parts / 2))]


def cut(count: int, parts: int) -> list[range]:
    """Divide `range(count)` into at most that many ranges, of nearly equal length."""
    parts = min(parts, count)
    return [range(a, b) for a, b in pairwise(count * part // parts for part in range(parts + 1))]

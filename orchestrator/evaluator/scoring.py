"""Compute a shard: the average of some draws' predictions, and each draw's log likelihoods."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, starmap
from typing import Self, cast

import torch
from torch import Tensor, nn

from members.data.batches import TrainingRows, batch_slices
from members.errors import DivergedError, attributed_to_member
from members.inference.draws import CACHE_BYTES, Masked, WeightDistribution, average_draws
from members.inference.shared_trunk import SharedTrunk
from members.inference.summarising import DrawingMember, Mix, Summaries, summarise
from members.likelihoods.averaging import Predictive
from members.nn.devices import is_gpu
from members.nn.models import Batch
from members.nn.precision import without_tf32
from members.seeds import derive_seed
from orchestrator.actor.worker import Send, Task, Worker
from orchestrator.conditions import Condition
from orchestrator.data import Dataset
from orchestrator.evaluator.shards import Shard, cut
from orchestrator.methods import method_named
from orchestrator.methods.interface import MemberContext
from orchestrator.planning.plan import Plan
from orchestrator.settings import Experiment
from orchestrator.store.phases import open_result, with_retrain_advice
from orchestrator.store.runs import Scored

# Keeps a log likelihood finite in float32.
LEAST_LOG = -1e30
# On a GPU, batches are joined up to this size, which is 1,365 colour images of 32 pixels.
JOINED_BYTES = 2**24


@dataclass(frozen=True)
class PredictShard(Task[Scored]):
    """`phase` names the stored posterior, if it is not that of the method's own phase."""

    plan: Plan
    shard: Shard
    phase: str | None = None

    @property
    def label(self) -> str:
        return f"the evaluation of member {self.shard.member}"

    def run(self, worker: Worker, send: Send) -> Scored:
        plan, shard = self.plan, self.shard
        phase = self.phase or method_named(shard.method).phase.name
        with with_retrain_advice():
            stored = open_result(worker.storage, shard.member, phase)
            scorer = worker.hold(Scorer, partial(Scorer, plan, worker, "test", plan.conditions))
            return scorer.score(plan, shard, plan.distribution(shard.method, stored))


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
        self, plan: Plan, worker: Worker, split: str, conditions: Sequence[Condition]
    ) -> None:
        data, device, base = worker.data, worker.device, worker.base
        self.likelihood = data.likelihood
        self.train = data.batches("train", plan.batch_size, device)
        self.rows = {
            name: data.batches(name, plan.experiment.evaluate.batch_size, device)
            for name in {condition.split(split) for condition in conditions}
        }
        self.model = plan.predicting_network(0, device, base)
        self._data, self._device, self._base = data, device, base
        self._seed, self._split = plan.experiment.seed, split
        self._shared = SharedTrunk(CACHE_BYTES) if plan.portable else None
        self.batches = batches_under(conditions, data, split, plan)
        # The targets of a user's own datasets may depend on how they are batched.
        self._parts, self._cuts = 1, not data.USER_DEFINED
        self._joins = is_gpu(device) and self._cuts and plan.network.takes_floats

    def score(self, plan: Plan, shard: Shard, posterior: WeightDistribution) -> Scored:
        """Predict a shard. `plan` may differ from the scorer's own in the settings of the draws.

        If a GPU runs out of memory, it halves the batches and the cache, and tries again.
        """
        while True:
            try:
                with without_tf32(self._device):
                    return self._score(plan, shard, posterior)
            except torch.OutOfMemoryError:
                if self._parts >= plan.experiment.evaluate.batch_size:
                    raise
            self._parts, self._shared = 2 * self._parts, None

    def _score(self, plan: Plan, shard: Shard, posterior: WeightDistribution) -> Scored:
        name, member = shard.method, shard.member
        model, posterior = self._fitted(plan, name, member, posterior)
        keys = posterior.draw_keys(self._seed, member, shard.draws)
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
                plan.scale(name),
                Refresh.of(self.train, plan.experiment, member),
                CACHE_BYTES // self._parts,
                self.likelihood,
                observe,
                self._shared,
            )
        except DivergedError:
            raise _diverged(name, member) from None
        shares = torch.tensor(list(map(posterior.share, keys)), dtype=torch.float64)
        return Scored(prediction, torch.stack(list(map(torch.cat, each)), dim=1), shares)

    def drawing(
        self, plan: Plan, name: str, member: int, posterior: WeightDistribution, draws: int
    ) -> DrawingMember:
        """Prepare a member's draws for `summarise`."""
        with without_tf32(self._device):
            model, posterior = self._fitted(plan, name, member, posterior)
            keys = posterior.draw_keys(self._seed, member, range(draws))
            refresh = Refresh.of(self.train, plan.experiment, member)
            example = self._batch(*self.batches[0])[0].inputs
            return DrawingMember(
                model, posterior, keys, plan.scale(name), refresh, example, plan.portable
            )

    def summarise(
        self,
        name: str,
        members: Mapping[int, DrawingMember],
        batches: Iterable[tuple[Condition, slice]],
        mixes: Mapping[str, Mix],
    ) -> Summaries | None:
        """Take those batches through all members. Return None if they have no label."""
        try:
            with without_tf32(self._device):
                labelled = starmap(self._batch, batches)
                return summarise(members, labelled, self.likelihood.outputs, mixes)
        except DivergedError as error:
            raise _diverged(name, error.member) from None

    def _fitted(
        self, plan: Plan, name: str, member: int, posterior: WeightDistribution
    ) -> tuple[nn.Module, WeightDistribution]:
        model = self.model
        if not plan.portable:
            model = plan.predicting_network(member, self._device, self._base)
        context = MemberContext(plan, self._data, member, model, self._device)
        with attributed_to_member(member):
            return model, method_named(name).fit(posterior, context)

    def _batch(self, condition: Condition, part: slice) -> tuple[Masked, Tensor]:
        rows = self.rows[condition.split(self._split)]
        if condition.severity:
            inputs, targets = rows.shifted(part, *condition, self._seed)
        else:
            inputs, targets = rows.batch(part)
        labelled = self.likelihood.labelled(targets)
        return Masked(inputs, labelled), self.likelihood.labelled_targets(targets)


@dataclass(frozen=True)
class Refresh:
    """The training rows for a member's batch-norm refresh. Every pass gives the same batches."""

    rows: TrainingRows
    seed: int

    @classmethod
    def of(
        cls, train: TrainingRows, experiment: Experiment, member: int, most: int | None = None
    ) -> Self:
        seed = derive_seed(experiment.seed, "refresh", member)
        count = experiment.evaluate.bn_examples
        limits = [limit for limit in (count, most) if isinstance(limit, int)]
        return cls(train.sample(min(limits), seed) if limits else train, seed)

    def __iter__(self) -> Iterator[Batch]:
        return self.rows.epoch(self.seed)


def _diverged(name: str, member: int) -> DivergedError:
    method = method_named(name)
    remedy = " or ".join([*method.spread_settings, method.phase.lr_setting])
    error = DivergedError(f"member {member}, {name}: outputs are not finite; lower {remedy}")
    error.member = member
    return error


def _joined(batches: Iterable[Masked]) -> Iterator[Masked]:
    """Join batches of small inputs, since a GPU would spend its time on launching kernels."""
    batches = iter(batches)
    for first in batches:
        parts = [first, *islice(batches, max(JOINED_BYTES // first.inputs.nbytes - 1, 0))]
        keep = torch.cat([cast(Tensor, one.keep) for one in parts])
        yield Masked(torch.cat([one.inputs for one in parts]), keep, (first.key, parts[-1].key))

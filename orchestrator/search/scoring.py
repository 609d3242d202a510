"""Score a trial's methods on validation rows, all with the same random numbers."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from torch import Tensor

from members.evaluation.calibration.cross_fitting import RowScores, folds
from members.evaluation.calibration.temperature import fit_temperature
from members.evaluation.metrics import METRICS, SCORES
from members.inference.draws import WeightDistribution
from members.inference.summarising import DrawingMember, Mix
from members.likelihoods.averaging import Predictive, mean_of
from members.posteriors.posterior import default_scale
from members.posteriors.stored import StoredPosterior
from orchestrator.actor.sources import source_of
from orchestrator.actor.worker import Worker
from orchestrator.conditions import CLEAN, Condition
from orchestrator.evaluator.scoring import Scorer
from orchestrator.evaluator.shards import Shard
from orchestrator.methods import METHODS, OWN, SWAG
from orchestrator.planning.plan import Plan
from orchestrator.search.candidates import Candidate
from orchestrator.search.spec import Metrics, TrialSpec, column
from orchestrator.store.phases import open_result, with_retrain_advice

# SWAG's posteriors stay in memory for all slices if they take no more than this in all.
CACHE_BYTES = 2**29

# Gives what a member draws from.
Distributions = Callable[[int], WeightDistribution]


class SliceScores(NamedTuple):
    """The metrics on all rows, those on all but each fold, and each clean row's scores."""

    metrics: Metrics
    without_fold: list[Metrics]
    rows: RowScores


class TrialScorer:
    def __init__(self, spec: TrialSpec, worker: Worker) -> None:
        data = worker.data
        self._spec, self._storage, self._plan = spec, worker.storage, spec.variant.plan
        self._members, self._task = range(spec.tune.members), data.likelihood.task
        self._scorer = Scorer(self._plan, worker, "validation", spec.conditions)
        batch_size = self._plan.experiment.evaluate.batch_size
        self._targets = data.targets("validation", batch_size)
        self._folds = list(folds(data.item_sizes("validation", batch_size)))
        self._sample = data.sample("validation")
        self._stored = cache(self._open)

    def score(self, methods: list[str], one: Candidate) -> dict[str, SliceScores]:
        """Score methods that have the same predictions but for a temperature, as a run would."""
        name, plan = METHODS[methods[0]].stored_as, self._spec.variant.plan_at(one)

        def distribution(member: int) -> WeightDistribution:
            stored = self._stored(member, METHODS[name].phase.name)
            if self._spec.phase == SWAG:
                stored = stored.sliced(plan.rank, plan.sampled)
            return plan.distribution(name, stored)

        tempers = [bool(METHODS[method].tempers) for method in methods]
        ensembles = self._summarised if plan.summarises else self._averaged
        with with_retrain_advice():
            found = ensembles(plan, name, distribution, tempers)
        return dict(zip(methods, map(self._scores, found), strict=True))

    def _averaged(
        self, plan: Plan, name: str, distribution: Distributions, tempers: list[bool]
    ) -> list[Predictive]:
        """Return the members' average for each of `tempers`: with a temperature, or without."""
        pooled = mean_of(self._predict(plan, name, at, distribution(at)) for at in self._members)
        clean = pooled[: len(self._targets)]
        return [mean_of([pooled], self._temperature(clean)) if one else pooled for one in tempers]

    def _summarised(
        self, plan: Plan, name: str, distribution: Distributions, tempers: list[bool]
    ) -> list[Predictive]:
        """Like `_averaged`. Fitting a temperature takes a pass of its own."""
        scorer, draws, every = self._scorer, plan.draws(name), tuple(self._members)
        members = {at: scorer.drawing(plan, name, at, distribution(at), draws) for at in every}
        temperature = None
        if any(tempers):
            clean = [batch for batch in scorer.batches if batch[0] == CLEAN]
            (curves,) = self._summaries(name, members, clean, Mix(every, "curve"))
            temperature = self._temperature(curves)
        mixes = (Mix(every, "scores", temperature if one else None) for one in tempers)
        return self._summaries(name, members, scorer.batches, *mixes)

    def _summaries(
        self,
        name: str,
        members: dict[int, DrawingMember],
        batches: list[tuple[Condition, slice]],
        *mixes: Mix,
    ) -> list[Predictive]:
        named = {str(at): mix for at, mix in enumerate(mixes)}
        found = self._scorer.summarise(name, members, batches, named)
        assert found
        return list(found.mixes.values())

    def _temperature(self, clean: Predictive) -> float:
        return fit_temperature([clean], self._targets, self._sample)

    def predict_mean(self, member: int, mean: WeightDistribution) -> Predictive:
        """Predict with one member's SWA weights. An average of the results gives only the NLL."""
        plan, scorer, name = self._plan, self._scorer, "multiswa"
        if not plan.summarises:
            return self._predict(plan, name, member, mean)
        members = {member: scorer.drawing(plan, name, member, mean, 1)}
        return self._summaries(name, members, scorer.batches, Mix((0,), "label"))[0]

    def _predict(
        self, plan: Plan, method: str, member: int, distribution: WeightDistribution
    ) -> Predictive:
        shard = Shard(method, member, range(plan.draws(method)), range(len(self._scorer.batches)))
        return self._scorer.score(plan, shard, distribution).prediction

    def metrics(
        self, prediction: Predictive, kept: Tensor | slice = slice(None), only: Sequence[str] = ()
    ) -> Metrics:
        """Score the `kept` rows under each condition, by the main metrics or `only` those."""
        rows, values = len(self._targets), {}
        targets, sample = self._targets[kept], self._sample[kept]
        for index, condition in enumerate(self._spec.conditions):
            part = prediction[index * rows : (index + 1) * rows][kept]
            for metric in only or SCORES[self._task]:
                found = METRICS[self._task][metric](part, targets, sample=sample)
                values[column(metric, condition)] = found.value
        return {name: value for name, value in values.items() if value is not None}

    def lacking(self) -> list[str]:
        """List the methods for which the user's own training left a member with no posterior."""
        return [name for name in self._spec.methods if name not in self._usable_methods]

    def default_scale(self) -> float | None:
        """Return the scale that the user's own posterior has if `swag.scale` is unset."""
        has_draws = any(METHODS[name].is_random for name in self._usable_methods)
        return default_scale(self._stored(0, SWAG).rank) if has_draws else None

    @cached_property
    def _usable_methods(self) -> list[str]:
        usable = source_of(self._plan).usable_plan(self._storage, self._members)
        return usable.experiment.ensemble.methods

    def _scores(self, prediction: Predictive) -> SliceScores:
        return SliceScores(
            self.metrics(prediction),
            [self.metrics(prediction, ~fold) for fold in self._folds],
            RowScores.of(prediction[: len(self._targets)], self._targets),
        )

    def _open(self, member: int, phase: str) -> StoredPosterior:
        spec = self._spec
        stored = open_result(self._storage, member, phase if spec.phase == OWN else spec.stored_as)
        small = len(self._members) * self._plan.posterior_bytes <= CACHE_BYTES
        return StoredPosterior(stored.load()) if small and spec.phase == SWAG else stored

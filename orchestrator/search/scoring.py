"""Score a trial's methods on validation rows, all with the same random numbers."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from members import files
from members.errors import InputError
from members.evaluation.calibration.cross_fitting import RowScores, folds
from members.evaluation.calibration.temperature import fit_temperature
from members.evaluation.metrics import METRICS, SCORES
from members.inference.draws import WeightDistribution
from members.likelihoods.averaging import Average, Predictive, mean_of
from members.posteriors.base import Base
from members.posteriors.posterior import default_scale
from members.posteriors.stored import StoredPosterior
from orchestrator.data import Dataset
from orchestrator.evaluator.scoring import Scorer, Shard
from orchestrator.methods import METHODS, OWN, SWAG
from orchestrator.search.spec import Metrics, TrialSpec, column
from orchestrator.search.variant import Slice
from orchestrator.store.phases import open_result, result_name, with_retrain_advice
from orchestrator.store.storage import Storage

# SWAG's posteriors stay in memory for all slices if they take no more than this in all.
CACHE_BYTES = 2**29


class SliceScores(NamedTuple):
    """The metrics on all rows, those on all but each fold, and each clean row's scores."""

    metrics: Metrics
    without_fold: list[Metrics]
    rows: RowScores


class TrialScorer:
    def __init__(
        self, spec: TrialSpec, data: Dataset, storage: Storage, base: Base, device: torch.device
    ) -> None:
        self._spec, self._storage, self._plan = spec, storage, spec.variant.plan
        self._members, self._task = range(spec.tune.members), data.likelihood.task
        self._scorer = Scorer(self._plan, data, "validation", spec.conditions, device, base)
        batch_size = self._plan.experiment.evaluate.batch_size
        self._targets = data.targets("validation", batch_size)
        self._folds = list(folds(data.item_sizes("validation", batch_size)))
        self._sample = data.sample("validation")
        self._stored = cache(self._open)

    def score(self, methods: list[str], one: Slice) -> dict[str, SliceScores]:
        """Score methods that have the same predictions but for a temperature, as a run would."""
        name, variant = METHODS[methods[0]].stored_as, self._spec.variant
        plan = replace(self._plan, experiment=self._plan.experiment.override(one))
        if self._spec.phase == SWAG:
            sampled = variant.branches.get(one.get("swag.branchout", ""), plan.sampled)
            plan = replace(plan, ranks={SWAG: plan.experiment.swag.rank}, sampled=sampled)
        self._scorer.experiment, average = plan.experiment, Average()
        for member in self._members:
            with with_retrain_advice():
                stored = self._stored(member, METHODS[name].phase.name)
                if self._spec.phase == SWAG:
                    stored = stored.sliced(plan.rank, plan.sampled)
                distribution = plan.distribution(name, stored)
                draws, scale = plan.draws(name), plan.scale(name)
                average.add(self.predict(name, member, distribution, draws, scale))
            del distribution
        pooled = average.result()
        return {
            method: self._scores(self._tempered(pooled) if METHODS[method].tempers else pooled)
            for method in methods
        }

    def predict(
        self,
        method: str,
        member: int,
        distribution: WeightDistribution,
        draws: int,
        scale: float | None = None,
    ) -> Predictive:
        shard = Shard((method, member), range(draws), range(len(self._scorer.batches)))
        return self._scorer.score(shard, distribution, scale).prediction

    def metrics(self, prediction: Predictive, kept: Tensor | slice = slice(None)) -> Metrics:
        """Score the `kept` rows under each condition."""
        rows, values = len(self._targets), {}
        targets, sample = self._targets[kept], self._sample[kept]
        for index, condition in enumerate(self._spec.conditions):
            part = prediction[index * rows : (index + 1) * rows][kept]
            for metric in SCORES[self._task]:
                found = METRICS[self._task][metric](part, targets, sample=sample)
                values[column(metric, condition)] = found.value
        return {name: value for name, value in values.items() if value is not None}

    def lacking(self) -> list[str]:
        """List the methods for which the user's own training left a member with no posterior."""
        lacking = [name for name in self._spec.methods if not self._has(name)]
        if lacking and (self._plan.methods_given or lacking == self._spec.methods):
            raise InputError(
                f"ensemble.methods: your training gave no posterior for {lacking[0]}; leave it out"
            )
        return lacking

    def default_scale(self) -> float | None:
        """Return the scale that the user's own posterior has if `swag.scale` is unset."""
        return default_scale(self._stored(0, SWAG).rank) if self._has("multiswag") else None

    def _has(self, name: str) -> bool:
        method = METHODS[name]
        for member in self._members:
            with with_retrain_advice():
                _, facts = files.read(self._storage.file(result_name(member, OWN)), "checkpoint")
                if method.phase.name not in facts["phases"]:
                    return False
                if not method.accepts(self._stored(member, method.phase.name)):
                    return False
        return True

    def _scores(self, prediction: Predictive) -> SliceScores:
        return SliceScores(
            self.metrics(prediction),
            [self.metrics(prediction, ~fold) for fold in self._folds],
            RowScores.of(prediction[: len(self._targets)], self._targets),
        )

    def _tempered(self, pooled: Predictive) -> Predictive:
        clean = pooled[: len(self._targets)]
        return mean_of([pooled], fit_temperature([clean], self._targets, self._sample))

    def _open(self, member: int, phase: str) -> StoredPosterior:
        spec = self._spec
        stored = open_result(self._storage, member, phase if spec.phase == OWN else spec.stored_as)
        small = len(self._members) * self._plan.posterior_bytes <= CACHE_BYTES
        return StoredPosterior(stored.load()) if small and spec.phase == SWAG else stored

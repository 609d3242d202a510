"""The averages that an analysis asks of summaries: those to compute, and how to read them back."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from members.evaluation.resampling import Subsets, ensemble_subsets
from members.inference.blocks import Block
from members.inference.summarising import Mix, Summaries
from members.likelihoods import Predictive
from members.likelihoods.interface import ConformalThreshold
from orchestrator.analysis.sources import Source
from orchestrator.conditions import CLEAN, VALIDATION, Condition
from orchestrator.evaluator.scoring import LEAST_LOG
from orchestrator.evaluator.summarising import SummaryRequest
from orchestrator.methods import method_named
from orchestrator.planning.refits import Refit, split_column
from orchestrator.store.runs import Scored
from orchestrator.store.summaries import TEMPERED_SUBSETS, Pass, SummaryFiles


@dataclass
class SummarisedPredictions(Source):
    """Reads averages that were formed while the rows were predicted.

    A summary has the part of `Predictive` that an analysis uses, and stands in for one.
    """

    MOST_SUBSETS = TEMPERED_SUBSETS

    # The name that was last read, and its summaries, for each pass.
    _last: dict[Pass, tuple[str, Summaries]] = field(default_factory=dict)

    def calibrating_request(self, name: str, tempers: bool) -> SummaryRequest:
        """Ask for what `on_validation` and `latest` read. `tempers` if a method tempers `name`.

        The whole ensemble always gets a curve, since `HeldOut` may find that it needs tempering.
        """
        groups = [self._first(None)]
        if tempers:
            groups += self._prefixes if self.pooled else self._singles
        mixes = {_key(some): Mix(some, "curve") for some in groups}
        return self._request(name, self._calibrating, mixes)

    def scoring_request(
        self,
        name: str,
        temperatures: Sequence[float | None],
        limits: Mapping[bool, ConformalThreshold | None],
    ) -> SummaryRequest:
        """Ask for everything else. `temperatures` has one for each size, if a method tempers.

        `limits` has the conformal thresholds of the run's methods, by whether they are tempered.
        """
        count, mixes = len(self.members), {}
        scored = [*self._prefixes, *self._singles]
        subsets = ensemble_subsets(count, self.MOST_SUBSETS).values() if temperatures else ()
        for some in (some for group in subsets for some in group):
            mixes[_key(some, True)] = Mix(some, "label", temperatures[len(some) - 1], self.pooled)
        for tempered in dict.fromkeys([False, *limits]):
            for some in scored:
                temperature = temperatures[len(some) - 1] if tempered else None
                limit = limits.get(tempered) if len(some) == count else None
                mixes[_key(some, tempered)] = Mix(some, "scores", temperature, self.pooled, limit)
        return self._request(name, self.plan.scored_on(name), mixes)

    def scored(self, name: str, size: int | None = None) -> Iterator[Scored]:
        mixes, each, shares = self._read(name, "scoring")
        return (Scored(mixes[_key([at])], each[at], shares[at]) for at in self._first(size))

    def alone(self, name: str, temperature: float | None) -> Iterator[Predictive]:
        return (self._mix(name, some, temperature) for some in self._singles)

    def average(self, name: str, rows: slice) -> Predictive:
        return self._mix(name, self._first(None))[rows]

    def ensembles(self, name: str, temperatures: Sequence[float | None]) -> Iterator[Predictive]:
        return (self._mix(name, *pair) for pair in zip(self._prefixes, temperatures, strict=True))

    def tempered_subsets(
        self, name: str, subsets: Subsets, temperatures: Sequence[float]
    ) -> Tensor:
        mixes = self._read(name, "scoring").mixes
        each = [mixes[_key(some, True)].log_label for some in subsets]
        return torch.stack(each).double().clamp_min(LEAST_LOG)

    def on_validation(self, name: str, size: int | None = None) -> list[Predictive]:
        is_pooled = method_named(name).pools(self.plan.experiment)
        groups = [self._first(size)] if is_pooled else self._singles[:size]
        mixes, rows = self._read(name, "calibrating").mixes, len(self.targets[VALIDATION])
        return [mixes[_key(some)][-rows:] for some in groups]

    def latest(self, name: str) -> Predictive:
        return self._read(name, "calibrating").mixes[_key(self._first(None))][self.spans[CLEAN]]

    def of_refit(self, refit: Refit, prediction: Any) -> Any:
        """A fold's rows join the validation rows, and so must be of their kind."""
        if refit.column is not None:
            return prediction
        labels = refit.data_from(self.data).targets("test", 1)
        block = Block(prediction.log_mean, prediction.aleatoric, prediction.draws)
        return block.label_summary(labels, with_curve=True)

    @property
    def _calibrating(self) -> list[Condition]:
        is_by_time = split_column(self.data, self.plan.experiment.data.time) is not None
        return [CLEAN] * is_by_time + [VALIDATION] * (VALIDATION in self.targets)

    @property
    def _prefixes(self) -> list[tuple[int, ...]]:
        return [self._first(size + 1) for size in range(len(self.members))]

    @property
    def _singles(self) -> list[tuple[int, ...]]:
        return [(at,) for at in range(len(self.members))]

    def _first(self, size: int | None) -> tuple[int, ...]:
        return tuple(range(len(self.members))[:size])

    def _request(
        self, name: str, conditions: list[Condition], mixes: dict[str, Mix]
    ) -> SummaryRequest:
        return SummaryRequest(name, self.members, self.plan.draws(name), conditions, mixes)

    def _mix(self, name: str, some: Sequence[int], temperature: float | None = None) -> Predictive:
        return self._read(name, "scoring").mixes[_key(some, bool(temperature))]

    def _read(self, name: str, which: Pass) -> Summaries:
        name = method_named(name).stored_as
        if which not in self._last or self._last[which][0] != name:
            self._last[which] = name, SummaryFiles(self.folder, name, which).read()
        return self._last[which][1]


def _key(some: Sequence[int], tempered: bool = False) -> str:
    return "tempered " * tempered + "+".join(map(str, some))

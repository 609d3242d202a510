"""Where the analysis gets the members' averages: from whole predictions, or from summaries."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from members.evaluation.growing import GrowingScores
from members.evaluation.resampling import Subsets, tempered_log_probs
from members.likelihoods.averaging import Average, Predictive, mean_of, to_temper
from orchestrator.conditions import CLEAN, VALIDATION, Condition
from orchestrator.data import Dataset
from orchestrator.evaluator.scoring import LEAST_LOG
from orchestrator.methods import method_named
from orchestrator.planning.plan import Plan
from orchestrator.planning.refits import Refit
from orchestrator.store.runs import RunFolder, Scored

# Subsets of members are scored on so many values at a time.
MOST_VALUES_KEPT = 2**25
# Between this size and all members, an untempered regression is scored from running sums.
MOST_RESCORED = 6


@dataclass
class Source(ABC):
    """A method's predictions. Unless it says otherwise, one has every condition's rows in turn.

    `spans` has each condition's slice. A temperature must be the one that was fitted for that many
    members.
    """

    # The most subsets of one size over which a tempered method's NLL is averaged.
    MOST_SUBSETS: ClassVar[int] = 32

    plan: Plan
    data: Dataset
    folder: RunFolder
    members: list[int]
    targets: Mapping[Condition, Tensor]
    spans: Mapping[Condition, slice]

    @property
    def pooled(self) -> bool:
        return bool(self.plan.experiment.evaluate.pooled_temperature)

    @abstractmethod
    def scored(self, name: str, size: int | None = None) -> Iterator[Scored]:
        """Yield the predictions of the first `size` members, without a temperature."""

    @abstractmethod
    def alone(self, name: str, temperature: float | None) -> Iterator[Predictive]:
        """Yield each member's prediction at that temperature."""

    @abstractmethod
    def average(self, name: str, rows: slice) -> Predictive:
        """Return the members' average for those rows, without a temperature."""

    @abstractmethod
    def ensembles(self, name: str, temperatures: Sequence[float | None]) -> Iterator[Predictive]:
        """Yield the average of the first 1, 2, 3, ... members, each at its temperature."""

    @abstractmethod
    def tempered_subsets(
        self, name: str, subsets: Subsets, temperatures: Sequence[float]
    ) -> Tensor:
        """Return each row's log likelihood under each subset of members, at its own temperature."""

    @abstractmethod
    def on_validation(self, name: str, size: int | None = None) -> list[Predictive]:
        """Return each member's validation prediction, or only their average if `pooled`."""

    def latest(self, name: str) -> Predictive:
        """Return the members' average for the clean rows, as `HeldOut` takes it."""
        return self.average(name, self.spans[CLEAN])

    def of_refit(self, refit: Refit, prediction: Predictive) -> Predictive:
        """Return a refit's prediction, as `HeldOut` takes it."""
        return prediction


class WholePredictions(Source):
    """Averages the members' stored predictions, which it reads one at a time."""

    def scored(self, name: str, size: int | None = None) -> Iterator[Scored]:
        stored_as = method_named(name).stored_as
        return (self.folder.read_scored(stored_as, member) for member in self.members[:size])

    def alone(self, name: str, temperature: float | None) -> Iterator[Predictive]:
        for one in self.scored(name):
            yield one.prediction.tempered(temperature) if temperature else one.prediction

    def average(self, name: str, rows: slice) -> Predictive:
        return mean_of(one.prediction[rows] for one in self.scored(name))

    def ensembles(self, name: str, temperatures: Sequence[float | None]) -> Iterator[Predictive]:
        average = Average()
        growing: Any = None
        for size, scored in enumerate(self.scored(name), 1):
            average.add(member := scored.prediction)
            if growing and size < len(self.members):
                yield growing.add(member, average.result())
            elif not (temperature := temperatures[size - 1]):
                yield (result := average.result())
                if size == MOST_RESCORED < len(self.members) - 1 and not result.discrete:
                    growing = GrowingScores(result, size, torch.cat(list(self.targets.values())))
            elif self.pooled:
                yield average.result().tempered(temperature)
            else:
                yield mean_of((one.prediction for one in self.scored(name, size)), temperature)

    def tempered_subsets(
        self, name: str, subsets: Subsets, temperatures: Sequence[float]
    ) -> Tensor:
        targets = torch.cat(list(self.targets.values()))
        likelihood = self.data.likelihood
        kept_draws = 1 if likelihood.predictive.discrete else self.plan.draws(name)
        values = len(self.members) * likelihood.outputs * kept_draws
        parts = []
        for rows in torch.arange(len(targets)).split(max(MOST_VALUES_KEPT // values, 1)):
            members = [one.prediction[rows] for one in self.scored(name)]
            parts.append(
                tempered_log_probs(members, targets[rows], subsets, temperatures, self.pooled)
            )
        return torch.cat(parts, dim=1).clamp_min(LEAST_LOG)

    def on_validation(self, name: str, size: int | None = None) -> list[Predictive]:
        span = self.spans[VALIDATION]
        rows = torch.arange(span.start, span.stop)  # A slice would keep the other rows in memory.
        return to_temper((one.prediction[rows] for one in self.scored(name, size)), self.pooled)

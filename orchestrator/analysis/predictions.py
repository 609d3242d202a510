"""A run's stored predictions, read one member at a time, and the targets that go with them."""

from collections.abc import Iterator
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from members.evaluation.calibration.cross_fitting import RowScores, cross_fitted_temperature
from members.evaluation.calibration.temperature import fit_temperature
from members.likelihoods.averaging import Average, Predictive, mean_of, to_temper
from members.likelihoods.scores import PLAIN, Sample
from orchestrator.conditions import CLEAN, OOD, VALIDATION, Condition
from orchestrator.data import Dataset
from orchestrator.methods import method_named
from orchestrator.planning.plan import Plan
from orchestrator.store.runs import RunFolder, Scored


class StoredPredictions:
    """A prediction holds the rows of all conditions, end to end; `spans` has each one's slice.

    `samples` has the weights and groups of each condition's rows. They are not weight draws.
    """

    def __init__(self, plan: Plan, data: Dataset, folder: RunFolder, members: list[int]) -> None:
        self.plan, self.data, self.folder, self.members = plan, data, folder, members
        self.likelihood = data.likelihood
        batch_size = plan.experiment.evaluate.batch_size
        targets_of = cache(lambda split: data.targets(split, batch_size))
        self.targets = {one: targets_of(one.split("test")) for one in plan.conditions}
        ends = accumulate(map(len, self.targets.values()))
        self.spans = {
            one: slice(end - len(self.targets[one]), end)
            for one, end in zip(self.targets, ends, strict=True)
        }
        self.item_sizes = cache(lambda split: data.item_sizes(split, batch_size))
        self.samples = {one: data.sample(one.split("test")) for one in plan.conditions}
        self.pooled = plan.experiment.evaluate.pooled_temperature
        self._cross_fitted: dict[str, RowScores] = {}
        self._temperatures: dict[tuple[str, int], float] = {}

    @property
    def tested(self) -> list[Condition]:
        """The labelled test conditions: all but the validation and out-of-distribution rows."""
        return [one for one in self.targets if one not in (VALIDATION, OOD)]

    @property
    def held_out(self) -> Condition:
        """The condition that health checks use: the validation rows, if there are any."""
        return VALIDATION if VALIDATION in self.targets else CLEAN

    def scored(self, name: str, size: int | None = None) -> Iterator[Scored]:
        """Read the predictions of the first `size` members, without a temperature."""
        return (self.of_member(name, member) for member in self.members[:size])

    def of_member(self, name: str, member: int) -> Scored:
        return self.folder.read_scored(method_named(name).stored_as, member)

    def on_validation(self, name: str, size: int | None = None) -> list[Predictive]:
        """Return each member's validation prediction, or only their average if `pooled`."""
        span = self.spans[VALIDATION]
        rows = torch.arange(span.start, span.stop)  # A slice would keep the other rows in memory.
        return to_temper((one.prediction[rows] for one in self.scored(name, size)), self.pooled)

    def temperature(self, name: str, size: int) -> float | None:
        """Return the temperature fitted for the first `size` members, if the method has one."""
        if method_named(name).tempers and (name, size) not in self._temperatures:
            held = self.targets[VALIDATION], self.samples[VALIDATION]
            self._temperatures[name, size] = fit_temperature(self.on_validation(name, size), *held)
        return self._temperatures.get((name, size))

    def cross_fitted(self, name: str) -> RowScores | None:
        """Apply the function `cross_fitted` to the whole ensemble, if there are validation rows."""
        if VALIDATION not in self.targets:
            return None
        if name not in self._cross_fitted:
            members, sizes = self.on_validation(name), self.item_sizes("validation")
            y, sample = self.targets[VALIDATION], self.samples[VALIDATION]
            self._cross_fitted[name] = cross_fitted(name, members, y, sizes, self.folder, sample)
        return self._cross_fitted[name]

    def ensembles(self, name: str) -> Iterator[Predictive]:
        """Yield the average prediction of the first 1, 2, 3, ... members."""
        average = Average()
        for size, scored in enumerate(self.scored(name), 1):
            average.add(scored.prediction)
            if not (temperature := self.temperature(name, size)):
                yield average.result()
            elif self.pooled:
                yield average.result().tempered(temperature)
            else:
                yield mean_of((one.prediction for one in self.scored(name, size)), temperature)


def cross_fitted(
    name: str,
    members: list[Predictive],
    targets: Tensor,
    item_sizes: Tensor,
    folder: RunFolder,
    sample: Sample = PLAIN,
) -> RowScores:
    """Score each validation row as if only other rows had chosen the temperature and settings.

    The correction for the settings was stored when they were chosen, and is added here.
    """
    if method_named(name).tempers:
        scores = cross_fitted_temperature(members, targets, item_sizes, sample)
    else:
        scores = RowScores.of(mean_of(members), targets)
    return scores.plus(folder.optimism(name, len(targets)))

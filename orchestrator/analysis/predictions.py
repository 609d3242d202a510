"""A run's stored predictions, read one member at a time, and the targets that go with them."""

from collections.abc import Iterator
from functools import cache
from itertools import accumulate

import torch

from members.evaluation.calibration.temperature import fit_temperature
from members.likelihoods.averaging import Average, Predictive, mean_of, to_temper
from orchestrator.analysis.calibrating import HeldOut
from orchestrator.conditions import CLEAN, OOD, VALIDATION, Condition
from orchestrator.data import Dataset
from orchestrator.methods import METHODS, method_named
from orchestrator.planning.plan import Plan
from orchestrator.planning.refits import refits_of, split_column, stored_refits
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
        self._refits = refits_of(plan, data)
        self._held_out: dict[str, HeldOut] = {}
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
        if method_named(name).tempers and size == len(self.members):
            return self.calibrating(name).temperature
        if method_named(name).tempers and (name, size) not in self._temperatures:
            held = self.targets[VALIDATION], self.samples[VALIDATION]
            self._temperatures[name, size] = fit_temperature(self.on_validation(name, size), *held)
        return self._temperatures.get((name, size))

    def calibrating(self, name: str) -> HeldOut:
        """Return the whole ensemble's predictions for the rows that calibrate it."""
        if name not in self._held_out:
            method, plan, folder = method_named(name), self.plan, self.folder
            refits = self._refits if name in METHODS else []
            validated = self.on_validation(name) if VALIDATION in self.targets else []
            self._held_out[name] = HeldOut(
                plan.experiment.evaluate,
                self.data,
                validated if method.tempers or not validated else [mean_of(validated)],
                stored_refits(plan, folder, refits, method.stored_as, self.members),
                folder.optimism(name, len(self.targets.get(VALIDATION, ()))),
                bool(method.tempers),
                self._latest(name),
            )
        return self._held_out[name]

    def _latest(self, name: str) -> tuple[int, Predictive] | None:
        if (column := split_column(self.data, self.plan.experiment.data.time)) is None:
            return None
        return column, mean_of(one.prediction[self.spans[CLEAN]] for one in self.scored(name))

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

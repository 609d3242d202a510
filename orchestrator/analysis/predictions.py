"""A run's stored predictions, read one member at a time, and the targets that go with them."""

from collections.abc import Iterator
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from members.evaluation.calibration.temperature import fit_temperature
from members.evaluation.metrics import LabelledRows
from members.evaluation.resampling import Subsets, nll_of_draws
from members.likelihoods.averaging import Average, Predictive, mean_of, to_temper
from orchestrator.analysis.calibrating import HeldOut
from orchestrator.analysis.costs import Costs
from orchestrator.conditions import CLEAN, OOD, VALIDATION, Condition
from orchestrator.data import Dataset
from orchestrator.methods import METHODS, default_method, method_named
from orchestrator.planning.plan import Plan
from orchestrator.planning.refits import refits_of, split_column, stored_refits
from orchestrator.store.runs import RunFolder, Scored


class StoredPredictions:
    """A prediction holds the rows of all conditions, end to end; `spans` has each one's slice.

    `samples` has the weights and groups of each condition's rows. They are not weight draws.
    """

    def __init__(self, plan: Plan, data: Dataset, folder: RunFolder, members: list[int]) -> None:
        self.plan, self.data, self.folder, self.members = plan, data, folder, members
        self.experiment, self.likelihood = plan.experiment, data.likelihood
        self.methods, self.costs = self.experiment.ensemble.methods, Costs(plan, data)
        self.default_method = default_method(self.methods)
        batch_size = self.experiment.evaluate.batch_size
        targets_of = cache(lambda split: data.targets(split, batch_size))
        self.targets = {one: targets_of(one.split("test")) for one in plan.conditions}
        ends = accumulate(map(len, self.targets.values()))
        self.spans = {
            one: slice(end - len(self.targets[one]), end)
            for one, end in zip(self.targets, ends, strict=True)
        }
        self.item_sizes = cache(lambda split: data.item_sizes(split, batch_size))
        self.samples = {one: data.sample(one.split("test")) for one in plan.conditions}
        # The labelled test conditions, and the number of validation targets.
        self.tested = [one for one in self.targets if one not in (VALIDATION, OOD)]
        self.validated = len(self.targets.get(VALIDATION, ()))
        self.pooled = self.experiment.evaluate.pooled_temperature
        self._refits = refits_of(plan, data)
        self._held_out: dict[str, HeldOut] = {}
        self._temperatures: dict[tuple[str, int], float] = {}

    def rows_of(self, whole: Predictive, condition: Condition) -> LabelledRows:
        """Take one condition's rows out of a prediction."""
        part = whole[self.spans[condition]]
        return LabelledRows(part, self.targets[condition], self.samples[condition])

    def scored(self, name: str, size: int | None = None) -> Iterator[Scored]:
        """Read the predictions of the first `size` members, without a temperature."""
        return (self.of_member(name, member) for member in self.members[:size])

    def of_member(self, name: str, member: int) -> Scored:
        return self.folder.read_scored(method_named(name).stored_as, member)

    def average(self, name: str, condition: Condition) -> LabelledRows:
        """Return the members' average for one condition, without a temperature."""
        part = mean_of(one.prediction[self.spans[condition]] for one in self.scored(name))
        return LabelledRows(part, self.targets[condition], self.samples[condition])

    def nll_of_draws(self, name: str, condition: Condition, draws: Subsets) -> Tensor:
        """Return the ensemble's NLL for each subset of draws, which all members use."""
        members = ((one.each[self.spans[condition]], one.shares) for one in self.scored(name))
        return nll_of_draws(members, draws, self.samples[condition])

    def on_validation(self, name: str, size: int | None = None) -> list[Predictive]:
        """Return each member's validation prediction, or only their average if `pooled`."""
        span = self.spans[VALIDATION]
        rows = torch.arange(span.start, span.stop)  # A slice would keep the other rows in memory.
        return to_temper((one.prediction[rows] for one in self.scored(name, size)), self.pooled)

    def validation_losses(self) -> dict[str, Tensor]:
        """Return each method's cross-fitted NLL for each validation target, if there are any."""
        methods = self.methods if self.validated else ()
        return {name: self.calibrating(name).scores.nll[: self.validated] for name in methods}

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
            method, refits = method_named(name), self._refits if name in METHODS else []
            validated = self.on_validation(name) if VALIDATION in self.targets else []
            column = split_column(self.data, self.experiment.data.time)
            self._held_out[name] = HeldOut(
                self.experiment.evaluate,
                self.data,
                validated if method.tempers or not validated else [mean_of(validated)],
                stored_refits(self.plan, self.folder, refits, method.stored_as, self.members),
                self.folder.optimism(name, self.validated),
                bool(method.tempers),
                None if column is None else (column, self.average(name, CLEAN).prediction),
                self.folder.calibration.cross_fits,
            )
        return self._held_out[name]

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

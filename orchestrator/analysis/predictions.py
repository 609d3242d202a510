"""A run's stored predictions, the targets that go with them, and each method's calibration."""

from collections.abc import Iterator
from functools import cache
from itertools import accumulate

from torch import Tensor

from members.evaluation.calibration.temperature import fit_temperature
from members.evaluation.metrics import LabelledRows
from members.evaluation.resampling import Subsets, nll_of_draws
from members.likelihoods.averaging import Predictive, mean_of
from orchestrator.analysis.calibrating import HeldOut
from orchestrator.analysis.costs import Costs
from orchestrator.analysis.sources import Source, WholePredictions
from orchestrator.analysis.summarised import SummarisedPredictions
from orchestrator.conditions import OOD, VALIDATION, Condition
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
        kind = SummarisedPredictions if plan.summarises else WholePredictions
        self.source: Source = kind(plan, data, folder, members, self.targets, self.spans)
        self._refits = refits_of(plan, data)
        self._held_out: dict[str, HeldOut] = {}
        self._temperatures: dict[tuple[str, int], float] = {}

    def parts_of(self, whole: Predictive) -> dict[Condition, LabelledRows]:
        """Divide a prediction's rows by their condition."""
        return {
            one: LabelledRows(whole[span], self.targets[one], self.samples[one])
            for one, span in self.spans.items()
        }

    def scored(self, name: str) -> Iterator[Scored]:
        """Read each member's prediction, without a temperature."""
        return self.source.scored(name)

    def average(self, name: str, condition: Condition) -> LabelledRows:
        """Return the members' average for one condition, without a temperature."""
        part = self.source.average(name, self.spans[condition])
        return LabelledRows(part, self.targets[condition], self.samples[condition])

    def nll_of_draws(self, name: str, condition: Condition, draws: Subsets) -> Tensor:
        """Return the ensemble's NLL for each subset of draws, which all members use."""
        members = ((one.each[self.spans[condition]], one.shares) for one in self.scored(name))
        return nll_of_draws(members, draws, self.samples[condition])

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
            validated = self.source.on_validation(name, size)
            self._temperatures[name, size] = fit_temperature(validated, *held)
        return self._temperatures.get((name, size))

    def temperatures(self, name: str) -> list[float | None]:
        """Return the temperature for the first 1, 2, 3, ... members."""
        return [self.temperature(name, size + 1) for size in range(len(self.members))]

    def calibrating(self, name: str) -> HeldOut:
        """Return the whole ensemble's predictions for the rows that calibrate it."""
        if name not in self._held_out:
            method, refits = method_named(name), self._refits if name in METHODS else []
            validated = self.source.on_validation(name) if VALIDATION in self.targets else []
            column = split_column(self.data, self.experiment.data.time)
            stored = stored_refits(self.plan, self.folder, refits, method.stored_as, self.members)
            self._held_out[name] = HeldOut(
                self.experiment.evaluate,
                self.data,
                validated if method.tempers or not validated else [mean_of(validated)],
                {refit: one and self.source.of_refit(refit, one) for refit, one in stored.items()},
                self.folder.optimism(name, self.validated),
                bool(method.tempers),
                None if column is None else (column, self.source.latest(name)),
                self.folder.calibration.cross_fits,
            )
        return self._held_out[name]

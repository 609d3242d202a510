"""A run's stored predictions, read one member at a time, and the targets that go with them."""

from collections.abc import Iterator
from functools import cache
from itertools import accumulate

import torch

from members.evaluation.calibration.temperature import fit_temperature
from members.likelihoods.averaging import Average, Predictive, mean_of
from orchestrator.conditions import CLEAN, OOD, VALIDATION, Condition
from orchestrator.data import Dataset
from orchestrator.methods import method_named
from orchestrator.planning.plan import Plan
from orchestrator.store.runs import RunFolder, Scored


class StoredPredictions:
    """Reads members' predictions. `spans` gives the rows that belong to each condition."""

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
        stored = method_named(name).stored_as
        return (self.folder.read_scored(stored, member) for member in self.members[:size])

    def on_validation(self, name: str) -> list[Predictive]:
        """Return each member's validation rows, copied so that the other rows can be freed."""
        span = self.spans[VALIDATION]
        rows = torch.arange(span.start, span.stop)
        return [one.prediction[rows] for one in self.scored(name)]

    def temperature(self, name: str, size: int) -> float | None:
        """Return the temperature fitted for the first `size` members, if the method has one."""
        if method_named(name).tempers and (name, size) not in self._temperatures:
            rows = self.spans[VALIDATION]
            # A slice alone would keep every other row in memory too.
            held = [one.prediction[rows].tempered(1) for one in self.scored(name, size)]
            self._temperatures[name, size] = fit_temperature(held, self.targets[VALIDATION])
        return self._temperatures.get((name, size))

    def ensembles(self, name: str) -> Iterator[Predictive]:
        """Yield the average prediction of the first 1, 2, 3, ... members."""
        average = Average()
        for size, scored in enumerate(self.scored(name), 1):
            if temperature := self.temperature(name, size):
                yield mean_of((one.prediction for one in self.scored(name, size)), temperature)
            else:
                average.add(scored.prediction)
                yield average.result()

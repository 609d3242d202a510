"""What one trial trains and scores, and how much of that its record already has."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any, TypeVar

from orchestrator.conditions import Condition, conditions
from orchestrator.methods import SWAG
from orchestrator.planning.plan import Plan
from orchestrator.search.candidates import Candidate, key_of
from orchestrator.search.variant import Variant
from orchestrator.settings.tuning import Tune
from orchestrator.store.searches import INNER, SearchFolder, TrialRecord
from orchestrator.store.storage import Storage

Metrics = dict[str, Any]
S = TypeVar("S", bound=Storage)


def column(metric: str, condition: Condition) -> str:
    return metric if condition == Condition() else "{}_{}_{}".format(metric, *condition)


@dataclass(frozen=True)
class TrialSpec:
    """One phase at one set of its `settings`, and the `methods` that are scored from it.

    Its files are named `stored_as`. If settings of pretraining are searched, each combination has
    a subfolder, `inner`, and the trial waits for `after`, the trial that pretrains there.
    """

    phase: str
    stored_as: str
    inner: str
    label: str
    settings: Candidate
    variant: Variant
    methods: list[str]
    after: "TrialSpec | None"

    @property
    def name(self) -> str:
        return f"{self.inner}-{self.stored_as}" if self.inner else self.stored_as

    @property
    def plan(self) -> Plan:
        """The variant's plan, with this phase alone, under the name of its files."""
        return self.variant.plan.training({self.stored_as: self.variant.plan})

    @property
    def title(self) -> str:
        return f"the trial of {self.label}"

    @property
    def lr(self) -> float | None:
        return self.variant.plan.experiment.swag.lr if self.phase == SWAG else None

    @property
    def tune(self) -> Tune:
        return self.variant.plan.experiment.tune

    @property
    def conditions(self) -> list[Condition]:
        return conditions(self.tune.shifts, self.tune.severities)

    @property
    def rungs(self) -> list[int]:
        """The SWAG epochs after which ASHA may stop the trial: near one third and two thirds."""
        if self.phase != SWAG or not self.tune.early_stop:
            return []
        swag, batches = self.variant.plan.experiment.swag, self.variant.plan.size.batches
        first = math.ceil(max(swag.epochs / 3, 2 * (swag.snapshot_every or batches) / batches))
        return [epoch for epoch in (first, 2 * first) if epoch < swag.epochs]

    def storage_in(self, search: S) -> S:
        """Return the storage of the folder that holds the trial's phase."""
        return search.within(f"{INNER}/{self.inner}") if self.inner else search

    def objective(self, scores: Metrics, metric: str | None = None) -> float:
        """The metric's mean over clean data and the shifts."""
        return fmean(scores[column(metric or self.tune.metric, one)] for one in self.conditions)

    def to_minimise(self, scores: Metrics) -> float:
        """The objective, negated if higher is better."""
        return (-1 if self.tune.metric == "accuracy" else 1) * self.objective(scores)

    def affordable(self, one: Candidate) -> bool:
        return (self.variant.cost(one) or 1) <= (self.tune.max_cost or math.inf)

    def record_in(self, folder: SearchFolder) -> TrialRecord:
        """Return the stored record, or else a new one."""
        return folder.read_trial(self.name) or TrialRecord(
            self.lr, name=self.name, label=self.label
        )

    def scores(self, record: TrialRecord, method: str) -> list[tuple[Candidate, Metrics | None]]:
        """Return each slice's metrics: None if it is not scored, and empty if it diverged."""
        if method in record.lacking and not self.variant.plan.methods_given:
            return []
        rows = (row for row in record.scores if row["method"] == method)
        known = {key_of(row["slice"]): row["metrics"] for row in rows}
        return [(one, known.get(key_of(one))) for one in self.variant.slices(method)]

    def without_fold(self, record: TrialRecord, method: str) -> dict[str, list[Metrics]]:
        """Return each slice's metrics on all but each fold, by its key, where there are any."""
        rows = (row for row in record.scores if row["method"] == method)
        return {key_of(row["slice"]): row.get("without_fold", []) for row in rows}

    def is_due(self, record: TrialRecord) -> bool:
        """Whether the trial has work left. The space may have changed since it ran."""
        if record.status == "finished":
            rows = (row for method in self.methods for row in self.scores(record, method))
            return any(metrics is None for _, metrics in rows)
        return record.status == "unfinished" or (record.status == "stopped" and not self.rungs)

    def loss(self, record: TrialRecord, method: str) -> float:
        """Return the loss for Optuna to minimise: that of the best slice within `tune.max_cost`."""
        eligible = (m for one, m in self.scores(record, method) if m and self.affordable(one))
        return min(map(self.to_minimise, eligible), default=math.inf)

"""An evaluated run's stored numbers, arranged for its verdict, its page and the terminal."""

import math
from collections.abc import Collection
from functools import cached_property
from typing import Any, NamedTuple

from orchestrator.conditions import ALL_SHIFTS, Condition
from orchestrator.methods import METHODS, default_method
from orchestrator.report.tables import COSTS, Cells, at_full_size, cell_of, members_text
from orchestrator.store.runs import EQUIVALENT, Analysis, RunFolder

# The key of a single network among the summaries, and how many methods are shown beside it.
SINGLE, MOST_SHOWN = "single", 5


class Summary(NamedTuple):
    """Scores on clean test rows, and the share of confident mistakes on each test set."""

    label: str
    scores: dict[str, float]
    mistakes: dict[Condition, float]
    equivalent: str = ""

    @property
    def cost(self) -> tuple[float, float]:
        """Forward passes, then epochs, which count as 0 where they are not known."""
        epochs, passes = (self.scores.get(unit, 0) for unit in COSTS)
        return passes, epochs


class Ranked(NamedTuple):
    """A method in a ranking. `gap` is its NLL above the best, and `interval` the gap's interval."""

    method: str
    label: str
    gap: float
    interval: tuple[float, float] | None

    @property
    def is_worse(self) -> bool:
        """Whether it is significantly worse than the best."""
        return bool(self.interval and self.interval[0] > 0)


class RunResults:
    """`table` is `results.csv`, and `experiment` has the settings that gave it."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.data = folder, folder.record["data"]
        self.table, self.experiment = folder.read_results()
        self.members = int(self.table["members"].max())
        self.is_regression = folder.task == "regression"

    @cached_property
    def analysis(self) -> Analysis:
        return self.folder.read_analysis()

    @property
    def one_would_do(self) -> bool:
        """Whether one member of the chosen method is enough. `SINGLE` is then that member."""
        return bool((alone := self.analysis["one_member"]) and alone["would_do"])

    @cached_property
    def summaries(self) -> dict[str, Summary]:
        """That of `SINGLE`, and then each method's. It is empty if the analysis lacks them."""
        single, choice = self.analysis["single"], self.analysis["choice"]
        if not single:
            return {}
        label = f"One member of {METHODS[single['method']].label}"
        label = "Single network" if single["method"] == "deep_ensemble" else label
        known = {name: value for name, value in single["scores"].items() if value is not None}
        found = {SINGLE: Summary(label, known, _shares(single["mistakes"]))}
        clean = at_full_size(self.table).query("shift == 'none'")
        for method, mistakes in self.analysis["mistakes"].items():
            rows = clean[clean["method"] == method].set_index("metric")
            scores, matched = dict(zip(rows.index, rows["value"], strict=True)), ""
            if choice:  # Unlike the one in results.csv, this is cross-fitted.
                scores["validation_nll"] = choice["validation"][method]["nll"]
            if EQUIVALENT in scores:
                matched = members_text(scores[EQUIVALENT], rows["low"][EQUIVALENT])
            found[method] = Summary(METHODS[method].label, scores, _shares(mistakes), matched)
        return found

    @cached_property
    def shown(self) -> dict[str, Summary]:
        """The summaries of `SINGLE`, the chosen and the usual methods, and the best others."""
        found, methods = self.summaries, list(self.analysis["mistakes"])
        chosen = (self.analysis["choice"] or {}).get("method")
        first = [chosen, "deep_ensemble", default_method(self.experiment.ensemble.methods)]
        methods.sort(
            key=lambda m: (m not in first, found[m].scores.get("validation_nll", math.inf))
        )
        return {key: one for key, one in found.items() if key not in methods[MOST_SHOWN:]}

    def ranking(self, condition: Condition, methods: Collection[str] = METHODS) -> list[Ranked]:
        """Rank those of the methods that the run has by their whole ensemble's NLL, best first."""
        rows = at_full_size(self.table).query("metric == 'nll'")
        is_in = (
            rows["severity"] > 0 if condition == ALL_SHIFTS else rows["shift"] == condition.shift
        )
        rows = rows[is_in & rows["method"].isin(list(methods))]
        nll = rows.groupby("method", sort=False)["value"].mean().sort_values(kind="stable")
        return [
            Ranked(one, METHODS[one].label, gap, self.gap_interval(condition, one, nll.index[0]))
            for one, gap in zip(nll.index, nll - nll.min(), strict=True)
        ]

    def gap_interval(self, on: Condition, method: str, other: str) -> tuple[float, float] | None:
        """Return the 95% interval of one method's NLL minus another's, if there is one."""
        for one in self.analysis["differences"]:
            known = one["low"] is not None and one["high"] is not None
            if known and (one["shift"], one["metric"]) == (on.shift, "nll"):
                if (one["method"], one["other"]) == (method, other):
                    return one["low"], one["high"]
                if (one["other"], one["method"]) == (method, other):
                    return -one["high"], -one["low"]
        return None

    @property
    def part_name(self) -> str:
        """What the scores are broken down by."""
        return {"multilabel": "label", "regression": "target"}.get(self.folder.task, "class")

    @property
    def opens_breakdown(self) -> bool:
        """Whether to show it unasked: for several targets, and if a table's sets go by class."""
        by_class = self.experiment.evaluate.class_conditional
        is_default = by_class is None and self.data["kind"] == "table" and self.data["classes"]
        return bool("targets" in self.data or by_class or is_default)

    @cached_property
    def breakdown(self) -> list[tuple[Any, ...]]:
        """The rows of `breakdown.csv`: each method's scores for each class, label or target."""
        return [
            (method, name, metric, *score)
            for method, details in self.analysis["methods"].items()
            for name, scores in details["breakdown"].items()
            for metric, score in scores.items()
        ]

    def breakdown_tables(self) -> dict[str, Cells]:
        """Format `breakdown` as a table for each method."""
        tables: dict[str, Cells] = {}
        for method, name, metric, *score in self.breakdown:
            tables.setdefault(method, {}).setdefault(name, {})[metric] = cell_of(metric, *score)
        return tables


def _shares(mistakes: list[dict[str, Any]]) -> dict[Condition, float]:
    return {Condition(one["shift"], one["severity"]): one["share"] for one in mistakes}

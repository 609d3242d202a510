"""Several runs side by side: repeats as means with standard errors, and paired differences."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import combinations, product
from typing import Any, NamedTuple

import pandas as pd

from members.errors import InputError
from members.evaluation.metrics import SCORES
from members.evaluation.resampling import (
    LEAST_ITEMS,
    percentile_interval,
    resampled_means,
    t_quantile,
)
from members.usercode import fingerprint
from orchestrator import locations
from orchestrator.locations import Address, Location
from orchestrator.methods import METHODS
from orchestrator.report.page import filled
from orchestrator.report.results import RunResults
from orchestrator.report.tables import COSTS, HEADINGS, at_full_size, gap_text, with_error
from orchestrator.settings.experiment import CHANGES, settings_of
from orchestrator.stages import OPTIONAL_STAGES, Stage
from orchestrator.store.runs import RunFolder

KEYS = ["settings", "method", "shift", "severity", "metric"]
# Settings that tell repeats apart, or that change no score which two runs both have.
NOT_COMPARED = {"seed"} | settings_of(
    Stage.NONE, Stage.PREDICTIONS, Stage.REPORT, Stage.TRIALS, Stage.SEARCH
)
# The settings of [data] that decide which rows are tested on.
CHOOSE_ROWS = {
    *("source", "target", "task", "test_source", "test_rows", "split_column"),
    *("folds", "test_fraction", "test_examples", "group", "time", "weight"),
}


class ComparedRun(RunResults):
    """One run of a comparison. `group` lists the settings that set it apart."""

    group = ""

    @property
    def path(self) -> str:
        return str(self.folder.path)

    @property
    def repeat(self) -> tuple[int, int]:
        """Its seed and its fold."""
        return self.experiment.seed, self.experiment.data.fold or 0

    @property
    def stages(self) -> set[Stage]:
        """The stages of the phases that it trained."""
        return {s for name in self.experiment.ensemble.methods for s in METHODS[name].phase.stages}

    @property
    def problem(self) -> tuple[Any, ...]:
        data = self.experiment.data
        return str(data.target), data.weight, *self.data["classes"]

    @property
    def digests(self) -> dict[str, str]:
        return self.data["digests"]

    def settings(self, unused: Iterable[str]) -> dict[str, Any]:
        flat, skipped = self.experiment.flat(), {*NOT_COMPARED, *unused}
        flat |= {"ensemble.members": self.members, "data.fold": None}
        # Off and absent differ only in a table's conformal sets, so such runs count as repeats.
        flat["evaluate.class_conditional"] = flat["evaluate.class_conditional"] or None
        flat["code"] = fingerprint(code) if (code := self.folder.read_code()) else None
        return {key: value for key, value in flat.items() if key not in skipped}

    def shares_rows_with(self, other: "ComparedRun") -> bool:
        """Return whether both tested the same rows, even if they preprocessed them differently."""
        one, two = (run.experiment.data.model_dump(include=CHOOSE_ROWS) for run in (self, other))
        targets = self.analysis["targets"]  # A digest of them.
        return self.repeat == other.repeat and (
            self.digests["test"] == other.digests["test"]
            or bool(one == two and targets and targets == other.analysis["targets"])
        )


class Gap(NamedTuple):
    """NLL above the best. `over` names the sample behind the interval, such as "3 repeats"."""

    value: float
    low: float = math.nan
    high: float = math.nan
    over: str = ""


class Comparison:
    """Groups runs by the settings in which they differ, and ranks each group's methods.

    `run-best` passes `chosen`: the text of each run's searched settings, by its path. Those runs
    have one method each, and form one group.
    """

    def __init__(self, addresses: Iterable[Address], chosen: Mapping[str, str] | None = None):
        if isinstance(addresses, str | os.PathLike):
            addresses = [addresses]
        paths = dict.fromkeys(path for address in addresses for path in _runs_at(address))
        runs = [ComparedRun(RunFolder(path)) for path in paths]
        if len(runs) < 2:
            raise InputError(f"a comparison needs two or more runs; got {len(runs)}")
        self.task = runs[0].folder.task
        if odd := next((run for run in runs if run.folder.task != self.task), None):
            raise InputError(f"{runs[0].path} is {self.task}, and {odd.path} is {odd.folder.task}")
        self.runs = runs
        if not chosen:
            _name_groups(runs)
        self.chosen = [
            f"{METHODS[run.experiment.ensemble.methods[0]].label} ran at {settings}."
            for run in runs
            if chosen and (settings := chosen[run.path])
        ]
        for one, other in combinations([] if chosen else self.runs, 2):
            alike = one.group == other.group and one.repeat == other.repeat
            if alike and one.digests != other.digests:
                raise InputError(
                    f"{one.path} and {other.path} have the same settings and seed, but their data "
                    "differs: it was changed between them"
                )
        self.ranked = len({run.problem for run in runs}) == 1 or not any(r.group for r in self.runs)
        rows = pd.concat(
            at_full_size(run.table).assign(settings=run.group, run=at, repeat=str(run.repeat))
            for at, run in enumerate(self.runs)
        )
        # A run that is a copy of another is no repeat of it.
        self._rows = rows.drop_duplicates([*KEYS, "repeat"])
        grouped = self._rows.groupby(KEYS, sort=False)["value"]
        self.table = grouped.agg(runs="count", mean="mean", standard_error="sem").reset_index()
        self._clean = self.table.query("shift == 'none'").set_index(KEYS[:2])
        self.order: list[Any] = [*self._clean.query("metric == 'nll'").sort_values("mean").index]

    @cached_property
    def gaps(self) -> list[Gap]:
        return [Gap(0), *(self._gap(entry, self.order[0]) for entry in self.order[1:])]

    @property
    def verdict(self) -> list[str]:
        names = [_name(*entry) for entry in self.order]
        if len(names) == 1:
            return [f"{names[0]} is the only method here."]
        if not self.ranked:
            return ["These runs predict different targets or classes, so they cannot be ranked."]
        gap, (best, runner) = self.gaps[1], names[:2]
        lead = f"{best} has the lowest clean NLL, by {gap_text(gap.value)} before {runner}."
        if gap.value < 0:
            lead = (
                f"{best} has the lowest mean clean NLL, but on the repeats that both have, "
                f"{runner} is lower by {gap_text(-gap.value)}."
            )
            gap = Gap(-gap.value, -gap.high, -gap.low, gap.over)
        if not gap.over:
            note = f"They cannot be paired on {LEAST_ITEMS} or more test items, so this is no test."
            return [lead, note]
        side = "beyond" if gap.low > 0 else "within"
        ends = f"{gap_text(gap.low)} to {gap_text(gap.high)}"
        return [lead, f"That is {side} noise: the paired 95% interval over {gap.over} is {ends}."]

    @property
    def cautions(self) -> list[str]:
        """The findings of the runs' health checks, which a mean over runs would hide."""
        unlearned = Counter(
            (run.group, method) for run in self.runs for method in run.analysis["unlearned"]
        )
        lines = []
        for (group, method), count in unlearned.items():
            name = _name(group, method)
            lines.append(f"{name} learned nothing in {count} run(s), whatever its rank here.")
        checks = Counter(
            check
            for run in self.runs
            for check in dict.fromkeys(one["check"] for one in run.analysis["health"])
        )
        if checks:
            fired = ", ".join(f"{check} in {count}" for check, count in checks.items())
            lines.append(
                f"Health checks that fired among these {len(self.runs)} runs: {fired}. "
                "Each run's report has the findings."
            )
        return lines

    def rows(self) -> dict[str, list[dict[str, str]]]:
        """Return each group's table rows, best first, as text by column heading."""
        rows: dict[str, list[dict[str, str]]] = {}
        for entry, gap in zip(self.order, self.gaps, strict=True):
            scores = self._clean[self._clean.index == entry].set_index("metric")
            row = {"Method": METHODS[entry[1]].label, "Runs": str(scores["runs"]["nll"])}
            interval = f" ({gap_text(gap.low)} to {gap_text(gap.high)})" if gap.over else ""
            shown = rows and self.ranked
            row["NLL above the best"] = gap_text(gap.value) + interval if shown else ""
            for metric in (*SCORES[self.task], *COSTS):
                mean, error = (scores[n].get(metric, math.nan) for n in ("mean", "standard_error"))
                row[HEADINGS[metric]] = with_error(metric, mean, error)
            rows.setdefault(entry[0], []).append(row)
        return rows

    def write(self, out: Address) -> Location:
        folder = locations.locate(out)
        table = self.table.to_csv(index=False, float_format="%.8g")
        locations.write(folder / "comparison.csv", table.encode(errors="replace"))
        page = folder / "comparison.html"
        locations.write(page, filled("comparison.html", found=self))
        return page

    def _gap(self, entry: tuple[str, str], best: tuple[str, str]) -> Gap:
        nll = self._rows.query("shift == 'none' and metric == 'nll'")
        ours, theirs = (
            nll[(nll[KEYS[:2]] == list(one)).all(axis=1)].set_index("run")["value"]
            for one in (entry, best)
        )
        pairs = [
            (a, b)
            for a, b in product(ours.index, theirs.index)
            if self.runs[a].shares_rows_with(self.runs[b])
        ]
        gaps = pd.Series([ours[a] - theirs[b] for a, b in pairs], dtype=float)
        if len(gaps) > 1:
            mean, half = gaps.mean(), t_quantile(len(gaps)) * gaps.sem()
            return Gap(mean, mean - half, mean + half, f"{len(gaps)} repeats")
        for pair in pairs:
            one, other = (self.runs[at].folder.read_losses() for at in pair)
            if one and other:
                each = (one.nll[entry[1]] - other.nll[best[1]])[:, None]
                means = resampled_means(each, one.sizes, one.sample)
                low, high = percentile_interval(means).flatten().tolist()
                if not math.isnan(low):
                    return Gap(gaps[0], low, high, f"{len(one.sizes):,} test items")
        return Gap(ours.mean() - theirs.mean())


def compare(runs: Iterable[Address], out: Address | None = None) -> pd.DataFrame:
    """The rows of `comparison.csv`. With `out`, that file and a page are written into that folder.

    Each of `runs` is an evaluated run, or a folder of them.
    """
    found = Comparison(runs)
    if out is not None:
        found.write(out)
    return found.table


def _name(group: str, method: str) -> str:
    return f"{METHODS[method].label} ({group})" if group else METHODS[method].label


def _runs_at(address: Address) -> Iterator[Location]:
    folder = RunFolder(address)
    inside = [] if folder.exists() or not folder.path.is_dir() else list(folder.path.iterdir())
    runs = [
        one
        for one in map(RunFolder, sorted(map(str, inside)))
        if one.exists() and one.record["kind"] == one.KIND
    ]
    if not runs and (kind := folder.record["kind"]) != folder.KIND:
        raise InputError(f"{address} holds a {kind}: run its best.toml, and compare that run")
    return (one.path for one in runs or [folder])


def _name_groups(runs: list[ComparedRun]) -> None:
    """Set each run's `group` to its values of the settings in which the runs differ."""
    unused = settings_of(*OPTIONAL_STAGES.difference(*(run.stages for run in runs)))
    settings = [run.settings(unused) for run in runs]
    differing = [key for key in settings[0] if _varies(key, settings)]
    for run, one in zip(runs, settings, strict=True):
        one |= dict.fromkeys(run.folder.record["by_data"], "as the data decides")
    labels: list[list[str]] = [[] for _ in runs]
    for key in differing:
        # A phase's learning rates default to swag.lr, and matter only to runs with that phase.
        stage = CHANGES[key].stage if key in CHANGES else None
        is_optional = stage in OPTIONAL_STAGES
        users = [at for at, run in enumerate(runs) if not is_optional or stage in run.stages]
        if _varies(key, [settings[at] for at in users]):
            shared = _shared_folder([settings[at][key] for at in users])
            for at in users:
                value = "absent" if settings[at][key] is None else str(settings[at][key])
                labels[at].append(f"{key} {value.removeprefix(shared)}")
    for run, label in zip(runs, labels, strict=True):
        run.group = ", ".join(label)


def _varies(key: str, settings: list[dict[str, Any]]) -> bool:
    return len({str(one[key]) for one in settings}) > 1


def _shared_folder(values: list[Any]) -> str:
    paths = all(str(value).startswith("/") for value in values)
    return f"{os.path.commonpath(values)}/" if paths else ""

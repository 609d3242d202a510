"""Several runs side by side: repeats as means with standard errors, and paired differences."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import PurePath
from typing import Any, NamedTuple

import pandas as pd
import torch

from members.errors import InputError
from members.metrics import SCORES
from members.resampling import percentile_interval, resampled_means
from orchestrator import places
from orchestrator.methods import METHODS, PHASES
from orchestrator.places import Address, Place
from orchestrator.report.page import COSTS, filled
from orchestrator.report.tables import HEADINGS, at_full_size, gap_text, number
from orchestrator.settings import Experiment
from orchestrator.store.folder import identity
from orchestrator.store.runs import RunFolder

KEYS = ["settings", "method", "shift", "severity", "metric"]
# Settings that tell repeats apart, or that change no score which two runs both have.
NOT_COMPARED = (
    *("seed", "reuse", "resources.", "tune.", "train.checkpoint_seconds"),
    *("ensemble.methods", "ensemble.min_members", "data.root", "data.stream", "data.decimal"),
    *("evaluate.shifts", "evaluate.severities", "evaluate.branchouts", "evaluate.surface_points"),
    *("evaluate.root", "evaluate.batch_size"),
)
PATHS = (
    "data.source",
    "data.test_source",
    "data.test_rows",
    "evaluate.second_test",
    "evaluate.ood",
)


@dataclass(frozen=True)
class Run:
    """`repeat` is its seed and fold. `group` words the settings that set it apart from others."""

    folder: RunFolder
    results: pd.DataFrame
    experiment: Experiment
    group: str = ""

    @property
    def path(self) -> str:
        return str(self.folder.path)

    @property
    def repeat(self) -> tuple[int, int]:
        return self.experiment.seed, self.experiment.data.fold or 0

    @property
    def sections(self) -> set[str | None]:
        return {PHASES[METHODS[name].tail].section for name in self.experiment.ensemble.methods}

    def settings(self, unused: Iterable[str]) -> dict[str, Any]:
        flat, skipped = identity(self.experiment), (*NOT_COMPARED, *unused)
        flat |= {key: PurePath(flat[key]).name for key in PATHS if flat[key]}
        flat |= dict.fromkeys(self.folder.record.get("by_data", ()), "as the data decides")
        flat |= {"ensemble.members": self.results["members"].max(), "data.fold": None}
        flat["model.checkpoints"] = [PurePath(one).name for one in flat["model.checkpoints"]]
        return {key: value for key, value in flat.items() if not key.startswith(skipped)}


class Gap(NamedTuple):
    """NLL above the best. `over` says what the interval rests on."""

    value: float
    low: float = math.nan
    high: float = math.nan
    over: str = ""


class Comparison:
    def __init__(self, addresses: Iterable[Address]) -> None:
        if isinstance(addresses, str | PathLike):
            addresses = [addresses]
        paths = dict.fromkeys(path for address in addresses for path in _runs_at(address))
        runs = [Run(folder, *folder.read_results()) for folder in map(RunFolder, paths)]
        if len(runs) < 2:
            raise InputError(f"a comparison needs two or more runs; got {len(runs)}")
        self.task = runs[0].folder.task
        for run in (run for run in runs if run.folder.task != self.task):
            raise InputError(f"{runs[0].path} is {self.task}, and {run.path} is {run.folder.task}")
        self.runs = _grouped(runs)
        rows = pd.concat(
            at_full_size(run.results).assign(settings=run.group, run=at, repeat=str(run.repeat))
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
        names = [METHODS[m].label + f" ({group})" * bool(group) for group, m in self.order]
        if len(names) == 1:
            return [f"{names[0]} is the only method here."]
        gap = self.gaps[1]
        lead = f"{names[0]} has the lowest clean NLL, by {gap_text(gap.value)} before {names[1]}."
        if not gap.over:
            return [lead, "They cannot be paired on the same test rows, so this is no test."]
        side = "beyond" if gap.low > 0 else "within"
        ends = f"{gap_text(gap.low)} to {gap_text(gap.high)}"
        return [lead, f"That is {side} noise: the paired 95% interval over {gap.over} is {ends}."]

    def rows(self) -> list[dict[str, str]]:
        """Texts by heading, best first."""
        rows: list[dict[str, str]] = []
        for entry, gap in zip(self.order, self.gaps, strict=True):
            scores = self._clean[self._clean.index == entry].set_index("metric")
            row = {"Settings": entry[0]} if entry[0] else {}
            row |= {"Method": METHODS[entry[1]].label, "Runs": str(scores["runs"]["nll"])}
            interval = f" ({gap_text(gap.low)} to {gap_text(gap.high)})" * bool(gap.over)
            row["NLL above the best"] = gap_text(gap.value) + interval if rows else ""
            for metric in (*SCORES[self.task], *COSTS):
                mean, error = (
                    scores[key].get(metric, math.nan) for key in ("mean", "standard_error")
                )
                known = metric not in COSTS and not math.isnan(error)
                row[HEADINGS[metric]] = number(metric, mean) + f" ± {number(metric, error)}" * known
            rows.append(row)
        return rows

    def write(self, out: Address) -> Place:
        folder = places.locate(out)
        table = self.table.to_csv(index=False, float_format="%.8g")
        places.write(folder / "comparison.csv", table.encode(errors="replace"))
        page = folder / "comparison.html"
        places.write(page, filled("comparison.html", found=self, rows=self.rows()))
        return page

    def _gap(self, entry: tuple[str, str], best: tuple[str, str]) -> Gap:
        from scipy.special import stdtrit

        nll = self._rows.query("shift == 'none' and metric == 'nll'")
        tested = [self.runs[at].folder.record["data"]["digests"]["test"] for at in nll["run"]]
        nll = nll.assign(tested=tested)
        ours, theirs = (nll[(nll[KEYS[:2]] == list(one)).all(axis=1)] for one in (entry, best))
        pairs = ours.merge(theirs, on=["repeat", "tested"])
        gaps = pairs["value_x"] - pairs["value_y"]
        if len(gaps) > 1:
            mean, half = gaps.mean(), stdtrit(len(gaps) - 1, 0.975) * gaps.sem()
            return Gap(mean, mean - half, mean + half, f"{len(gaps)} repeats")
        for first, second in zip(pairs["run_x"], pairs["run_y"], strict=True):
            if (one := self.runs[first].folder.read_losses()) and (
                other := self.runs[second].folder.read_losses()
            ):
                each = torch.stack([one[entry[1]] - other[best[1]]], dim=1)
                ends = percentile_interval(resampled_means(each)).flatten().tolist()
                return Gap(gaps.iloc[0], ends[0], ends[1], f"{len(each):,} test targets")
        return Gap(ours["value"].mean() - theirs["value"].mean())


def compare(runs: Iterable[Address], out: Address | None = None) -> pd.DataFrame:
    """The rows of `comparison.csv`. With `out`, that file and a page are written into that folder.

    Each of `runs` is an evaluated run, or a folder of them.
    """
    found = Comparison(runs)
    if out is not None:
        found.write(out)
    return found.table


def _runs_at(address: Address) -> Iterator[Place]:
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


def _grouped(runs: list[Run]) -> list[Run]:
    used = set().union(*(run.sections for run in runs))
    unused = [f"{tail.section}." for tail in PHASES.values() if tail.section not in used]
    settings = [run.settings(unused) for run in runs]
    differing = [key for key in settings[0] if len({str(one[key]) for one in settings}) > 1]
    for section in used - {None}:
        # These follow swag.lr unless they are given, and matter only to runs that use them.
        users = [one for one, run in zip(settings, runs, strict=True) if section in run.sections]
        same = [key for key in differing if len({str(one[key]) for one in users}) == 1]
        differing = [k for k in differing if k not in same or not k.startswith(f"{section}.")]
    return [
        replace(
            run, group=", ".join(f"{k} {'absent' if one[k] is None else one[k]}" for k in differing)
        )
        for run, one in zip(runs, settings, strict=True)
    ]

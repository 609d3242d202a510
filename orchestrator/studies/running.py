"""One study, from top to bottom: check every cell, finish the runs, and report."""

import secrets
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from members.ambient import default_state, in_turn
from members.errors import DamagedError, InputError, error_context
from members.redaction import redacted, redacted_settings, was_redacted
from members.sent import in_submitted_job
from orchestrator import locations
from orchestrator.coordinator.disk import check_room, free_bytes
from orchestrator.coordinator.engines import scheduler_for
from orchestrator.coordinator.flows import together, until
from orchestrator.locations import Address, Location
from orchestrator.methods import METHODS
from orchestrator.pipeline import Run
from orchestrator.report.study import print_study, write_study_report
from orchestrator.search.tuning import Tuning
from orchestrator.settings import Experiment
from orchestrator.store.folder import COPY_OF, Folder, identity
from orchestrator.store.runs import RunFolder
from orchestrator.store.searches import SearchFolder, digest_of
from orchestrator.store.studies import OUTPUTS, SEARCH, StudyFolder, StudyRecord
from orchestrator.studies.cells import Grid, PlannedRun, has_search
from orchestrator.studies.sharing import SharedWorkers
from orchestrator.studies.winners import earlier, winners_of


class Outcome(NamedTuple):
    """A study's folder, the rows of `study.csv`, and the first error."""

    folder: StudyFolder
    table: pd.DataFrame
    error: Exception | None

    def checked(self) -> pd.DataFrame:
        if self.error:
            raise self.error
        return self.table

    def show(self) -> None:
        """Print the results that there are, and then raise any error."""
        if not self.table.empty:
            print_study(self.folder)
            if not in_submitted_job():  # Its sender names the user's own copy.
                print(f"Wrote {self.folder.report}")
        self.checked()


def study(
    experiment: Experiment | Address, out: Address, *, address: str | None = None
) -> pd.DataFrame:
    """Run every cell of `[study]` into the folder `out`, and return the rows of `study.csv`.

    All runs share one set of workers, and work that `out` already holds is not done again. If a
    run fails, the others are finished and reported, and then its error is raised. The engine is
    chosen as in `run`.
    """
    if not isinstance(experiment, Experiment):
        experiment = Experiment.load(experiment)
    return run_study(experiment, out, address, has_search(experiment)).checked()


def repeat(
    experiment: Experiment, out: Address, seeds: int, folds: int | None, address: str | None
) -> Outcome:
    """Run a study that has no grid and no search."""
    if seeds * (folds or 1) < 2:
        raise InputError("give --seeds or --folds, with 2 or more")
    repeats = experiment.override({"study": {"seeds": seeds, "folds": folds}})
    return run_study(repeats, out, address, searches=False)


@in_turn("workflow")
@default_state()
def run_study(experiment: Experiment, out: Address, address: str | None, searches: bool) -> Outcome:
    grid, folder = Grid(experiment.anchored(Path.cwd()), searches), StudyFolder(out)
    _check_folder(folder, searches)
    with scheduler_for(experiment.resources, address, out) as scheduler:
        this = _Study(grid, folder, SharedWorkers(scheduler))
        this.rehearse()
        with folder.locked():
            this.finish()
            if scheduler.engine:
                scheduler.engine.stop_workers()
            table = write_study_report(folder)
    return Outcome(folder, table, this.shared.error())


class _Study:
    def __init__(self, grid: Grid, folder: StudyFolder, shared: SharedWorkers) -> None:
        self.grid, self.folder, self.shared = grid, folder, shared
        self._earlier_leaders = folder.record.leaders if folder.exists() else {}
        self._earlier = {run.name: run for run in folder.record.runs} if folder.exists() else {}
        self._entries = {run.name: run.described() for run in grid.runs}
        self._unended = set(self._entries)

    def rehearse(self) -> None:
        """Refuse a bad cell before any other trains."""
        scheduler = self.shared.scheduler
        if len(self.grid.cells) > 1:
            scheduler.display.note(f"Checking {len(self.grid.cells):,} cells")
        needed, repeats = 0, defaultdict(list)
        for run in self.grid.runs if free_bytes(self.folder.path) is not None else ():
            repeats[run.cell.name].append(self.folder.path / run.name)
        for run in self._to_rehearse():
            path, paths = self.folder.path / run.name, repeats.pop(run.cell.name, [])
            # A damaged folder is that run's failure, and should stop no other.
            with error_context(run.where), suppress(DamagedError):
                if self.grid.searches:
                    search = Tuning(scheduler, run.experiment, path / SEARCH)
                    needed += search.rehearse([one / SEARCH for one in paths])
                else:
                    needed += Run(scheduler, run.experiment, path).rehearse(paths)
        check_room(self.folder.path, needed)

    def _to_rehearse(self) -> list[PlannedRun]:
        """Return each cell's first seed at its last fold, and a run that shows any other settings.

        That is the cell's first run which an earlier command has begun.
        """
        runs, begun = self.grid.runs, dict[str, PlannedRun]()
        for run in runs:
            if run.name in self._earlier and run.cell.name not in begun:
                path = self.folder.path / run.name
                if Folder(path / SEARCH if self.grid.searches else path).exists():
                    begun[run.cell.name] = run
        last_folds = {run.cell.name: run for run in runs if run.seed == runs[0].seed}
        return list({run.name: run for run in (*last_folds.values(), *begun.values())}.values())

    def finish(self) -> None:
        grid, folder, scheduler = self.grid, self.folder, self.shared.scheduler
        for name, entry in self._entries.items():
            if (before := self._earlier.get(name)) and before.digest == entry.digest:
                entry.pending, entry.winners = before.pending, before.winners
        folder.save(
            StudyRecord(
                id=folder.record.id if folder.exists() else secrets.token_hex(8),
                axes=grid.axes,
                searches=grid.searches,
                runs=list(self._entries.values()),
                leaders=self._earlier_leaders | grid.leaders,
            )
        )
        locations.remove(folder.path / COPY_OF)
        first = ", each of which first searches [tune] for every method" * grid.searches
        scheduler.display.note(f"{len(grid.runs):,} run(s) in {len(grid.cells):,} cell(s){first}")
        work = self._search_and_run if grid.searches else self._run
        works = {run.name: partial(work, run) for run in grid.in_running_order()}
        try:
            scheduler.complete(self.shared.each(works, self._on_end))
        finally:
            folder.save(folder.record)

    async def _run(self, run: PlannedRun) -> None:
        path = self.folder.path / run.name
        await self.shared.run(run.experiment, path, run.name, self._siblings(run))

    async def _search_and_run(self, run: PlannedRun) -> None:
        """Search on this run's own validation rows, since another seed's may be its test rows."""
        path, shared = self.folder.path / run.name, self.shared
        leaders, siblings = self.grid.siblings(run), self._siblings(run)
        await until(lambda: self._unended.isdisjoint(leaders))
        searches = [one / SEARCH for one in siblings]
        await shared.search(run.experiment, path / SEARCH, f"{run.name}/{SEARCH}", searches)
        winners = _winners(SearchFolder(path / SEARCH), run.experiment)
        self._entries[run.name].winners = list(winners)
        self.folder.save_progress()
        others = [one for parent in (path, *siblings) for one in _winners_in(parent)]
        others = [one for one in others if one.parent != path or one.name not in winners]
        flows = (
            shared.run(one, path / n, f"{run.name}/{n}", [*earlier(winners, n, path), *others])
            for n, one in winners.items()
        )
        await together(flows, shared.may_start)

    def _siblings(self, run: PlannedRun) -> list[Location]:
        names = [*self.grid.siblings(run), *self.grid.siblings(run, self._earlier_leaders)]
        return [self.folder.path / name for name in dict.fromkeys(names)]

    def _on_end(self, name: str) -> None:
        self._unended.remove(name)
        entry = self._entries[name]
        entry.error = redacted(self.shared.failures.get(name, ""))
        entry.pending = bool(entry.error)
        self.folder.save_progress()


def _winners(search: SearchFolder, given: Experiment) -> dict[str, Experiment]:
    """Return the winners' experiments by the names of their folders.

    A name has a digest of the settings that the next command's search may change, and a run not.
    """
    found, winners = search.record["outcome"]["winners"], {}
    overrides = _secrets_of(given) | {"reuse": [str(search.path), *given.reuse]}
    for method, experiment in winners_of(search, overrides).items():
        if method in given.ensemble.methods:  # A search always scores MultiSWAG.
            settings = identity(experiment)
            fixed = {key: settings[key] for key in search.MAY_CHANGE - RunFolder.MAY_CHANGE}
            winners[f"{method}-{digest_of(fixed | found[method]['settings'])}"] = experiment
    return winners


def _secrets_of(experiment: Experiment) -> dict[str, Any]:
    """Return the settings that a winner's file holds without their secrets, by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in experiment.flat().items():
        is_table = isinstance(value, dict)
        flat |= {f"{key}.{name}": one for name, one in value.items()} if is_table else {key: value}
    return {
        key: value
        for key, value in flat.items()
        if was_redacted(redacted_settings({key.rpartition(".")[2]: value}))
    }


def _winners_in(run: Location) -> list[Location]:
    """List the folders of all the winners that a run's search has had."""
    names = sorted(path.name for path in run.iterdir()) if run.is_dir() else []
    return [run / name for name in names if name.rpartition("-")[0] in METHODS]


def _check_folder(folder: StudyFolder, searches: bool) -> None:
    locations.check_run_folder(folder.path)
    if Folder(folder.path).exists():
        raise InputError(f"{folder.path} holds a single run or a search: give another --out")
    if not folder.exists():
        if taken := [name for name in OUTPUTS if (folder.path / name).exists()]:
            raise InputError(
                f"{folder.path} has a {taken[0]} that is no study's: give another --out"
            )
    elif folder.record.searches != searches:
        raise InputError(
            f"{folder.path} holds a study {'without' if searches else 'with'} a search in [tune]: "
            "give another --out"
        )

"""One study, from top to bottom: check every cell, finish the runs, and report."""

import secrets
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from members.ambient import default_state, in_turn
from members.errors import DamagedError, InputError, error_context
from members.redaction import redacted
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
from orchestrator.settings.tuning import described
from orchestrator.store.folder import COPY_OF, Folder
from orchestrator.store.searches import SearchFolder
from orchestrator.store.studies import OUTPUTS, SEARCH, StudyFolder, StudyRecord
from orchestrator.studies.cells import Grid, PlannedRun, has_search
from orchestrator.studies.sharing import SharedWorkers
from orchestrator.studies.winners import earlier, winners_of


class Outcome(NamedTuple):
    """A study's folder, the rows of `study.csv` unless every run failed, and the first error."""

    folder: StudyFolder
    table: pd.DataFrame | None
    error: Exception | None

    def checked(self) -> pd.DataFrame:
        if self.error:
            raise self.error
        assert self.table is not None
        return self.table

    def show(self) -> None:
        """Print the results that there are, and then raise any error."""
        if self.table is not None:
            print_study(self.folder)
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
    with scheduler_for(experiment.resources, address) as scheduler:
        this = _Study(grid, folder, SharedWorkers(scheduler))
        this.rehearse()
        with folder.locked():
            this.finish()
            if scheduler.engine:
                scheduler.engine.stop_workers()
            has_results = len(this.shared.failures) < len(grid.runs)
            table = write_study_report(folder) if has_results else None
    return Outcome(folder, table, this.shared.error())


class _Study:
    def __init__(self, grid: Grid, folder: StudyFolder, shared: SharedWorkers) -> None:
        self.grid, self.folder, self.shared = grid, folder, shared
        self._earlier_leaders = folder.record.leaders if folder.exists() else {}
        self._unended = {run.name for run in grid.runs}

    def rehearse(self) -> None:
        """Refuse a bad cell before any other trains. Its first seed, at its last fold, is tried."""
        scheduler, first = self.shared.scheduler, self.grid.runs[0].seed
        if len(self.grid.cells) > 1:
            scheduler.display.note(f"Checking {len(self.grid.cells):,} cells")
        needed, repeats = 0, defaultdict(list)
        for run in self.grid.runs if free_bytes(self.folder.path) is not None else ():
            repeats[run.cell.name].append(self.folder.path / run.name)
        for run in {one.cell.name: one for one in self.grid.runs if one.seed == first}.values():
            where = f"study.grid, at {described(run.cell.labels)}" if run.cell.labels else run.name
            path, paths = self.folder.path / run.name, repeats[run.cell.name]
            # A damaged folder is that run's failure, and should stop no other.
            with error_context(where), suppress(DamagedError):
                if self.grid.searches:
                    search = Tuning(scheduler, run.experiment, path / SEARCH)
                    needed += search.rehearse([one / SEARCH for one in paths])
                else:
                    needed += Run(scheduler, run.experiment, path).rehearse(paths)
        check_room(self.folder.path, needed)

    def finish(self) -> None:
        grid, folder, scheduler = self.grid, self.folder, self.shared.scheduler
        folder.save(
            StudyRecord(
                id=folder.record.id if folder.exists() else secrets.token_hex(8),
                axes=grid.axes,
                searches=grid.searches,
                runs=[run.described() for run in grid.runs],
                leaders=self._earlier_leaders | grid.leaders,
            )
        )
        locations.remove(folder.path / COPY_OF)
        first = ", each of which first searches [tune] for every method" * grid.searches
        scheduler.display.note(f"{len(grid.runs):,} run(s) in {len(grid.cells):,} cell(s){first}")
        work = self._search_and_run if grid.searches else self._run
        works = {run.name: partial(work, run) for run in grid.in_running_order()}
        scheduler.complete(self.shared.each(works, self._on_end))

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
        winners = winners_of(SearchFolder(path / SEARCH))
        # A search always scores MultiSWAG, but only the listed methods are compared.
        winners = {m: one for m, one in winners.items() if m in run.experiment.ensemble.methods}
        self.folder.update(run.name, methods=list(winners))
        others = [one / method for one in siblings for method in METHODS]
        flows = (
            shared.run(one, path / m, f"{run.name}/{m}", [*earlier(winners, m, path), *others])
            for m, one in winners.items()
        )
        await together(flows, shared.may_start)

    def _siblings(self, run: PlannedRun) -> list[Location]:
        names = [*self.grid.siblings(run), *self.grid.siblings(run, self._earlier_leaders)]
        return [self.folder.path / name for name in dict.fromkeys(names)]

    def _on_end(self, name: str) -> None:
        self._unended.remove(name)
        if error := self.shared.failures.get(name):
            self.folder.update(name, error=redacted(error))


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

"""`multiswag status` for a study: how far each of its runs is."""

from collections import Counter

from members.data.preprocessing.names import printable
from members.errors import InputError
from orchestrator.report.status import Status
from orchestrator.report.terminal import print_table
from orchestrator.settings.tuning import described
from orchestrator.store.folder import Folder
from orchestrator.store.run_log import read_activity
from orchestrator.store.studies import SEARCH, StudyFolder, StudyRun

STATES = ("finished", "running", "waiting", "failed")
# Only this many cells get a row. Those that are not finished go first.
MOST_CELLS = 100


class StudyStatus:
    """Reads each run's record. With `verify`, it also checks all their files."""

    def __init__(self, folder: StudyFolder, verify: bool = False) -> None:
        self._folder, self._held = folder, folder.is_held()
        self.damage: list[str] = []
        self._work: list[str] = []
        self._cells: dict[str, Counter[str]] = {}
        for run in folder.record.runs:
            counts = self._cells.setdefault(described(run.cell), Counter())
            try:
                counts[self._state(run, verify)] += 1
            except InputError as error:
                counts["failed"] += 1
                self.damage.append(str(error))

    def show(self) -> None:
        runs, totals = self._folder.record.runs, sum(self._cells.values(), Counter[str]())
        print(
            f"{self._folder.path}: a study of {len(runs):,} run(s) in {len(self._cells):,} cell(s)"
        )
        state = "finished" if totals["finished"] == len(runs) else "not running"
        counts = ", ".join(f"{totals[one]:,} {one}" for one in STATES if totals[one])
        resumes = ". The same command resumes" * (state != "finished" and self._held is False)
        print(f"State: {'running' if self._held else state} ({counts}){resumes}")
        cells = list(self._cells.items())
        if len(cells) > MOST_CELLS:
            cells.sort(key=lambda one: one[1]["finished"] == one[1].total())
        if self._folder.record.axes:
            rows = [[cell, *(str(found[one] or "-") for one in STATES)] for cell, found in cells]
            print_table(["Cell", *map(str.capitalize, STATES)], [], rows[:MOST_CELLS])
        if len(cells) > MOST_CELLS:
            print(f"{len(cells) - MOST_CELLS:,} more cell(s) are not shown")
        failed = (f"Failed: {run.name}: {run.error}" for run in runs if run.error)
        for line in (*self._work, *failed, *(f"Damaged: {one}" for one in self.damage)):
            print(printable(line))

    def _state(self, run: StudyRun, verify: bool) -> str:
        path, searches = self._folder.path / run.name, self._folder.record.searches
        parts = [path / name for name in (SEARCH, *run.winners)] if searches else [path]
        begun = [folder for folder in map(Folder, parts) if folder.exists()]
        if verify:
            self.damage += [one for folder in begun for one in Status(folder.path, True).damage]
        if run.error:
            return "failed"
        if held := [folder for folder in begun if self._held and folder.is_held()]:
            work = (activity.work for folder in held if (activity := read_activity(folder)))
            doing = "; ".join(f"{name}: {status}" for one in work for name, status in one.items())
            self._work.append(f"Running: {run.name}" + f" ({doing})" * bool(doing))
            return "running"
        endings = [(activity := read_activity(one)) and activity.ending for one in begun]
        return "finished" if endings == ["finished"] * len(parts) and not run.pending else "waiting"

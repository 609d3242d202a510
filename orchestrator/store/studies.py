"""A study's folder: `study.json` lists its runs, and each run has a subfolder."""

import json
import time
from collections.abc import Collection
from functools import cached_property

from pydantic import BaseModel

from members.errors import InputError
from orchestrator import locations
from orchestrator.locations import Address
from orchestrator.store.locks import Lockable
from orchestrator.store.records import read_json
from orchestrator.store.runs import RunFolder

FORMAT = 1
RECORD = "study.json"
# The subfolder of a run's search. Each method's winner then has a subfolder beside it.
SEARCH = "search"
OUTPUT_FILES, OUTPUT_FOLDERS = ("study.csv", "gaps.csv", "report.html"), ("figures", "tables")
OUTPUTS = (*OUTPUT_FILES, *OUTPUT_FOLDERS)
# Lists the figures and tables that the study wrote, so that none of the user's is ever deleted.
WRITTEN = "report-files.txt"

# A setting's value as tables show it. A path is shortened, and a list or a table is text.
Label = bool | int | float | str


class StudyRun(BaseModel):
    """One cell at one seed and fold. `error` says why the last command could not finish it.

    `digest` is that of the cell's settings. Until a command has finished the run at those, it is
    `pending`, and its folder may hold the results of others. After a search, `winners` names the
    subfolder of each method's winner.
    """

    name: str
    cell: dict[str, Label]
    seed: int
    fold: int | None
    digest: str = ""
    pending: bool = False
    error: str = ""
    winners: list[str] = []


class StudyRecord(BaseModel):
    """`axes` has each grid setting's values. With `searches`, each run tunes every method first.

    `leaders` names, for the key of each phase, the run from which others copy that phase.
    """

    format: int = FORMAT
    id: str
    axes: dict[str, list[Label]]
    searches: bool
    runs: list[StudyRun]
    leaders: dict[str, str]


class StudyFolder(Lockable):
    def __init__(self, address: Address) -> None:
        self.path = locations.locate(address).absolute()
        self.report = self.path / "report.html"
        self._next_save = 0.0

    def exists(self) -> bool:
        return (self.path / RECORD).is_file()

    @cached_property
    def record(self) -> StudyRecord:
        remedy = "delete it, and run the study's command again"
        if (found := read_json(_Versioned, self.path / RECORD, remedy).format) > FORMAT:
            raise InputError.too_new(self.path, found, FORMAT)
        return read_json(StudyRecord, self.path / RECORD, remedy)

    def save(self, record: StudyRecord) -> None:
        start = time.monotonic()
        self.write(RECORD, json.dumps(record.model_dump(), indent=2).encode())
        self.record, end = record, time.monotonic()
        self._next_save = end + min(10 * (end - start), 60)  # A save may have met an outage.

    def save_progress(self) -> None:
        """Save the record, unless saving would then take over a tenth of a large study's time."""
        if time.monotonic() >= self._next_save:
            self.save(self.record)

    def write(self, name: str, content: bytes) -> None:
        self._check_lock()
        locations.write(self.path / name, content)

    def remove_written(self, kept: Collection[str] = ()) -> None:
        """Delete the figures and tables that the last report wrote, except `kept`."""
        if (listing := self.path / WRITTEN).exists():
            outdated = set(locations.read(listing).decode(errors="replace").split()) - set(kept)
            for kind in OUTPUT_FOLDERS:
                for name in locations.files_in(self.path / kind):
                    if f"{kind}/{name}" in outdated:
                        locations.remove(self.path / kind / name)

    def folders_of(self, run: StudyRun) -> list[RunFolder]:
        """Return the run's folder, or after a search that of each method's winner, if begun."""
        path = self.path / run.name
        paths = [path / name for name in run.winners] if self.record.searches else [path]
        return [folder for folder in map(RunFolder, paths) if folder.exists()]


class _Versioned(BaseModel):
    format: int

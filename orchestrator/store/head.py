"""What the head keeps for jobs: runs, outputs, sent files, and a record of each job.

Ray forgets its jobs when the head restarts. These records let runs be found by name all the same.
"""

import getpass
import hashlib
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from members.errors import InputError, MultiswagError
from members.redaction import redacted_settings, was_redacted
from orchestrator import locations
from orchestrator.locations import Location, file_name, from_home, is_uri
from orchestrator.store import archiving
from orchestrator.store.contents import Contents
from orchestrator.store.folder import Folder
from orchestrator.store.locks import holding
from orchestrator.store.records import read_json
from orchestrator.store.studies import OUTPUT_FILES, OUTPUT_FOLDERS, RECORD, WRITTEN, StudyFolder

ROOT = "~/multiswag-runs"
FORMAT = 1
# These jobs write a predictor or a table. All others work in a run's folder.
OUTPUT_KINDS = ("export", "predict")
_STUDY_RUN = re.compile(r"(.+_)?seed-\d+(-fold-\d+)?")


class JobRecord(BaseModel):
    """`storage` and `out` hold no password. `contents` are the digests of the files it was sent."""

    format: int = FORMAT
    job: str = ""
    kind: str
    storage: str
    out: str = ""
    started: float
    contents: list[str] = []

    @property
    def name(self) -> str:
        return name_of(self.storage)

    def save(self) -> None:
        locations.write(_root() / ".jobs" / f"{self.job}.json", self.model_dump_json().encode())


def usual_storage(out: str, kind: str = "run") -> str:
    """Return the default storage. It depends on the user and `--out` alone, so jobs resume."""
    owner = getpass.getuser() + f" {kind}" * (kind in OUTPUT_KINDS)
    return f"{ROOT}/{slug(out)}-{_digest(f'{owner} {out}')}"


def name_of(storage: str) -> str:
    """Return the name under which a stored run is listed."""
    parent, _, name = (storage := redacted_settings(storage)).rpartition("/")
    return name if parent == ROOT else f"{slug(storage)}-{_digest(storage)}"


def slug(address: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", file_name(address)).strip("-")[:40] or "run"


def sent_contents() -> Contents:
    return Contents(_root() / ".sent")


def stored() -> list[JobRecord]:
    """Return the latest record of each stored run or output, oldest first. No URI is opened."""
    latest = {one.storage: one for one in _records()}.values()
    return [one for one in latest if is_uri(one.storage) or _holds_any(from_home(one.storage))]


def find(name: str) -> JobRecord | None:
    """Look up a stored run, by its own name or by that of a job that worked in it."""
    found = (one for one in reversed(_records()) if name in (one.name, one.job or None))
    return next(found, None)


def original_of(copy: str, run: str) -> str | None:
    """Return the storage that holds the run with that id, of which the client has a `copy`."""
    for one in sorted(stored(), key=lambda one: (one.out != copy, -one.started)):
        if one.out == copy or not is_uri(one.storage):
            with suppress(MultiswagError, OSError, ValueError):
                if archiving.identifier(from_home(one.storage)) == run:
                    return one.storage
    return None


def delete(record: JobRecord, storage: str | None = None) -> None:
    """Delete a stored run, and the sent files that no other has. `storage` has any password."""
    if storage and redacted_settings(storage.rstrip("/")) != record.storage:
        raise InputError(f"--storage: {record.name} is kept in {record.storage}")
    if was_redacted(storage := storage or record.storage):
        raise InputError(f"{storage} lacks its password: give the whole URL with --storage")
    folder = from_home(storage)
    if record.kind in OUTPUT_KINDS and storage == f"{ROOT}/{record.name}":
        shutil.rmtree(str(folder), ignore_errors=True)
    elif locations.is_in_use(folder):
        _delete_run(folder)
    named, kept = set[str](), set[str]()
    for one in _records():
        (named if one.storage == record.storage else kept).update(one.contents)
        if one.storage == record.storage and one.job:
            locations.remove(_root() / ".jobs" / f"{one.job}.json")
    sent_contents().remove(named - kept)


def _delete_run(folder: Location) -> None:
    """A study may share its folder with the user's own files, so only its own are deleted."""
    is_study = StudyFolder(folder).exists()
    try:
        _ = (StudyFolder if is_study else Folder)(folder).record
    except InputError as error:
        raise InputError(f"{error}. Only a run of multiswag's is deleted") from error
    with holding(folder):
        StudyFolder(folder).remove_written()
        for name in OUTPUT_FOLDERS:
            locations.remove_if_empty(folder / name)
        names = {path.name for path in folder.iterdir()} - {".lock", ".lease"}
        for name in sorted(names, key=archiving.RECORDS.__contains__):  # The record goes last.
            is_own = name in (RECORD, WRITTEN, *OUTPUT_FILES) or _STUDY_RUN.fullmatch(name)
            if is_own or not is_study:
                _remove(folder / name)
    _remove(folder / (".lock" if isinstance(folder, Path) else ".lease"))
    locations.remove_if_empty(folder)


def _remove(path: Location) -> None:
    if not path.is_dir() or (isinstance(path, Path) and path.is_symlink()):
        locations.remove(path)
    elif isinstance(path, Path):
        shutil.rmtree(path)
    else:
        for name in path.fs.find(path.path):
            path.fs.rm_file(name)


def _records() -> list[JobRecord]:
    """Read the records, oldest first. A run's folder that has none gets one without a job."""
    found = []
    for path in (_root() / ".jobs").glob("*.json"):
        with suppress(InputError, FileNotFoundError):  # Its folder is still listed.
            if (record := read_json(JobRecord, path)).format <= FORMAT:
                found.append(record)
    known = {one.storage for one in found}
    for path in _root().glob("[!.]*"):
        if (storage := f"{ROOT}/{path.name}") not in known and _holds_run(path):
            kind = "study" if (path / RECORD).exists() else "run"
            found.append(JobRecord(kind=kind, storage=storage, started=path.stat().st_mtime))
    return sorted(found, key=lambda one: one.started)


def _holds_run(folder: Location) -> bool:
    return any((folder / name).is_file() for name in archiving.RECORDS)


def _holds_any(folder: Location) -> bool:
    return _holds_run(folder) or (folder / archiving.FINISHED).exists()


def _root() -> Path:
    return Path(ROOT).expanduser()


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]

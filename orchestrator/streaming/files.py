"""List a user's files without reading them, and reach them from any worker."""

import hashlib
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from members.errors import InputError, error_context
from members.files import CHUNK_BYTES, Readable
from members.redaction import redacted
from orchestrator import locations
from orchestrator.data.file_kinds import EXCEL, PARQUET, TEXT, visible_files
from orchestrator.data.images.listing import walk
from orchestrator.data.tables.parquet import check_distinct, check_plain
from orchestrator.locations import Location
from orchestrator.store.storage import Storage


@dataclass(frozen=True)
class Files:
    """Files in the folder `root`, by name. A stamp has a file's size, and changes if it does."""

    root: Location
    stamps: dict[str, str]

    @property
    def digest(self) -> str:
        facts = ascii([redacted(str(self.root)), self.stamps])
        return hashlib.sha256(facts.encode()).hexdigest()[:32]

    def size_of(self, name: str) -> int:
        return int(self.stamps[name].partition(" ")[0])

    @property
    def size(self) -> int:
        return sum(map(self.size_of, self.stamps))

    def only(self, names: Iterable[str]) -> "Files":
        """Keep those files. Any that `listed` left without a stamp get it now."""
        start = f"{self.root}/"
        return Files(self.root, {one: self.stamps[one] or _stamp(start + one) for one in names})

    def reach(self, name: str, relay: Storage) -> Readable:
        """Return the file, which is read through the driver if this machine lacks it."""
        path = self.root / name
        with suppress(Exception):  # Each store's client has errors of its own.
            if not isinstance(path, Path):
                path.fs.info(path.path)
                return path
            if _stamp(str(path)) == self.stamps[name] and os.access(path, os.R_OK):
                return path
        return relay.file(name)

    def bring(self, name: str, place: Path, relay: Storage) -> None:
        """Put the file at a path on this machine: as a link, or else as a copy."""
        place.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(file := self.reach(name, relay), Path):
            place.symlink_to(file)
            return
        with file.open("rb") as source, place.open("wb") as copy:
            shutil.copyfileobj(source, copy, CHUNK_BYTES)


def listed(source: Location, of_images: bool) -> Files:
    """List the file, or each visible file in the folder. Only a store's listing gives stamps."""
    if isinstance(source, Path):
        if not (source := source.absolute()).is_dir():
            return Files(source.parent, {source.name: ""})
        if of_images:
            paths = [path for one in walk(source) for path in (*one.images, *one.others)]
        else:
            paths = list(map(str, sorted(visible_files(source))))
        start = len(str(source / "x")) - 1
        return Files(source, {path[start:].replace(os.sep, "/"): "" for path in paths})
    root = source if source.is_dir() else source.parent
    stamps, marks = {}, (".", "__MACOSX" if of_images else "_")
    prefix = root.path.rstrip("/") + "/"
    for path, info in sorted(source.fs.find(source.path, detail=True).items()):
        *folders, file = (name := path.removeprefix(prefix)).split("/")
        hidden = [file, *(folder for folder in folders if "=" not in folder)]
        if file and not any(one.startswith(marks) for one in hidden):
            if "" in folders:  # No path on a disk can stand for it.
                raise InputError(f"{source} has a file with // in its name, {path}: rename it")
            version = next(filter(None, map(info.get, ("ETag", "etag", "mtime", "created"))), "")
            stamps[name] = f"{info['size']} {version}"
    return Files(root, stamps)


def can_list(source: Location) -> bool:
    return not str(source).startswith(locations.WEB) and source.exists()


def tables_in(source: Location, notes: list[str]) -> Files:
    """List a table's files. Parquet goes before other kinds, and `.txt`, as of a README, last."""
    every = listed(source, of_images=False)
    own = [one for one in every.stamps if not PurePosixPath(one).name.startswith("~$")]  # Excel's.
    of_hive = own if source.suffix.lower() in PARQUET else []  # Hive's files have no suffix.
    of_hive = [name for name in of_hive if not PurePosixPath(name).suffix]

    def ending(*suffixes: str) -> list[str]:
        return [name for name in own if name.lower().endswith(suffixes)]

    tables = ending(*PARQUET) or of_hive or ending(*{*TEXT, *EXCEL} - {".txt"}) or ending(".txt")
    if others := sorted(every.stamps.keys() - set(tables)):
        notes.append(f"Ignoring {len(others):,} file(s) of another kind, such as {others[0]}")
    if source.is_dir():
        _check_tables(every.root, tables)
    return every.only(tables)


def _check_tables(root: Location, names: list[str]) -> None:
    """Refuse a folder that would give any row twice, or a deleted one."""
    folders = {str(folder) for name in names for folder in PurePosixPath(name).parents}
    for folder in sorted(one for one in folders if "=" not in one):
        with error_context(path := root if folder == "." else root / folder):
            check_plain(path)
    if isinstance(root, Path):
        with error_context(root):
            check_distinct([root / name for name in names])


def _stamp(path: str) -> str:
    """Tools that keep a file's date cannot keep the time at which its inode changed."""
    try:
        status = os.stat(path)  # noqa: PTH116  # A `Path` for each of many files is slow.
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror})") from error
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

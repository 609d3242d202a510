"""Divide the input of `predict` into parts that workers read by themselves: tables, or images."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from members.errors import InputError, MultiswagError, error_context
from members.files import CHUNK_BYTES
from members.redaction import redacted
from orchestrator import locations
from orchestrator.data.file_kinds import EXCEL, PARQUET, TEXT, is_image, visible_files
from orchestrator.data.images.listing import images_under, left_out
from orchestrator.data.tables.parquet import check_distinct, check_plain
from orchestrator.locations import Location
from orchestrator.store.storage import Storage

PART_IMAGES = 4096
# In bytes. Most disks allow 255.
LONGEST_NAME = 200
# Readers skip a file whose name starts with _ or a dot.
_UNSAFE = re.compile(r'^[_.]|[%/\\:*?"<>|\x00-\x1f\ud800-\udfff]')


@dataclass(frozen=True)
class Part:
    """Some `files` in the folder `root`, each with its stamp, and the `name` of their output."""

    name: str
    root: Location
    files: dict[str, str]

    @property
    def digest(self) -> str:
        """It changes if any of the files does."""
        facts = ascii([redacted(str(self.root)), self.files])
        return hashlib.sha256(facts.encode()).hexdigest()[:32]

    @contextmanager
    def on_this_machine(self, relay: Storage) -> Iterator[Path]:
        """Yield a path at which the part alone can be read. An error names the user's own file.

        `relay` reads `root` through the driver, for the files that this machine lacks.
        """
        first = PurePosixPath(next(iter(self.files)))
        with tempfile.TemporaryDirectory(prefix="multiswag-") as scratch:
            if is_image(Path(first)):
                places = {name: Path(scratch, name) for name in self.files}
                read, meant = Path(scratch), self.root
            elif first.name.lower().endswith((*TEXT, *EXCEL)):
                read, meant = Path(scratch, first.name), self.root / str(first)
                places = {str(first): read}
            else:  # Folders such as year=2024 hold a column of the table.
                keys = (folder for folder in first.parent.parts if "=" in folder)
                places = {str(first): Path(scratch, *keys, "it.parquet")}
                read, meant = Path(scratch), self.root / str(first)
            for name, place in places.items():
                self._bring(name, place, relay)
            try:
                yield read
            except MultiswagError as error:
                text = str(error).replace(str(read), redacted(str(meant)))
                inside = places[str(first)].relative_to(scratch)
                error.args = (text.replace(f": {inside} is", ": it is"),)
                raise

    def _bring(self, name: str, place: Path, relay: Storage) -> None:
        place.parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(path := self.root / name, Path):
            locations.download(path, place)
            return
        with suppress(InputError):
            if _stamp(path) == self.files[name] and os.access(path, os.R_OK):
                place.symlink_to(path)
                return
        with relay.file(name).open("rb") as source, place.open("wb") as copy:
            shutil.copyfileobj(source, copy, CHUNK_BYTES)


def parts_of(source: Location, takes_images: bool, notes: list[str]) -> list[Part]:
    """Each table is a part, as are `PART_IMAGES` images. No file is read whole."""
    if str(source).startswith(locations.WEB):
        raise InputError(f"{source} is a web address: download it, and give the file")
    if not source.exists():
        raise InputError(f"{source} does not exist")
    source = source.absolute() if isinstance(source, Path) else source
    root, stamps = source if source.is_dir() else source.parent, _listed(source, takes_images)
    if takes_images:
        names = [name for name in stamps if is_image(Path(name))]
        notes += left_out(source) if isinstance(source, Path) and source.is_dir() else []
        groups = {
            f"part-{at:06}.parquet": names[start : start + PART_IMAGES]
            for at, start in enumerate(range(0, len(names), PART_IMAGES))
        }
    else:
        names = _tables_among(list(stamps), source, notes)
        if root == source:
            _check_tables(root, names)
        groups = {_output_name(name): [name] for name in names}
        if clashing := [name for name in names if groups[_output_name(name)] != [name]]:
            raise InputError(f"{root / clashing[0]} would get another table's output: rename it")
    if not groups:
        wanted = "images" if takes_images else "table in CSV, TSV, Parquet or xlsx"
        raise InputError(f"{source} holds no {wanted}, which this predictor takes")
    return [
        Part(name, root, {one: stamps[one] or _stamp(root / one) for one in some})
        for name, some in groups.items()
    ]


def _tables_among(names: list[str], source: Location, notes: list[str]) -> list[str]:
    """Parquet files go before other tables, and those before `.txt`, which may be a README."""
    own = [name for name in names if not PurePosixPath(name).name.startswith("~$")]  # Excel's.
    of_hive = own if source.suffix.lower() in PARQUET else []  # Hive's files have no suffix.
    of_hive = [name for name in of_hive if not PurePosixPath(name).suffix]

    def ending(*suffixes: str) -> list[str]:
        return [name for name in own if name.lower().endswith(suffixes)]

    tables = ending(*PARQUET) or of_hive or ending(*{*TEXT, *EXCEL} - {".txt"}) or ending(".txt")
    if others := sorted(set(names) - set(tables)):
        notes.append(f"Ignoring {len(others):,} file(s) of another kind, such as {others[0]}")
    return tables


def _check_tables(root: Location, names: list[str]) -> None:
    """Refuse a folder that would give any row twice, or a deleted one."""
    folders = {str(folder) for name in names for folder in PurePosixPath(name).parents}
    for folder in sorted(one for one in folders if "=" not in one):
        with error_context(path := root if folder == "." else root / folder):
            check_plain(path)
    if isinstance(root, Path):
        with error_context(root):
            check_distinct([root / name for name in names])


def _output_name(table: str) -> str:
    """Escape a table's path as in a URL, as far as is needed to make it one visible file's name.

    A subfolder would not do, since readers would take its name for a column.
    """
    name = re.sub(_UNSAFE, lambda found: "%" + os.fsencode(found[0]).hex("%").upper(), table)
    if len(encoded := name.encode()) > LONGEST_NAME:
        start = encoded[: LONGEST_NAME - 17].decode(errors="ignore")
        name = f"{start}-{hashlib.sha256(encoded).hexdigest()[:16]}"
    return name if name.endswith(".parquet") else f"{name}.parquet"


def _listed(source: Location, takes_images: bool) -> dict[str, str]:
    """Name the file, or each visible file in the folder. A store's listing gives stamps too."""
    if isinstance(source, Path):
        if not source.is_dir():
            return {source.name: ""}
        paths = map(Path, images_under(source)) if takes_images else sorted(visible_files(source))
        return {path.relative_to(source).as_posix(): "" for path in paths}
    start = (source if source.is_dir() else source.parent).path.rstrip("/") + "/"
    stamps, marks = {}, (".", "__MACOSX" if takes_images else "_")
    for path, info in sorted(source.fs.find(source.path, detail=True).items()):
        *folders, file = (name := path.removeprefix(start)).split("/")
        hidden = [file, *(folder for folder in folders if "=" not in folder)]
        if file and not any(one.startswith(marks) for one in hidden):
            if "" in folders:  # No path on a disk can stand for it.
                raise InputError(f"{source} has a file with // in its name, {path}: rename it")
            version = next(filter(None, map(info.get, ("ETag", "etag", "mtime", "created"))), "")
            stamps[name] = f"{info['size']} {version}"
    return stamps


def _stamp(path: Any) -> str:
    """Tools that keep a file's date cannot keep the time at which its inode changed."""
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror})") from error
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

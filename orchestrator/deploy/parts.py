"""Divide the input of `predict` into parts that workers read by themselves: tables, or images."""

import hashlib
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from members.errors import InputError, MultiswagError
from members.redaction import redacted
from orchestrator import locations
from orchestrator.data.file_kinds import EXCEL, TEXT, is_image
from orchestrator.data.images.listing import left_out
from orchestrator.locations import Location
from orchestrator.store.storage import Storage
from orchestrator.streaming.files import Files, listed, tables_in

PART_IMAGES = 4096
# In bytes. Most disks allow 255.
LONGEST_NAME = 200
# Readers skip a file whose name starts with _ or a dot.
_UNSAFE = re.compile(r'^[_.]|[%/\\:*?"<>|\x00-\x1f\ud800-\udfff]')


@dataclass(frozen=True)
class Part(Files):
    """Some files, and the `name` of their output."""

    name: str

    @contextmanager
    def on_this_machine(self, relay: Storage) -> Iterator[Path]:
        """Yield a path at which the part alone can be read. An error names the user's own file.

        `relay` reads `root` through the driver, for the files that this machine lacks.
        """
        first = PurePosixPath(next(iter(self.stamps)))
        with tempfile.TemporaryDirectory(prefix="multiswag-") as scratch:
            if is_image(str(first)):
                places = {name: Path(scratch, name) for name in self.stamps}
                read, meant = Path(scratch), self.root
            elif first.name.lower().endswith((*TEXT, *EXCEL)):
                read, meant = Path(scratch, first.name), self.root / str(first)
                places = {str(first): read}
            else:  # Folders such as year=2024 hold a column of the table.
                keys = (folder for folder in first.parent.parts if "=" in folder)
                places = {str(first): Path(scratch, *keys, "it.parquet")}
                read, meant = Path(scratch), self.root / str(first)
            for name, place in places.items():
                self.bring(name, place, relay)
            try:
                yield read
            except MultiswagError as error:
                text = str(error).replace(str(read), redacted(str(meant)))
                inside = places[str(first)].relative_to(scratch)
                error.args = (text.replace(f": {inside} is", ": it is"),)
                raise


def parts_of(source: Location, takes_images: bool, notes: list[str]) -> list[Part]:
    """Each table is a part, as are `PART_IMAGES` images. No file is read whole."""
    if str(source).startswith(locations.WEB):
        raise InputError(f"{source} is a web address: download it, and give the file")
    if not source.exists():
        raise InputError(f"{source} does not exist")
    if takes_images:
        files = listed(source, of_images=True)
        names = list(filter(is_image, files.stamps))
        notes += left_out(source) if isinstance(source, Path) and source.is_dir() else []
        groups = {
            f"part-{at:06}.parquet": names[start : start + PART_IMAGES]
            for at, start in enumerate(range(0, len(names), PART_IMAGES))
        }
    else:
        files = tables_in(source, notes)
        names = list(files.stamps)
        groups = {_output_name(name): [name] for name in names}
        if clashing := [name for name in names if groups[_output_name(name)] != [name]]:
            path = files.root / clashing[0]
            raise InputError(f"{path} would get another table's output: rename it")
    if not groups:
        wanted = "images" if takes_images else "table in CSV, TSV, Parquet or xlsx"
        raise InputError(f"{source} holds no {wanted}, which this predictor takes")
    return [Part(files.root, files.only(some).stamps, name) for name, some in groups.items()]


def _output_name(table: str) -> str:
    """Escape a table's path as in a URL, as far as is needed to make it one visible file's name.

    A subfolder would not do, since readers would take its name for a column.
    """
    name = re.sub(_UNSAFE, lambda found: "%" + os.fsencode(found[0]).hex("%").upper(), table)
    if len(encoded := name.encode()) > LONGEST_NAME:
        start = encoded[: LONGEST_NAME - 17].decode(errors="ignore")
        name = f"{start}-{hashlib.sha256(encoded).hexdigest()[:16]}"
    return name if name.endswith(".parquet") else f"{name}.parquet"

"""Fetch the frozen base to a worker once, if the worker has no path to the run's folder."""

import shutil
import tempfile
import weakref
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import IO

from members import files
from members.files import Readable
from members.posteriors.base import BASE_FILE, Base
from orchestrator.store.phases import open_base
from orchestrator.store.storage import Storage


class _LocalCopy:
    """A copy on this node's disk. It has no name there, so a killed worker leaves nothing."""

    def __init__(self, source: Readable) -> None:
        self._name, self._file = str(source), tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        with source.open("rb") as file:
            shutil.copyfileobj(file, self._file, files.CHUNK_BYTES)

    def __str__(self) -> str:
        return self._name

    def open(self, mode: str) -> AbstractContextManager[IO[bytes]]:
        self._file.seek(0)
        return nullcontext(self._file)

    def read_bytes(self) -> bytes:
        self._file.seek(0)
        return self._file.read()


# The base that this process fetched last.
_fetched: list[Base] = []


def fetch_base(storage: Storage) -> Base:
    """Open the base, for a process that will load it into networks."""
    base, file = open_base(storage), storage.file(BASE_FILE)
    if not base.tensors or isinstance(file, Path):
        return base
    if not _fetched or _fetched[0].checksums != base.checksums:
        _fetched[:] = [Base.open(_LocalCopy(file))]
    return replace(_fetched[0])  # The weights that it comes to hold end with its user.

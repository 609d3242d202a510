"""Reassemble files that arrive in chunks. They wait on disk, as every worker may be sending one."""

import tempfile
from collections.abc import Hashable
from pathlib import Path
from typing import IO


class ChunkAssembler:
    """Collects chunks in unnamed temporary files, in `folder` or the system's temporary folder."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._files: dict[Hashable, IO[bytes]] = {}

    def add(self, key: Hashable, offset: int, chunk: bytes, last: bool) -> bytes:
        """Add a chunk, and return the whole file at the `last`. Offset 0 starts the file again."""
        if key not in self._files:
            self._files[key] = tempfile.TemporaryFile(prefix=".", dir=self._folder)  # noqa: SIM115
        file = self._files[key]
        file.seek(offset)
        file.truncate()
        file.write(chunk)
        if not last:
            return b""
        with self._files.pop(key):
            file.seek(0)
            return file.read()

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

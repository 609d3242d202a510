"""Files that arrive a piece at a time. They wait on disk, since every worker may be sending one."""

import tempfile
from collections.abc import Hashable
from pathlib import Path
from typing import IO


class ChunkAssembler:
    """They wait in `folder`, or else in the system's temporary one, and leave nothing behind."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._files: dict[Hashable, IO[bytes]] = {}

    def add(self, key: Hashable, offset: int, piece: bytes, last: bool) -> bytes:
        """Give the whole file at its `last` piece. Offset 0 drops what a lost worker had sent."""
        if key not in self._files:
            self._files[key] = tempfile.TemporaryFile(prefix=".", dir=self._folder)  # noqa: SIM115
        file = self._files[key]
        file.seek(offset)
        file.truncate()
        file.write(piece)
        if not last:
            return b""
        with self._files.pop(key):
            file.seek(0)
            return file.read()

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

"""How a worker reads and writes a folder's files: by itself, or else through the driver.

A worker only ever creates files under new random names. The driver commits them, by moving them
into place or listing them in a checkpoint. It takes no more reports from a worker that was lost.
"""

import io
import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import IO, Any, Protocol, Self

from members import files
from members.errors import LostWorker, StorageError
from members.files import Readable
from members.usercode import one_line
from orchestrator import locations, outages
from orchestrator.locations import Location

PROBE_PREFIX = ".probe-"
PROBE_SECONDS = 20.0


class Storage(Protocol):
    """A folder's files, by their names within it."""

    @property
    def path(self) -> Any:
        """The folder, as a path for reading."""

    def file(self, name: str) -> Readable: ...

    def within(self, subfolder: str) -> Self: ...

    def create(self, name: str, chunks: Iterable[bytes]) -> None:
        """Write a file that does not exist yet. It is whole or absent."""

    def write(self, name: str, content: bytes) -> None:
        """Write a small file in one step, so that another worker may write the same one too."""


@dataclass(frozen=True)
class DirectStorage:
    path: Location

    def file(self, name: str) -> Readable:
        return self.path / name

    def within(self, subfolder: str) -> Self:
        return replace(self, path=self.path / subfolder)

    def create(self, name: str, chunks: Iterable[bytes]) -> None:
        with locations.creating(self.path / name) as file:
            for chunk in chunks:
                file.write(chunk)

    def write(self, name: str, content: bytes) -> None:
        locations.write(self.path / name, content)


@dataclass(frozen=True)
class ProbeResult:
    """The folder that a worker made as a test, or else why it could not, and when it began."""

    written: str = ""
    error: str = ""
    began: float = math.inf


@dataclass(frozen=True)
class Probe:
    """A folder's address, in a form that a worker can unpickle without the store's client."""

    address: str
    options: dict[str, Any] | None
    known_file: str = "run.json"

    @classmethod
    def of(cls, path: Location) -> Self:
        return cls(str(path), None if isinstance(path, Path) else {**path.storage_options})

    @property
    def location(self) -> Location:
        if self.options is None:
            return Path(self.address)
        return locations.remote_path(self.address, **self.options)

    def run(self) -> ProbeResult:
        """Try to read and write in the folder. An unreachable store or disk may never answer."""
        outages.keep_quiet()
        results: list[ProbeResult] = []
        began = time.time()
        thread = threading.Thread(target=lambda: results.append(self._try()), daemon=True)
        thread.start()
        thread.join(PROBE_SECONDS)
        result = results[0] if results else ProbeResult(error=f"no answer in {PROBE_SECONDS:g} s")
        return replace(result, began=began)

    def _try(self) -> ProbeResult:
        name = PROBE_PREFIX + secrets.token_hex(8)
        try:
            path = self.location
            locations.read(path / self.known_file)  # Otherwise the folder would be made here.
            locations.write(path / name / "test", b"test")
        except FileNotFoundError:
            return ProbeResult(error="its machine does not have it")
        except Exception as error:  # Each store's client has errors of its own.
            return ProbeResult(error=one_line(error))
        return ProbeResult(written=name)


class _ProbedInOutage(LostWorker, ConnectionError):
    """The worker's task is retried. As an `OSError`, it also passes through the driver's proxy."""


class FileServer:
    """The driver's side: checks workers' probes, and reads and writes for those that failed."""

    def __init__(self, path: Location, note: Callable[[str], None] = lambda _: None) -> None:
        self.path, self._note = path, note
        self._noted: set[str] = set()
        self.probe = Probe.of(path)
        self._uploads: dict[str, tuple[IO[bytes], ExitStack]] = {}
        self._is_closed = False

    def passes(self, result: ProbeResult, node: str) -> bool:
        """Whether the worker can use the folder itself. Each reason why not is noted once.

        A probe that met an outage proves nothing, so its worker is replaced once that is over.
        """
        if result.error and not isinstance(self.path, Path):
            self.is_file("run.json")  # Waits for the store.
            if outages.was_away_since(result.began):
                raise _ProbedInOutage(f"the worker on {node} started while the store was away")
        if (error := self.access_error(result)) and error not in self._noted:
            self._noted.add(error)
            self._note(
                f"The worker on {node} cannot use the folder ({error}), so its files pass through "
                "the driver; a shared disk or a bucket is faster"
            )
        return not error

    def access_error(self, result: ProbeResult) -> str:
        if result.error:
            return result.error
        test = self.path / result.written / "test"
        if not test.exists():
            return "it has another folder at that path"
        try:
            locations.remove_folder(test.parent)
        except StorageError:
            return "the driver may not change the files that it writes"
        return ""

    def is_file(self, name: str) -> bool:
        return (self.path / name).is_file()

    def size(self, name: str) -> int:
        return (self.path / name).stat().st_size

    def read(self, name: str, start: int, count: int) -> bytes:
        return locations.read_part(self.path / name, start, count)

    def write(self, name: str, content: bytes) -> None:
        locations.write(self.path / name, content)

    def append(self, name: str, chunk: bytes) -> None:
        """Add a chunk to a new file. An empty one ends it."""
        if self._is_closed:
            raise StorageError(f"the driver has left {self.path}")
        with ExitStack() as stack:
            if name in self._uploads:
                file, opened = self._uploads.pop(name)
                stack.enter_context(opened)
            else:
                file = stack.enter_context(locations.creating(self.path / name))
            if chunk:
                file.write(chunk)
                self._uploads[name] = file, stack.pop_all()

    def close(self) -> None:
        """Discard the files that lost workers left unfinished, and accept no more."""
        self._is_closed = True
        while self._uploads:
            _, (_, opened) = self._uploads.popitem()
            opened.__exit__(StorageError, StorageError("its worker was lost"), None)


def storage_on(node: str, probe: Probe, server: Any) -> Storage:
    """Return this worker's way to a folder. `server` is a proxy for the driver's `FileServer`."""
    if server.passes(probe.run(), node):
        return DirectStorage(probe.location)
    return RelayedStorage(server, probe.address)


@dataclass(frozen=True)
class RelayedStorage:
    """Sends every byte through `server`, a proxy for the driver's `FileServer`, in chunks."""

    server: Any
    address: str
    subfolder: str = ""

    @property
    def path(self) -> "RelayedPath":
        return RelayedPath(self.server, self.address, PurePosixPath(self.subfolder))

    def file(self, name: str) -> Readable:
        return self.path / name

    def within(self, subfolder: str) -> Self:
        return replace(self, subfolder=f"{self.subfolder}{subfolder}/")

    def create(self, name: str, chunks: Iterable[bytes]) -> None:
        for chunk in chain(filter(None, chunks), [b""]):
            self.server.append(self.subfolder + name, chunk)

    def write(self, name: str, content: bytes) -> None:
        self.server.write(self.subfolder + name, content)


@dataclass(frozen=True)
class RelayedPath:
    """A path inside the folder at `address`, with the methods of `pathlib` that read a file."""

    server: Any
    address: str
    inside: PurePosixPath

    def __str__(self) -> str:
        return f"{self.address}/{self.inside}"

    def __truediv__(self, name: str) -> "RelayedPath":
        return replace(self, inside=self.inside / name)

    @property
    def name(self) -> str:
        return self.inside.name

    def is_file(self) -> bool:
        return bool(self.server.is_file(str(self.inside)))

    exists = is_file

    def open(self, mode: str) -> io.BufferedReader:
        # Python 3.14's default would fetch 128 kB to read a header.
        return io.BufferedReader(_RelayedReader(self.server, str(self.inside)), buffer_size=8192)

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return file.read(self.server.size(str(self.inside)))


class _RelayedReader(io.RawIOBase):
    def __init__(self, server: Any, name: str) -> None:
        self._server, self._name, self._position = server, name, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            offset += self._server.size(self._name)
        self._position = offset + (self._position if whence == os.SEEK_CUR else 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        chunk = self._server.read(self._name, self._position, min(len(buffer), files.CHUNK_BYTES))
        buffer[: len(chunk)] = chunk
        self._position += len(chunk)
        return len(chunk)

"""The folder of prepared data. It has a subfolder for each version of a source's files.

There, `KEY.json` describes what the settings of that key prepared, and names its arrays and its
shards. Those are named by their content, so commands may prepare at once, and they share files.
"""

import hashlib
import io
import json
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from members.data.shards import BLOCK, Shards, blocks_of
from members.errors import DamagedError, StorageError
from members.usercode import one_line
from orchestrator import locations
from orchestrator.data.dataset import digest_of
from orchestrator.devices import Notify
from orchestrator.locations import Location
from orchestrator.store.storage import Probe, Storage
from orchestrator.streaming.workers import Workers

FOLDER = ".multiswag-data"
# It is part of every key, so data that was prepared in another way is never read.
VERSION = 1
SHARD_BYTES = 2**24
# A worker that could not read the folder itself asks the driver for this long.
RELAY_SECONDS = 60.0

Json = dict[str, Any]
Arrays = dict[str, NDArray[Any]]


class Shard(NamedTuple):
    name: str
    blocks: NDArray[Any]


@dataclass(frozen=True)
class ShardWriter:
    """Stores shards for a worker. `unmixed_folder` has those that are read only to be mixed."""

    storage: Callable[[], Storage]
    unmixed_folder: str

    def final(self, records: NDArray[Any], folder: str = "") -> Shard:
        name = f"{folder}{_digest(content := records.tobytes())}.shard"
        self.storage().write(name, content)
        return Shard(name, blocks_of(records))

    def unmixed(self, records: NDArray[Any]) -> Shard:
        return self.final(records, self.unmixed_folder)


def digest_of_shards(shards: Sequence[Shard], *more: NDArray[Any]) -> str:
    names = " ".join(one.name.rpartition("/")[2] for one in shards)
    return digest_of(np.frombuffer(names.encode(), np.uint8), *more)


class Prepared(NamedTuple):
    """What preparing found. `shards` has each split's type of record, and its files in order."""

    facts: Json
    arrays: Arrays
    shards: Mapping[str, tuple[np.dtype[Any], Sequence[Shard]]]


class Stored(NamedTuple):
    facts: Json
    arrays: Arrays
    shards: dict[str, Shards]


@dataclass
class ShardFolder:
    """Reads shards by itself, or else through `relay`."""

    folder: Probe
    relay: Storage | None = None
    _relayed_until: float = -np.inf

    def read(self, name: str, start: int, count: int) -> bytes:
        try:
            if time.monotonic() > self._relayed_until:
                return locations.read_part(self.folder.location / name, start, count)
        except Exception as error:  # Each store's client has errors of its own.
            if not self.relay:
                raise self._unread(name, error) from error
            self._relayed_until = time.monotonic() + RELAY_SECONDS
        assert self.relay
        try:
            with self.relay.file(name).open("rb") as file:
                file.seek(start)
                return bytes(file.read(count))
        except OSError as error:
            raise self._unread(name, error) from error

    def damaged(self, name: str) -> Exception:
        return DamagedError(
            f"{self.folder.address}/{name} is damaged: delete it, and the same command prepares "
            "the data again"
        )

    def _unread(self, name: str, error: Exception) -> Exception:
        return StorageError(
            f"{self.folder.address}/{name} cannot be read ({one_line(error)}); if it was deleted, "
            "the same command prepares the data again"
        )


class SourceCache:
    """The subfolder of `cache` for the files that are called `name` and have that `digest`."""

    def __init__(self, cache: Location, name: str, digest: str) -> None:
        self._cache = cache
        self.path = cache / f"{re.sub(r'[^A-Za-z0-9_-]+', '-', name)[:40].strip('-')}-{digest[:16]}"

    @contextmanager
    def writer(self, workers: Workers, note: Notify, settings: Json) -> Iterator[ShardWriter]:
        """Unmixed shards end with the block. A later try replaces any that a kill leaves."""
        unmixed = f"unmixed-{self._index(settings).stem}"
        try:
            yield ShardWriter(self.storage(workers, note), f"{unmixed}/")
        finally:
            locations.remove_folder(self.path / unmixed)

    def shards(self, record: np.dtype[Any], written: Sequence[Shard]) -> Shards:
        blocks = np.concatenate([np.empty(0, BLOCK), *(one.blocks for one in written)])
        blocks["shard"] = np.repeat(range(len(written)), [len(one.blocks) for one in written])
        names = [one.name for one in written]
        return Shards(record, names, blocks, ShardFolder(Probe.of(self.path)))

    def storage(self, workers: Workers, note: Notify) -> Callable[[], Storage]:
        """Make the folder, and return a function that gives a worker its way to write there."""
        try:
            for folder in (self._cache, self.path):  # Workers look for the second.
                locations.write(folder / ".gitignore", b"*\n")
        except StorageError as error:
            raise StorageError(f"{error}; give another folder as data.cache") from error
        return workers.way_to(self.path / ".gitignore", note)

    def save(self, prepared: Prepared, settings: Sequence[Json]) -> None:
        """Store it as what each of those settings gives."""
        arrays, splits = dict(prepared.arrays), {}
        for split, (record, shards) in prepared.shards.items():
            blocks = self.shards(record, shards).blocks
            arrays[f"blocks of {split}"], arrays[f"record of {split}"] = blocks, np.empty(0, record)
            splits[split] = [one.name for one in shards]
        np.savez(file := io.BytesIO(), allow_pickle=False, **arrays)
        name = f"{_digest(file.getvalue())}.npz"
        locations.write(self.path / name, file.getvalue())
        index = json.dumps({"arrays": name, "shards": splits, "facts": prepared.facts}).encode()
        for one in settings:
            locations.write(self._index(one), index)

    def load(self, settings: Json) -> Stored | None:
        """Return None if it was not prepared, or if any of its files is gone or unreadable."""
        with suppress(FileNotFoundError, ValueError, KeyError, BadZipFile, EOFError):
            index = json.loads(locations.read(self._index(settings)))
            arrays = dict(np.load(io.BytesIO(locations.read(self.path / index["arrays"]))))
            files, present = ShardFolder(Probe.of(self.path)), set(locations.files_in(self.path))
            shards = {
                split: Shards(
                    arrays[f"record of {split}"].dtype, names, arrays[f"blocks of {split}"], files
                )
                for split, names in index["shards"].items()
            }
            if all(present.issuperset(one.names) for one in shards.values()):
                return Stored(index["facts"], arrays, shards)
        return None

    def _index(self, settings: Json) -> Location:
        key = _digest(json.dumps([VERSION, settings], sort_keys=True).encode())
        return self.path / f"{key}.json"


def relayed(shards: Shards, relay_to: Callable[[Location], Storage]) -> Shards:
    """Return the shards for workers, which may have to read them through the driver."""
    assert isinstance(shards.files, ShardFolder)
    folder = shards.files.folder
    return replace(shards, files=ShardFolder(folder, relay_to(folder.location)))


def rows_per_shard(record: np.dtype[Any]) -> int:
    return max(SHARD_BYTES // record.itemsize, 1)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]

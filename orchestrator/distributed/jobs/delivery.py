"""Bring local files to the head, once for each content.

An errand says which it lacks. They travel in parts through Ray's store of packages, from which the
errand moves each to the head's disk at once: a package is kept in memory, and soon expires.
"""

import io
import os
import socket
import tempfile
import time
import zipfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from ray._raylet import GcsClient  # type: ignore[attr-defined]
from rich.console import Console
from rich.filesize import decimal

from members.errors import InputError, error_context
from members.sent import PACKAGE
from orchestrator.devices import to_stderr
from orchestrator.distributed.jobs.client import POLL_SECONDS, Jobs
from orchestrator.distributed.jobs.dashboard import ANSWER_SECONDS
from orchestrator.distributed.jobs.errands import Errand, answer
from orchestrator.locations import from_home
from orchestrator.store import archiving, contents, head

# The most that a job is sent, and the most in a path that every worker needs. That becomes one of
# Ray's packages, which hold 512 MiB.
MOST_BYTES, MOST_WORKER_BYTES = 2 * 10**9, 500 * 10**6
# The dashboard takes 100 MiB in a request. A part's first byte says whether it is the last.
PART_BYTES, LAST, NOT_LAST = 2**24, b".", b"+"
# How long the errand waits for the next part.
PART_SECONDS = 900
# The argument and the setting that name runs.
_RUNS = ("RUN", "reuse", "model.start_from")


@dataclass(frozen=True)
class Parcel:
    """A local file or folder. It has no `digest` if it is too large to send.

    If it is a fetched copy of a run, `run` is that run's id.
    """

    key: str
    path: str
    name: str
    size: int
    digest: str | None
    run: str | None
    for_workers: bool


class Delivery(NamedTuple):
    """Where the cluster has each path, the digests that it keeps, and the workers' packages."""

    places: dict[str, str]
    digests: dict[str, str]
    packages: list[str]


class Shipment:
    """Local paths, each with the setting that names it, and their content as it is now.

    A job that is sent again thus gets what it had before, if the head still has that.
    """

    def __init__(self, paths: Mapping[str, str], for_workers: Collection[str]) -> None:
        # A path within another travels as a part of it. A run may be on the cluster already.
        plain = [path for path in paths if paths[path] not in _RUNS]
        self._outer = {path: path for path in paths}
        for path in plain:
            self._outer[path] = min(filter(Path(path).is_relative_to, plain), key=len)
        shared = {self._outer[path] for path in paths if path in for_workers}
        self._parcels = list(_parcels({one: paths[one] for one in self._outer.values()}, shared))

    def deliver(self, jobs: Jobs) -> Delivery:
        """Send what the head lacks."""
        if not (parcels := self._parcels):
            return Delivery({}, {}, [])

        def talk(errand: Errand) -> Delivery:
            for parcel in (parcels[index] for index in errand.next_answer()):
                to_stderr(f"Sending {parcel.path} ({decimal(parcel.size)})")
                _upload(errand, parcel)
            return Delivery(*errand.next_answer())

        found = Errand(jobs, receive, parcels=list(map(asdict, parcels))).run(talk)
        for parcel in parcels:
            if parcel.digest is None and found.places[parcel.path] == parcel.path:
                to_stderr(
                    f"{parcel.path} is too large to send or compare, so the head's own is used"
                )
        for path, outer in self._outer.items():
            found.places[path] = found.places[outer] + path.removeprefix(outer).replace(os.sep, "/")
        return found


def _parcels(paths: Mapping[str, str], shared: Collection[str]) -> Iterator[Parcel]:
    """Describe the paths. The smallest get the room that there is."""
    sizes, room = {}, MOST_BYTES
    for path, key in paths.items():
        with error_context(key):
            sizes[path] = contents.size_of(Path(path), MOST_BYTES)
    for path in sorted(paths, key=sizes.__getitem__):
        local, size = Path(path), sizes[path]
        fits = size <= min(room, MOST_WORKER_BYTES if path in shared else room)
        room -= size * fits
        digest = contents.digest_of(local) if fits else None
        run = archiving.copied_run(local) if paths[path] in _RUNS else None
        size = local.stat().st_size if local.is_file() else size
        yield Parcel(paths[path], path, local.name, size, digest, run, path in shared)


def _upload(errand: Errand, parcel: Parcel) -> None:
    with tempfile.TemporaryFile() as archive, Console(stderr=True).status("Packing") as shown:
        contents.pack(Path(parcel.path), archive)
        size = archive.tell()
        archive.seek(0)
        for index, start in enumerate(range(0, size, PART_BYTES)):
            shown.update(f"Sending: {start / size:.0%}")
            part = (LAST if start + PART_BYTES >= size else NOT_LAST) + archive.read(PART_BYTES)
            errand.upload(_part_name(errand.name, parcel, index), part)


def receive(name: str, parcels: list[dict[str, Any]]) -> None:
    """On the head, answer with the parcels that it lacks, and then with where it has each."""
    store, gcs = head.sent_contents(), GcsClient(address=os.environ["RAY_ADDRESS"])
    found, missing = Delivery({}, {}, []), dict[str, int]()
    listed = [Parcel(**one) for one in parcels]
    for index, parcel in enumerate(listed):
        if place := _already_here(parcel):
            found.places[parcel.path] = place
        elif parcel.digest is None:
            raise InputError(_too_large(parcel))
        else:
            found.digests[parcel.path] = parcel.digest
            if not store.has(parcel.digest):
                missing.setdefault(parcel.digest, index)
    store.remove(store.unused())
    answer(list(missing.values()))
    for digest, index in missing.items():
        store.add(digest, listed[index].name, _parts(gcs, name, listed[index]))
    for parcel in (one for one in listed if one.path in found.digests):
        kept = store.place(found.digests[parcel.path], parcel.name)
        found.places[parcel.path] = str(kept)
        if parcel.for_workers:
            found.places[parcel.path] = inside = f"{PACKAGE}{parcel.digest}/{parcel.name}"
            found.packages.append(f"gcs://_ray_pkg_{name}-{len(found.packages)}.zip")
            _publish(gcs, found.packages[-1], kept, inside)
    answer(found)


def _already_here(parcel: Parcel) -> str | None:
    """Return the run of which it is a copy, or its own path if the head has the same there."""
    if parcel.run and (storage := head.original_of(parcel.path, parcel.run)):
        return storage
    path = Path(str(from_home(parcel.path)))
    if not path.exists() or (path.is_file() and path.stat().st_size != parcel.size):
        return None
    if parcel.digest is None:
        return parcel.path
    if parcel.for_workers:  # They may lack what the head has.
        return None
    is_small = contents.size_of(path, MOST_BYTES) <= MOST_BYTES
    return parcel.path if is_small and contents.digest_of(path) == parcel.digest else None


def _too_large(parcel: Parcel) -> str:
    most = f"{decimal(MOST_BYTES)} in all"
    where = (
        f"on the head ({socket.gethostname()}) or a disk that it mounts, and give its path there"
    )
    if parcel.for_workers:
        most = f"{decimal(MOST_WORKER_BYTES)} that workers read"
        where = "on a disk that every node mounts, and give its path there"
    elif parcel.key not in ("model.name", "MODEL", "INPUT") and not parcel.key.endswith(".root"):
        where += "; or put it in a bucket, and give its URI"
    return f"{parcel.key}: {parcel.path} is too large, since a job is sent {most}. Put it {where}"


def _parts(gcs: Any, errand: str, parcel: Parcel) -> Iterator[bytes]:
    for index in count():
        key = f"gcs://{_part_name(errand, parcel, index)}".encode()
        deadline = time.monotonic() + PART_SECONDS
        while not (part := gcs.internal_kv_get(key, None, ANSWER_SECONDS)):
            if time.monotonic() > deadline:  # A client that comes back starts another errand.
                raise SystemExit
            time.sleep(POLL_SECONDS / 5)
        gcs.internal_kv_del(key, False, None, ANSWER_SECONDS)
        yield part[1:]
        if part[:1] == LAST:
            return


def _part_name(errand: str, parcel: Parcel, index: int) -> str:
    return f"_ray_pkg_{errand}-{parcel.digest}-{index}.zip"


def _publish(gcs: Any, uri: str, path: Path, inside: str) -> None:
    """Make a package of it, which Ray unpacks on each node that the job uses."""
    with zipfile.ZipFile(package := io.BytesIO(), "w", strict_timestamps=False) as archive:
        for entry in contents.entries(path):
            archive.write(entry, inside / entry.relative_to(path))
    gcs.internal_kv_put(uri.encode(), package.getvalue(), True, None, PART_SECONDS)

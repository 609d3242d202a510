"""Allow one driver in a folder: by a file lock on a disk, or by a lease in an object store."""

import json
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from upath import UPath

from members.errors import InputError, StorageError
from orchestrator import locations, outages
from orchestrator.locations import Location

LEASE_SECONDS = 20.0
LOOKS = 40


class DiskLock:
    """A file lock, which the operating system releases when its holder dies."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = FileLock(path, thread_local=False)

    def acquire(self) -> bool:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=0.5)  # `is_held` takes it for a moment.
        except Timeout:
            return False
        except (OSError, NotImplementedError) as error:  # The second, on a disk without locks.
            raise StorageError.writing(self._path, error) from error
        return True

    def release(self) -> None:
        self._lock.release()

    def check(self) -> None:
        """Unlike a lease, it cannot be lost."""

    def is_held(self) -> bool | None:
        """Whether any driver holds it; None if that cannot be told."""
        try:
            if self._path.exists():
                self._lock.acquire(blocking=False)
                self._lock.release()
        except Timeout:
            return True
        except (OSError, NotImplementedError):
            return None
        return False


class Lease:
    """A lock for object stores. Its holder creates the next numbered file and keeps renewing it.

    Only one contender can create a file. A lease that stays unchanged for `LEASE_SECONDS` has
    expired, so no two clocks are compared.

    A contender that finds the lease renewed after all withdraws by deleting its own file. So a file
    that vanishes never means a free lease: the previous holder was alive a moment ago.

    The holder waits out an outage. Its other writes then wait until it has renewed the lease.
    """

    def __init__(self, folder: UPath) -> None:
        self._folder = folder
        self._number = 0
        self._safe_until = 0.0
        self._failure: Exception | None = None
        self._guarded = folder.parent.path.rstrip("/") + "/"
        self._renewing = threading.Lock()
        self._released = threading.Event()

    def acquire(self) -> bool:
        last = self._last()
        try:
            seen = self._renewed(last)
            # Looks are counted and not timed, since the holder cannot renew during an outage.
            for _ in range(LOOKS):
                if seen is None:
                    break
                time.sleep(LEASE_SECONDS / LOOKS)
                if (now := self._renewed(last)) not in (seen, None):
                    return False
                seen = now
        except FileNotFoundError:
            return False
        self._number, start = last + 1, time.monotonic()
        if not self._create():
            return False
        if not self._is_unopposed(last, seen):
            with suppress(FileNotFoundError):  # `unlink` would take [ ] in the URI for a pattern.
                self._folder.fs.rm_file(self._file(self._number).path)
            return False
        self._safe_until = start + LEASE_SECONDS / 2
        outages.guards[self._guarded] = self._allows
        threading.Thread(target=self._keep, daemon=True).start()
        return True

    def release(self) -> None:
        if outages.guards.get(self._guarded) == self._allows:
            del outages.guards[self._guarded]
        with self._renewing, suppress(StorageError):
            self._released.set()
            locations.write(self._file(self._number), b'{"renewed": null}')

    def check(self) -> None:
        """Raise unless the holder may still write."""
        if time.monotonic() > self._safe_until:
            self._renew()

    def is_held(self) -> bool:
        try:
            renewed = self._renewed(self._last())
        except FileNotFoundError:
            return True
        return renewed is not None and time.time() - renewed < LEASE_SECONDS

    def _create(self) -> bool:
        file, stamp = self._file(self._number), _stamp()
        try:
            self._folder.fs.pipe_file(file.path, stamp, mode="create")
        except FileExistsError:  # It is ours if an earlier try made it, and lost its answer.
            with suppress(FileNotFoundError):
                return locations.read(file) == stamp
            return False
        except Exception as error:
            raise StorageError.writing(self._folder.parent, error) from error
        return True

    def _allows(self, path: str) -> bool:
        """Whether `path` may be written now. If not, `_keep` is about to find out."""
        if time.monotonic() <= self._safe_until or path.startswith(f"{self._folder.path}/"):
            return True
        if self._failure:
            raise StorageError(str(self._failure))
        return False

    def _is_unopposed(self, last: int, seen: float | None) -> bool:
        """Whether the previous lease stayed expired, and no later one exists.

        A holder writes and then looks for a successor, so one of the two sees the other. A
        withdrawal can leave a free number below a later holder's, and taking it wins nothing.
        """
        try:
            return self._renewed(last) in (seen, None) and self._last() <= self._number
        except FileNotFoundError:
            return False

    def _keep(self) -> None:
        while True:
            # A renewal that has waited for the store is out of date, so the next follows at once.
            is_due = time.monotonic() > self._safe_until and not self._failure
            if self._released.wait(0 if is_due else LEASE_SECONDS / 5):
                return
            try:
                self._renew()
            except Exception as error:  # `check` renews again, and raises in the driver's thread.
                self._failure = error

    def _renew(self) -> None:
        with self._renewing:
            if self._released.is_set():
                return
            start = time.monotonic()
            locations.write(self._file(self._number), _stamp())
            if self._last() != self._number:
                self._safe_until = 0
                raise StorageError(f"another multiswag has taken over {self._folder.parent}")
            self._safe_until, self._failure = start + LEASE_SECONDS / 2, None

    def _last(self) -> int:
        names = (name.removesuffix(".json") for name in locations.files_in(self._folder))
        return max((int(name) for name in names if name.isdecimal()), default=0)

    def _renewed(self, number: int) -> float | None:
        try:
            return json.loads(locations.read(self._file(number)))["renewed"] if number else None
        except (ValueError, KeyError, TypeError):
            return 0  # Damaged: it expires like any other, unless its holder renews it.

    def _file(self, number: int) -> UPath:
        return self._folder / f"{number}.json"


def _stamp() -> bytes:
    return json.dumps({"renewed": time.time(), "token": secrets.token_hex(8)}).encode()


def lock_of(folder: Location) -> DiskLock | Lease:
    return DiskLock(folder / ".lock") if isinstance(folder, Path) else Lease(folder / ".lease")


@contextmanager
def holding(folder: Location) -> Iterator[DiskLock | Lease]:
    lock = lock_of(folder)
    if not lock.acquire():
        raise InputError(f"another multiswag is at work in {folder}")
    try:
        yield lock
    except StorageError as error:  # After Ctrl-C, clearing up does not wait for a store.
        if interruption := outages.interruption_behind(error):
            raise interruption from None
        raise
    finally:
        lock.release()


class Lockable:
    """A folder at `path`, in which only the driver that holds its lock writes."""

    path: Location
    _lock: DiskLock | Lease | None = None

    def is_held(self) -> bool | None:
        return lock_of(self.path).is_held()

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            with holding(self.path) as self._lock:
                vars(self).pop("record", None)  # Another driver may have outdated the cached one.
                yield
        finally:
            self._lock = None

    def _check_lock(self) -> None:
        if self._lock:
            self._lock.check()

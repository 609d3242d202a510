"""Wait for an object store that has gone away, and say when it goes and when it is back.

Requests are coroutines, which all run in fsspec's one thread. Only that thread changes a `Store`.
"""

import asyncio
import math
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from members.errors import StorageError, first_line
from members.redaction import redacted

LIMIT_SECONDS = 3600.0
# A store that has never answered may be a wrong address, so it gets only this long.
FIRST_CONTACT_SECONDS = 8.0
# With this variable set, the driver awaits such a store too. A job that is started again has it.
AWAIT_VARIABLE = "MULTISWAG_AWAIT_STORE"
# A shorter outage is not mentioned. A worker leaves that to the driver for much longer, but not for
# ever, since it may be the only one that is cut off.
TELLING_SECONDS, WORKERS_TELLING_SECONDS = 3.0, 600.0
LONGEST_PAUSE_SECONDS, POLL_SECONDS = 2.0, 0.2

T = TypeVar("T")

_stores: dict[str, "Store"] = {}
_is_worker = False
_ctrl_c_checks: list[Callable[[], bool]] = []
# For each leased folder, whether a path in it may be written now. It raises if the lease is lost.
guards: dict[str, Callable[[str], bool]] = {}


def is_waiting() -> bool:
    """Whether any thread of this process is in a request to a store, or waits for one to return."""
    return any(store.requests for store in list(_stores.values()))


def keep_quiet() -> None:
    """Leave it to the driver to mention outages. A worker calls this."""
    global _is_worker
    _is_worker = True


@contextmanager
def hearing_caught_ctrl_c() -> Iterator[None]:
    """End a wait at Ctrl-C, though the block catches that with a handler which removes itself.

    Ray Tune does so, and would act on it only once the store is back.
    """
    original, was_replaced = signal.getsignal(signal.SIGINT), False

    def was_pressed() -> bool:
        nonlocal was_replaced
        is_replaced = signal.getsignal(signal.SIGINT) is not original
        was_replaced |= is_replaced
        return was_replaced and not is_replaced

    _ctrl_c_checks.append(was_pressed)
    try:
        yield
    except Exception:
        if was_pressed():
            raise KeyboardInterrupt from None
        raise
    finally:
        _ctrl_c_checks.remove(was_pressed)


def was_away_since(moment: float) -> bool:
    """Whether a store was away at or after that time of day."""
    return any(store.last_away >= moment for store in list(_stores.values()))


def may_write(path: str) -> bool:
    """Hold a write back until its lease is renewed, since another driver may have come."""
    return all(guard(path) for folder, guard in list(guards.items()) if path.startswith(folder))


def store_at(endpoint: str, is_outage: Callable[[Exception], bool]) -> "Store":
    if endpoint not in _stores:
        _stores[endpoint] = Store(endpoint, is_outage)
    return _stores[endpoint]


class Store:
    """What this process knows of one store. `is_outage` tells a failure from a refusal."""

    def __init__(self, endpoint: str, is_outage: Callable[[Exception], bool]) -> None:
        self._name, self._is_outage = f"The store at {redacted(endpoint)}", is_outage
        self.requests = 0
        # The time of day of the last failure in an outage that was long enough to mention.
        self.last_away = -math.inf
        self._has_answered = os.environ.get(AWAIT_VARIABLE) == "1"
        self._is_failing = False
        # The requests that have failed so far, and when the outage began if it was mentioned.
        self._retrying: set[object] = set()
        self._away_since: float | None = None

    async def answer(
        self, request: Callable[[], Awaitable[T]], may_start: Callable[[], bool] = lambda: True
    ) -> T:
        """Repeat `request` until the store grants or refuses it. Each try awaits `may_start`."""
        began, pause = time.monotonic(), POLL_SECONDS / 2
        self.requests += 1
        try:
            while True:
                while not may_start():
                    self._check_limit(began, "its lease could not be renewed")
                    await self._watched(asyncio.sleep, POLL_SECONDS)
                outcome = await self._watched(request)
                error = outcome.exception()
                if not isinstance(error, Exception) or not self._is_outage(error):
                    self._answered(request)
                    return outcome.result()
                self._failed(request, began, error)
                await self._watched(asyncio.sleep, random.SystemRandom().uniform(pause / 2, pause))
                pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
        finally:
            self.requests -= 1
            self._retrying.discard(request)

    async def _watched(
        self, work: Callable[..., Awaitable[T]], *arguments: float
    ) -> asyncio.Future[T]:
        """Wait for `work`, unless the store is failing while the program tries to end."""
        task = asyncio.ensure_future(work(*arguments))
        try:
            while not task.done():
                if _is_interrupted() and self._is_failing:
                    raise self._given_up("does not answer")
                await asyncio.wait([task], timeout=POLL_SECONDS)
        finally:
            task.cancel()
        return task

    def _answered(self, request: object) -> None:
        self._has_answered, self._is_failing = True, False
        # One request may keep failing while others pass, as under throttling.
        if self._away_since is not None and self._retrying <= {request}:
            _tell(f"{self._name} is back after {time.monotonic() - self._away_since:.0f} s")
            self._away_since = None

    def _failed(self, request: object, began: float, error: Exception) -> None:
        self._is_failing, waited = True, time.monotonic() - began
        if not self._has_answered:
            if waited >= FIRST_CONTACT_SECONDS:
                cause = first_line(error)
                raise StorageError(f"{self._name} does not answer ({cause})") from error
            return
        self._retrying.add(request)
        self._check_limit(began, first_line(error))
        if waited >= (WORKERS_TELLING_SECONDS if _is_worker else TELLING_SECONDS):
            self.last_away = time.time()
            if self._away_since is None:
                self._away_since = began
                _tell(f"{self._name} is away: waiting up to {LIMIT_SECONDS / 60:g} minutes for it")

    def _check_limit(self, began: float, cause: str) -> None:
        if time.monotonic() - began >= LIMIT_SECONDS:
            raise self._given_up(f"has been away for {LIMIT_SECONDS / 60:g} minutes ({cause})")

    def _given_up(self, state: str) -> StorageError:
        """Treat the store as unknown again, so that other requests and clearing up do not wait."""
        self._has_answered, self._away_since = False, None
        return StorageError(f"{self._name} {state}. Once it is back, the same command resumes")


def _is_interrupted() -> bool:
    """Whether the main thread is clearing up after Ctrl-C or an exit, wherever that reached it."""
    handled = sys._current_exceptions().get(threading.main_thread().ident or 0)
    error = handled[1] if isinstance(handled, tuple) else handled  # Python 3.11 gives a tuple.
    return bool(interruption_behind(error)) or any(check() for check in list(_ctrl_c_checks))


def interruption_behind(error: BaseException | None) -> BaseException | None:
    """Return the Ctrl-C or exit that `error` is, or that was being handled when it was raised."""
    # A subclass only cancels some of the work, and the command may go on.
    while error is not None and type(error) not in (KeyboardInterrupt, SystemExit):
        error = error.__context__
    return error


def _tell(line: str) -> None:
    if os.environ.get("MULTISWAG_QUIET", "") in ("", "0"):
        with suppress(OSError, ValueError):  # A closed stream must not fail the request.
            print(line, file=sys.stderr, flush=True)

"""Feed one tracker from a background thread, so that its faults and delays stay out of the run."""

import math
import textwrap
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from queue import SimpleQueue

from members.redaction import redacted
from orchestrator.store.run_log import Ending
from orchestrator.tracking.interface import Reading, TrackedRun, Tracker

# During a run, a call that takes this long is reported. It may still succeed later.
SILENT_SECONDS = 60.0
# At the end, the wait for one call, counted from that call's start, and the wait for all of them.
LAST_CALL_SECONDS = 5.0
CLOSING_SECONDS = 30.0
# The wait at the end for a new database's tables.
CREATING_SECONDS = 120.0
POINTS_PER_CALL = 250


class Feed:
    """Sends each point once. `note` is called at most once, and never from the thread."""

    def __init__(self, tracker: Tracker, run: TrackedRun, note: Callable[[str], None]) -> None:
        self._tracker, self._note = tracker, note
        # A curve's newer history replaces one that still waits, so a slow tracker gets fewer calls.
        self._waiting: dict[Hashable, Callable[[], None]] = {}
        self._turns: SimpleQueue[Hashable] = SimpleQueue()
        self._last: dict[int | None, dict[str, Reading]] = {}
        self._busy_since: float | None = None
        self._past_creating = threading.Event()
        self._failure = ""
        self._stopped = self._noted = False
        self.open(run)
        # As a daemon, a thread that is stuck in a request does not hold up the process's exit.
        self._thread = threading.Thread(target=self._work, name="tracking", daemon=True)
        self._thread.start()

    def open(self, run: TrackedRun) -> None:
        self._put("open", partial(self._tracker.open, run))

    def curves(self, member: int, phase: str, points: Callable[[], Iterable[Reading]]) -> None:
        """Send the points that lie past those already stored. The thread calls `points`."""
        self._put((member, phase), lambda: self._send_curves(member, points()))

    def scores(self, scores: Callable[[], dict[str, float]]) -> None:
        """Send the scores that are new or have changed, each at its series' next step."""
        self._put("scores", lambda: self._send_scores(scores()))

    def end(self, ending: Ending) -> None:
        self._put("close", partial(self._close, ending))

    def wait(self) -> None:
        """After `end`, wait for the tracker as long as it answers promptly, then abandon it."""
        try:
            self._past_creating.wait(CREATING_SECONDS)
            deadline = time.monotonic() + CLOSING_SECONDS
            while self._thread.is_alive():
                if self._silence() > LAST_CALL_SECONDS:
                    return self._report("does not answer")
                if time.monotonic() > deadline:
                    return self._report("is too slow to wait for")
                self._thread.join(0.02)
            return self._check()
        finally:
            self._stopped = True

    def _put(self, key: Hashable, job: Callable[[], None]) -> None:
        if not self._stopped:
            self._waiting[key] = job
            self._turns.put(key)
        self._check()

    def _check(self) -> None:
        if self._failure:
            self._report(f"failed ({self._failure})")
        elif self._silence() > SILENT_SECONDS:
            self._report("does not answer")

    def _silence(self) -> float:
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def _report(self, problem: str) -> None:
        if not self._noted:
            self._noted = True
            self._note(
                f"{self._tracker.NAME} {problem}. The run is not affected, and the same command "
                f"again sends what {self._tracker.NAME} lacks"
            )

    def _work(self) -> None:
        try:
            self._timed(self._tracker.create_store)
            self._past_creating.set()
            while not self._stopped:
                if job := self._waiting.pop(self._turns.get(), None):
                    self._timed(job)
        except Exception as error:  # Each library and store has errors of its own.
            text = redacted(f"{type(error).__name__}: {error}")
            self._failure, self._stopped = textwrap.shorten(text, 500, placeholder=" ..."), True
            self._past_creating.set()

    def _timed(self, job: Callable[[], None]) -> None:
        self._busy_since = time.monotonic()
        try:
            job()
        finally:
            self._busy_since = None

    def _last_of(self, member: int | None) -> dict[str, Reading]:
        if member not in self._last:
            self._last[member] = {one.name: one for one in self._tracker.last_points(member)}
        return self._last[member]

    def _send_curves(self, member: int, points: Iterable[Reading]) -> None:
        if points := list(points):
            last = self._last_of(member)
            new = [one for one in points if one.name not in last or one.step > last[one.name].step]
            self._write(member, new)

    def _send_scores(self, scores: dict[str, float]) -> None:
        last, points = self._last_of(None), []
        for name, value in scores.items():
            before = last.get(name)
            # TensorBoard keeps seven digits.
            if not before or not math.isclose(before.value, value, rel_tol=2e-7, abs_tol=1e-37):
                points.append(Reading(name, before.step + 1 if before else 0, value))
        self._write(None, points)

    def _write(self, member: int | None, points: list[Reading]) -> None:
        for start in range(0, len(points), POINTS_PER_CALL):
            if self._stopped:
                return
            batch = points[start : start + POINTS_PER_CALL]
            self._busy_since = time.monotonic()
            self._tracker.write(member, batch)
            self._last[member] |= {point.name: point for point in batch}

    def _close(self, ending: Ending) -> None:
        self._tracker.close(ending)
        self._stopped = True

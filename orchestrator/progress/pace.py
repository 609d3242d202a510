"""The time that some work has left, from how quickly it has gone."""

import time
from collections import deque

# No pace is trusted until it has been watched for this long.
LEAST_SECONDS = 5.0


class Pace:
    """Uses the later half of the time so far, which forgets a slow start and work found stored."""

    def __init__(self) -> None:
        self._start, self._total = time.monotonic(), 0.0
        # Each time at which more was done, and how much.
        self._marks: deque[tuple[float, float]] = deque()

    def record(self, done: float, total: float) -> None:
        marks, now, self._total = self._marks, time.monotonic(), total
        if not marks or done != marks[-1][1]:
            marks.append((now, done))
        while len(marks) > 2 and marks[1][0] <= (self._start + now) / 2:
            marks.popleft()

    def seconds_left(self) -> float | None:
        """Return None if it is too early to tell."""
        (first, before), (last, done) = self._marks[0], self._marks[-1]
        if done <= before or last - self._start < LEAST_SECONDS:
            return None
        if len(self._marks) < 3 and done - before < self._total / 100:
            return None  # The time of a first small step is nearly all start-up.
        each = (last - first) / (done - before)
        # The clock runs down between marks, but by no more than one unit's time.
        left = self._total - done
        return each * left - min(time.monotonic() - last, each * min(left, 1))


def duration(seconds: float) -> str:
    """Round a time for reading, as in "40 s", "12 min" or "2.5 h"."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 48 * 3600 else f"{seconds / 86400:,.1f} days"

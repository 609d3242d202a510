"""Bring what tasks print, on any node, to their run's display, through Ray's log forwarding."""

import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ray._private import worker as ray_worker
from ray._private.ray_constants import LOG_PREFIX_ACTOR_NAME

from members.redaction import redacted

# The characters that are kept of each task's standard output, and again of its standard error.
MOST_CHARACTERS, LONGEST_LINE = 50_000, 1000
# Lines arrive a moment after their task has ended. A run waits this long for the last.
LATE_SECONDS = 5.0
# PyTorch advises against an option that data-parallel members need in order to resume exactly.
_NOT_FOR_USERS = "find_unused_parameters=True was specified"
_OF_RUN = " of run "
_RAYS_HANDLER = "ray_print_logs"
_dispatcher = ray_worker.global_worker_stdstream_dispatcher


class Labelled:
    """In a worker, tells Ray whose lines the block prints. `size` is then their number of bytes."""

    def __init__(self, label: str, run: int) -> None:
        self._name, self.size = f"{label}{_OF_RUN}{run}".replace("\n", " "), 0

    def __enter__(self) -> "Labelled":
        self._print(LOG_PREFIX_ACTOR_NAME + self._name)
        self._start = self._written()
        return self

    def __exit__(self, *_: object) -> None:
        self.size = self._written() - self._start
        if self.size:  # The last line may be unfinished.
            self._print("")
        self._print(LOG_PREFIX_ACTOR_NAME)  # What Ray prints as it ends the worker is its own.

    def _print(self, line: str) -> None:
        for stream in (sys.stdout, sys.stderr):
            print(line, file=stream, flush=True)

    def _written(self) -> int:
        worker = ray_worker.global_worker
        return int(worker.get_current_out_offset() + worker.get_current_err_offset())


@contextmanager
def quiet_ray() -> Iterator[None]:
    """Keep a Ray that multiswag has connected to from printing. An `Output` still gets its lines.

    Ray would print each lost node or worker with a stack trace, and has no switch for that.
    """
    printer = ray_worker.print_to_stdstream
    ray_worker.print_to_stdstream = lambda data, ignore_prefix: _dispatcher.emit(data)
    _dispatcher.remove_handler(_RAYS_HANDLER)
    try:
        yield
    finally:
        ray_worker.print_to_stdstream = printer


class Output:
    """Collects lines in Ray's thread. `deliver` passes them on in the driver's own.

    Ray's own messages go to `log`.
    """

    def __init__(self, log: Callable[[str], None]) -> None:
        self._log = log
        self._takers: dict[int, Callable[[str], None]] = {}
        self._lines: deque[tuple[int | None, str]] = deque()
        self._kept: Counter[tuple[int | None, str, bool]] = Counter()
        # Ray repeats some of its lines every second.
        self._said: set[str] = set()
        self._expected: Counter[int] = Counter()
        self._arrived: Counter[int | None] = Counter()
        # A caller's own Ray prints the lines itself, or else does not forward them.
        self.is_printed = any(name == _RAYS_HANDLER for name, _ in _dispatcher.handlers)
        self._is_forwarded = any(one.name == _RAYS_HANDLER for one in threading.enumerate())
        _dispatcher.add_handler(str(id(self)), self._collect)

    def follow(self, run: int, take: Callable[[str], None]) -> None:
        self._takers[run] = take

    def expect(self, run: int, size: int) -> None:
        self._expected[run] += size * self._is_forwarded

    def deliver(self) -> None:
        for _ in range(len(self._lines)):
            run, line = self._lines.popleft()
            (self._log if run is None else self._takers.get(run, self._log))(line)

    def finish(self, run: int) -> None:
        deadline = time.monotonic() + LATE_SECONDS
        while self._arrived[run] < self._expected[run] and time.monotonic() < deadline:
            time.sleep(0.05)
        self.deliver()
        del self._takers[run]

    def close(self) -> None:
        _dispatcher.remove_handler(str(id(self)))

    def _collect(self, batch: dict[str, Any]) -> None:
        label, _, number = (batch.get("actor_name") or "").rpartition(_OF_RUN)
        label, run = (label, int(number)) if label and number.isdecimal() else ("Ray", None)
        if batch.get("pid") == "autoscaler":  # Its whole status, every few seconds.
            return
        stream = run, label, batch["is_err"]
        for line in batch["lines"]:
            # A progress bar redraws its line after each carriage return.
            text = line.rpartition("\r")[2].rstrip()
            is_noise = _NOT_FOR_USERS in text or (run is None and text in self._said)
            if text and not is_noise and self._kept[stream] < MOST_CHARACTERS:
                if run is None:
                    self._said.add(text)
                text = f"[{label}] {redacted(text)[:LONGEST_LINE]}"  # A cut secret is not found.
                self._kept[stream] += len(text)
                self._lines.append((run, text))
                if self._kept[stream] >= MOST_CHARACTERS:
                    self._lines.append((run, f"[{label}] ... (the rest is only in Ray's logs)"))
            self._arrived[run] += len(line.encode()) + 1

"""Notice, in a worker, that its task has made no progress for far longer than its own pace.

Progress is a call of the network, or a report from the user's training function.
"""

import faulthandler
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath
from types import FrameType
from typing import Any, Self

from members import heartbeat
from members.errors import InputError
from orchestrator import outages
from orchestrator.actor.own.function import call_function
from orchestrator.actor.worker import Hung, Send
from orchestrator.progress.pace import duration

VARIABLE = "MULTISWAG_HUNG_SECONDS"
# A task is overdue after this many times its longest pause, but no sooner than this.
PAUSES, LEAST_SECONDS = 20, 120.0
# It gets this many times as long after each restart, in case it was only slow. So does its first
# step, which may compile the network.
GROWTH = 5
SAMPLE_SECONDS = 0.1
FRAMES_SHOWN = 8
# The descriptor, since the user's code may replace `sys.stderr` with something that has none.
STDERR = 2
# A thread in one of these waits for a disk or for the driver. A restart would not help it.
_WAITING = {"members.files", "orchestrator.locations", "orchestrator.distributed.driver_proxy"}
_OURS = ("members.", "orchestrator.")


@dataclass(frozen=True)
class Patience:
    """How long a task may pause, if it has been restarted for that `restarts` times."""

    least: float
    restarts: int = 0

    @classmethod
    def after(cls, restarts: int) -> Self:
        text = os.environ.get(VARIABLE) or str(LEAST_SECONDS)
        try:
            if 0 < (least := float(text)) < math.inf:
                return cls(least, restarts)
        except ValueError:
            pass
        raise InputError(f"{VARIABLE} must be a number of seconds above 0; got {text!r:.40}")

    def seconds(self, longest_pause: float) -> float:
        return float(max(self.least, PAUSES * longest_pause) * GROWTH**self.restarts)


class Watchdog:
    """Watches the thread that enters the block. An overdue task's stack goes to standard error.

    If the task is also stuck, `on_hang` is called from another thread, and must have the process
    ended. A task is stuck while multiswag's part of its stack stays the same. For the user's
    training function, which need not report regularly, the whole stack must stay the same.
    """

    def __init__(self, patience: Patience, on_hang: Callable[[Hung], Any]) -> None:
        self._patience, self._on_hang = patience, on_hang
        self._ended, self._is_sending = threading.Event(), False
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._watched, self._first = threading.get_ident(), heartbeat.count
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()

    def excusing(self, send: Send) -> Send:
        """Wrap `send`, so that waiting for a busy driver does not count as a pause."""

        def excused(update: Any) -> None:
            self._is_sending = True
            try:
                send(update)
            finally:
                self._is_sending = False

        return excused

    def _watch(self) -> None:
        try:
            self._sample()
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _sample(self) -> None:
        count, place, sampled = self._first, None, time.monotonic()
        longest = paused = stuck = 0.0
        while not self._ended.wait(SAMPLE_SECONDS):
            before, sampled = sampled, time.monotonic()
            elapsed = min(sampled - before, 1)  # The whole process may have been suspended.
            limit, beats = self._patience.seconds(longest), heartbeat.count - self._first
            if beats:  # Code that holds Python's lock stops this thread too, but not that timer.
                faulthandler.dump_traceback_later(min(GROWTH * limit, 1e9), file=STDERR, exit=True)
            if heartbeat.count != count:
                count, longest, paused, stuck = heartbeat.count, max(longest, paused), 0, 0
                place = self._place()
                continue
            if self._is_sending or outages.is_waiting():  # The clock stands still meanwhile.
                continue
            last, place = place, self._place()
            paused += elapsed
            stuck = stuck + elapsed * (not _is_waiting()) if place == last else 0
            if beats and stuck > limit * (GROWTH if beats == 1 else 1):
                self._on_hang(Hung(self._report(paused)))
                return
            if paused - elapsed <= 1.1 * limit < paused:  # A stuck task has been ended by now.
                print(f"It may only be slow, but it {self._report(paused)}", file=sys.stderr)

    def _place(self) -> object:
        """Return the part of the stack in which any change shows that the task is not stuck."""
        frames = _frames(self._frame())
        if not any(frame.f_code is call_function.__code__ for frame in frames):
            frames = [frame for frame in frames if _module(frame).startswith(_OURS)]
        return [(frame.f_code, frame.f_lasti) for frame in frames]

    def _frame(self) -> FrameType:
        return sys._current_frames()[self._watched]

    def _report(self, paused: float) -> str:
        stack = traceback.extract_stack(self._frame())
        calls = [one for one in stack if not one.filename.endswith("nn/modules/module.py")]
        lines = (
            f"  {PurePath(one.filename).name}:{one.lineno}, in {one.name}: {one.line}"
            for one in calls[-FRAMES_SHOWN:]
        )
        return "\n".join([f"has shown no progress for {duration(paused)}, at:", *lines])


def _frames(innermost: FrameType) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost)]


def _is_waiting() -> bool:
    frames = (frame for one in sys._current_frames().values() for frame in _frames(one))
    return any(_module(frame) in _WAITING for frame in frames)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))

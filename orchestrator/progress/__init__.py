"""Progress: messages and bars on the command's screen, and every message in `run.log`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from members.data.preprocessing.names import printable
from members.redaction import redacted
from orchestrator.progress.pace import Pace
from orchestrator.progress.screens import Bar, Screen, current_screen
from orchestrator.store.run_log import RunLog

# A line says the time left after this long, or after this share of the time left if that is longer.
TELLING_SECONDS, TELLING_SHARE = 30.0, 0.1


class Display:
    """Shows progress on standard error, which leaves standard output to the results.

    A command has one, which logs in every folder that is `shown`. Each folder has another, from
    `for_folder`, which shares the command's screen.
    """

    def __init__(self, command: "Display | None" = None, prefix: str = "") -> None:
        self._command, self._prefix = command, prefix
        self._screen: Screen = command._screen if command else current_screen()
        self._run_logs: list[RunLog] = []
        self._bars: dict[str, Bar] = {}
        self._noted: set[str] = set()
        # Each of the command's is called with a bar's label, and the share of it that is done.
        self.meters: list[Callable[[str, float], None]] = command.meters if command else []
        self._next_telling = time.monotonic() + TELLING_SECONDS

    def for_folder(self, run_log: RunLog, name: str = "") -> "Display":
        display = Display(self, name and f"{name}: ")
        display._run_logs.append(run_log)
        return display

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Log the command's messages in this folder too, and remove its bars after the block."""
        assert self._command
        (run_log,) = self._run_logs
        self._command._run_logs.append(run_log)
        try:
            yield
        finally:
            self._command._run_logs.remove(run_log)
            self.drop_bars()

    def note(self, text: str) -> None:
        """Print and log a line."""
        self._screen.note(printable(redacted(self._prefix + text)))
        self.log(text)

    def note_once(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self.note(text)

    def detail(self, text: str) -> None:
        """Log a line, and print it unless the screen shows bars instead."""
        self._screen.detail(printable(redacted(self._prefix + text)))
        self.log(text)

    def log(self, text: str) -> None:
        for run_log in self._run_logs:
            run_log.log(text)

    def lost_worker(self, error: object) -> None:
        for run_log in self._run_logs:
            run_log.activity.lost_workers += 1
        self.log(f"A worker was lost: {error}" if error else "A worker was lost")

    def bar(
        self, name: str, done: float, total: float | None, status: str, paced: bool = False
    ) -> None:
        """Show how far some work is, here and in `multiswag status`, until `drop_bar`.

        If it is `paced`, the screen also shows its time left.
        """
        for run_log in self._run_logs:
            run_log.activity.work[name] = status
            run_log.save_if_due()
        if name not in self._bars:
            label = printable(redacted(self._prefix + name))
            self._bars[name] = Bar(label, pace=Pace() if paced else None)
        bar = self._bars[name]
        bar.done, bar.total, bar.status = done, total, status
        if bar.pace and total:
            bar.pace.record(done, total)
        self._screen.update(bar)
        if total:
            self._meter(name, done / total)
        (self._command or self)._tell_time_left()

    def count(self, name: str, done: int, total: int, unit: str, partly: float = 0) -> None:
        """Show a bar with the time left, for as long as fewer than `total` are done.

        `partly` adds up the shares that are done of the units under way.
        """
        if done < total:
            self.bar(name, done + partly, total, f"{done}/{total} {unit}", paced=True)
        else:
            self._meter(name, 1)
            self.drop_bar(name)

    def drop_bar(self, name: str) -> None:
        for run_log in self._run_logs:
            run_log.activity.work.pop(name, None)
        if name in self._bars:
            self._screen.drop(self._bars.pop(name))

    def drop_bars(self) -> None:
        for name in list(self._bars):
            self.drop_bar(name)

    def _meter(self, name: str, share: float) -> None:
        for meter in self.meters:
            meter(printable(redacted(self._prefix + name)), share)

    def _tell_time_left(self) -> None:
        bar, now = self._screen.main_bar, time.monotonic()
        if now >= self._next_telling and bar and (left := bar.seconds_left) is not None:
            self._next_telling = now + max(TELLING_SECONDS, TELLING_SHARE * left)
            self.detail(f"{bar.label}: {bar}")

"""Progress: live bars on a terminal, plain lines anywhere else, and both in `run.log`."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn

from members.data.preprocessing.names import printable
from members.redaction import redacted
from orchestrator.store.run_log import RunLog


class Display:
    """Shows progress on standard error, which leaves standard output to the results.

    A command has one, which logs in every folder that is `shown`. Each folder has another, from
    `for_folder`, which shares the command's screen.
    """

    def __init__(self, command: "Display | None" = None, prefix: str = "") -> None:
        self._command, self._prefix = command, prefix
        self._bars: Progress = command._bars if command else _bars()
        self._run_logs: list[RunLog] = []
        self._tasks: dict[str, TaskID] = {}
        self._noted: set[str] = set()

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
            for display in (self,) if self._command._run_logs else (self, self._command):
                for name in list(display._tasks):
                    display.drop_bar(name)

    def note(self, text: str) -> None:
        """Print and log a line."""
        self._bars.console.print(printable(redacted(self._prefix + text)), soft_wrap=True)
        self.log(text)

    def note_once(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            self.note(text)

    def detail(self, text: str) -> None:
        """Log a line, and print it unless a terminal shows progress bars instead."""
        if self._bars.console.is_interactive:
            self.log(text)
        else:
            self.note(text)

    def log(self, text: str) -> None:
        for run_log in self._run_logs:
            run_log.log(text)

    def lost_worker(self, error: object) -> None:
        for run_log in self._run_logs:
            run_log.activity.lost_workers += 1
        self.log(f"A worker was lost: {error}" if error else "A worker was lost")

    def bar(self, name: str, done: float, total: float | None, status: str) -> None:
        """Show how far some work is, here and in `multiswag status`, until `drop_bar`."""
        for run_log in self._run_logs:
            run_log.activity.work[name] = status
            run_log.save_if_due()
        if self._bars.console.is_interactive:
            if name not in self._tasks:
                self._tasks[name] = self._bars.add_task(self._prefix + name, total=total, status="")
            self._bars.update(self._tasks[name], completed=done, total=total, status=status)
            self._bars.start()

    def count(self, name: str, done: int, total: int, unit: str) -> None:
        """Show a bar for as long as fewer than `total` are done."""
        if done < total:
            self.bar(name, done, total, f"{done}/{total} {unit}")
        else:
            self.drop_bar(name)

    def drop_bar(self, name: str) -> None:
        for run_log in self._run_logs:
            run_log.activity.work.pop(name, None)
        if name in self._tasks:
            self._bars.remove_task(self._tasks.pop(name))
            if not self._bars.tasks:
                self._bars.stop()


def _bars() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=16),
        TaskProgressColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        console=Console(stderr=True, markup=False, highlight=False, emoji=False),
        refresh_per_second=4,
        transient=True,
    )

"""Progress: live bars on a terminal, plain lines anywhere else, and both in `run.log`."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn

from members.data.preprocessing.names import printable
from members.redaction import redacted
from orchestrator.store.run_log import RunLog


class Display:
    """Shows progress on standard error, which leaves standard output to the results."""

    def __init__(self, run_log: RunLog) -> None:
        self.run_log = run_log
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._bars: Progress | None = None
        self._tasks: dict[str, TaskID] = {}

    def note(self, text: str) -> None:
        """Print and log a line."""
        self._console.print(printable(redacted(text)), soft_wrap=True)
        self.run_log.log(text)

    def detail(self, text: str) -> None:
        """Log a line, and print it unless a terminal shows progress bars instead."""
        if not self._console.is_interactive:
            self._console.print(printable(text), soft_wrap=True)
        self.run_log.log(text)

    def lost_worker(self, error: object) -> None:
        self.run_log.activity.lost_workers += 1
        self.run_log.log(f"A worker was lost: {error}" if error else "A worker was lost")

    @contextmanager
    def bars(self) -> Iterator[None]:
        self._tasks = {}
        self.run_log.activity.work = {}
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=16),
            TaskProgressColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            console=self._console,
            refresh_per_second=4,
        )
        if not self._console.is_interactive:
            yield
            return
        with self._bars:
            yield

    def bar(self, name: str, done: float, total: float | None, status: str) -> None:
        self.run_log.activity.work[name] = status
        self.run_log.save_if_due()
        if self._bars:
            if name not in self._tasks:
                self._tasks[name] = self._bars.add_task(name, total=total, status=status)
            self._bars.update(self._tasks[name], completed=done, total=total, status=status)

    def drop_bar(self, name: str) -> None:
        self.run_log.activity.work.pop(name, None)
        if self._bars and name in self._tasks:
            self._bars.remove_task(self._tasks.pop(name))

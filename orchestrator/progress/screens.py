"""Where progress appears: plain lines, a terminal's bars, a notebook's one bar, or nowhere."""

import math
import os
import sys
import time
from collections import deque
from dataclasses import dataclass
from html import escape
from importlib import import_module
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn

from orchestrator.progress.pace import Pace, duration

QUIET = "MULTISWAG_QUIET"
# A notebook's bar is redrawn at most this often, and keeps this many of the last messages.
REDRAW_SECONDS, KEPT_MESSAGES = 0.5, 100


@dataclass(eq=False)
class Bar:
    """Some work under way. A whole stage, such as all training, has a `pace`."""

    label: str
    done: float = 0
    total: float | None = None
    status: str = ""
    pace: Pace | None = None

    @property
    def seconds_left(self) -> float | None:
        return self.pace.seconds_left() if self.pace else None

    def __str__(self) -> str:
        left = self.seconds_left
        return self.status if left is None else f"{self.status}, about {duration(left)} left"


class Screen:
    """Shows nothing, and is the base of the others."""

    def __init__(self) -> None:
        # The stages under way, in the order in which they began.
        self._stages: dict[Bar, None] = {}

    @property
    def main_bar(self) -> Bar | None:
        """The stage that has been under way for longest, such as a study around its runs."""
        return next(iter(self._stages), None)

    def note(self, text: str) -> None:
        pass

    def detail(self, text: str) -> None:
        """Show a line that says no more than the bars do."""

    def update(self, bar: Bar) -> None:
        if bar.pace:
            self._stages[bar] = None

    def drop(self, bar: Bar) -> None:
        self._stages.pop(bar, None)


class Lines(Screen):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def note(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def detail(self, text: str) -> None:
        self.note(text)


class Terminal(Lines):
    def __init__(self, console: Console) -> None:
        super().__init__(console)
        self._tasks: dict[Bar, TaskID] = {}
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=16),
            TaskProgressColumn(),
            TextColumn("{task.fields[bar]}", markup=False),
            console=console,
            refresh_per_second=4,
            transient=True,
        )

    def detail(self, text: str) -> None:
        pass

    def update(self, bar: Bar) -> None:
        super().update(bar)
        if bar not in self._tasks:
            self._tasks[bar] = self._progress.add_task(bar.label, total=bar.total, bar=bar)
        self._progress.update(self._tasks[bar], completed=bar.done, total=bar.total)
        self._progress.start()

    def drop(self, bar: Bar) -> None:
        super().drop(bar)
        self._progress.remove_task(self._tasks.pop(bar))
        if not self._tasks:
            self._progress.stop()


class Notebook(Screen):
    """One output, which is replaced in place. Messages are folded away under the last of them."""

    def __init__(self) -> None:
        super().__init__()
        self._output: Any = None
        self._messages: deque[str] = deque(maxlen=KEPT_MESSAGES)
        self._drawn = -math.inf

    def note(self, text: str) -> None:
        self._messages.append(text)
        self._draw()

    def update(self, bar: Bar) -> None:
        super().update(bar)
        if time.monotonic() - self._drawn >= REDRAW_SECONDS:
            self._draw()

    def drop(self, bar: Bar) -> None:
        was_shown = bar is self.main_bar
        super().drop(bar)
        if was_shown:
            self._draw()

    def _draw(self) -> None:
        *earlier, text = self._messages or [""]
        lines = escape("\n".join(earlier))
        html = f"<details><summary>{escape(text)}</summary><pre>{lines}</pre></details>"
        if bar := self.main_bar:
            text = f"{bar.label}: {bar}"
            html = (
                f'<progress value="{bar.done}" max="{bar.total}"></progress> {escape(text)}{html}'
            )
        content = {"text/html": html, "text/plain": text}
        if self._output:
            self._output.update(content, raw=True)
        else:
            ipython = import_module("IPython.display")
            self._output = ipython.display(content, raw=True, display_id=True)
        self._drawn = time.monotonic()


def current_screen() -> Screen:
    if os.environ.get(QUIET, "") not in ("", "0"):
        return Screen()
    # Asking the stream, and not IPython, respects a caller who has redirected it.
    if type(sys.stderr).__module__.startswith("ipykernel"):
        return Notebook()
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, force_jupyter=False)
    return Terminal(console) if console.is_interactive else Lines(console)

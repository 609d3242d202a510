"""The scheduler: it gives the tasks of all runs to one engine, and retries those that are lost."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Self, TypeVar

import torch

from members import MultiswagError
from members.errors import LostWorker
from orchestrator.actor.worker import Place, Task
from orchestrator.coordinator import flows
from orchestrator.coordinator.flows import Flow, until, until_done
from orchestrator.coordinator.local import LocalEngine
from orchestrator.coordinator.tasks import (
    PAUSE_SECONDS,
    Attempt,
    Backlog,
    Context,
    Engine,
    Supervisor,
)
from orchestrator.progress import Display

T = TypeVar("T")

# A task is given up after losing its worker this often, with no saved progress in between.
ATTEMPTS = 3


class LostTooOften(MultiswagError):
    """A task has no attempt left."""

    @classmethod
    def of(cls, label: str, memory_settings: str, nodes: Sequence[str] = ()) -> Self:
        where = f", on {' and '.join(dict.fromkeys(nodes))}" if nodes else ""
        return cls(
            f"{label} lost its worker {ATTEMPTS} times without progress{where}; if memory ran "
            f"out, lower {memory_settings} (run.log has the details)"
        )


class Scheduler:
    """Runs flows and their tasks. `start_engine` is called when the first task needs a worker."""

    def __init__(self, start_engine: Callable[[Context], Engine], display: Display) -> None:
        self.display = display
        self.engine: Engine | None = None
        self._start_engine = start_engine
        self._driver = LocalEngine(torch.device("cpu"))
        self._admitted: set[Context] = set()
        self._backlog, self._for_driver = Backlog(), Backlog()
        self._unended = 0
        self._priorities = count()

    def complete(self, flow: Flow[T]) -> T:
        """Run a flow to its end, with all the tasks that it awaits."""
        return flows.complete(flow, self._advance)

    async def run(self, context: Context, task: Task[T], supervisor: Supervisor | None = None) -> T:
        """Run a task, and return its result. If its worker is lost, run it again on another.

        The last attempt avoids the nodes on which the task was lost.
        """
        supervisor, priority = supervisor or Supervisor(), next(self._priorities)
        lost_on: list[str] = []
        while True:
            avoid = lost_on if len(lost_on) == ATTEMPTS - 1 else []
            attempt = Attempt(context, task, supervisor, priority, avoid)
            with self._queued(attempt):
                await until_done(attempt.outcome)
            await until(supervisor.has_settled)
            if not isinstance(attempt.outcome.exception(), LostWorker):
                result: T = attempt.outcome.result()
                return result
            lost_on = [attempt.node] if attempt.has_progressed else [*lost_on, attempt.node]
            if len(lost_on) == ATTEMPTS:
                raise LostTooOften.of(task.label, task.MEMORY_SETTINGS, lost_on)
            context.display.note(f"{task.label} lost its worker, and {task.ON_RETRY}")

    def engine_for(self, context: Context) -> Engine:
        """Return the engine, ready for the context's tasks."""
        self.engine = self.engine or self._start_engine(context)
        if context not in self._admitted:
            self.engine.admit(context)
            self._admitted.add(context)
        return self.engine

    def wants_work(self, runs: int) -> bool:
        """Whether to start a run beside that many, since workers might otherwise stand idle."""
        slots = self.engine.slots() if self.engine else 0
        return not runs or (slots > 1 and runs <= slots and len(self._backlog) < slots)

    def forget(self, context: Context) -> None:
        """Call this before the context's folder is unlocked, so that no worker writes in it."""
        self._driver.forget(context)
        if self.engine and context in self._admitted:
            self._admitted.remove(context)
            self.engine.forget(context)

    @contextmanager
    def _queued(self, attempt: Attempt) -> Iterator[None]:
        place = attempt.task.place
        is_alone = not (self.engine and self._unended)
        in_driver = place is Place.DRIVER or (place is Place.ANYWHERE and is_alone)
        if not in_driver:
            self.engine_for(attempt.context)
        backlog = self._for_driver if in_driver else self._backlog
        backlog.add(attempt)
        self._unended += 1
        try:
            yield
        finally:
            self._unended -= 1
            if attempt.outcome.cancel():  # Its flow was cancelled.
                backlog.discard(attempt)

    def _advance(self) -> None:
        if self._for_driver:
            self._driver.advance(self._for_driver)
        elif self.engine and self._unended:
            self.engine.advance(self._backlog)
        else:
            time.sleep(PAUSE_SECONDS)

"""The scheduler: it gives the tasks of all runs to one engine, and retries those that are lost."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import TypeVar

import torch

from members.errors import LostWorker
from orchestrator.actor.worker import Paused, Place, Task
from orchestrator.coordinator import flows
from orchestrator.coordinator.flows import Flow, until, until_done
from orchestrator.coordinator.local import LocalEngine
from orchestrator.coordinator.retries import Retries
from orchestrator.coordinator.tasks import (
    PAUSE_SECONDS,
    Attempt,
    Backlog,
    Context,
    Engine,
    Supervisor,
)
from orchestrator.progress import Display
from orchestrator.streaming.site import Site

T = TypeVar("T")


class Scheduler:
    """Runs flows and their tasks. `start_engine` is called when the first task needs a worker."""

    def __init__(
        self, start_engine: Callable[[Context], Engine], display: Display, site: Site | None = None
    ) -> None:
        self.display, self.site = display, site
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

        `Paused` is raised only if the supervisor wants the task divided.
        """
        supervisor, priority = supervisor or Supervisor(), next(self._priorities)
        retries = Retries(task.label, type(task), context.display)
        while True:
            attempt = Attempt(context, task, supervisor, priority, retries.avoid, retries.hangs)
            with self._queued(attempt):
                await until_done(attempt.outcome)
            await until(supervisor.has_settled)
            error = attempt.outcome.exception()
            if not isinstance(error, LostWorker):
                return attempt.outcome.result()
            if attempt.has_progressed:
                retries.lost_on.clear()
            if not isinstance(error, Paused):
                retries.lost(error, attempt.node)
            elif attempt.leaves:
                retries.paused(attempt.leaves)
            elif supervisor.should_divide():
                raise error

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

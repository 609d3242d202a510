"""Tasks on their way to a worker, and the interface of the engines that run them."""

from bisect import bisect_left, insort
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any, Protocol

from orchestrator.actor.worker import Task
from orchestrator.data import Dataset
from orchestrator.planning.plan import Plan
from orchestrator.progress import Display
from orchestrator.store.storage import DirectStorage

# The pause while the driver waits for something other than a task, such as a file being stored.
PAUSE_SECONDS = 0.002

_numbers = count()


@dataclass(frozen=True, eq=False)
class Context:
    """What the tasks of one run share. A worker loads it once. Earlier ones have lower numbers."""

    plan: Plan
    data: Dataset
    storage: DirectStorage
    display: Display
    number: int = field(default_factory=_numbers.__next__)


class Supervisor:
    """The driver's side of a task that sends updates. This one is for a task that sends none."""

    def start(self, task: Any, node: str) -> Task[Any]:
        """Return the task as a worker on `node` should run it now."""
        return task

    def receive(self, update: Any) -> bool:
        """Handle an update, and return whether it saved progress."""
        return False

    def has_settled(self) -> bool:
        """Whether everything that it has received is stored."""
        return True

    def should_divide(self) -> bool:
        """Whether the task should pause, so that its parts can go to workers that have come."""
        return False


@dataclass(eq=False)
class Attempt:
    """One try at a task. `avoid` has the nodes that should not get it, unless there is no other.

    `hangs` counts the earlier tries that hung. `leaves` says why it was asked to leave its worker.
    """

    context: Context
    task: Task[Any]
    supervisor: Supervisor
    priority: int
    avoid: Collection[str] = ()
    hangs: int = 0
    leaves: str = ""
    node: str = ""
    has_progressed: bool = False
    outcome: Future[Any] = field(default_factory=Future)

    def start(self, node: str) -> Task[Any]:
        self.node = node
        return self.supervisor.start(self.task, node)

    def receive(self, update: Any) -> None:
        if not self.outcome.done():
            self.has_progressed |= self.supervisor.receive(update)

    def end(self, result: Any = None, error: BaseException | None = None) -> None:
        if not self.outcome.done():  # Otherwise it was cancelled.
            self.outcome.set_exception(error) if error else self.outcome.set_result(result)


class Backlog:
    """The attempts that wait for a worker. They are kept sorted, so that none is searched for."""

    def __init__(self) -> None:
        self._sorted: list[Attempt] = []
        # The number of workers that they could use.
        self.parts = 0

    def __len__(self) -> int:
        return len(self._sorted)

    def add(self, attempt: Attempt) -> None:
        insort(self._sorted, attempt, key=_place)
        self.parts += attempt.task.parts

    def discard(self, attempt: Attempt) -> None:
        at = bisect_left(self._sorted, _place(attempt), key=_place)
        if self._sorted[at : at + 1] == [attempt]:
            self._pop(at)

    def count(self, processes: int) -> int:
        return len(self._span(processes))

    @property
    def most_processes(self) -> int:
        return self._sorted[-1].task.processes if self._sorted else 0

    def take(
        self,
        loaded: Context | None,
        node: str = "",
        nodes: Collection[str] = (),
        processes: int = 1,
    ) -> Attempt | None:
        """Remove and return the next attempt for a worker on `node`, which is one of `nodes`.

        The run that the worker has `loaded` goes first, and then the runs that began earliest.
        """
        own = self._span(processes, loaded.number) if loaded else ()
        for at in chain(own, self._span(processes)):
            avoid = self._sorted[at].avoid
            if node not in avoid or set(nodes) <= set(avoid):
                return self._pop(at)
        return None

    def _pop(self, at: int) -> Attempt:
        self.parts -= self._sorted[at].task.parts
        return self._sorted.pop(at)

    def _span(self, *start: int) -> range:
        """Return the positions of the attempts whose `_place` starts with those numbers."""
        following = (*start[:-1], start[-1] + 1)
        return range(*(bisect_left(self._sorted, one, key=_place) for one in (start, following)))


def _place(attempt: Attempt) -> tuple[int, ...]:
    return attempt.task.processes, attempt.context.number, attempt.priority


class Engine(Protocol):
    """Decides where tasks run. It retries nothing, but ends an attempt with `LostWorker`."""

    @property
    def has_gpus(self) -> bool: ...

    def slots(self, processes: int = 1) -> int:
        """Return how many tasks of that many processes fit at once, or 0 if that is not known."""

    def where(self, processes: int = 1) -> str:
        """Describe what such a task gets, as in "on 1 CPU each"."""

    def admit(self, context: Context) -> None:
        """Prepare for the context's tasks, or raise if no worker can hold them."""

    def advance(self, backlog: Backlog) -> None:
        """Give attempts to idle workers, and pass on what happens next. Return within a moment."""

    def proxy_for(self, target: object) -> Any:
        """Return something that a task can hold in order to call `target` in the driver."""

    def forget(self, context: Context) -> None:
        """Stop any of the context's tasks that still run, and free its data."""

    def stop_workers(self) -> None:
        """Free the workers' memory. Later tasks start new ones."""

"""Workers that are hired as the cluster has room, and replaced when they are lost."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ray

from members import MultiswagError
from orchestrator.distributed.cluster.capacity import Capacity
from orchestrator.distributed.pool.failures import LostWorker, fetch
from orchestrator.distributed.pool.retry_queue import RetryQueue, Task
from orchestrator.progress import Display

# A spare worker waits this long for the next step's work, and then frees its node.
SPARE_SECONDS = 30.0


@dataclass(eq=False)
class WorkerHandle:
    """A worker's actor, and the node it is on once it has answered."""

    actor: Any
    node: str = ""


@dataclass(frozen=True)
class TaskResult:
    """`outcome` is what the call returned, or the `LostWorker` or `MultiswagError` it raised."""

    handle: WorkerHandle
    task: Any
    outcome: Any


def _kill(actors: list[Any]) -> None:
    for actor in actors:
        ray.kill(actor)


class WorkerPool:
    """Work goes only to a worker that has answered, so none waits behind one that has no node.

    Each of the crew's actors stands for `size` workers.
    """

    def __init__(
        self,
        hire: Callable[[], Any],
        capacity: Capacity,
        display: Display,
        size: int = 1,
        end: Callable[[list[Any]], None] = _kill,
    ) -> None:
        self.handles: list[WorkerHandle] = []
        self.idle: list[WorkerHandle] = []
        self.size = size
        self._hire, self._end = hire, end
        self._capacity, self._display = capacity, display
        self._starting: dict[ray.ObjectRef, WorkerHandle] = {}
        self._calls: dict[ray.ObjectRef, tuple[WorkerHandle, Any]] = {}
        self._false_starts = 0
        self._needed = time.monotonic()

    @property
    def busy(self) -> int:
        return len(self._calls)

    def match(self, backlog: RetryQueue[Task]) -> tuple[WorkerHandle, Task] | None:
        """An idle worker and a task for it, both taken. The caller must `send` or `release` it."""
        nodes = {handle.node for handle in self.handles if handle.node}
        for handle in self.idle if self.busy < self._capacity.slots(self.size) else ():
            if (task := backlog.take(handle.node, nodes)) is not None:
                self.idle.remove(handle)
                return handle, task
        return None

    def release(self, handle: WorkerHandle) -> None:
        self.idle.append(handle)

    def send(self, handle: WorkerHandle, call: ray.ObjectRef, task: Any) -> None:
        self._calls[call] = handle, task

    def answers(self, waiting: int) -> Iterator[TaskResult]:
        """Hire for `waiting` more tasks, and give what comes within a second, which lets Ctrl-C in.

        The caller sends each answer's hand more work, or releases it, unless it was lost.
        """
        self._capacity.watch(self.size, working=bool(self._calls or self.idle))
        self._staff(min(self.busy + waiting, self._capacity.worth_asking(self.size)))
        calls = [*self._starting, *self._calls]
        if not calls:
            time.sleep(1)
        for call in ray.wait(calls, timeout=1)[0]:
            try:
                outcome = fetch(call)
            except (LostWorker, MultiswagError) as error:
                outcome = error
            if call in self._starting:
                self._greet(self._starting.pop(call), outcome)
                continue
            handle, task = self._calls.pop(call)
            if isinstance(outcome, LostWorker):
                self._lose(handle, outcome)
            yield TaskResult(handle, task, outcome)

    def dismiss(self, handle: WorkerHandle) -> None:
        self.handles.remove(handle)
        self._end([handle.actor])

    def shut_down(self) -> None:
        actors = [handle.actor for handle in self.handles]
        self.handles, self.idle, self._starting, self._calls = [], [], {}, {}
        self._end(actors)

    def _staff(self, wanted: int) -> None:
        now = time.monotonic()
        while len(self.handles) < wanted:
            self.handles.append(WorkerHandle(self._hire()))
            self._call_up(self.handles[-1])
        if len(self.handles) == wanted:
            self._needed = now
        elif now - self._needed > SPARE_SECONDS and (self._starting or self.idle):
            self.dismiss(self._starting.popitem()[1] if self._starting else self.idle.pop())

    def _call_up(self, handle: WorkerHandle) -> None:
        self._starting[handle.actor.ready.remote()] = handle

    def _greet(self, handle: WorkerHandle, outcome: Any) -> None:
        if isinstance(outcome, MultiswagError):
            raise outcome
        if not isinstance(outcome, LostWorker):
            handle.node, self._false_starts = outcome, 0
            self.idle.append(handle)
            return
        self._false_starts += not handle.node
        if self._false_starts > 2 * len(self.handles):
            raise MultiswagError(
                f"workers keep ending as they start, the last with: {outcome.cause} (run.log has "
                "the details)"
            ) from outcome
        self._lose(handle, outcome)

    def _lose(self, handle: WorkerHandle, error: LostWorker) -> None:
        self._display.run_log.activity.lost_workers += 1
        self._display.run_log.log(f"A worker was lost: {error}")
        self.dismiss(handle)
        while self.idle:  # They may have gone with the same node.
            self._call_up(self.idle.pop())

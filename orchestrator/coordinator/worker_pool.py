"""A pool of Ray actors that grows as the cluster has room, and replaces those that are lost."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ray

from members import MultiswagError
from orchestrator.coordinator.capacity import Capacity
from orchestrator.coordinator.retry_queue import RetryQueue, Task
from orchestrator.distributed.failures import LostWorker, fetch
from orchestrator.progress import Display
from orchestrator.store.storage import ProbeResult

# A worker that is not needed is stopped after this long, which frees its node.
IDLE_SECONDS = 30.0


@dataclass(frozen=True)
class WorkerInfo:
    """A worker's answer to a ping. `probes` has the result for each of its processes."""

    node: str = ""
    probes: tuple[ProbeResult, ...] = ()
    stack_limit: tuple[int, str] = (1, "")


@dataclass(eq=False)
class WorkerHandle:
    """A worker's actor, and what it says of itself once it has answered a ping."""

    actor: Any
    info: WorkerInfo = WorkerInfo()

    @property
    def node(self) -> str:
        return self.info.node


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
    """Gives work only to actors that have answered a ping, so none waits for an unplaced actor.

    `start` and `stop` create and end actors. Each actor stands for `size` worker processes.
    """

    def __init__(
        self,
        start: Callable[[], Any],
        capacity: Capacity,
        display: Display,
        size: int = 1,
        stop: Callable[[list[Any]], None] = _kill,
    ) -> None:
        self.handles: list[WorkerHandle] = []
        self.idle: list[WorkerHandle] = []
        self.size = size
        self._start_actor, self._stop_actors = start, stop
        self._capacity, self._display = capacity, display
        self._pings: dict[ray.ObjectRef, WorkerHandle] = {}
        self._calls: dict[ray.ObjectRef, tuple[WorkerHandle, Any]] = {}
        self._failed_starts = 0
        self._needed = time.monotonic()

    @property
    def busy(self) -> int:
        return len(self._calls)

    def match(self, queue: RetryQueue[Task]) -> tuple[WorkerHandle, Task] | None:
        """Take an idle worker and a task for it. The caller must then `send` or `release`."""
        nodes = {handle.node for handle in self.handles if handle.node}
        for handle in self.idle if self.busy < self._capacity.slots(self.size) else ():
            if (task := queue.take(handle.node, nodes)) is not None:
                self.idle.remove(handle)
                return handle, task
        return None

    def release(self, handle: WorkerHandle) -> None:
        self.idle.append(handle)

    def send(self, handle: WorkerHandle, call: ray.ObjectRef, task: Any) -> None:
        self._calls[call] = handle, task

    def results(self, waiting: int) -> Iterator[TaskResult]:
        """Start workers for `waiting` more tasks, and yield the results that come within a second.

        The short wait lets Ctrl-C through. Unless a result's worker was lost, the caller must send
        it more work or release it.
        """
        self._capacity.watch(self.size, working=bool(self._calls or self.idle))
        self._resize(min(self.busy + waiting, self._capacity.slots_to_request(self.size)))
        calls = [*self._pings, *self._calls]
        if not calls:
            time.sleep(1)
        for call in ray.wait(calls, timeout=1)[0]:
            try:
                outcome = fetch(call)
            except (LostWorker, MultiswagError) as error:
                outcome = error
            if call in self._pings:
                self._on_ping_result(self._pings.pop(call), outcome)
                continue
            handle, task = self._calls.pop(call)
            if isinstance(outcome, LostWorker):
                self._on_lost(handle, outcome)
            yield TaskResult(handle, task, outcome)

    def stop(self, handle: WorkerHandle) -> None:
        self.handles.remove(handle)
        self._stop_actors([handle.actor])

    def shut_down(self) -> None:
        actors = [handle.actor for handle in self.handles]
        self.handles, self.idle, self._pings, self._calls = [], [], {}, {}
        self._stop_actors(actors)

    def _resize(self, wanted: int) -> None:
        now = time.monotonic()
        while len(self.handles) < wanted:
            self.handles.append(WorkerHandle(self._start_actor()))
            self._ping(self.handles[-1])
        if len(self.handles) == wanted:
            self._needed = now
        elif now - self._needed > IDLE_SECONDS and (self._pings or self.idle):
            self.stop(self._pings.popitem()[1] if self._pings else self.idle.pop())

    def _ping(self, handle: WorkerHandle) -> None:
        self._pings[handle.actor.ready.remote()] = handle

    def _on_ping_result(self, handle: WorkerHandle, outcome: Any) -> None:
        if isinstance(outcome, MultiswagError):
            raise outcome
        if not isinstance(outcome, LostWorker):
            handle.info, self._failed_starts = outcome, 0
            self.idle.append(handle)
            return
        self._failed_starts += not handle.node
        if self._failed_starts > 2 * len(self.handles):
            raise MultiswagError(
                f"workers keep ending as they start, the last with: {outcome.cause} (run.log has "
                "the details)"
            ) from outcome
        self._on_lost(handle, outcome)

    def _on_lost(self, handle: WorkerHandle, error: LostWorker) -> None:
        self._display.lost_worker(error)
        self.stop(handle)
        while self.idle:  # They may have been on the same node.
            self._ping(self.idle.pop())

"""A pool of Ray actors that grows as the cluster has room, and replaces those that are lost."""

import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import ray

from members.errors import LostWorker, MultiswagError
from orchestrator.coordinator.on_ray.capacity import Capacity
from orchestrator.distributed.failures import UnusableGPU, fetch, short_cause
from orchestrator.progress import Display

# A worker that is not needed is stopped after this long, which frees its node.
IDLE_SECONDS = 30.0
# The longest wait for a result, so that flows go on and Ctrl-C gets through.
WAIT_SECONDS = 0.1


@dataclass(eq=False)
class WorkerHandle:
    """A worker's actor, and its node once it has answered a ping."""

    actor: Any
    node: str = ""


def _kill(actors: list[Any]) -> None:
    for actor in actors:
        ray.kill(actor)


class WorkerPool:
    """An actor is `idle` only once it has answered a ping, so no task waits for an unplaced one.

    `start` creates an actor with a given name, and `stop` ends actors.
    Each actor stands for `size` worker processes.
    """

    def __init__(
        self,
        start: Callable[[str], Any],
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
        self._calls: dict[ray.ObjectRef, WorkerHandle] = {}
        # Commands may share a namespace, in which a name is taken only once.
        pool = secrets.token_hex(3)
        self._names = (f"multiswag-{pool}-worker-{number}" for number in count())
        self._failed_starts = 0
        self._needed = time.monotonic()

    @property
    def nodes(self) -> set[str]:
        return {handle.node for handle in self.handles if handle.node}

    def send(self, handle: WorkerHandle, call: ray.ObjectRef) -> None:
        """Await a call of the worker's. It is busy until the caller puts it back in `idle`."""
        self._calls[call] = handle
        if handle in self.idle:
            self.idle.remove(handle)

    def results(self, waiting: int) -> Iterator[tuple[WorkerHandle, Any]]:
        """Start workers for `waiting` more tasks, and yield the outcome of each finished call.

        An outcome is what the call returned, or the `LostWorker` or `MultiswagError` it raised.
        """
        busy = len(self._calls)
        self._capacity.watch(self.size, busy + waiting, busy + len(self.idle))
        self._give_way()
        self._resize(min(busy + waiting, self._capacity.slots_to_request(self.size)))
        if not (calls := [*self._pings, *self._calls]):
            time.sleep(WAIT_SECONDS)
        ray.wait(calls, timeout=WAIT_SECONDS)
        for call in ray.wait(calls, num_returns=len(calls), timeout=0)[0]:
            try:
                outcome = fetch(call)
            except (LostWorker, MultiswagError) as error:
                outcome = error
            if call in self._pings:
                self._on_ping_result(self._pings.pop(call), outcome)
            else:
                yield self._calls.pop(call), outcome

    def stop(self, handle: WorkerHandle) -> None:
        self.handles.remove(handle)
        self.idle = [one for one in self.idle if one is not handle]
        self._calls = {call: one for call, one in self._calls.items() if one is not handle}
        self._stop_actors([handle.actor])

    def replace(self, handle: WorkerHandle, error: LostWorker) -> None:
        """Give up a lost worker. Another is started when there is work for it."""
        self._display.lost_worker(error)
        self.stop(handle)
        while self.idle:  # They may have been on the same node.
            self._ping(self.idle.pop())

    def shut_down(self) -> None:
        actors = [handle.actor for handle in self.handles]
        self.handles, self.idle, self._pings, self._calls = [], [], {}, {}
        self._stop_actors(actors)

    def _give_way(self) -> None:
        """Stop the workers without a task whose node must go, or that other drivers are owed."""
        for handle in [one for one in self.idle if self._capacity.nodes.reason_to_leave(one.node)]:
            self.stop(handle)
        while len(self._calls) + len(self.idle) > self._capacity.share(self.size) and self.idle:
            self.stop(self.idle[-1])
        most = self._capacity.slots_to_request(self.size)
        while most <= self._capacity.share(self.size) < len(self.handles) and self._pings:
            self.stop(self._pings.popitem()[1])

    def _resize(self, wanted: int) -> None:
        now = time.monotonic()
        while len(self.handles) < wanted:
            self.handles.append(WorkerHandle(self._start_actor(next(self._names))))
            self._ping(self.handles[-1])
        if len(self.handles) == wanted:
            self._needed = now
        elif now - self._needed > IDLE_SECONDS and (self._pings or self.idle):
            self.stop(self._pings.popitem()[1] if self._pings else self.idle.pop())

    def _ping(self, handle: WorkerHandle) -> None:
        self._pings[handle.actor.ready.remote()] = handle

    def _on_ping_result(self, handle: WorkerHandle, outcome: Any) -> None:
        if isinstance(outcome, UnusableGPU):
            self.stop(handle)
            self._capacity.nodes.blame(outcome, handle.node, self._capacity.request)
            return
        if isinstance(outcome, MultiswagError):
            raise outcome
        if not isinstance(outcome, LostWorker):
            handle.node, self._failed_starts = outcome, 0
            self.idle.append(handle)
            return
        self._failed_starts += not handle.node
        if self._failed_starts > 2 * len(self.handles):
            raise MultiswagError(
                f"workers keep ending as they start, the last with: {short_cause(outcome)} "
                "(run.log has the details)"
            ) from outcome
        self.replace(handle, outcome)

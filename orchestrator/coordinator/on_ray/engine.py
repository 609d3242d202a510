"""The Ray engine: it runs tasks on a pool of actors, which any run may use."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import ray

from members.errors import LostWorker
from orchestrator.actor.on_ray import data_parallel
from orchestrator.actor.on_ray.actors import CheckWorker, Done, Order, WorkerActor
from orchestrator.actor.watchdog import Patience
from orchestrator.actor.worker import Paused, Task
from orchestrator.coordinator.on_ray.capacity import Capacity
from orchestrator.coordinator.on_ray.metrics import Metrics
from orchestrator.coordinator.on_ray.worker_pool import WorkerHandle, WorkerPool
from orchestrator.coordinator.tasks import Attempt, Backlog, Context
from orchestrator.data import Dataset
from orchestrator.distributed.cluster import runtime
from orchestrator.distributed.driver_proxy import driver_proxies
from orchestrator.distributed.output import Output
from orchestrator.locations import Location
from orchestrator.planning.plan import Plan
from orchestrator.progress import Display
from orchestrator.store.storage import FileServer, RelayedStorage, Storage

OWED = "another job is owed its share of the cluster"


@dataclass
class _Shared:
    """A context's data in Ray's object store, and the way by which each worker gets its files."""

    data: ray.ObjectRef
    server: FileServer
    storages: dict[WorkerHandle, Storage] = field(default_factory=dict)


class RayEngine:
    """Uses the connected cluster. `plan` is the first run's; all runs have its `resources`."""

    def __init__(self, plan: Plan, display: Display) -> None:
        self.capacity = Capacity(plan, display)
        self.has_gpus = bool(self.capacity.request.gpus)
        self._cpus, self._display = plan.experiment.resources.cpus_per_member, display
        self.pool = self._new_pool(1)
        self.shared: dict[Context, _Shared] = {}
        self._running: dict[WorkerHandle, Attempt] = {}
        self._loaded: dict[WorkerHandle, Context] = {}
        self.output, self.metrics = Output(display.log), Metrics()
        display.meters.append(self.metrics.progress)
        self._cleanup = ExitStack()
        self._cleanup.callback(display.meters.remove, self.metrics.progress)
        self._cleanup.callback(self.output.close)
        runtime.engines.add(self)
        self._cleanup.callback(runtime.engines.discard, self)
        self._cleanup.callback(self.capacity.close)

    def slots(self, processes: int = 1) -> int:
        return self.capacity.slots(processes)

    def where(self, processes: int = 1) -> str:
        group = f"{processes} workers of " if processes > 1 else ""
        return f"on {group}{self.capacity.request} each"

    def admit(self, context: Context) -> None:
        self.capacity.admit(context.plan)
        server = FileServer(context.storage.path, context.display.note)
        self.shared[context] = _Shared(self.put(context.data), server)
        display = context.display
        self.output.follow(context.number, display.log if self.output.is_printed else display.note)

    def put(self, data: Dataset) -> ray.ObjectRef:
        """Put data into Ray's object store. A worker that lacks its shards will ask the driver."""

        def relay_to(folder: Location) -> Storage:
            return RelayedStorage(self.proxy_for(FileServer(folder)), str(folder))

        return ray.put(data.for_workers(relay_to))

    def advance(self, backlog: Backlog) -> None:
        # Groups and single workers compete for the same nodes, so only one kind is up at a time.
        size = max(backlog.most_processes, self.pool.size * bool(self._running)) or self.pool.size
        if size != self.pool.size and not self._running:
            self.stop_workers()
            self.pool = self._new_pool(size)
        pool, nodes = self.pool, self.pool.nodes
        slots = min(self.slots(size), self.capacity.share(size))
        for handle in list(pool.idle) if size == pool.size else ():
            if not backlog or len(self._running) >= slots:
                break
            if self.capacity.nodes.reason_to_leave(handle.node):
                continue
            if attempt := backlog.take(self._loaded.get(handle), handle.node, nodes, size):
                self._running[handle], self._loaded[handle] = attempt, attempt.context
                with self._ending_on_error(handle):
                    self._begin(handle, attempt)
        # An autoscaler is asked for a worker for each member of a stack, which is then divided.
        stacked = sum(one.task.parts - 1 for one in self._running.values())
        more = backlog.parts - len(backlog) + stacked if self.capacity.is_autoscaling else 0
        for handle, outcome in pool.results(backlog.count(size) + more):
            with self._ending_on_error(handle):
                self._receive(handle, outcome)
        self.output.deliver()
        self.metrics.busy(len(self._running))

    def forget(self, context: Context) -> None:
        for handle in [one for one in self._running if self._running[one].context is context]:
            del self._running[handle]
            self.pool.stop(handle)
        self._loaded = {one: last for one, last in self._loaded.items() if last is not context}
        self.shared.pop(context).server.close()
        self.output.finish(context.number)

    def stop_workers(self) -> None:
        self._running, self._loaded = {}, {}
        self.pool.shut_down()

    def close(self) -> None:
        with self._cleanup:
            self.stop_workers()
            self.metrics.busy(0)

    def proxy_for(self, target: object) -> Any:
        return self._proxies(target)

    @cached_property
    def _proxies(self) -> Callable[[object], Any]:
        """Gives workers a way to call the driver. It takes a process, so it starts on first use."""
        return self._cleanup.enter_context(driver_proxies())

    def _new_pool(self, size: int) -> WorkerPool:
        def start(name: str) -> Any:
            request, labels = self.capacity.request, self.capacity.nodes.selector
            if size > 1:
                return data_parallel.start(size, self._cpus, request, labels, name)
            return WorkerActor.options(  # type: ignore[attr-defined]
                name=name,
                num_cpus=request.cpus,
                num_gpus=request.gpus,
                resources=request.custom,
                label_selector=labels or None,
            ).remote(self._cpus)

        if size > 1:
            return WorkerPool(start, self.capacity, self._display, size, data_parallel.stop)
        return WorkerPool(start, self.capacity, self._display)

    @contextmanager
    def _ending_on_error(self, handle: WorkerHandle) -> Iterator[None]:
        """An error on the driver's side of a task, such as a failed write, is that task's alone."""
        attempt = self._running[handle]
        try:
            yield
        except Exception as error:
            if self._running.pop(handle, None):
                self.pool.stop(handle)
            attempt.end(error=error)

    def _begin(self, handle: WorkerHandle, attempt: Attempt) -> None:
        """Send the attempt's task. A worker that is new to the run is first sent a check."""
        context, shared = attempt.context, self.shared[attempt.context]
        attempt.node = handle.node
        task: Task[Any]
        if storage := shared.storages.get(handle):
            task = attempt.start(handle.node)
        else:
            task = CheckWorker(context.plan, shared.server.probe)
        order = Order(task, context.number, shared.data, storage, Patience.after(attempt.hangs))
        self.pool.send(handle, handle.actor.begin.options(name=task.label).remote(order))

    def _receive(self, handle: WorkerHandle, outcome: list[Any] | Exception) -> None:
        attempt = self._running[handle]
        *updates, last = outcome if isinstance(outcome, list) else [Done(error=outcome)]
        if not isinstance(last, Done):
            self._pause_if_due(handle, attempt)
            self.pool.send(handle, handle.actor.advance.options(name=attempt.task.label).remote())
            updates.append(last)
        for update in updates:
            attempt.receive(update)
        if not isinstance(last, Done):
            return
        shared = self.shared[attempt.context]
        self.output.expect(attempt.context.number, last.printed)
        if handle not in shared.storages and not last.error and not attempt.outcome.done():
            shared.storages[handle] = self._storage_for(handle, attempt.context, last.result)
            self._begin(handle, attempt)
            return
        del self._running[handle]
        if isinstance(last.error, LostWorker) and not isinstance(last.error, Paused):
            self.metrics.lost()
            self.capacity.nodes.blame(last.error, handle.node, self.capacity.request)
            self.pool.replace(handle, last.error)
        elif last.error and (self.pool.size > 1 or attempt.leaves):
            self.pool.stop(handle)  # A group's other processes may be in the middle of a step.
        else:
            self.pool.idle.append(handle)
        attempt.end(last.result, last.error)

    def _pause_if_due(self, handle: WorkerHandle, attempt: Attempt) -> None:
        """Only training pauses. Any other task runs to its end, and its worker stops then."""
        share = self.capacity.share(self.pool.size)
        attempt.leaves = attempt.leaves or self.capacity.nodes.reason_to_leave(handle.node)
        if len(self._running) > share:
            staying = [one for one in self._running if not self._running[one].leaves]
            # Whole nodes are freed first, since the other job's workers may be larger.
            if handle in sorted(staying, key=lambda one: one.node)[share:]:
                attempt.leaves = OWED
        if attempt.leaves or attempt.supervisor.should_divide():
            handle.actor.pause.remote()

    def _storage_for(self, handle: WorkerHandle, context: Context, probes: list[Any]) -> Storage:
        server = self.shared[context].server
        if all(server.passes(one, handle.node) for one in probes):
            return context.storage
        return RelayedStorage(self.proxy_for(server), str(server.path))

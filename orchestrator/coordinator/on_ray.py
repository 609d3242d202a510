"""The Ray engine."""

from functools import partial
from typing import Any

import ray

from orchestrator.actor import data_parallel
from orchestrator.actor.on_ray import WorkerActor
from orchestrator.coordinator.capacity import Capacity
from orchestrator.coordinator.folder_access import FolderAccess
from orchestrator.coordinator.scheduler import Coordinator
from orchestrator.coordinator.sharding import ShardCoordinator
from orchestrator.coordinator.training import Training
from orchestrator.coordinator.worker_pool import WorkerPool
from orchestrator.data import Dataset
from orchestrator.evaluator.sharding import ShardedWork
from orchestrator.locations import Location
from orchestrator.planning.plan import Plan
from orchestrator.progress import Display
from orchestrator.search.trials import Search


class RayExecutor:
    """Runs work on the connected Ray cluster. The data is put in its object store once."""

    def __init__(self, plan: Plan, data: Dataset, folder: Location, display: Display) -> None:
        self._plan, self._data, self._display = plan, ray.put(data), display
        self.capacity = Capacity(plan, display)
        self.access = FolderAccess(folder, display)
        self._arguments = plan, self._data, self.access.server.probe
        self.pool = WorkerPool(self._start_worker, self.capacity, display)

    def _start_worker(self) -> Any:
        request = self.capacity.request
        actor = WorkerActor.options(num_cpus=request.cpus, num_gpus=request.gpus)  # type: ignore[attr-defined]
        return actor.remote(*self._arguments)

    def use(self, plan: Plan) -> None:
        self._plan, self._arguments = plan, (plan, *self._arguments[1:])
        for handle in self.pool.handles:  # An actor takes its calls in order.
            handle.actor.use.remote(plan)

    def train(self, training: Training) -> None:
        size, capacity = self._plan.experiment.resources.workers_per_member, self.capacity
        pool, each = self.pool, str(capacity.request)
        if size > 1:
            start = partial(data_parallel.start, *self._arguments, capacity.request)
            pool = WorkerPool(start, capacity, self._display, size, data_parallel.stop)
            each = f"{size} workers of {each}"
        capacity.watch(size)
        try:
            with training.started(capacity.slots(size), f"on {each} each"):
                Coordinator(pool, training, self.access).run()
        finally:
            if size > 1:
                pool.shut_down()

    def run_shards(self, work: ShardedWork) -> None:
        self.capacity.watch(working=bool(self.pool.idle))
        with work.started(self.capacity.slots()):
            ShardCoordinator(self.pool, work, self.access).run()

    def run_trials(self, search: Search) -> None:
        # Importing Ray Tune takes a while, and a run does not need it.
        from orchestrator.search.on_ray.search import run_trials

        self.pool.shut_down()  # Tune starts its own workers, which need these resources.
        self.capacity.watch(working=True)
        with search.started(self.capacity.slots(), f"on {self.capacity.request} each"):
            run_trials(search, self._data, self.capacity)

    def shut_down(self) -> None:
        self.pool.shut_down()

"""What training, evaluation and trials share on a running Ray."""

from functools import partial

import ray

from orchestrator.data import Dataset
from orchestrator.distributed.cluster.capacity import Capacity
from orchestrator.distributed.pool import data_parallel
from orchestrator.distributed.pool.actors import Worker
from orchestrator.distributed.pool.worker_pool import WorkerPool
from orchestrator.planning.plan import Plan
from orchestrator.progress import Display
from orchestrator.store.folder import Folder
from orchestrator.training.active_members import ActiveMembers


class RayExecutor:
    """The data enters the object store here, once."""

    def __init__(
        self,
        plan: Plan,
        data: Dataset,
        folder: Folder,
        display: Display,
        active_members: ActiveMembers,
    ) -> None:
        self.plan = plan
        self.folder = folder
        self.display = display
        self.active_members = active_members
        self.capacity = Capacity(plan, display)
        self.data = ray.put(data)
        share = self.capacity.share
        worker = Worker.options(num_cpus=share.cpus, num_gpus=share.gpus)  # type: ignore[attr-defined]
        self.pool = WorkerPool(partial(worker.remote, plan, self.data), self.capacity, display)

    def trainers(self) -> WorkerPool:
        """The crew, or one of data-parallel teams."""
        size = self.plan.experiment.resources.workers_per_member
        if size == 1:
            return self.pool
        hire = partial(data_parallel.hire, self.plan, self.data, self.capacity.share)
        return WorkerPool(hire, self.capacity, self.display, size, data_parallel.end)

"""Compute shards on a pool of Ray workers, and retry those whose worker is lost."""

from members.errors import DivergedError, MultiswagError
from orchestrator.coordinator.folder_access import FolderAccess
from orchestrator.coordinator.retry_queue import RetryQueue, lost_too_often
from orchestrator.coordinator.worker_pool import TaskResult, WorkerHandle, WorkerPool
from orchestrator.distributed.failures import LostWorker
from orchestrator.evaluator.scoring import Shard
from orchestrator.evaluator.sharding import ShardedWork


class ShardCoordinator:
    """Sends waiting shards to idle workers, and passes their results to `work`."""

    def __init__(self, pool: WorkerPool, work: ShardedWork, access: FolderAccess) -> None:
        self.pool, self.work, self._access = pool, work, access
        self._queue = RetryQueue(work.waiting)

    def run(self) -> None:
        pool, work = self.pool, self.work
        while work.waiting or pool.busy:
            while match := pool.match(self._queue):
                self._start(*match)
            work.show_progress()
            for result in pool.results(len(work.waiting)):
                self._receive(result)

    def _start(self, handle: WorkerHandle, shard: Shard) -> None:
        job, work = shard.job, self.work
        who = f"{work.DESCRIPTION} of member {job[1]}"
        call = handle.actor.compute.remote(
            who, work.compute, shard, self._access.storage_for(handle)
        )
        self.pool.send(handle, call, shard)

    def _receive(self, result: TaskResult) -> None:
        shard, outcome = result.task, result.outcome
        if not isinstance(outcome, LostWorker):
            self.pool.release(result.handle)
        if shard.job not in self.work.unfinished:  # Its member has been given up meanwhile.
            return
        if isinstance(outcome, LostWorker):
            self._retry(shard, result.handle)
        elif isinstance(outcome, DivergedError):
            self.work.give_up(shard.job[1], outcome)
        elif isinstance(outcome, MultiswagError):
            raise outcome
        else:
            self.work.keep(shard, outcome)

    def _retry(self, shard: Shard, handle: WorkerHandle) -> None:
        member = shard.job[1]
        loss = f"the evaluation of member {member} lost its worker"
        if self._queue.retry(shard, handle.node):
            self.work.display.note(f"{loss}, and is retried on another")
        else:
            lower = "evaluate.batch_size or resources.workers"
            self.work.give_up(member, lost_too_often(loss, self._queue.lost_on[shard], lower))

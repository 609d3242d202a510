"""Train members on a pool of Ray workers, and retry those whose worker is lost."""

import math

from members.errors import DivergedError
from orchestrator.coordinator.folder_access import FolderAccess
from orchestrator.coordinator.retry_queue import RetryQueue, lost_too_often
from orchestrator.coordinator.training import Training
from orchestrator.coordinator.worker_pool import TaskResult, WorkerHandle, WorkerPool
from orchestrator.distributed.failures import LostWorker


class Coordinator:
    """Sends waiting members to idle workers, and passes the workers' updates to `training`.

    Workers pause until their update is taken, so files are committed in the background.
    """

    def __init__(self, pool: WorkerPool, training: Training, access: FolderAccess) -> None:
        self.pool, self.training, self._access = pool, training, access
        self._queue = RetryQueue(training.waiting)
        # Stacks that have left their worker, and whose files may still be moved into place.
        self._ended: list[TaskResult] = []

    def run(self) -> None:
        pool, training = self.pool, self.training
        while training.in_progress():
            stored = (one for one in self._ended if not training.writer.is_busy_with(one.task))
            if ended := next(stored, None):
                self._end(ended)
            elif match := pool.match(self._queue):
                self._start(*match)
            elif self._ended and not pool.busy:
                self._end(self._ended[0])
            else:
                for result in pool.results(math.ceil(len(training.waiting) / training.stack_size)):
                    self._receive(result)

    def _start(self, handle: WorkerHandle, first: int) -> None:
        storage = self._access.storage_for(handle)
        resumes = self.training.start_stack(first, handle.node, *handle.info.stack_limit)
        self.pool.send(handle, handle.actor.begin.remote(resumes, storage), list(resumes))

    def _receive(self, result: TaskResult) -> None:
        handle, members, outcome = result.handle, result.task, result.outcome
        if isinstance(outcome, dict):
            self.pool.send(handle, handle.actor.advance.remote(), members)
            self.training.commit(outcome)
            for member, update in outcome.items():
                if update.has_files:
                    self._queue.reset_attempts(member)
            return
        if isinstance(outcome, DivergedError) and self.pool.size > 1:
            self.pool.stop(handle)  # The group's other workers may be in the middle of a step.
        elif outcome is None or isinstance(outcome, DivergedError):
            self.pool.release(handle)
        elif not isinstance(outcome, LostWorker):
            self.training.end_stack(members)
            raise outcome
        self._ended.append(result)

    def _end(self, result: TaskResult) -> None:
        self._ended.remove(result)
        if isinstance(result.outcome, LostWorker):
            self.training.end_stack(result.task)
            for member in filter(self.training.missing_phases, result.task):
                self._retry(member, result.handle)
        else:
            self.training.end_stack(result.task, result.outcome)

    def _retry(self, member: int, handle: WorkerHandle) -> None:
        loss = f"member {member} lost its worker"
        if self._queue.retry(member, handle.node):
            self.training.display.note(f"{loss}, and resumes from its checkpoint")
        else:
            self.training.give_up(member, lost_too_often(loss, self._queue.lost_on[member]))

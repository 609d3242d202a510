"""Train members on a pool of Ray workers, and retry those whose worker is lost."""

import math

from members.errors import DivergedError
from orchestrator.distributed.pool.failures import LostWorker
from orchestrator.distributed.pool.retry_queue import RetryQueue, lost_too_often
from orchestrator.distributed.pool.worker_pool import TaskResult, WorkerHandle, WorkerPool
from orchestrator.execution.training import Training


class Coordinator:
    """Sends waiting members to idle workers, and passes the workers' updates to `training`."""

    def __init__(self, pool: WorkerPool, training: Training) -> None:
        self.pool, self.training = pool, training
        self._queue = RetryQueue(training.waiting)

    def run(self) -> None:
        pool, training = self.pool, self.training
        while training.in_progress():
            if match := pool.match(self._queue):
                self._start(*match)
            else:
                for result in pool.results(math.ceil(len(training.waiting) / training.stack_size)):
                    self._receive(result)

    def _start(self, handle: WorkerHandle, first: int) -> None:
        resumes = self.training.start_stack(first, handle.node)
        self.pool.send(handle, handle.actor.begin.remote(resumes), list(resumes))

    def _receive(self, result: TaskResult) -> None:
        handle, members, outcome = result.handle, result.task, result.outcome
        if isinstance(outcome, dict):
            # The members go on training while these updates are written.
            self.pool.send(handle, handle.actor.advance.remote(), members)
            self.training.keep(outcome)
            for member, update in outcome.items():
                if update.checkpoint or update.result:
                    self._queue.reset_attempts(member)
        elif outcome is None:
            self.pool.release(handle)
            self.training.end_stack(members)
        elif isinstance(outcome, LostWorker):
            self.training.end_stack(members)
            for member in filter(self.training.missing_phases, members):
                self._retry(member, handle)
        elif isinstance(outcome, DivergedError):
            if self.pool.size > 1:  # The group's other workers may be in the middle of a step.
                self.pool.stop(handle)
            else:
                self.pool.release(handle)
            self.training.end_stack(members, outcome)
        else:
            self.training.end_stack(members)
            raise outcome

    def _retry(self, member: int, handle: WorkerHandle) -> None:
        loss = f"member {member} lost its worker"
        if self._queue.retry(member, handle.node):
            self.training.display.note(f"{loss}, and resumes from its checkpoint")
        else:
            self.training.give_up(member, lost_too_often(loss, self._queue.lost_on[member]))

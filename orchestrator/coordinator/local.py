"""The local engine: tasks run in the calling thread, in turn, and Ray is never imported."""

import time

import torch

from members.nn.devices import is_gpu, worker_numerics
from orchestrator.actor.worker import Worker
from orchestrator.coordinator.tasks import PAUSE_SECONDS, Backlog, Context


class LocalEngine:
    """Does what Ray does with one worker. Errors in the user's code are raised unchanged."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.has_gpus = device, is_gpu(device)
        # Only the last context's worker is kept.
        self._workers: dict[Context, Worker] = {}

    def slots(self, processes: int = 1) -> int:
        return 1

    def where(self, processes: int = 1) -> str:
        return f"on {self.device} in this process"

    def admit(self, context: Context) -> None:
        pass

    def advance(self, backlog: Backlog) -> None:
        """Run one attempt to its end."""
        if not (attempt := backlog.take(next(iter(self._workers), None))):
            return
        context = attempt.context
        if context not in self._workers:
            self._workers = {context: Worker(context.data, context.storage, self.device)}
        usual = torch.get_num_threads() if self.has_gpus else None
        try:
            task = attempt.start(str(self.device))
            try:
                with worker_numerics(context.plan.experiment.resources.cpus_per_member or usual):
                    result = task.run(self._workers[context], attempt.receive)
            finally:  # Otherwise the next task would run before an error of this one was raised.
                while not attempt.supervisor.has_settled():
                    time.sleep(PAUSE_SECONDS)
        except Exception as error:
            attempt.end(error=error)
        else:
            attempt.end(result)

    def proxy_for(self, target: object) -> object:
        return target

    def forget(self, context: Context) -> None:
        self._workers.pop(context, None)

    def stop_workers(self) -> None:
        self._workers = {}

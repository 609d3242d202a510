"""The local engine: all work runs in the calling thread, in turn, and Ray is never imported."""

import math
import time
from contextlib import AbstractContextManager
from functools import partial

import torch

from members.errors import DivergedError
from members.nn.devices import is_gpu, worker_numerics
from orchestrator.actor.worker import Worker
from orchestrator.coordinator.training import Training
from orchestrator.data import Dataset
from orchestrator.devices import Note, choose_device, to_stderr
from orchestrator.evaluator.sharding import ShardedWork
from orchestrator.planning.plan import Plan
from orchestrator.search.spec import TrialSpec
from orchestrator.search.trial import Trial
from orchestrator.search.trials import Search


class LocalExecutor:
    """Does what Ray does with one worker. Errors in the user's code are raised unchanged."""

    def __init__(self, plan: Plan, data: Dataset, note: Note = to_stderr) -> None:
        self._plan, self._data = plan, data
        self.device = choose_device(plan.experiment.resources.gpus_per_member, note)
        self._worker = Worker(plan, data, self.device)
        self._where = f"on {self.device} in this process"

    def use(self, plan: Plan) -> None:
        self._plan = self._worker.plan = plan

    def train(self, training: Training) -> None:
        with training.started(1, self._where), self._numerics():
            while training.in_progress():
                first, worker = training.waiting.popleft(), self._worker
                resumes = training.start_stack(first, str(self.device), *worker.stack_limit)
                try:
                    worker.train_and_send(resumes, training.folder.storage, training.commit)
                except DivergedError as error:
                    training.end_stack(list(resumes), error)
                else:
                    training.end_stack(list(resumes))

    def run_shards(self, work: ShardedWork) -> None:
        with work.started(1):
            while work.waiting:
                work.show_progress()
                shard = work.waiting.popleft()
                try:
                    with self._numerics():
                        part = work.compute(self._worker, shard, work.folder.storage)
                except DivergedError as error:
                    work.give_up(shard.job[1], error)
                else:
                    work.keep(shard, part)

    def run_trials(self, search: Search) -> None:
        deadline = time.monotonic() + (search.budget_seconds or math.inf)
        with search.started(1, self._where):
            while spec := search.next_trial():
                self._run_trial(search, spec, deadline)
                if time.monotonic() >= deadline:
                    return

    def shut_down(self) -> None:
        self._worker = Worker(self._plan, self._data, self.device)

    def _run_trial(self, search: Search, spec: TrialSpec, deadline: float) -> None:
        """Run a trial until it ends, is stopped or runs out of time."""
        name, storage = spec.name, search.folder.storage
        data, show = search.data_for(name), partial(search.show, name)
        with self._numerics():
            for update in Trial(spec, data, search.running[name], storage, self.device, show).run():
                show(update)
                if search.stops_early(name, update) or time.monotonic() >= deadline:
                    break
        search.show_end(name, update)
        search.end(name)

    def _numerics(self) -> AbstractContextManager[None]:
        usual = torch.get_num_threads() if is_gpu(self.device) else None
        return worker_numerics(self._plan.experiment.resources.cpus_per_member or usual)

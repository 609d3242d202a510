"""Jobs that are cut into shards, worked on by the crew, and put together again."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from typing import Any

import ray

from members import MultiswagError
from members.errors import DivergedError
from orchestrator.distributed.pool.executor import RayExecutor
from orchestrator.distributed.pool.failures import LostWorker
from orchestrator.distributed.pool.retry_queue import RetryQueue, lost_too_often
from orchestrator.distributed.pool.worker_pool import TaskResult, WorkerHandle
from orchestrator.evaluation.scoring import Job, Shard
from orchestrator.store.runs import RunFolder


class Sharded(ABC):
    """What a job's shards share is in the object store only while they are at work."""

    def __init__(self, executor: RayExecutor, folder: RunFolder) -> None:
        self.plan, self.folder, self.display = executor.plan, folder, executor.display
        self.pool, self.capacity, self.active_members = (
            executor.pool,
            executor.capacity,
            executor.active_members,
        )
        self._backlog: RetryQueue[Shard] = RetryQueue()
        self._unfinished: Counter[Job] = Counter()
        self._shared: dict[Job, ray.ObjectRef] = {}
        self._parts: dict[Job, dict[Shard, Any]] = defaultdict(dict)

    @abstractmethod
    def _load(self, job: Job) -> Any:
        """What the job's shards share."""

    @abstractmethod
    def _call(self, actor: Any, shard: Shard, shared: ray.ObjectRef) -> ray.ObjectRef: ...

    @abstractmethod
    def _store(self, job: Job, parts: dict[Shard, Any]) -> None: ...

    @abstractmethod
    def _fail(self, member: int, error: MultiswagError) -> None:
        """The member's other jobs are dropped afterwards."""

    def _slots(self) -> int:
        self.capacity.watch(working=bool(self.pool.idle))
        return self.capacity.slots()

    def _work(self, shards: list[Shard], sizes: dict[Job, int], unit: str) -> None:
        pool, waiting, total = self.pool, self._backlog.waiting, sum(sizes.values())
        waiting.extend(shards)
        self._unfinished.update(shard.job for shard in shards)
        with self.display.bars():
            while waiting or pool.busy:
                while match := pool.match(self._backlog):
                    self._start(*match)
                done = total - sum(sizes[job] for job in self._unfinished)
                self.display.bar("evaluating", done, total, f"{done}/{total} {unit}")
                for answer in pool.answers(len(waiting)):
                    self._receive(answer)
            self.display.bar("evaluating", total, total, "done")

    def _start(self, handle: WorkerHandle, shard: Shard) -> None:
        if shard.job not in self._shared:
            self._shared[shard.job] = ray.put(self._load(shard.job))
        self.pool.send(handle, self._call(handle.actor, shard, self._shared[shard.job]), shard)

    def _receive(self, answer: TaskResult) -> None:
        shard, outcome = answer.task, answer.outcome
        if not isinstance(outcome, LostWorker):
            self.pool.release(answer.handle)
        if shard.job not in self._unfinished:  # Its member has been given up meanwhile.
            return
        if isinstance(outcome, LostWorker):
            self._retry(shard, answer.handle)
        elif isinstance(outcome, DivergedError):
            self._give_up(shard.job[1], outcome)
        elif isinstance(outcome, MultiswagError):
            raise outcome
        else:
            self._keep(shard, outcome)

    def _keep(self, shard: Shard, part: Any) -> None:
        job = shard.job
        self._parts[job][shard] = part
        if len(self._parts[job]) == self._unfinished[job]:
            self._store(job, self._parts[job])
            self._forget(job)

    def _retry(self, shard: Shard, handle: WorkerHandle) -> None:
        member = shard.job[1]
        loss = f"member {member} lost its evaluator"
        if self._backlog.retry(shard, handle.node):
            self.display.note(f"{loss}, and goes to another")
        else:
            lower = "evaluate.batch_size or resources.workers"
            self._give_up(member, lost_too_often(loss, self._backlog.lost_on[shard], lower))

    def _give_up(self, member: int, error: MultiswagError) -> None:
        self._fail(member, error)
        for shard in [shard for shard in self._backlog.waiting if shard.job[1] == member]:
            self._backlog.waiting.remove(shard)
        for job in [job for job in self._unfinished if job[1] == member]:
            self._forget(job)

    def _forget(self, job: Job) -> None:
        for held in (self._unfinished, self._shared, self._parts):
            held.pop(job, None)

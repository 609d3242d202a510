"""Shard Bayesian model averaging over workers, and store each member's prediction."""

from collections import Counter, defaultdict, deque
from typing import Any

import ray

from members import MultiswagError, Prediction
from orchestrator.distributed.actors import EvaluatorActor, fetch
from orchestrator.distributed.coordinator import LOST, gather
from orchestrator.distributed.workplace import Workplace
from orchestrator.methods import METHODS
from orchestrator.run_store import RunFolder
from orchestrator.scoring import Job, Shard, batches_under, merge, plan_shards


class Evaluator:
    """A posterior is in the object store only while its shards are at work."""

    def __init__(self, workplace: Workplace, folder: RunFolder) -> None:
        self.workplace = workplace
        self.plan, self.folder, self.display = workplace.plan, folder, workplace.display
        self.placement = workplace.placement
        self._posteriors: dict[Job, ray.ObjectRef] = {}
        self._parts: dict[Job, dict[Shard, Prediction]] = defaultdict(dict)

    def evaluate(self, jobs: list[Job], test_rows: int) -> None:
        plan = self.plan
        batches = batches_under(plan.conditions, test_rows, plan.experiment.evaluate.batch_size)
        draws = {job: plan.draws(job[0]) for job in jobs}
        waiting = deque(plan_shards(draws, len(batches), self.placement.slots))
        expected = Counter(shard.job for shard in waiting)
        workers = [
            self.workplace.start(EvaluatorActor)
            for _ in range(min(self.placement.slots, len(waiting)))
        ]
        calls: dict[ray.ObjectRef, tuple[Shard, Any]] = {}
        idle, done, total = list(workers), 0, sum(draws.values())
        self.display.note(f"Evaluating {total} draw(s) on {len(workers)} worker(s)")
        try:
            with self.display.bars():
                while waiting or calls:
                    while waiting and idle:
                        shard, worker = waiting.popleft(), idle.pop()
                        posterior = self._posterior(shard.job)
                        call = worker.score.remote(self.workplace.data, shard, posterior)
                        calls[call] = shard, worker
                    self.display.bar("evaluating", done, total, f"{done}/{total} draws")
                    for call in ray.wait(list(calls), timeout=1)[0]:
                        shard, worker = calls.pop(call)
                        idle.append(worker)
                        self._parts[shard.job][shard] = fetch(call, "an evaluator")
                        if len(self._parts[shard.job]) == expected[shard.job]:
                            self._finish(shard.job)
                            done += draws[shard.job]
                self.display.bar("evaluating", done, total, "done")
        except LOST as error:
            raise MultiswagError(
                "an evaluator was lost again and again; if memory ran out, lower "
                "evaluate.batch_size or resources.workers. The same command resumes (run.log has "
                "the details)"
            ) from error
        finally:
            for worker in workers:
                ray.kill(worker)

    def _posterior(self, job: Job) -> ray.ObjectRef:
        if job not in self._posteriors:
            method, member = METHODS[job[0]], job[1]
            mixture = gather(self.folder, method.tail, self.plan.experiment.ensemble.members)
            self._posteriors[job] = ray.put(method.view(mixture[member]))
        return self._posteriors[job]

    def _finish(self, job: Job) -> None:
        del self._posteriors[job]
        self.folder.write_prediction(*job, merge(self._parts.pop(job)))
        self.display.detail(f"member {job[1]}: {job[0]} is evaluated")

"""Shard Bayesian model averaging over workers, and store each member's prediction."""

from collections import Counter, defaultdict

import ray

from members import Mixture, MultiswagError
from members.averaging import Predictive
from members.errors import DivergedError
from orchestrator.distributed.backlog import Backlog
from orchestrator.distributed.crew import Answer, Hand
from orchestrator.distributed.failures import LostWorker
from orchestrator.distributed.workplace import Workplace
from orchestrator.methods import METHODS
from orchestrator.scoring import Job, Shard, batches_under, merge, plan_shards
from orchestrator.store.folder import Folder, replaceable
from orchestrator.store.runs import RunFolder


def gather(folder: Folder, tail: str, members: int) -> Mixture:
    """The mixture of one tail's summaries. It loads them one at a time, as they are asked for."""
    return Mixture(folder.phase_path(member, tail) for member in range(members))


class Evaluator:
    """A posterior is in the object store only while its shards are at work."""

    def __init__(self, workplace: Workplace, folder: RunFolder) -> None:
        self.plan, self.folder, self.display = workplace.plan, folder, workplace.display
        self.crew, self.capacity, self.roster = workplace.crew, workplace.capacity, workplace.roster
        self._backlog: Backlog[Shard] = Backlog()
        self._unfinished: Counter[Job] = Counter()
        self._posteriors: dict[Job, ray.ObjectRef] = {}
        self._parts: dict[Job, dict[Shard, Predictive]] = defaultdict(dict)

    def evaluate(self, jobs: list[Job], test_rows: int) -> None:
        plan, crew, waiting = self.plan, self.crew, self._backlog.waiting
        batches = batches_under(plan.conditions, test_rows, plan.experiment.evaluate.batch_size)
        draws = {job: plan.draws(job[0]) for job in jobs}
        self.capacity.watch(working=bool(crew.idle))
        slots = self.capacity.slots()
        waiting.extend(plan_shards(draws, len(batches), slots or 1))
        self._unfinished.update(shard.job for shard in waiting)
        total = sum(draws.values())
        workers = f" on {min(slots, len(waiting))} worker(s)" if slots else ""
        self.display.note(f"Evaluating {total} draw(s){workers}")
        with self.display.bars():
            while waiting or crew.busy:
                while match := crew.match(self._backlog):
                    self._start(*match)
                done = total - sum(draws[job] for job in self._unfinished)
                self.display.bar("evaluating", done, total, f"{done}/{total} draws")
                for answer in crew.answers(len(waiting)):
                    self._receive(answer)
            self.display.bar("evaluating", total, total, "done")

    def _start(self, hand: Hand, shard: Shard) -> None:
        job = shard.job
        if job not in self._posteriors:
            method = METHODS[job[0]]
            mixture = gather(self.folder, method.tail, self.plan.experiment.ensemble.members)
            with replaceable():
                self._posteriors[job] = ray.put(method.view(mixture[job[1]]))
        self.crew.send(hand, hand.actor.score.remote(shard, self._posteriors[job]), shard)

    def _receive(self, answer: Answer) -> None:
        shard, outcome = answer.task, answer.outcome
        if not isinstance(outcome, LostWorker):
            self.crew.release(answer.hand)
        if shard.job not in self._unfinished:  # Its member has been left out meanwhile.
            return
        if isinstance(outcome, Predictive):
            self._keep(shard, outcome)
        elif isinstance(outcome, LostWorker):
            self._retry(shard, answer.hand)
        elif isinstance(outcome, DivergedError):
            self._give_up(shard.job[1], outcome)
        else:
            raise outcome

    def _keep(self, shard: Shard, prediction: Predictive) -> None:
        job = shard.job
        self._parts[job][shard] = prediction
        if len(self._parts[job]) == self._unfinished[job]:
            self.folder.write_prediction(*job, merge(self._parts[job]))
            self._forget(job)
            self.display.detail(f"member {job[1]}: {job[0]} is evaluated")

    def _retry(self, shard: Shard, hand: Hand) -> None:
        member = shard.job[1]
        if self._backlog.retry(shard, hand.node):
            self.display.note(f"member {member} lost its evaluator, and goes to another")
        else:
            reason = (
                f"member {member} lost its evaluator {self._backlog.history(shard)}; if memory ran "
                "out, lower evaluate.batch_size or resources.workers (run.log has the details)"
            )
            self._give_up(member, MultiswagError(reason))

    def _give_up(self, member: int, error: MultiswagError) -> None:
        self.display.note(self.roster.drop(member, "evaluate", error))
        for shard in [shard for shard in self._backlog.waiting if shard.job[1] == member]:
            self._backlog.waiting.remove(shard)
        for job in [job for job in self._unfinished if job[1] == member]:
            self._forget(job)

    def _forget(self, job: Job) -> None:
        for held in (self._unfinished, self._posteriors, self._parts):
            held.pop(job, None)

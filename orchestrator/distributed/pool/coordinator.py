"""Train members in waves, and store what they send."""

import math
from itertools import islice

from members import MultiswagError
from members.errors import DivergedError
from orchestrator.distributed.pool.executor import RayExecutor
from orchestrator.distributed.pool.failures import LostWorker
from orchestrator.distributed.pool.retry_queue import RetryQueue, lost_too_often
from orchestrator.distributed.pool.worker_pool import TaskResult, WorkerHandle
from orchestrator.store.phases import Epoch, Resume, TrainingUpdate
from orchestrator.store.writer import Writer
from orchestrator.training.initial_weights import InitialWeights

LINES_A_PHASE = 20


class Coordinator:
    """A report is dropped once it is stored, so summaries never pile up."""

    def __init__(self, executor: RayExecutor) -> None:
        self.executor = executor
        self.plan, self.folder, self.display = executor.plan, executor.folder, executor.display
        self.pool = executor.trainers()
        self.handles: dict[int, WorkerHandle] = {}
        self.writer = Writer(self.folder)
        self._backlog: RetryQueue[int] = RetryQueue()
        self._logged: dict[tuple[int, str], int] = {}

    def train(self, members: list[int], starts: InitialWeights) -> None:
        pool, backlog, capacity = self.pool, self._backlog, self.executor.capacity
        backlog.waiting.extend(members)
        capacity.watch(pool.size)
        slots = min(capacity.slots(pool.size), len(members))
        size = min(self.plan.stack, math.ceil(len(members) / (slots or 1)))
        stacks = f" stack(s) of {size}" * (size > 1)
        at_once = f", {slots}{stacks} at a time," if slots else ""
        each = f"{pool.size} workers of {capacity.share}" if pool.size > 1 else capacity.share
        self.display.note(f"Training {len(members)} member(s){at_once} on {each} each")
        try:
            with self.display.bars(), self.writer:
                while backlog or self.handles:
                    done = len(members) - len(backlog) - len(self.handles)
                    self.display.bar("training", done, len(members), f"{len(backlog)} waiting")
                    self.writer.check()
                    if match := pool.match(backlog):
                        self._start(match[0], self._stacked(match[1], starts, size))
                        continue
                    for answer in pool.answers(math.ceil(len(backlog) / size)):
                        self._receive(answer)
                self.display.bar("training", len(members), len(members), "done")
        finally:
            if pool is not self.executor.pool:
                pool.shut_down()

    def _stacked(self, first: int, starts: InitialWeights, size: int) -> dict[int, Resume]:
        """That member, and those of the next to wait that stand where it does."""
        resumes, waiting = {first: starts.resume(first)}, self._backlog.waiting
        for member in list(islice(waiting, size - 1)):
            if (resume := starts.resume(member)).position == resumes[first].position:
                resumes[member] = resume
                waiting.remove(member)
        return resumes

    def _start(self, handle: WorkerHandle, resumes: dict[int, Resume]) -> None:
        self.pool.send(handle, handle.actor.begin.remote(resumes), list(resumes))
        for member in resumes:
            self.handles[member] = handle
            self.display.bar(f"member {member}", 0, 1, "starting")
            self.display.detail(f"member {member} starts on {handle.node}")

    def _receive(self, answer: TaskResult) -> None:
        handle, members, outcome = answer.handle, answer.task, answer.outcome
        if isinstance(outcome, dict):
            # Members train on while their last reports are written.
            self.pool.send(handle, handle.actor.advance.remote(), members)
            for member, report in outcome.items():
                if report.content:
                    self.writer.keep(member, report)
                if report.checkpoint or report.result:
                    self._backlog.forgive(member)
                self._show(member, report)
            return
        for member in members:
            self.writer.settle(member)
            del self.handles[member]
            self.display.drop_bar(f"member {member}")
        if outcome is None:
            self.pool.release(handle)
            for member in members:
                self.display.note(f"member {member} is trained")
        elif isinstance(outcome, LostWorker):
            for member in members:
                self._retry(member, handle)
        elif isinstance(outcome, DivergedError):
            # The rest of a team may be in the middle of a step.
            (self.pool.dismiss if self.pool.size > 1 else self.pool.release)(handle)
            self._give_up(outcome.member, outcome)
            self._backlog.waiting.extendleft(one for one in members if one != outcome.member)
        else:
            raise outcome

    def _retry(self, member: int, handle: WorkerHandle) -> None:
        loss = f"member {member} lost its worker"
        if not self._missing(member):
            self.display.note(f"member {member} is trained")
        elif self._backlog.retry(member, handle.node):
            self.display.note(f"{loss}, and resumes from its checkpoint")
        else:
            self._give_up(member, lost_too_often(loss, self._backlog.lost_on[member]))

    def _give_up(self, member: int, error: MultiswagError) -> None:
        self.display.note(
            self.executor.active_members.drop(member, self._missing(member)[0], error)
        )

    def _missing(self, member: int) -> list[str]:
        return self.folder.missing_phases(member, self.plan.recipes)

    def _show(self, member: int, report: TrainingUpdate) -> None:
        epochs = {phase: recipe.epochs for phase, recipe in self.plan.recipes.items()}
        phases = list(epochs)
        before = sum(epochs[phase] for phase in phases[: phases.index(report.phase)])
        done, total = int(report.epochs), epochs[report.phase]
        status = f"{report.phase} {done}/{total} on {report.device}"
        if report.history:
            status += _scores(report.history[-1])
        self.display.bar(f"member {member}", before + report.epochs, sum(epochs.values()), status)
        # A table's phase has hundreds of epochs, too many for a line each.
        stage = done * LINES_A_PHASE // max(total, 1)
        if self._logged.get((member, report.phase)) != stage:
            self._logged[member, report.phase] = stage
            self.display.detail(f"member {member}: {status}")


def _scores(epoch: Epoch) -> str:
    forms = {"loss": "loss {:.3f}", "validation_accuracy": "val {:.1%}"}
    forms["validation_rmse"] = "val RMSE {:.4g}"
    return "".join(f", {forms[key].format(epoch[key])}" for key in forms if key in epoch)

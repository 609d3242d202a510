"""Train members in waves, and store what they send."""

import math
from itertools import islice

from members import MultiswagError
from members.errors import DivergedError
from orchestrator.distributed.backlog import Backlog, lost_too_often
from orchestrator.distributed.crew import Answer, Hand
from orchestrator.distributed.failures import LostWorker
from orchestrator.distributed.workplace import Workplace
from orchestrator.starts import Starts
from orchestrator.store.phases import Epoch, Report, Resume
from orchestrator.store.writer import Writer

LINES_A_PHASE = 20


class Coordinator:
    """A report is dropped once it is stored, so summaries never pile up."""

    def __init__(self, workplace: Workplace) -> None:
        self.workplace = workplace
        self.plan, self.folder, self.display = workplace.plan, workplace.folder, workplace.display
        self.crew = workplace.trainers()
        self.hands: dict[int, Hand] = {}
        self.writer = Writer(self.folder)
        self._backlog: Backlog[int] = Backlog()
        self._logged: dict[tuple[int, str], int] = {}

    def train(self, members: list[int], starts: Starts) -> None:
        crew, backlog, capacity = self.crew, self._backlog, self.workplace.capacity
        backlog.waiting.extend(members)
        capacity.watch(crew.size)
        slots = min(capacity.slots(crew.size), len(members))
        size = min(self.plan.stack, math.ceil(len(members) / (slots or 1)))
        stacks = f" stack(s) of {size}" * (size > 1)
        at_once = f", {slots}{stacks} at a time," if slots else ""
        each = f"{crew.size} workers of {capacity.share}" if crew.size > 1 else capacity.share
        self.display.note(f"Training {len(members)} member(s){at_once} on {each} each")
        try:
            with self.display.bars(), self.writer:
                while backlog or self.hands:
                    done = len(members) - len(backlog) - len(self.hands)
                    self.display.bar("training", done, len(members), f"{len(backlog)} waiting")
                    self.writer.check()
                    if match := crew.match(backlog):
                        self._start(match[0], self._stacked(match[1], starts, size))
                        continue
                    for answer in crew.answers(math.ceil(len(backlog) / size)):
                        self._receive(answer)
                self.display.bar("training", len(members), len(members), "done")
        finally:
            if crew is not self.workplace.crew:
                crew.disband()

    def _stacked(self, first: int, starts: Starts, size: int) -> dict[int, Resume]:
        """That member, and those of the next to wait that stand where it does."""
        resumes, waiting = {first: starts.resume(first)}, self._backlog.waiting
        for member in list(islice(waiting, size - 1)):
            if (resume := starts.resume(member)).position == resumes[first].position:
                resumes[member] = resume
                waiting.remove(member)
        return resumes

    def _start(self, hand: Hand, resumes: dict[int, Resume]) -> None:
        self.crew.send(hand, hand.actor.begin.remote(resumes), list(resumes))
        for member in resumes:
            self.hands[member] = hand
            self.display.bar(f"member {member}", 0, 1, "starting")
            self.display.detail(f"member {member} starts on {hand.node}")

    def _receive(self, answer: Answer) -> None:
        hand, members, outcome = answer.hand, answer.task, answer.outcome
        if isinstance(outcome, dict):
            # Members train on while their last reports are written.
            self.crew.send(hand, hand.actor.advance.remote(), members)
            for member, report in outcome.items():
                if report.content:
                    self.writer.keep(member, report)
                if report.checkpoint or report.result:
                    self._backlog.forgive(member)
                self._show(member, report)
            return
        for member in members:
            self.writer.settle(member)
            del self.hands[member]
            self.display.drop_bar(f"member {member}")
        if outcome is None:
            self.crew.release(hand)
            for member in members:
                self.display.note(f"member {member} is trained")
        elif isinstance(outcome, LostWorker):
            for member in members:
                self._retry(member, hand)
        elif isinstance(outcome, DivergedError):
            # The rest of a team may be in the middle of a step.
            (self.crew.dismiss if self.crew.size > 1 else self.crew.release)(hand)
            self._give_up(outcome.member, outcome)
            self._backlog.waiting.extendleft(one for one in members if one != outcome.member)
        else:
            raise outcome

    def _retry(self, member: int, hand: Hand) -> None:
        loss = f"member {member} lost its worker"
        if not self._missing(member):
            self.display.note(f"member {member} is trained")
        elif self._backlog.retry(member, hand.node):
            self.display.note(f"{loss}, and resumes from its checkpoint")
        else:
            self._give_up(member, lost_too_often(loss, self._backlog.lost_on[member]))

    def _give_up(self, member: int, error: MultiswagError) -> None:
        self.display.note(self.workplace.roster.drop(member, self._missing(member)[0], error))

    def _missing(self, member: int) -> list[str]:
        return self.folder.missing_phases(member, self.plan.recipes)

    def _show(self, member: int, report: Report) -> None:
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

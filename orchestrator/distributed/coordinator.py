"""Train members in waves, and store what they send."""

from collections import Counter, deque

from members import MultiswagError
from members.errors import DivergedError
from orchestrator.distributed.crew import Answer, Hand
from orchestrator.distributed.failures import ATTEMPTS, LostWorker
from orchestrator.distributed.workplace import Workplace
from orchestrator.store.folder import Epoch, Report


class Coordinator:
    """A report is stored and dropped before the next is fetched, so summaries never pile up."""

    def __init__(self, workplace: Workplace) -> None:
        self.workplace = workplace
        self.plan, self.folder, self.display = workplace.plan, workplace.folder, workplace.display
        self.crew = workplace.trainers()
        self.hands: dict[int, Hand] = {}
        self._waiting: deque[int] = deque()
        self._losses: Counter[int] = Counter()
        self._logged: dict[tuple[int, str], int] = {}

    def train(self, members: list[int]) -> None:
        crew, waiting, capacity = self.crew, self._waiting, self.workplace.capacity
        waiting.extend(members)
        slots = min(capacity.slots(crew.size), len(members))
        at_once = f", {slots} at a time," if slots else ""
        each = f"{crew.size} workers of {capacity.share}" if crew.size > 1 else capacity.share
        self.display.note(f"Training {len(members)} member(s){at_once} on {each} each")
        try:
            with self.display.bars():
                while waiting or self.hands:
                    done = len(members) - len(waiting) - len(self.hands)
                    self.display.bar("training", done, len(members), f"{len(waiting)} waiting")
                    if waiting and crew.idle:
                        self._start(waiting.popleft())
                        continue
                    for answer in crew.answers(len(waiting)):
                        self._receive(answer)
                self.display.bar("training", len(members), len(members), "done")
        finally:
            if crew is not self.workplace.crew:
                crew.disband()

    def _start(self, member: int) -> None:
        if not self._missing(member):  # Its worker was lost after its last result.
            return
        resume = self.folder.resume(member, self.plan.recipes)
        hand = self.hands[member] = self.crew.idle.pop()
        self.crew.send(hand, hand.actor.begin.remote(member, resume), member)
        self.display.bar(f"member {member}", 0, 1, "starting")
        self.display.detail(f"member {member} starts on {hand.node}")

    def _receive(self, answer: Answer) -> None:
        hand, member, outcome = answer.hand, answer.task, answer.outcome
        if isinstance(outcome, Report):
            # The member trains on while its last report is written.
            self.crew.send(hand, hand.actor.advance.remote(), member)
            self.folder.keep(member, outcome.phase, outcome)
            if outcome.checkpoint or outcome.result:
                self._losses[member] = 0
            self._show(member, outcome)
            return
        del self.hands[member]
        self.display.drop_bar(f"member {member}")
        if outcome is None:
            self.crew.idle.append(hand)
            self.display.note(f"member {member} is trained")
        elif isinstance(outcome, LostWorker):
            self._retry(member)
        elif isinstance(outcome, DivergedError):
            if self.crew.size > 1:  # The rest of its team may be in the middle of a step.
                self.crew.dismiss(hand)
            else:
                self.crew.idle.append(hand)
            self._give_up(member, outcome)
        else:
            raise outcome

    def _retry(self, member: int) -> None:
        self._losses[member] += 1
        if self._losses[member] < ATTEMPTS:
            self.display.note(f"member {member} lost its worker, and resumes from its checkpoint")
            self._waiting.appendleft(member)
        else:
            reason = (
                f"member {member} lost its worker {ATTEMPTS} times without progress; if memory ran "
                "out, lower resources.workers. The same command tries it again"
            )
            self._give_up(member, MultiswagError(reason))

    def _give_up(self, member: int, error: MultiswagError) -> None:
        self.display.note(self.workplace.roster.drop(member, self._missing(member)[0], error))

    def _missing(self, member: int) -> list[str]:
        return self.folder.missing_phases(member, self.plan.recipes)

    def _show(self, member: int, report: Report) -> None:
        epochs = {phase: recipe.epochs for phase, recipe in self.plan.recipes.items()}
        phases = list(epochs)
        before = sum(epochs[phase] for phase in phases[: phases.index(report.phase)])
        status = f"{report.phase} {len(report.history)}/{epochs[report.phase]} on {report.device}"
        if report.history:
            status += _scores(report.history[-1])
        self.display.bar(f"member {member}", before + report.epochs, sum(epochs.values()), status)
        if self._logged.get((member, report.phase)) != len(report.history):
            self._logged[member, report.phase] = len(report.history)
            self.display.detail(f"member {member}: {status}")


def _scores(epoch: Epoch) -> str:
    text = f", loss {epoch['loss']:.3f}"
    if "validation_accuracy" in epoch:
        text += f", val {epoch['validation_accuracy']:.1%}"
    return text

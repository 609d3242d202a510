"""Train members in waves, store what they send, and gather their summaries into a mixture."""

from collections import Counter, deque
from typing import Any

import ray
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError

from members import Mixture, MultiswagError
from orchestrator.distributed.actors import MemberActor, fetch
from orchestrator.distributed.workplace import Workplace
from orchestrator.store import Epoch, Folder, Report

LOST = (RayActorError, OutOfMemoryError, ObjectLostError)
ATTEMPTS = 3


def gather(folder: Folder, tail: str, members: int) -> Mixture:
    """The mixture of one tail's summaries. It loads them one at a time, as they are asked for."""
    return Mixture(folder.phase_path(member, tail) for member in range(members))


class Coordinator:
    """Each member has its own actor, which is ended to make room for the next."""

    def __init__(self, workplace: Workplace) -> None:
        self.workplace = workplace
        self.plan, self.folder, self.display = workplace.plan, workplace.folder, workplace.display
        self.placement = workplace.placement
        self.actors: dict[int, Any] = {}
        self._calls: dict[ray.ObjectRef, int] = {}
        self._losses: Counter[int] = Counter()
        self._logged: dict[tuple[int, str], int] = {}

    def train(self, members: list[int]) -> None:
        waiting = deque(members)
        at_once = min(self.placement.slots, len(members))
        self.display.note(
            f"Training {len(members)} member(s), {at_once} at a time, on {self.placement} each"
        )
        try:
            with self.display.bars():
                while waiting or self._calls:
                    finished = len(members) - len(waiting) - len(self.actors)
                    self.display.bar("training", finished, len(members), f"{len(waiting)} waiting")
                    if waiting and len(self.actors) < self.placement.slots:
                        self._start(waiting.popleft())
                        continue
                    # The timeout lets Ctrl-C through.
                    for call in ray.wait(list(self._calls), timeout=1)[0]:
                        self._receive(call)
                self.display.bar("training", len(members), len(members), "done")
        finally:
            for member in list(self.actors):
                self._stop(member)

    def _start(self, member: int) -> None:
        if not self.folder.missing_phases(member, self.plan.recipes):
            return
        resume = self.folder.resume(member, self.plan.recipes)
        self.actors[member] = self.workplace.start(MemberActor, self.workplace.data, member, resume)
        self._advance(member)
        self.display.bar(f"member {member}", 0, 1, "starting")

    def _advance(self, member: int) -> None:
        self._calls[self.actors[member].advance.remote()] = member

    def _stop(self, member: int) -> None:
        ray.kill(self.actors.pop(member))
        self.display.drop_bar(f"member {member}")

    def _receive(self, call: ray.ObjectRef) -> None:
        member = self._calls.pop(call)
        try:
            report: Report | None = fetch(call, f"member {member}")
        except LOST as error:
            self._replace(member, error)
            return
        if report is None:
            self._stop(member)
            self.display.note(f"member {member} is trained")
            return
        # The member trains on while its last report is written.
        self._advance(member)
        self.folder.keep(member, report.phase, report)
        self._show(member, report)

    def _replace(self, member: int, error: Exception) -> None:
        self._stop(member)
        self._losses[member] += 1
        if self._losses[member] >= ATTEMPTS:
            raise MultiswagError(
                f"member {member} lost its worker {ATTEMPTS} times; if memory ran out, lower "
                "resources.workers. The same command resumes (run.log has the details)"
            ) from error
        self.display.note(f"member {member} lost its worker, and resumes from its checkpoint")
        self._start(member)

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

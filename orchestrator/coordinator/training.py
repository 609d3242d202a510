"""The driver's side of training: which members wait, and what happens to their updates."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice

from members.errors import DivergedError, MultiswagError
from orchestrator.actor.initial_weights import InitialWeights
from orchestrator.actor.loop import TrainingUpdates
from orchestrator.coordinator.active_members import ActiveMembers
from orchestrator.methods import OWN, phase_named
from orchestrator.planning.plan import Plan
from orchestrator.progress import Display
from orchestrator.store.folder import Folder
from orchestrator.store.phases import Resume, TrainingUpdate
from orchestrator.store.writer import Writer

# A phase can have hundreds of epochs, which is too many to log a line for each.
LINES_PER_PHASE = 20
SCORES_SHOWN = 5
# A change in `member.folder` counts as progress, so a function that never resumes from it would be
# retried for ever.
MOST_FUNCTION_STARTS = 30
SCORE_FORMATS = {
    "loss": "loss {:.3f}",
    "validation_accuracy": "val {:.1%}",
    "validation_rmse": "val RMSE {:.4g}",
}


class Training:
    """The members to train. It stores and shows each update, and keeps none in memory."""

    def __init__(
        self,
        plan: Plan,
        folder: Folder,
        display: Display,
        active_members: ActiveMembers,
        initial_weights: InitialWeights,
        members: list[int],
        track: Callable[[int, TrainingUpdate], None],
    ) -> None:
        self.plan, self.folder, self.display = plan, folder, display
        self.waiting = deque(members)
        self.stack_size = self._share = 1
        self.writer = Writer(folder)
        self._active_members, self._initial_weights = active_members, initial_weights
        self._count, self._track = len(members), track
        self._running: set[int] = set()
        self._starts: Counter[int] = Counter()
        self._notes: set[str] = set()
        self._logged: dict[tuple[int, str], int] = {}

    @contextmanager
    def started(self, slots: int, where: str) -> Iterator[None]:
        """Announce the training, and show its progress. `slots` workers fit at once, if known."""
        slots = min(slots, self._count)
        self._share = math.ceil(self._count / (slots or 1))
        self.stack_size = min(self.plan.stack, self._share)
        stacks = f" stack(s) of {self.stack_size}" if self.stack_size > 1 else ""
        at_once = f", {slots}{stacks} at a time," if slots else ""
        self.display.note(f"Training {self._count} member(s){at_once} {where}")
        with self.display.bars(), self.writer:
            yield
            self.display.bar("training", self._count, self._count, "done")

    def in_progress(self) -> bool:
        """Whether any member waits or trains. Also updates the bar, and raises a failed write."""
        left = len(self.waiting) + len(self._running)
        self.display.bar(
            "training", self._count - left, self._count, f"{len(self.waiting)} waiting"
        )
        self.writer.check()
        return left > 0

    def start_stack(self, first: int, node: str, limit: int, note: str) -> dict[int, Resume]:
        """Start `first` on `node`, stacked with waiting members at the same step, up to `limit`.

        The worker's `note` on that limit is shown once.
        """
        if note and note not in self._notes:
            self._notes.add(note)
            self.display.note(note)
        self._starts[first] += 1
        if self.plan.function and self._starts[first] > MOST_FUNCTION_STARTS:
            raise MultiswagError(
                f"member {first} lost its worker {MOST_FUNCTION_STARTS} times: check that "
                "train.function resumes from member.folder. The same command goes on"
            )
        resumes = {first: self._initial_weights.resume(first)}
        for member in list(islice(self.waiting, min(limit, self._share) - 1)):
            resume = self._initial_weights.resume(member)
            if resume.position == resumes[first].position:
                resumes[member] = resume
                self.waiting.remove(member)
        for member in resumes:
            self._running.add(member)
            self.display.bar(f"member {member}", 0, None, "starting")
            self.display.detail(f"member {member} starts on {node}")
        return resumes

    def commit(self, updates: TrainingUpdates) -> None:
        self.writer.check()
        for member, update in updates.items():
            if update.has_files:
                self.writer.commit(member, update)
            self._show(member, update)
            self._track(member, update)

    def end_stack(self, members: list[int], diverged: DivergedError | None = None) -> None:
        """Wait for the members' files. If one of them diverged, the others go back in the queue."""
        for member in members:
            self.writer.wait_for(member)
            self._running.remove(member)
            self.display.drop_bar(f"member {member}")
            if not self.missing_phases(member):
                self.display.note(f"member {member} is trained")
        if diverged:
            self.give_up(diverged.member, diverged)
            self.waiting.extendleft(member for member in members if member != diverged.member)

    def give_up(self, member: int, error: MultiswagError) -> None:
        """Go on without the member, or raise if fewer than `ensemble.min_members` would remain."""
        phase = phase_named(self.missing_phases(member)[0]).name
        self.display.note(self._active_members.drop(member, phase, error))

    def missing_phases(self, member: int) -> list[str]:
        return self.folder.missing_phases(member, self.plan.trained_phases)

    def _show(self, member: int, update: TrainingUpdate) -> None:
        if self.plan.function:
            self._show_reports(member, update)
            return
        epochs = {phase: recipe.epochs for phase, recipe in self.plan.recipes.items()}
        phases = list(epochs)
        before = sum(epochs[phase] for phase in phases[: phases.index(update.phase)])
        done, total = int(update.epochs), epochs[update.phase]
        last = update.history[-1] if update.history else {}
        scores = [form.format(last[key]) for key, form in SCORE_FORMATS.items() if key in last]
        status = ", ".join([f"{update.phase} {done}/{total} on {update.device}", *scores])
        self.display.bar(f"member {member}", before + update.epochs, sum(epochs.values()), status)
        line = done * LINES_PER_PHASE // max(total, 1)
        if self._logged.get((member, update.phase)) != line:
            self._logged[member, update.phase] = line
            self.display.detail(f"member {member}: {status}")

    def _show_reports(self, member: int, update: TrainingUpdate) -> None:
        """Show a training function's last scores. How far it has to go is not known."""
        if update.phase != OWN:
            return
        last = update.history[-1] if update.history else {}
        scores = [f"{name} {value:.4g}" for name, value in last.items() if value is not None]
        status = ", ".join([f"training on {update.device}", *scores[:SCORES_SHOWN]])
        self.display.bar(f"member {member}", 0, None, status)
        # Every report is logged at first, and then one for each tenth more.
        count, logged = len(update.history), self._logged.get((member, OWN), -1)
        if count > 1.1 * logged or (update.result and count != logged):
            self._logged[member, OWN] = count
            self.display.detail(f"member {member}: {status}")

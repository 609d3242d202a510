"""The coordinator: it has a folder's missing members trained, and gathers their files."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from members.errors import DivergedError, MultiswagError
from orchestrator.actor.initial_weights import InitialWeights
from orchestrator.actor.loop import TrainingUpdates
from orchestrator.actor.sources import TrainMembers, source_of
from orchestrator.actor.stack_size import MeasureStack
from orchestrator.actor.worker import Paused, Place
from orchestrator.coordinator.active_members import ActiveMembers
from orchestrator.coordinator.flows import Flow, together
from orchestrator.coordinator.retries import LostTooOften
from orchestrator.coordinator.reuse import reuse_phases
from orchestrator.coordinator.session import Session
from orchestrator.coordinator.tasks import Supervisor
from orchestrator.methods import phase_named
from orchestrator.planning.plan import Plan
from orchestrator.store.writer import Writer


async def _nothing(member: int) -> None:
    pass


class Arrivals:
    """The members that a run has trained, which another run may wait for in order to copy them."""

    def __init__(self) -> None:
        self._members: set[int] = set()
        self._is_closed = False

    def __contains__(self, member: int) -> bool:
        return self._is_closed or member in self._members

    def add(self, member: int) -> None:
        self._members.add(member)

    def close(self) -> None:
        """Say that no other member is worth waiting for."""
        self._is_closed = True


class Coordinator:
    """Gathers the members of `plan` in the session's folder.

    `rates` maps the name of each SWAG phase to its learning rate, by which `reuse` finds it. A
    member is begun once it is among all of `after`. The flow `then` runs when it is trained.
    """

    def __init__(
        self,
        session: Session,
        plan: Plan,
        members: ActiveMembers,
        rates: dict[str, float],
        after: Sequence[Arrivals] = (),
        then: Callable[[int], Flow[None]] = _nothing,
    ) -> None:
        self.session, self.plan, self.source = session, plan, source_of(plan)
        self.initial_weights = InitialWeights(plan, session.folder)
        self.writer = Writer(session.folder)
        self._members, self._rates, self._after, self._then = members, rates, after, then
        self._count = self._ended = 0
        # The share of its epochs that each member under way has trained.
        self._shares: dict[int, float] = {}

    async def gather(self) -> None:
        """Copy the phases that `reuse` supplies, and train the others."""
        self.source.forget_incomplete(self.session.folder)
        self.initial_weights.store_base()
        waiting = self._members.remaining

        def waves() -> Iterator[Flow[None]]:
            while ready := [member for member in waiting if self._may_start(member)]:
                waiting[:] = [member for member in waiting if member not in ready]
                yield self._gather(ready)

        with self.writer:
            await together(waves(), lambda _: not waiting or any(map(self._may_start, waiting)))

    def untrained(self, members: Iterable[int]) -> list[int]:
        return self._members.untrained(self.plan, members)

    def show_share(self, member: int, share: float) -> None:
        """Count the member as partly trained, so the time left is known before any has ended."""
        self._shares[member] = share
        self._show_progress()

    def stack_size(self, count: int) -> int:
        """Return the size of stack at which that many members would fill the workers there are."""
        engine = self.session.scheduler.engine_for(self.session.context)
        slots = engine.slots(self.plan.experiment.resources.workers_per_member)
        return math.ceil(count / (slots or 1))

    def _may_start(self, member: int) -> bool:
        return all(member in arrivals for arrivals in self._after)

    async def _gather(self, members: list[int]) -> None:
        session = self.session
        for note in reuse_phases(self.plan, session.folder, self._rates, members, session.siblings):
            session.display.note_once(note.text)
        session.tracking.send_stored_curves()
        untrained = self.untrained(members)
        self.initial_weights.fetch(untrained)
        stacks = await self._stacks(untrained) if untrained else []
        self._count += len(untrained)
        self._show_progress()
        trained = sorted(set(members) - set(untrained))
        await together(
            [*(self._train(one, len(untrained)) for one in stacks), *map(self._then, trained)]
        )

    async def _stacks(self, members: list[int]) -> list[list[int]]:
        """Divide the members into stacks, but not into fewer than there are workers."""
        session, size, count = self.session, self.plan.stack, len(members)
        if self.source.PLACE is Place.DRIVER:
            return [[member] for member in members]
        engine, measure = session.scheduler.engine_for(session.context), MeasureStack(self.plan)
        processes = self.plan.experiment.resources.workers_per_member
        if self.stack_size(count) > 1 and engine.has_gpus and measure.is_needed:
            size, note = await session.run(measure)
            if note:
                session.display.note_once(note)
        size, slots = min(size, self.stack_size(count)), min(engine.slots(processes), count)
        stacks = f" stack(s) of {size}" if size > 1 else ""
        at_once = f", {slots}{stacks} at a time," if slots else ""
        session.display.note(f"Training {count} member(s){at_once} {engine.where(processes)}")
        return [members[at : at + size] for at in range(0, count, size)]

    async def _train(self, stack: list[int], count: int) -> None:
        """Train a stack from a wave of `count` members. If one diverges, the others go on."""
        display, members = self.session.display, stack
        while members:
            try:
                gatherer = _Gatherer(self, members, count)
                await self.session.run(TrainMembers(self.plan, members), gatherer)
                members = []
            except Paused:
                parts = math.ceil(len(members) / self.stack_size(count))
                display.note(f"A stack of {len(members)} is divided in {parts}: nodes have joined")
                stack = [member for member in stack if member not in members]
                stacks = np.array_split(members, parts)
                await together(self._train(one.tolist(), count) for one in stacks)
                members = []
            except DivergedError as error:
                explained = self.source.explain(error, self._phase_of(error.member))
                self._give_up(error.member, explained)
                members = self.untrained(members)
            except LostTooOften as error:
                for member in self.untrained(members):
                    self._give_up(member, error)
                members = []
        trained = [member for member in stack if member not in self._members.failures]
        for member in stack:
            display.drop_bar(f"member {member}")
            self._shares.pop(member, None)
        for member in trained:
            display.note(f"member {member} is trained")
        self._ended += len(stack)
        self._show_progress()
        await together(map(self._then, trained))

    def _phase_of(self, member: int) -> str:
        return self.session.folder.missing_phases(member, self.plan.trained_phases)[0]

    def _give_up(self, member: int, error: MultiswagError) -> None:
        """Go on without the member, or raise if fewer than `ensemble.min_members` would remain."""
        phase = phase_named(self._phase_of(member)).name
        self.session.display.note(self._members.drop(member, phase, error))

    def _show_progress(self) -> None:
        partly = sum(self._shares.values())
        self.session.display.count("training", self._ended, self._count, "members", partly)


class _Gatherer(Supervisor):
    """Stores and shows the updates of one stack. It keeps none in memory.

    Files are moved into place in the background, so slow storage holds up no other member.
    """

    def __init__(self, coordinator: Coordinator, members: list[int], count: int) -> None:
        self._coordinator, self._members, self._count = coordinator, members, count
        self._display = coordinator.session.display
        self._milestones: dict[int, object] = {}
        self._starts = 0

    def start(self, task: TrainMembers, node: str) -> TrainMembers:
        coordinator = self._coordinator
        self._starts += 1
        if self._starts > (most := coordinator.source.MOST_STARTS):
            raise MultiswagError(
                f"{task.label} lost its worker {most} times: check that train.function resumes "
                "from member.folder. The same command goes on"
            )
        members = coordinator.untrained(task.members)
        for member in members:
            self._display.bar(f"member {member}", 0, None, "starting")
            self._display.detail(f"member {member} starts on {node}")
        return replace(task, resumes={m: coordinator.initial_weights.resume(m) for m in members})

    def receive(self, updates: TrainingUpdates) -> bool:
        coordinator = self._coordinator
        coordinator.writer.check()
        for member, update in updates.items():
            if update.has_files:
                coordinator.writer.commit(member, update)
            if progress := coordinator.source.progress(update):
                done, total, status, milestone = progress
                self._display.bar(f"member {member}", done, total, status)
                if total:
                    coordinator.show_share(member, done / total)
                if self._milestones.get(member, self) != milestone:
                    self._milestones[member] = milestone
                    self._display.detail(f"member {member}: {status}")
            coordinator.session.tracking.send_update(member, update)
        return any(update.has_files for update in updates.values())

    def has_settled(self) -> bool:
        is_busy = self._coordinator.writer.is_busy_with(self._members)
        self._coordinator.writer.check()
        return not is_busy

    def should_divide(self) -> bool:
        return len(self._members) > self._coordinator.stack_size(self._count)

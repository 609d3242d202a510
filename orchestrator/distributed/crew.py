"""Workers that are hired as the cluster has room, and replaced when they are lost."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ray

from members import MultiswagError
from orchestrator.display import Display
from orchestrator.distributed.backlog import Backlog, Task
from orchestrator.distributed.capacity import Capacity
from orchestrator.distributed.failures import LostWorker, fetch

# A spare worker waits this long for the next step's work, and then frees its node.
SPARE_SECONDS = 30.0


@dataclass(eq=False)
class Hand:
    """A worker's actor, and the node it is on once it has answered."""

    actor: Any
    node: str = ""


@dataclass(frozen=True)
class Answer:
    """`outcome` is what the call returned, or the `LostWorker` or `MultiswagError` it raised."""

    hand: Hand
    task: Any
    outcome: Any


def _kill(actors: list[Any]) -> None:
    for actor in actors:
        ray.kill(actor)


class Crew:
    """Work goes only to a worker that has answered, so none waits behind one that has no node.

    Each of the crew's actors stands for `size` workers.
    """

    def __init__(
        self,
        hire: Callable[[], Any],
        capacity: Capacity,
        display: Display,
        size: int = 1,
        end: Callable[[list[Any]], None] = _kill,
    ) -> None:
        self.hands: list[Hand] = []
        self.idle: list[Hand] = []
        self.size = size
        self._hire, self._end = hire, end
        self._capacity, self._display = capacity, display
        self._starting: dict[ray.ObjectRef, Hand] = {}
        self._calls: dict[ray.ObjectRef, tuple[Hand, Any]] = {}
        self._false_starts = 0
        self._needed = time.monotonic()

    @property
    def busy(self) -> int:
        return len(self._calls)

    def match(self, backlog: Backlog[Task]) -> tuple[Hand, Task] | None:
        """An idle worker and a task for it, both taken. The caller must `send` or `release` it."""
        nodes = {hand.node for hand in self.hands if hand.node}
        for hand in self.idle if self.busy < self._capacity.slots(self.size) else ():
            if (task := backlog.take(hand.node, nodes)) is not None:
                self.idle.remove(hand)
                return hand, task
        return None

    def release(self, hand: Hand) -> None:
        self.idle.append(hand)

    def send(self, hand: Hand, call: ray.ObjectRef, task: Any) -> None:
        self._calls[call] = hand, task

    def answers(self, waiting: int) -> Iterator[Answer]:
        """Hire for `waiting` more tasks, and give what comes within a second, which lets Ctrl-C in.

        The caller sends each answer's hand more work, or releases it, unless it was lost.
        """
        self._capacity.watch(self.size, working=bool(self._calls or self.idle))
        self._staff(min(self.busy + waiting, self._capacity.worth_asking(self.size)))
        calls = [*self._starting, *self._calls]
        if not calls:
            time.sleep(1)
        for call in ray.wait(calls, timeout=1)[0]:
            try:
                outcome = fetch(call)
            except (LostWorker, MultiswagError) as error:
                outcome = error
            if call in self._starting:
                self._greet(self._starting.pop(call), outcome)
                continue
            hand, task = self._calls.pop(call)
            if isinstance(outcome, LostWorker):
                self._lose(hand, outcome)
            yield Answer(hand, task, outcome)

    def dismiss(self, hand: Hand) -> None:
        self.hands.remove(hand)
        self._end([hand.actor])

    def disband(self) -> None:
        actors = [hand.actor for hand in self.hands]
        self.hands, self.idle, self._starting, self._calls = [], [], {}, {}
        self._end(actors)

    def _staff(self, wanted: int) -> None:
        now = time.monotonic()
        while len(self.hands) < wanted:
            self.hands.append(Hand(self._hire()))
            self._call_up(self.hands[-1])
        if len(self.hands) == wanted:
            self._needed = now
        elif now - self._needed > SPARE_SECONDS and (self._starting or self.idle):
            self.dismiss(self._starting.popitem()[1] if self._starting else self.idle.pop())

    def _call_up(self, hand: Hand) -> None:
        self._starting[hand.actor.ready.remote()] = hand

    def _greet(self, hand: Hand, outcome: Any) -> None:
        if isinstance(outcome, MultiswagError):
            raise outcome
        if not isinstance(outcome, LostWorker):
            hand.node, self._false_starts = outcome, 0
            self.idle.append(hand)
            return
        self._false_starts += not hand.node
        if self._false_starts > 2 * len(self.hands):
            raise MultiswagError(
                f"workers keep ending as they start, the last with: {outcome.cause} (run.log has "
                "the details)"
            ) from outcome
        self._lose(hand, outcome)

    def _lose(self, hand: Hand, error: LostWorker) -> None:
        self._display.journal.activity.lost_workers += 1
        self._display.journal.log(f"A worker was lost: {error}")
        self.dismiss(hand)
        while self.idle:  # They may have gone with the same node.
            self._call_up(self.idle.pop())

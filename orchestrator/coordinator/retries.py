"""Decide whether a task that has lost its worker is run again, and tell the user."""

from dataclasses import dataclass, field
from typing import Any

from members.errors import MultiswagError
from orchestrator.actor.watchdog import VARIABLE
from orchestrator.actor.worker import Hung, Task
from orchestrator.progress import Display

# A task is given up after losing its worker this often, with no saved progress in between.
ATTEMPTS = 3


class LostTooOften(MultiswagError):
    """A task has no attempt left."""


@dataclass
class Retries:
    """The losses of the task with that `label`. Its `kind` gives the wording."""

    label: str
    kind: type[Task[Any]]
    display: Display
    hangs: int = 0
    # The node of each attempt that was lost since the last progress.
    lost_on: list[str] = field(default_factory=list)

    @property
    def avoid(self) -> list[str]:
        """The last attempt avoids the nodes on which the task was lost."""
        return list(self.lost_on) if len(self.lost_on) == ATTEMPTS - 1 else []

    def paused(self, reason: str) -> None:
        self.lost_on.clear()
        self.display.note(f"{self.label} has saved its progress, and leaves its worker: {reason}")

    def lost(self, error: BaseException | None, node: str) -> None:
        """Count a loss, and raise if it was the last that is allowed."""
        self.lost_on.append(node)
        advice = f"if memory ran out, lower {self.kind.MEMORY_SETTINGS}"
        if isinstance(error, Hung):
            self.hangs = min(self.hangs + 1, ATTEMPTS - 1)
            advice = f"it hung, but if it was only slow, raise {VARIABLE}"
            for line in f"{self.label} {error}".splitlines():
                self.display.note(line)
        if len(self.lost_on) == ATTEMPTS:
            nodes = " and ".join(dict.fromkeys(filter(None, self.lost_on)))
            raise LostTooOften(
                f"{self.label} lost its worker {ATTEMPTS} times without progress"
                f"{nodes and f', on {nodes}'}; {advice} (run.log has the details)"
            )
        fate = "is stopped" if isinstance(error, Hung) else "lost its worker"
        self.display.note(f"{self.label} {fate}, and {self.kind.ON_RETRY}")

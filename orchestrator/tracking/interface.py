"""What a tracker must do. All its methods are called on one background thread."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from orchestrator.store.run_log import Ending


class TrackedRun(NamedTuple):
    """`id` stays the same when the run's folder is moved or resumed. `settings` are flat.

    While `is_choosing`, they lack those that the run has yet to choose on its validation rows.
    """

    id: str
    name: str
    settings: dict[str, Any]
    is_choosing: bool = False


class Reading(NamedTuple):
    """One point of a named series."""

    name: str
    step: int
    value: float


class Tracker(ABC):
    """A store of named series: some for each member, and the run's own under the member None."""

    NAME: ClassVar[str]

    def create_store(self) -> None:  # noqa: B027
        """Do any slow work that would leave a broken store if it were cut short."""

    @abstractmethod
    def open(self, run: TrackedRun) -> None:
        """Find the run or create it, and record its settings. Called again after a choice."""

    @abstractmethod
    def last_points(self, member: int | None) -> list[Reading]:
        """Return the last point of each series that was stored before `open`."""

    @abstractmethod
    def write(self, member: int | None, points: list[Reading]) -> None:
        """Store the points before returning."""

    @abstractmethod
    def close(self, ending: Ending) -> None:
        """Record how the command ended."""

"""Which members a run still has, and whether they are enough."""

from collections.abc import Iterable
from typing import Self

from members.errors import DivergedError, MultiswagError
from orchestrator.planning.plan import Plan
from orchestrator.store.folder import Folder
from orchestrator.store.records import Failure


class ActiveMembers:
    """Tracks failed members, which are left out of every method to keep the methods comparable.

    At least `min_members` must remain. A search passes None, since it always needs all members.
    """

    def __init__(self, plan: Plan, folder: Folder, min_members: int | None = None) -> None:
        self._folder = folder
        self._members = range(plan.experiment.ensemble.members)
        self._min_members = min_members
        self.failures = {
            member: failure
            for member, failure in (folder.failures if folder.exists() else {}).items()
            if member in self._members
            and failure.phase in folder.missing_phases(member, plan.trained_phases)
        }

    @classmethod
    def of_run(cls, plan: Plan, folder: Folder) -> Self:
        ensemble = plan.experiment.ensemble
        return cls(plan, folder, ensemble.min_members or ensemble.members)

    @property
    def remaining(self) -> list[int]:
        return [member for member in self._members if member not in self.failures]

    @property
    def enough(self) -> bool:
        return len(self.remaining) >= (self._min_members or len(self._members))

    def untrained(self, plan: Plan, members: Iterable[int] | None = None) -> list[int]:
        """List the remaining members, or those of `members`, that lack one of the plan's phases."""
        return [
            member
            for member in (self._members if members is None else members)
            if member not in self.failures
            and self._folder.missing_phases(member, plan.trained_phases)
        ]

    def readmit(self) -> None:
        """Retry failed members. Diverged ones would diverge again, so only if too few remain."""
        self.failures = {m: failure for m, failure in self.failures.items() if failure.diverged}
        if not self.enough:
            self.failures = {}
        self._folder.write_failures(self.failures)

    def drop(self, member: int, phase: str, error: MultiswagError) -> str:
        """Record a failure and return a message about it. Raise it if too few members remain."""
        self.failures[member] = Failure(phase, isinstance(error, DivergedError), str(error))
        self._folder.write_failures(self.failures)
        left = len(self.remaining)
        if self.enough:
            return f"Going on with {left} of {len(self._members)} members: {error}"
        if self._min_members and left:
            raise type(error)(
                f"{error}. {left} of {len(self._members)} members remain; lower "
                "ensemble.min_members to go on with them"
            ) from error
        raise error

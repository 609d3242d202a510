"""Which members a run still has, and whether they are enough."""

from members.errors import DivergedError, MultiswagError
from orchestrator.planning.plan import Plan
from orchestrator.store.folder import Failure, Folder


class ActiveMembers:
    """A member that fails is left out of every method, so that they stay comparable.

    `least` members must remain; None means all, and that no setting can change it.
    """

    def __init__(self, plan: Plan, folder: Folder, least: int | None) -> None:
        self._folder = folder
        self._members = range(plan.experiment.ensemble.members)
        self._least = least
        self.failures = {
            member: failure
            for member, failure in (folder.failures if folder.exists() else {}).items()
            if member in self._members
            and failure.phase in folder.missing_phases(member, plan.recipes)
        }

    @property
    def remaining(self) -> list[int]:
        return [member for member in self._members if member not in self.failures]

    @property
    def enough(self) -> bool:
        return len(self.remaining) >= (self._least or len(self._members))

    def readmit(self) -> None:
        """Give failed members another try. One that diverged would again, so only if it must."""
        self.failures = {m: failure for m, failure in self.failures.items() if failure.diverged}
        if not self.enough:
            self.failures = {}
        self._folder.write_failures(self.failures)

    def drop(self, member: int, phase: str, error: MultiswagError) -> str:
        """Record the failure, and return its announcement; or raise it, if too few remain."""
        self.failures[member] = Failure(phase, isinstance(error, DivergedError), str(error))
        self._folder.write_failures(self.failures)
        left = len(self.remaining)
        if self.enough:
            return f"Going on with {left} of {len(self._members)} members: {error}"
        if self._least and left:
            raise type(error)(
                f"{error}. {left} of {len(self._members)} members remain; lower "
                "ensemble.min_members to go on with them"
            ) from error
        raise error

"""Accept members' files in background threads, so that slow storage blocks no member."""

from concurrent.futures import Future, ThreadPoolExecutor

from orchestrator.store.phases import PhaseFiles, TrainingUpdate

THREADS = 16


class Writer(ThreadPoolExecutor):
    """Handles each member's updates in order. After one fails, that member's later ones do too."""

    def __init__(self, folder: PhaseFiles) -> None:
        super().__init__(THREADS)
        self._folder = folder
        self._writes: dict[int, Future[None]] = {}

    def commit(self, member: int, update: TrainingUpdate) -> None:
        self._writes[member] = self.submit(self._commit, self._writes.get(member), member, update)

    def _commit(self, previous: Future[None] | None, member: int, update: TrainingUpdate) -> None:
        if previous:
            previous.result()
        self._folder.commit(member, update.phase, update)

    def is_busy_with(self, members: list[int]) -> bool:
        return any(not self._writes[member].done() for member in self._writes.keys() & members)

    def wait_for(self, member: int) -> None:
        """Wait until all that the member has sent is stored."""
        if member in self._writes:
            self._writes[member].result()  # A failed write stays, in case its error is swallowed.
            del self._writes[member]

    def check(self) -> None:
        """Raise the error of any write that has failed."""
        for member in [member for member, write in self._writes.items() if write.done()]:
            self.wait_for(member)

"""Write members' files in background threads, so that a slow write blocks no other member."""

from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from orchestrator.store.phases import PhaseFiles, TrainingUpdate

AT_ONCE = 4


class Writer(ThreadPoolExecutor):
    """Writes each member's files in order, and holds at most `AT_ONCE` updates in memory."""

    def __init__(self, folder: PhaseFiles) -> None:
        super().__init__(AT_ONCE)
        self._folder = folder
        self._writes: dict[int, Future[None]] = {}

    def keep(self, member: int, update: TrainingUpdate) -> None:
        self.settle(member)
        if len(self._writes) == AT_ONCE:
            wait(self._writes.values(), return_when=FIRST_COMPLETED)
            self.check()
        self._writes[member] = self.submit(self._folder.keep, member, update.phase, update)

    def settle(self, member: int) -> None:
        """Wait until all that the member has sent is stored."""
        if member in self._writes:
            self._writes.pop(member).result()

    def check(self) -> None:
        """Raise the error of any write that has failed."""
        for member in [member for member, write in self._writes.items() if write.done()]:
            self.settle(member)

"""Store members' files beside the coordinator, so that one slow write holds up no other member."""

from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from orchestrator.store.phases import PhaseFiles, TrainingUpdate

AT_ONCE = 4


class Writer(ThreadPoolExecutor):
    """Each member's files are written in order, and at most `AT_ONCE` reports are held."""

    def __init__(self, folder: PhaseFiles) -> None:
        super().__init__(AT_ONCE)
        self._folder = folder
        self._writes: dict[int, Future[None]] = {}

    def keep(self, member: int, report: TrainingUpdate) -> None:
        self.settle(member)
        if len(self._writes) == AT_ONCE:
            wait(self._writes.values(), return_when=FIRST_COMPLETED)
            self.check()
        self._writes[member] = self.submit(self._folder.keep, member, report.phase, report)

    def settle(self, member: int) -> None:
        """Wait until all that the member has sent is stored."""
        if member in self._writes:
            self._writes.pop(member).result()

    def check(self) -> None:
        """Raise the error of any write that has failed."""
        for member in [member for member, write in self._writes.items() if write.done()]:
            self.settle(member)

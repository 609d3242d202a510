"""Let several runs and searches share one scheduler, and copy each other's phases."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

from members.errors import MultiswagError
from orchestrator.coordinator.flows import Flow, together
from orchestrator.coordinator.scheduler import Scheduler
from orchestrator.coordinator.session import Session
from orchestrator.data.dataset import memory_limit
from orchestrator.locations import Location
from orchestrator.pipeline import Run
from orchestrator.search.tuning import Tuning
from orchestrator.settings import Experiment

S = TypeVar("S", bound=Session)

# An error names this many of the other runs that failed.
MOST_NAMED = 5


class SharedWorkers:
    """Finishes runs and searches side by side. `failures` has each one's error, by its name."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.failures: dict[str, str] = {}
        self._first_error: Exception | None = None
        self._under_way: dict[str, Session] = {}

    async def run(
        self, experiment: Experiment, out: Location, name: str, siblings: Sequence[Location]
    ) -> None:
        """Finish a run. Each member first waits for that of any sibling under way."""
        paths = list(map(str, siblings))
        after = [one.arrivals for one in map(self._under_way.get, paths) if isinstance(one, Run)]
        with self._holding(Run(self.scheduler, experiment, out, name, paths, after)) as run:
            await run.open()
            await run.finish()

    async def search(
        self, experiment: Experiment, out: Location, name: str, siblings: Sequence[Location]
    ) -> None:
        tuning = Tuning(self.scheduler, experiment, out, name, list(map(str, siblings)))
        with self._holding(tuning):
            await tuning.finish()

    async def each(
        self,
        works: Mapping[str, Callable[[], Flow[None]]],
        on_end: Callable[[str], None] = lambda name: None,
    ) -> None:
        """Do the works, by name. One that fails stops no other.

        One starts whenever workers would otherwise stand idle, if the driver has room for its data.
        """
        display, ended = self.scheduler.display, 0

        async def attempt(name: str) -> None:
            nonlocal ended
            try:
                await works[name]()
                display.note(f"Finished {name}")
            except Exception as error:
                self.failures[name] = str(error) or repr(error)
                self._first_error = self._first_error or error
                display.note(f"Failed: {name}: {self.failures[name]}")
            ended += 1
            on_end(name)
            display.count("study", ended, len(works), "runs")

        display.count("study", 0, len(works), "runs")
        await together(map(attempt, works), self.may_start)

    def may_start(self, count: int) -> bool:
        """Whether to start a work beside that many."""
        if not self.scheduler.wants_work(count):
            return False
        largest = max((one.context.data.nbytes for one in self._under_way.values()), default=0)
        return not count or (len(self._under_way) + 1) * largest <= memory_limit()

    def error(self) -> Exception | None:
        """Return the first failure's error, which names it and the others."""
        if error := self._first_error:
            first, *others = self.failures
            more = ", ..." * (len(others) > MOST_NAMED)
            also = f" (these failed too: {', '.join(others[:MOST_NAMED])}{more})" * bool(others)
            if isinstance(error, MultiswagError):
                error.args = (f"{first}: {self.failures[first]}{also}",)
            else:
                error.add_note(f"This is the error of {first}{also}")
        return error

    @contextmanager
    def _holding(self, session: S) -> Iterator[S]:
        self._under_way[path := str(session.folder.path)] = session
        try:
            with session:
                yield session
        finally:
            del self._under_way[path]

"""Work that is cut into shards for the workers, and stored once all shards of a job are back."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from members import MultiswagError
from orchestrator.actor.worker import Worker
from orchestrator.evaluator.scoring import Job, Shard
from orchestrator.planning.plan import Plan
from orchestrator.progress import Display
from orchestrator.store.runs import RunFolder
from orchestrator.store.storage import Storage


class ShardedWork(ABC):
    """Some jobs of one kind. `sizes` holds the size of each job, counted in `UNIT`."""

    UNIT: ClassVar[str]
    # What an error message calls one job.
    DESCRIPTION: ClassVar[str]
    # Computes one shard.
    compute: Callable[[Worker, Shard, Storage], Any]

    def __init__(
        self, plan: Plan, folder: RunFolder, display: Display, sizes: dict[Job, int]
    ) -> None:
        self.plan, self.folder, self.display, self.sizes = plan, folder, display, sizes
        self.waiting: deque[Shard] = deque()
        # The number of shards of each job that is neither stored nor given up.
        self.unfinished: Counter[Job] = Counter()
        self._parts: dict[Job, dict[Shard, Any]] = defaultdict(dict)

    @abstractmethod
    def _cut(self, slots: int) -> list[Shard]:
        """Announce the work, and return its shards for `slots` workers."""

    @abstractmethod
    def _store(self, job: Job, parts: dict[Shard, Any]) -> None:
        """Merge the results of all shards of the job, and write them."""

    @abstractmethod
    def _fail(self, member: int, error: MultiswagError) -> None:
        """Report that a job of the member cannot be done, or raise if that ends the run."""

    @contextmanager
    def started(self, slots: int) -> Iterator[None]:
        """Queue the shards, and show the progress. `slots` workers fit at once, if known."""
        self.waiting.extend(self._cut(slots))
        self.unfinished.update(shard.job for shard in self.waiting)
        with self.display.bars():
            yield
            self.display.bar("evaluating", 1, 1, "done")

    def show_progress(self) -> None:
        total = sum(self.sizes.values())
        done = total - sum(self.sizes[job] for job in self.unfinished)
        self.display.bar("evaluating", done, total, f"{done}/{total} {self.UNIT}")

    def keep(self, shard: Shard, part: Any) -> None:
        job = shard.job
        self._parts[job][shard] = part
        if len(self._parts[job]) == self.unfinished[job]:
            self._store(job, self._parts.pop(job))
            del self.unfinished[job]

    def give_up(self, member: int, error: MultiswagError) -> None:
        """Drop all jobs of the member."""
        self._fail(member, error)
        for shard in [shard for shard in self.waiting if shard.job[1] == member]:
            self.waiting.remove(shard)
        for job in [job for job in self.unfinished if job[1] == member]:
            del self.unfinished[job]
            self._parts.pop(job, None)

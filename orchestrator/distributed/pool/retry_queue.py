"""Work that waits for a worker, and how often it may lose one."""

from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable
from typing import Generic, TypeVar

from members import MultiswagError

# How often work may lose its worker, with nothing stored in between, before it is given up.
ATTEMPTS = 3

Task = TypeVar("Task", bound=Hashable)


class RetryQueue(Generic[Task]):
    """A task's last attempt is on another node if there is one, so a bad node cannot fail it."""

    def __init__(self, tasks: Iterable[Task] = ()) -> None:
        self.waiting = deque(tasks)
        self.lost_on: dict[Task, list[str]] = defaultdict(list)

    def __len__(self) -> int:
        return len(self.waiting)

    def take(self, node: str, nodes: Collection[str]) -> Task | None:
        """The next task for a worker on `node`. `nodes` are all that have a worker."""
        for task in self.waiting:
            tried = self.lost_on.get(task, [])
            if len(tried) < ATTEMPTS - 1 or node not in tried or set(nodes) <= set(tried):
                self.waiting.remove(task)
                return task
        return None

    def retry(self, task: Task, node: str) -> bool:
        """Put a task whose worker was lost at the front; False if it has had its attempts."""
        self.lost_on[task].append(node)
        if len(self.lost_on[task]) >= ATTEMPTS:
            return False
        self.waiting.appendleft(task)
        return True

    def forgive(self, task: Task) -> None:
        self.lost_on.pop(task, None)


def lost_too_often(
    loss: str, nodes: Iterable[str] = (), lower: str = "resources.workers"
) -> MultiswagError:
    """The error for work that has had its attempts. `lower` names the settings that save memory."""
    where = " and ".join(dict.fromkeys(nodes))
    return MultiswagError(
        f"{loss} {ATTEMPTS} times without progress{where and f', on {where}'}; if memory ran out, "
        f"lower {lower} (run.log has the details)"
    )

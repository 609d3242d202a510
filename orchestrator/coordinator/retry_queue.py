"""A queue of tasks that are retried when their worker is lost."""

from collections import defaultdict, deque
from collections.abc import Collection, Hashable, Iterable
from typing import Generic, TypeVar

from members import MultiswagError

# A task is given up after losing its worker this often, with no checkpoint in between.
ATTEMPTS = 3

Task = TypeVar("Task", bound=Hashable)


class RetryQueue(Generic[Task]):
    """Takes tasks from `waiting`. A last attempt avoids the nodes on which the task was lost."""

    def __init__(self, waiting: deque[Task]) -> None:
        self.waiting = waiting
        self.lost_on: dict[Task, list[str]] = defaultdict(list)

    def take(self, node: str, nodes: Collection[str]) -> Task | None:
        """Remove and return the next task for `node`. `nodes` are all nodes that have a worker."""
        for task in self.waiting:
            tried = self.lost_on.get(task, [])
            if len(tried) < ATTEMPTS - 1 or node not in tried or set(nodes) <= set(tried):
                self.waiting.remove(task)
                return task
        return None

    def retry(self, task: Task, node: str) -> bool:
        """Put a lost task back at the front, or return False if it has no attempt left."""
        self.lost_on[task].append(node)
        if len(self.lost_on[task]) >= ATTEMPTS:
            return False
        self.waiting.appendleft(task)
        return True

    def reset_attempts(self, task: Task) -> None:
        self.lost_on.pop(task, None)


def lost_too_often(
    loss: str, nodes: Iterable[str] = (), lower: str = "resources.workers"
) -> MultiswagError:
    """Return the error for a task with no attempt left. `lower` names settings that save memory."""
    where = " and ".join(dict.fromkeys(nodes))
    if where:
        where = f", on {where}"
    return MultiswagError(
        f"{loss} {ATTEMPTS} times without progress{where}; if memory ran out, lower {lower} "
        "(run.log has the details)"
    )

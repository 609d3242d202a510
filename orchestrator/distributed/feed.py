"""Hand the driver's items to Ray Data. The task that takes them needs no PyTorch."""

import pickle
import threading
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import Any

from members import MultiswagError


class Feed:
    """Runs in the driver, and gives out at most `ahead` items whose results have not come back.

    Ray Data would read ahead as far as the whole cluster's memory allows, on the driver's node.
    """

    def __init__(self, items: Iterator[Any], ahead: int) -> None:
        self._items, self._taken, self._room = items, 0, threading.Semaphore(ahead)
        self._tries: Counter[int] = Counter()
        self.error: Exception | None = None

    def take(self, number: int) -> bytes | None:
        """Return the next item, or None at the end or after an `error`."""
        try:
            if number != self._taken:  # Ray Data would drop as many items as it has had already.
                raise MultiswagError("the process that hands out the inputs was lost")
            self._taken += 1
            self._room.acquire()
            return pickle.dumps(next(self._items))
        except StopIteration:
            pass
        except Exception as error:
            self.error = self.error or error
        return None

    def begin(self, number: int) -> int:
        """Count a try at that item, and return how many it has had."""
        self._tries[number] += 1
        return self._tries[number]

    def finish(self) -> None:
        self._room.release()

    def close(self) -> None:
        self._items = iter(())
        self._room.release()


def taken_from(feed: Any, _: object) -> Iterator[dict[str, list[Any]]]:
    """In a task, yield each of a feed's items as a batch of one row."""
    for number in count():
        if (item := feed.take(number)) is None:
            return
        yield {"number": [number], "item": [item]}

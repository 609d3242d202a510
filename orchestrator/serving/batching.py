"""Predict concurrent requests together. Those that arrive during one batch form the next."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

Item = TypeVar("Item")
Answer = TypeVar("Answer")


class Batcher(Generic[Item, Answer]):
    """Calls `work` in one thread, on batches of up to `most_rows` rows. No item is ever split.

    Batches take the oldest and the smallest items in turn, so that neither kind starves the other.
    """

    def __init__(self, work: Callable[[list[Item]], Sequence[Answer]], most_rows: int) -> None:
        self._work, self._most_rows = work, most_rows
        self._waiting: dict[asyncio.Future[Answer], tuple[Item, int]] = {}
        self._smallest_first = False
        self.thread = ThreadPoolExecutor(1, "predict")
        # When the batch in hand began, by `time.monotonic`.
        self.busy_since = math.inf
        self._draining: asyncio.Task[None] | None = None

    async def submit(self, item: Item, rows: int) -> Answer:
        future = asyncio.get_running_loop().create_future()
        self._waiting[future] = item, rows
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        try:
            return await future
        finally:
            self._waiting.pop(future, None)

    async def _drain(self) -> None:
        while batch := self._next_batch():
            items = [item for item, _ in batch]
            loop = asyncio.get_running_loop()
            self.busy_since = time.monotonic()
            outcomes = await loop.run_in_executor(self.thread, self._outcomes, items)
            self.busy_since = math.inf
            for (_, future), outcome in zip(batch, outcomes, strict=True):
                if future.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    future.set_exception(outcome)
                else:
                    future.set_result(outcome)

    def _next_batch(self) -> list[tuple[Item, asyncio.Future[Answer]]]:
        batch: list[tuple[Item, asyncio.Future[Answer]]] = []
        room, waiting = self._most_rows, [one for one in self._waiting if not one.cancelled()]
        if self._smallest_first:
            waiting.sort(key=lambda future: self._waiting[future][1])
        self._smallest_first = not self._smallest_first
        for future in waiting:
            if not batch or self._waiting[future][1] <= room:
                item, rows = self._waiting.pop(future)
                batch.append((item, future))
                room -= rows
        return batch

    def _outcomes(self, items: list[Item]) -> Sequence[Answer | Exception]:
        """Halve a batch that fails, so that only the item at fault gets the error."""
        try:
            return self._work(items)
        except Exception as error:
            if len(items) == 1:
                return [error]
        half = len(items) // 2
        return [*self._outcomes(items[:half]), *self._outcomes(items[half:])]

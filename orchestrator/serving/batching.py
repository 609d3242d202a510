"""Predict concurrent requests together. Those that arrive during one batch form the next."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Batcher(Generic[Item, Result]):
    """Calls `work` in one thread, on batches of up to `most_rows` rows. No item is ever split."""

    def __init__(self, work: Callable[[list[Item]], Sequence[Result]], most_rows: int) -> None:
        self._work, self._most_rows = work, most_rows
        self._waiting: deque[tuple[Item, int, asyncio.Future[Result]]] = deque()
        self.thread = ThreadPoolExecutor(1, "predict")
        self._draining: asyncio.Task[None] | None = None

    async def submit(self, item: Item, rows: int) -> Result:
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((item, rows, future))
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        return await future

    async def _drain(self) -> None:
        while batch := self._next_batch():
            items = [item for item, _ in batch]
            loop = asyncio.get_running_loop()
            outcomes = await loop.run_in_executor(self.thread, self._outcomes, items)
            for (_, future), outcome in zip(batch, outcomes, strict=True):
                if future.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    future.set_exception(outcome)
                else:
                    future.set_result(outcome)

    def _next_batch(self) -> list[tuple[Item, asyncio.Future[Result]]]:
        batch: list[tuple[Item, asyncio.Future[Result]]] = []
        room = self._most_rows
        while self._waiting and (not batch or self._waiting[0][1] <= room):
            item, rows, future = self._waiting.popleft()
            if not future.cancelled():
                batch.append((item, future))
                room -= rows
        return batch

    def _outcomes(self, items: list[Item]) -> Sequence[Result | Exception]:
        """Halve a batch that fails, so that only the item at fault gets the error."""
        try:
            return self._work(items)
        except Exception as error:
            if len(items) == 1:
                return [error]
        half = len(items) // 2
        return [*self._outcomes(items[:half]), *self._outcomes(items[half:])]

"""Share the process's memory and readers among requests, so that large ones never block others."""

import asyncio
import copy
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from fastapi import HTTPException, Request

from orchestrator.serving.inputs import Reader, TooLargeError, TooManyError
from orchestrator.serving.options import Options
from orchestrator.serving.reading import ReadingProcesses

# Unfinished bodies together hold at most this many times the limit for one. So do large whole ones.
HELD_BODIES = 16
# Large inputs that wait to be predicted hold at most this many bytes, once they are encoded.
ENCODED_BYTES = 256_000_000
# Each lane takes the requests of up to so many pixels, and has so many processes.
LANES = ((2_000_000, 1), (16_000_000, 2), (float("inf"), 1))
# Threads read a few small images or short texts, whose libraries do without Python's lock.
THREADS, FEW_ITEMS = 4, 8


def _busy(why: str) -> HTTPException:
    return HTTPException(503, f"{why}; try again", {"Retry-After": "1"})


class Bodies:
    """Receives bodies. If the unfinished ones hold too many bytes, the largest is refused."""

    def __init__(self, options: Options) -> None:
        self._limit, self._held = options.body_bytes, 0
        self._arriving: dict[asyncio.Timeout, bytearray] = {}

    async def read(self, request: Request, seconds: float) -> bytes:
        stated, body = request.headers.get("content-length", ""), bytearray()
        self._check(int(stated) if stated.isdecimal() else 0)
        deadline = asyncio.timeout(seconds)
        self._arriving[deadline] = body
        try:
            async with deadline:
                async for chunk in request.stream():
                    self._check(len(body) + len(chunk))
                    body += chunk
                    self._held += len(chunk)
                    self._make_room()
                    if deadline not in self._arriving:
                        raise TimeoutError
            return bytes(body)
        except TimeoutError:
            if deadline not in self._arriving:
                raise _busy("too many large bodies are arriving") from None
            why = f"the body did not arrive in {seconds} seconds"
            raise HTTPException(408, why, {"Connection": "close"}) from None
        finally:
            self._arriving.pop(deadline, None)
            self._held -= len(body)

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise TooLargeError(f"a body has at most {self._limit:,} bytes")

    def _make_room(self) -> None:
        while self._held > HELD_BODIES * self._limit:
            deadline = max(self._arriving, key=lambda one: len(self._arriving[one]))
            body = self._arriving.pop(deadline)
            self._held -= len(body)
            body.clear()
            if not deadline.expired():
                deadline.reschedule(0)


class Queue:
    """Counts requests and their bytes. One within an equal share of the bytes always fits."""

    def __init__(self, most: int, most_bytes: int) -> None:
        self._most, self._most_bytes = most, most_bytes
        self._count = self._bytes = 0

    @contextmanager
    def place(self, size: int) -> Iterator[None]:
        if self._count >= self._most:
            raise _busy(f"the queue is full, at {self._most:,} requests")
        if size * self._most > self._most_bytes and self._bytes + size > self._most_bytes:
            raise _busy("too many large requests are waiting")
        self._count, self._bytes = self._count + 1, self._bytes + size
        try:
            yield
        finally:
            self._count, self._bytes = self._count - 1, self._bytes - size


class Lanes:
    """Reads requests. One waits only behind those of about its own size, in pixels."""

    def __init__(self, reader: Reader, options: Options) -> None:
        self._of_few, self._threads = copy.copy(reader), ThreadPoolExecutor(THREADS, "read")
        self._of_few.most_rows = min(reader.most_rows, FEW_ITEMS)
        self._processes = [ReadingProcesses(reader, count) for _, count in LANES]
        # Large requests leave half of the queue to the small ones.
        self._room = [options.queue, *[max(options.queue // 4, 1)] * (len(LANES) - 1)]

    @contextmanager
    def place(self, pixels: int) -> Iterator[int]:
        """Yield the number of the lane, which is 0 for small requests."""
        lane = next(at for at, (most, _) in enumerate(LANES) if pixels <= most)
        if not self._room[lane]:
            raise _busy("too many large requests are in progress")
        self._room[lane] -= 1
        try:
            yield lane
        finally:
            self._room[lane] += 1

    async def run(self, lane: int, is_small: bool, method: Callable[..., Any], *given: Any) -> Any:
        """Call a method of `Reader` in the lane's process, or in a thread for a few small items."""
        if is_small:
            with suppress(TooManyError):
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(self._threads, method, self._of_few, *given)
        return await self._processes[lane].run(method, *given)

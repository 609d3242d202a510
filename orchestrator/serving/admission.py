"""Share the process's memory and threads among requests, so that large ones never block others."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from fastapi import HTTPException, Request

from members.nn.devices import release_free_memory
from orchestrator.serving.inputs import TooLargeError
from orchestrator.serving.options import Options

# Unfinished bodies together hold at most this many times the limit for one. So do large whole ones.
HELD_BODIES = 16
# Each lane takes the requests of up to so many pixels, and has so many threads.
LANES = ((2_000_000, 4), (16_000_000, 2), (float("inf"), 1))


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
    """Counts the requests whose bodies are whole. One within an equal share of the bytes fits."""

    def __init__(self, options: Options) -> None:
        self._most, self._most_bytes = options.queue, HELD_BODIES * options.body_bytes
        self._count = self._bytes = 0

    @contextmanager
    def place(self, size: int) -> Iterator[None]:
        if self._count >= self._most:
            raise _busy(f"the queue is full, at {self._most:,} requests")
        if size * self._most > self._most_bytes and self._bytes + size > self._most_bytes:
            raise _busy("too many large bodies are waiting")
        self._count, self._bytes = self._count + 1, self._bytes + size
        try:
            yield
        finally:
            self._count, self._bytes = self._count - 1, self._bytes - size


class Lanes:
    """Threads that read requests. A request waits only behind those of about its own size."""

    def __init__(self, options: Options, for_images: bool) -> None:
        # Reading a table holds Python's lock, so more threads would only slow the predictions.
        self._pools = [ThreadPoolExecutor(count if for_images else 1, "read") for _, count in LANES]
        # Large requests leave half of the queue to the small ones.
        self._room = [options.queue, *[max(options.queue // 4, 1)] * (len(LANES) - 1)]

    @contextmanager
    def place(self, pixels: int) -> Iterator[Callable[..., Awaitable[Any]]]:
        """Yield a function that calls another, with arguments, in the lane for that many pixels."""
        lane = next(at for at, (most, _) in enumerate(LANES) if pixels <= most)
        if not self._room[lane]:
            raise _busy("too many large requests are in progress")
        run = partial(asyncio.get_running_loop().run_in_executor, self._pools[lane])
        self._room[lane] -= 1
        try:
            yield partial(run, _releasing) if lane else run
        finally:
            self._room[lane] += 1


def _releasing(work: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return work(*arguments)
    finally:
        release_free_memory()

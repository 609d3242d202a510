"""Read costly requests in other processes, since in a thread they would hold Python's lock."""

import asyncio
import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import Any

from members.errors import InputError
from members.nn.devices import release_free_memory
from orchestrator.serving.inputs import Reader

# The readers give way to the service when both need a CPU.
NICENESS = 10
# In a reading process, the reader that it was started with.
_reader: Reader


class ReadingProcesses:
    """Calls a reader's methods in `count` processes, in the order in which they are asked for."""

    def __init__(self, reader: Reader, count: int) -> None:
        self._reader = reader
        self._idle: asyncio.Queue[ProcessPoolExecutor] = asyncio.Queue()
        for _ in range(count):
            self._idle.put_nowait(self._started())

    async def run(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """A process that has ended is replaced. If the next ends too, the request is the cause."""
        loop, process = asyncio.get_running_loop(), await self._idle.get()
        try:
            for _ in range(2):
                try:
                    return await loop.run_in_executor(process, _call, method, arguments)
                except BrokenProcessPool:
                    process = await asyncio.to_thread(self._started)
            raise InputError("reading it crashed the decoder, or took all of the memory")
        finally:
            self._idle.put_nowait(process)

    def _started(self) -> ProcessPoolExecutor:
        """Each pool has one process, so that a crash fails no other request."""
        context = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
        # The processes then share the memory of these modules, and start at once.
        context.set_forkserver_preload(["orchestrator.cli", __name__])
        pool = ProcessPoolExecutor(1, context, _begin, (self._reader,))
        pool.submit(int)
        return pool


def _begin(reader: Reader) -> None:
    """Outlive a signal to the whole group, to finish the accepted requests, but not the service."""
    global _reader
    _reader = reader
    gc.freeze()  # A collection would write to, and so copy, the pages that the processes share.
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if sys.platform != "win32":
        os.nice(NICENESS)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(0)


def _call(method: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return method(_reader, *arguments)
    finally:
        release_free_memory()

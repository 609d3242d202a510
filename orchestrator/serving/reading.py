"""Read costly requests in other processes, since in a thread they would hold Python's lock."""

import asyncio
import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import forkserver, resource_tracker
from queue import SimpleQueue
from typing import Any

from members.ambient import variables
from members.errors import InputError
from members.nn.devices import release_free_memory
from orchestrator.serving.inputs import Reader

# Costly work gives way to small requests when both need a CPU.
NICENESS = 10
_starting = threading.Lock()


class ReadingProcesses:
    """Calls a reader's methods in `count` processes, in the order in which they are asked for."""

    def __init__(self, reader: Reader, count: int) -> None:
        self._reader, self._threads = reader, ThreadPoolExecutor(count, "send")
        self._idle: SimpleQueue[Any] = SimpleQueue()
        for _ in range(count):
            self._idle.put(_started(reader))

    async def run(self, method: Callable[..., Any], *arguments: Any) -> Any:
        loop = asyncio.get_running_loop()
        outcome = await loop.run_in_executor(self._threads, self._ask, method, arguments)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _ask(self, *call: Any) -> Any:
        """Call an idle process, and replace it if it ends. If the next ends too, blame the call."""
        pipe = self._idle.get()
        try:
            for _ in range(2):
                with suppress(EOFError, OSError):
                    pipe.send(call)
                    return pipe.recv()
                pipe = _started(self._reader)
            return InputError("reading it crashed the decoder, or took all of the memory")
        finally:
            self._idle.put(pipe)


def _started(reader: Reader) -> Any:
    """Start a process and return a pipe to it. Closing the pipe ends the process."""
    context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    ours, theirs = context.Pipe()
    # Without the variable, a file in the working directory could be imported in place of a library.
    with _starting, theirs, variables({"PYTHONSAFEPATH": "1"}):
        _start_fork_server()
        context.Process(target=_answer, args=(reader, theirs), daemon=True).start()
    return ours


def _start_fork_server() -> None:
    """Start the server whose forks share its imported modules, safe from Ctrl-C meanwhile."""
    if sys.platform != "win32":
        forkserver.set_forkserver_preload(["orchestrator.cli", __name__])
        resource_tracker.ensure_running()  # Starting this one unblocks the signal.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            forkserver.ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _answer(reader: Reader, pipe: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The service still finishes what it accepted.
    gc.freeze()  # A collection would write to, and so copy, the pages that the processes share.
    if sys.platform != "win32":
        os.nice(NICENESS)
    with suppress(EOFError, OSError):
        while True:
            pipe.send(_outcome(reader, *pipe.recv()))
            release_free_memory()


def _outcome(reader: Reader, method: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return method(reader, *arguments)
    except Exception as error:
        return error

"""Let workers call an object in the driver, which has the disk, credentials and lock."""

import asyncio
import pickle
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import ray
from ray.exceptions import RayActorError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from members import MultiswagError

# The most calls that the driver handles at once. Each may hold a chunk of a file.
THREADS = 8


def beside_driver() -> NodeAffinitySchedulingStrategy:
    """Schedule on the driver's node. If that node is lost, the run has ended anyway."""
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)


@contextmanager
def driver_proxies() -> Iterator[Callable[[object], Any]]:
    """Yield a function that gives any object a picklable proxy. The driver's threads run calls."""
    targets: list[object] = []

    def proxy_for(target: object) -> DriverProxy:
        targets.append(target)
        return DriverProxy(mailbox, len(targets) - 1)

    mailbox = _Mailbox.options(scheduling_strategy=beside_driver()).remote()  # type: ignore[attr-defined]
    server = threading.Thread(target=_serve, args=(mailbox, targets), daemon=True)
    server.start()
    try:
        yield proxy_for
    finally:
        ray.kill(mailbox)
        server.join()


def _serve(mailbox: Any, targets: list[object]) -> None:
    free = threading.Semaphore(THREADS)

    def answer(number: int, call: bytes) -> None:
        try:
            target, method, arguments = pickle.loads(call)
            outcome = pickle.dumps(getattr(targets[target], method)(*arguments))
        except Exception as error:
            plain = isinstance(error, MultiswagError | OSError)  # Others may not unpickle.
            outcome = pickle.dumps(error if plain else RuntimeError(repr(error)))
        mailbox.answer.remote(number, outcome)
        free.release()

    try:
        with ThreadPoolExecutor(THREADS) as threads:
            while free.acquire():
                threads.submit(answer, *ray.get(mailbox.take.remote()))
    except RayActorError:
        pass
    finally:  # Otherwise callers would wait for ever.
        ray.kill(mailbox)


class DriverProxy:
    def __init__(self, mailbox: Any, target: int) -> None:
        self._mailbox, self._target = mailbox, target

    def __getattr__(self, method: str) -> Any:
        if method.startswith("_"):
            raise AttributeError(method)
        return partial(self._call, method)

    def _call(self, method: str, *arguments: Any) -> Any:
        call = pickle.dumps((self._target, method, arguments))
        outcome = pickle.loads(ray.get(self._mailbox.ask.remote(call)))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


@ray.remote(num_cpus=0)
class _Mailbox:
    """Passes calls and results between workers and the driver, as bytes: it needs no PyTorch."""

    def __init__(self) -> None:
        self._calls: asyncio.Queue[tuple[int, bytes]] = asyncio.Queue()
        self._answers: dict[int, asyncio.Future[bytes]] = {}
        self._numbers = count()

    async def ask(self, call: bytes) -> bytes:
        number = next(self._numbers)
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        self._calls.put_nowait((number, call))
        return await answer

    async def take(self) -> tuple[int, bytes]:
        return await self._calls.get()

    async def answer(self, number: int, outcome: bytes) -> None:
        self._answers.pop(number).set_result(outcome)

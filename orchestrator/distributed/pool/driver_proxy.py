"""Let workers call an object in the driver, which has the disk, credentials and lock."""

import asyncio
import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import ray
from ray.exceptions import RayActorError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


def beside_driver() -> NodeAffinitySchedulingStrategy:
    """Schedule on the driver's node. If that node is lost, the run has ended anyway."""
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)


@contextmanager
def driver_proxy(target: object) -> Iterator[Any]:
    """Yield a picklable proxy for `target`. A thread of the driver runs its calls in turn."""
    mailbox = _Mailbox.options(scheduling_strategy=beside_driver()).remote()  # type: ignore[attr-defined]
    server = threading.Thread(target=_serve, args=(mailbox, target), daemon=True)
    server.start()
    try:
        yield DriverProxy(mailbox)
    finally:
        ray.kill(mailbox)
        server.join()


def _serve(mailbox: Any, target: object) -> None:
    try:
        while True:
            number, method, arguments = ray.get(mailbox.take.remote())
            try:
                outcome = getattr(target, method)(*pickle.loads(arguments))
            except Exception as error:
                outcome = error
            mailbox.answer.remote(number, pickle.dumps(outcome))
    except RayActorError:
        pass
    finally:  # Otherwise callers would wait for ever.
        ray.kill(mailbox)


class DriverProxy:
    def __init__(self, mailbox: Any) -> None:
        self._mailbox = mailbox

    def __getattr__(self, method: str) -> Any:
        if method.startswith("_"):
            raise AttributeError(method)
        return partial(self._call, method)

    def _call(self, method: str, *arguments: Any) -> Any:
        outcome = pickle.loads(ray.get(self._mailbox.ask.remote(method, pickle.dumps(arguments))))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


@ray.remote(num_cpus=0)
class _Mailbox:
    """Passes calls and results between workers and the driver, as bytes: it needs no PyTorch."""

    def __init__(self) -> None:
        self._calls: asyncio.Queue[tuple[int, str, bytes]] = asyncio.Queue()
        self._answers: dict[int, asyncio.Future[bytes]] = {}
        self._numbers = count()

    async def ask(self, method: str, arguments: bytes) -> bytes:
        number = next(self._numbers)
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        self._calls.put_nowait((number, method, arguments))
        return await answer

    async def take(self) -> tuple[int, str, bytes]:
        return await self._calls.get()

    async def answer(self, number: int, outcome: bytes) -> None:
        self._answers.pop(number).set_result(outcome)

"""Flows: the `async` functions that say, in the driver, what a run or a search does next.

A flow awaits tasks and other flows. They all take turns in the caller's thread, so they need no
locks. This is not `asyncio`, because the caller may be inside an event loop already, as in a
notebook, and because the local engine runs the user's code, which Ctrl-C must reach.

A flow that waits yields a future, and then sleeps until that is done. Or it yields None, and is
resumed in every turn.
"""

import types
from collections.abc import Callable, Coroutine, Generator, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")
Awaited = Future[Any] | None
Flow = Coroutine[Awaited, None, T]


class Cancelled(KeyboardInterrupt):
    """Interrupts a flow because another one has failed."""


@types.coroutine
def until(condition: Callable[[], object]) -> Generator[None, None, None]:
    while not condition():
        yield


@types.coroutine
def until_done(future: Future[Any]) -> Generator[Awaited, None, None]:
    while not future.done():
        yield future


@types.coroutine
def together(
    flows: Iterable[Flow[T]], may_start: Callable[[int], bool] | None = None
) -> Generator[Awaited, None, list[T]]:
    """Run the flows side by side, and return their results in order. An error cancels the rest.

    With `may_start`, at most one flow starts in each turn, if it allows that for the number that
    are under way.
    """
    coming = enumerate(flows)
    under_way: dict[int, Flow[T]] = {} if may_start else dict(coming)
    results: dict[int, T] = {}
    is_exhausted, awake = not may_start, _Awake(under_way)
    ending: BaseException = Cancelled()
    try:
        while True:
            if may_start and not is_exhausted and may_start(len(under_way)):
                if following := next(coming, None):
                    under_way.update([following])
                    awake.add(following[0])
                is_exhausted = following is None
            for at in awake.take():
                try:
                    awake.add(at, after=under_way[at].send(None))
                except StopIteration as end:
                    results[at] = end.value
                    del under_way[at]
            if is_exhausted and not under_way:
                return [results[at] for at in sorted(results)]
            try:
                yield awake.next_wake() if is_exhausted else None
            except BaseException as error:  # It concerns them all, as the loss of the cluster does.
                ending = error
                raise
    finally:
        for flow in under_way.values():
            with suppress(Exception, type(ending)):
                flow.throw(ending)


class _Awake:
    """The numbers of the flows that are to be resumed in the next turn."""

    def __init__(self, numbers: Iterable[int]) -> None:
        self._numbers = list(numbers)
        self._wake: Awaited = None

    def add(self, number: int, after: Awaited = None) -> None:
        if after and not after.done():
            after.add_done_callback(partial(self.add, number))
            return
        self._numbers.append(number)
        if wake := self._wake:
            self._wake = None
            wake.set_result(None)

    def take(self) -> list[int]:
        numbers, self._numbers = sorted(self._numbers), []
        return numbers

    def next_wake(self) -> Awaited:
        """Return a future for the moment at which a flow wakes, or None if one is awake."""
        self._wake = None if self._numbers else Future()
        return self._wake


def complete(flow: Flow[T], advance: Callable[[], Any]) -> T:
    """Run a flow to its end, and call `advance` whenever it waits. Its errors go into the flow."""
    try:
        flow.send(None)
        while True:
            try:
                advance()
            except BaseException as error:
                flow.throw(error)
            else:
                flow.send(None)
    except StopIteration as end:
        return end.value
    finally:
        flow.close()

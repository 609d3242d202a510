"""Flows: the `async` functions that say, in the driver, what a run or a search does next.

A flow awaits tasks and other flows. They all take turns in the caller's thread, so they need no
locks. This is not `asyncio`, because the caller may be inside an event loop already, as in a
notebook, and because the local engine runs the user's code, which Ctrl-C must reach.
"""

import types
from collections.abc import Callable, Coroutine, Generator, Iterable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")
Flow = Coroutine[None, None, T]


class Cancelled(KeyboardInterrupt):
    """Interrupts a flow because another one has failed."""


@types.coroutine
def until(condition: Callable[[], object]) -> Generator[None, None, None]:
    while not condition():
        yield


@types.coroutine
def together(
    flows: Iterable[Flow[T]], may_start: Callable[[int], bool] | None = None
) -> Generator[None, None, list[T]]:
    """Run the flows side by side, and return their results in order. An error cancels the rest.

    With `may_start`, at most one flow starts in each turn, if it allows that for the number that
    are under way.
    """
    coming = enumerate(flows)
    under_way: dict[int, Flow[T]] = {} if may_start else dict(coming)
    results: dict[int, T] = {}
    is_exhausted = not may_start
    ending: BaseException = Cancelled()
    try:
        while True:
            if may_start and not is_exhausted and may_start(len(under_way)):
                following = next(coming, None)
                under_way.update([following] if following else [])
                is_exhausted = following is None
            for at, flow in list(under_way.items()):
                try:
                    flow.send(None)
                except StopIteration as end:
                    results[at] = end.value
                    del under_way[at]
            if is_exhausted and not under_way:
                return [results[at] for at in sorted(results)]
            try:
                yield
            except BaseException as error:  # It concerns them all, as the loss of the cluster does.
                ending = error
                raise
    finally:
        for flow in under_way.values():
            with suppress(Exception, type(ending)):
                flow.throw(ending)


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
        result: T = end.value
        return result
    finally:
        flow.close()

"""Run the application under uvicorn, in this process, with limits on its connections."""

import asyncio
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from members.errors import InputError
from orchestrator.serving.options import DRAIN_SECONDS

MOST_CONNECTIONS = 2048
# The most bytes of answers that clients have yet to read, beside the latest answer.
UNSENT_BYTES = 128_000_000
# The time for a request's headers to arrive, and for a client to read any more of its answer.
SILENT_SECONDS = 10


def bound(host: str, port: int) -> socket.socket:
    """Listen on the address, or say why that fails. Port 0 is any free one."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        door = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        raise InputError(
            f"cannot listen on {host}, port {port} ({error}); give another --host or --port"
        ) from None
    # Accepted sockets inherit this. Without it, an answer's body waits 40 ms behind its headers.
    door.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return door


def server_of(app: ASGIApp, **logging: Any) -> uvicorn.Server:
    # An access log would repeat whatever a client puts in a URL, such as its token.
    config = uvicorn.Config(
        app,
        http=_limited_protocol(),
        access_log=False,
        ws="none",
        timeout_graceful_shutdown=DRAIN_SECONDS,
        **logging,
    )
    return uvicorn.Server(config)


def run(app: ASGIApp, door: socket.socket, announce: Callable[[], None]) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the requests that were accepted."""
    server = server_of(app, log_level="warning")
    with on_ending(lambda: setattr(server, "should_exit", True)):
        announce()
        server.run([door])


@contextmanager
def on_ending(stop: Callable[[], None]) -> Iterator[None]:
    """Call `stop` on SIGTERM or Ctrl-C during the block, in place of ending the process."""
    endings = (signal.SIGTERM, signal.SIGINT)
    before = [signal.signal(one, lambda *_: stop()) for one in endings]
    try:
        yield
    finally:
        for one, handler in zip(endings, before, strict=True):
            signal.signal(one, handler)


def _limited_protocol() -> type[asyncio.Protocol]:
    """Return a protocol that closes the connections whose client neither sends nor reads.

    It is for one server. A connection too many replaces the one that has waited longest.
    """
    most = min(MOST_CONNECTIONS, _allow_files(4 * MOST_CONNECTIONS) // 2)
    # In the order in which they began to wait for a request.
    timers: dict[Any, asyncio.TimerHandle] = {}

    class Limited(AutoHTTPProtocol):  # type: ignore[valid-type, misc]
        def connection_made(self, transport: asyncio.Transport) -> None:
            super().connection_made(transport)
            self._watch()
            if len(timers) > most:
                next(one for one in timers if one._is_idle() or one.cycle.more_body)._drop()

        def on_response_complete(self) -> None:
            if self in timers:
                self._watch()
            if self._unsent():
                others = sorted(timers.keys() - {self}, key=Limited._unsent)
                while sum(map(Limited._unsent, others)) > UNSENT_BYTES:
                    others.pop()._drop()
            super().on_response_complete()

        def connection_lost(self, error: Exception | None) -> None:
            self._forget()
            super().connection_lost(error)

        def _is_idle(self) -> bool:
            return self.cycle is None or self.cycle.response_complete

        def _unsent(self) -> int:
            return int(self.transport.get_write_buffer_size())

        def _watch(self) -> None:
            self._forget()
            self._check_later()

        def _check_later(self) -> None:
            timers[self] = self.loop.call_later(SILENT_SECONDS, self._check, self._unsent())

        def _check(self, unsent_before: int) -> None:
            unsent = self._unsent()
            if unsent == unsent_before and (unsent or self._is_idle()):
                self._drop()
            else:
                self._check_later()

        def _drop(self) -> None:
            self._forget()
            self.transport.abort()

        def _forget(self) -> None:
            if timer := timers.pop(self, None):
                timer.cancel()

    return Limited


def _allow_files(wanted: int) -> int:
    """Raise the process's limit on open files towards `wanted`, and return it."""
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            raised = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
            return raised
    return wanted if soft == resource.RLIM_INFINITY else soft

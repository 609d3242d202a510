"""Run the application under uvicorn, in this process."""

import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from members.errors import InputError
from orchestrator.serving.connections import limited_protocol
from orchestrator.serving.options import DRAIN_SECONDS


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
        http=limited_protocol(),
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

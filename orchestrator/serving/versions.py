"""Take a new version of the model while serving. Requests in progress end on the old one."""

import gc
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from fastapi import FastAPI
from starlette.routing import Router
from starlette.types import Receive, Scope, Send

from members import Predictor
from members.data.preprocessing.names import printable
from members.data.preprocessing.tables import TableFormat
from members.deploy.bundle import MANIFEST, Bundle
from members.errors import InputError, first_line
from orchestrator.serving.answers import model_name
from orchestrator.serving.app import Service, create_app
from orchestrator.serving.options import Options

POLL_SECONDS = 1.0

# Returns the first version, and after that a new one or None. It raises if one cannot be loaded.
Versions = Callable[[], Predictor | None]


class WatchedFolder:
    """The `Versions` at a path, which may be a link that is pointed at one folder after another."""

    def __init__(self, path: Path, load: Callable[[Path], Predictor]) -> None:
        self._path, self._load = path.absolute(), load
        self._seen: object = None

    def __call__(self) -> Predictor | None:
        folder, stamps = self._path.resolve(), []
        with suppress(OSError):  # It is being replaced.
            for file in sorted(folder.rglob("*")) if (folder / MANIFEST).is_file() else ():
                if "__pycache__" not in file.parts and file.is_file():
                    stamps.append((file, (status := file.stat()).st_size, status.st_mtime_ns))
        if stamps == self._seen:
            return None
        self._seen = stamps
        return self._load(folder)


class Swapping:
    """An ASGI application that passes each request to the latest version that passed its checks."""

    def __init__(self, first: Predictor, create: Callable[[Predictor], FastAPI]) -> None:
        self._create, self._bundle, self._lock = create, first.bundle, threading.Lock()
        # The application, and a token for each request that it holds.
        self._current = create(first), set[object]()

    @property
    def service(self) -> Service:
        return self._current[0].state.service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":  # It lasts for ever, and must not keep a version alive.
            await Router().lifespan(scope, receive, send)
            return
        with self.held() as app:
            await app(scope, receive, send)

    @contextmanager
    def held(self) -> Iterator[FastAPI]:
        """Yield the present application, which is not closed during the block."""
        with self._lock:
            app, tokens = self._current
            tokens.add(token := object())
        try:
            yield app
        finally:
            tokens.discard(token)

    def follow(self, versions: Versions) -> None:
        """Ask for new versions in the background, for as long as this application exists."""

        def poll(own: weakref.ref[Swapping]) -> None:
            while app := own():
                app.take(versions)
                del app
                time.sleep(POLL_SECONDS)

        threading.Thread(target=poll, args=[weakref.ref(self)], daemon=True).start()

    def take(self, versions: Versions) -> None:
        """Switch to a new version, if there is one. Creating its service predicts an example."""
        name = self.service.measured.model
        try:
            if not (new := replacement(versions, self._bundle)):
                return
            app = self._create(new)
        except Exception as error:  # A user's network can raise anything.
            self.service.measured.refused_versions.inc()
            say(f"Keeping {name}, since the new version fails: {first_line(error)}")
            return
        with self._lock:
            (old, tokens), self._current, self._bundle = self._current, (app, set()), new.bundle
        say(f"Serving {self.service.measured.model} in place of {name}")
        threading.Thread(target=_close, args=(old.state.service, tokens), daemon=True).start()


def following(versions: Versions, options: Options, replica: str | None = None) -> Swapping:
    """Create the application of the first version, which then takes the later ones by itself."""
    first = versions()
    assert first
    app = Swapping(first, partial(create_app, options=options, replica=replica))
    app.follow(versions)
    gc.freeze()  # Scanning PyTorch's million objects would stall every request.
    return app


def _close(service: Service, requests: set[object]) -> None:
    """Free an old version's weights, threads and processes, once its requests have ended."""
    while requests:
        time.sleep(POLL_SECONDS / 10)
    vars(service).clear()  # FastAPI's caches keep the object itself.
    gc.unfreeze()
    gc.collect()
    gc.freeze()


def replacement(versions: Versions, old: Bundle) -> Predictor | None:
    """Return any new version. Raise unless it takes the old one's requests and has its outputs."""
    if not (found := versions()) or model_name(new := found.bundle) == model_name(old):
        return None
    form, before = new.input_format, old.input_format
    if (form.kind, new.likelihood.task) != (before.kind, old.likelihood.task):
        raise InputError(f"it is for {new.likelihood.task} on {form.kind}, unlike the old one")
    needed: list[str] = []
    if isinstance(form, TableFormat) and isinstance(before, TableFormat):
        needed = [name for name in form.required.names if name not in before.required.names]
    if needed:
        raise InputError(f"it needs the column(s) {', '.join(needed)}, which requests may lack")
    if lost := [name for name in _outputs(old) if name not in _outputs(new)]:
        raise InputError(f"it does not give {', '.join(lost)}")
    return found


def _outputs(bundle: Bundle) -> list[str]:
    likelihood, target = bundle.likelihood, bundle.about.get("target")
    names: list[object] = [*likelihood.classes, *likelihood.target_names] or [target] * bool(target)
    return [*map(repr, names), *["abstain"] * bool(bundle.abstain)]


def say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)

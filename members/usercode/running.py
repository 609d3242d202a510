"""Load and call a user's function on any node, from source code that is sent with the job."""

import atexit
import copy
import inspect
import platform
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module, invalidate_caches
from importlib.util import (
    cache_from_source,
    decode_source,
    module_from_spec,
    spec_from_file_location,
)
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakSet

from members.ambient import in_turn
from members.errors import InputError
from members.files import write_whole
from members.usercode.digests import digest_of
from members.usercode.held import HeldFunction, is_held
from members.usercode.libraries import is_library
from members.usercode.sources import HELD, Sources, gather, split_module, split_reference

MOST_LINES = 10
# Sources that came with a job, by the path that their first file has on the sender's machine.
shipped: dict[str, Sources] = {}
# The name by which each imported file is shown.
_shown: dict[str, str] = {}
# A file outside a package gets a fixed name, since its own may be taken or not be an identifier.
_LONE_FILE = "multiswag_user_code"
# Every module that was imported from users' sources, as opposed to by the caller.
_ours: WeakSet[ModuleType] = WeakSet()
_last_import: list["_Import"] = []


@dataclass(frozen=True)
class Code:
    """A user's function. `sources` holds the file at `path`, then the local files that it imports.

    Without sources, `path` names a module that is installed wherever the function is called.
    `digest` then says what the function must be, if weights were exported with it. A function
    that was given as a Python object is `held`, and needs neither.
    """

    path: str
    function: str
    sources: Sources
    digest: str = ""
    held: HeldFunction | None = None

    @classmethod
    def named(cls, name: str) -> "Code | None":
        """Read the files without running them. Return None if `name` is not a user's function."""
        if parts := split_module(name):
            return cls(*parts, {})
        if not (parts := split_reference(name)):
            return None
        if is_held(name):
            return cls(HELD, parts[1], {}, held=HeldFunction(name))
        return cls(*parts, shipped.get(parts[0]) or gather(Path(parts[0])))

    def find(self, again: bool = True) -> Callable[..., Any]:
        """Import the function. While it runs, its own imports find the files in `sources`.

        The files are run afresh, unless `again` is False and they were the last to be imported.
        """
        if self.held:
            return self.held.find(again)
        if not self.sources:
            return self._function_in(_installed(self.path))
        with in_turn("seeding"):
            files = _Import(_folder(self.path, self.sources), self.sources)
            if again or _last_import != [files]:
                files.run()
                _last_import[:] = [files]
            files = _last_import[0]
        return files.active()(self._function_in(files.first))

    def current_digest(self) -> str:
        """Hash a module's function as it is in this process. Return "" if there are sources."""
        return "" if self.sources else digest_of(self.find(), self.path)

    def content(self) -> Sources:
        """Return what identifies the code: its files, or else a line that holds its digest."""
        if self.held:
            digest = self.held.digest
            return {f"{self.function}()": f"code = {digest!r}"} if digest else {}
        # Python's version is left out, since most updates leave the bytecode as it is.
        digest = self.current_digest().rpartition("-")[2]
        return self.sources or {f"{self.path}:{self.function}": f"code = {digest!r}"}

    def check_unchanged(self) -> None:
        """Refuse a function that differs from `digest`. Only the same Python can tell."""
        is_comparable = self.digest.startswith(f"{platform.python_version()}-")
        if is_comparable and self.current_digest() != self.digest:
            raise InputError(
                f"{self.path}:{self.function} has changed since this predictor was exported: undo "
                "that, or give the network as model=; or, if it is the same network, empty "
                '"digest" in predictor.json'
            )

    def _function_in(self, module: ModuleType) -> Callable[..., Any]:
        function: Callable[..., Any] | None = getattr(module, self.function, None)
        if not callable(function):
            own = [
                name
                for name, value in vars(module).items()
                if callable(value) and getattr(value, "__module__", None) == module.__name__
            ]
            advice = ". Define it first, or give a predictor its network as model="
            raise InputError(
                f"{self.path} has no function '{self.function}'; it has {', '.join(own) or 'none'}"
                + advice * (self.path == "__main__")
            )
        return function

    def call(self, argument: Any) -> Any:
        """Call the function. If its file has just built a network, it sees the same classes."""
        return self.find(again=False)(argument)

    def load(self, params: Mapping[str, Any] = {}, key: str = "params") -> Callable[..., Any]:
        """Import the function, wrapped to receive only the keyword arguments that it declares.

        `**kwargs` receives only the first, since it is usually passed on to a constructor. The
        function also gets all of `params`, which are the user's setting `key`. The files are run
        again each time, so that no state passes from one member to the next.
        """
        function = self.find()
        parameters = inspect.signature(function).parameters.values()
        named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        takes_any = any(one.kind == one.VAR_KEYWORD for one in parameters)

        def call(**offered: Any) -> Any:
            names = [one.name for one in named]
            for name in params.keys() & offered.keys():
                raise InputError(f"{key}: multiswag gives '{name}' itself; use another name")
            if not takes_any:
                check_params(params, [n for n in names if n not in offered], self.function, key)
            for one in named:
                if one.default is one.empty and one.name not in {*offered, *params}:
                    raise InputError(
                        f"{self.function} needs the argument '{one.name}', and can be given only "
                        f"{', '.join(offered)} and what {key} has"
                    )
            names += list(offered)[:1] if takes_any else []
            wanted = {name: offered[name] for name in offered if name in names}
            return function(**wanted, **copy.deepcopy(params))

        return call


def check_params(params: Mapping[str, Any], possible: list[str], owner: str, key: str) -> None:
    for name in (name for name in params if name not in possible):
        others = f"choose from {', '.join(possible)}" if possible else "it has none to set"
        raise InputError(f"{key}: {owner} has no argument '{name}'; {others}")


def one_line(error: BaseException) -> str:
    """Summarise an error: its type, where in the user's code it arose, and its first line."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in _shown]
    where = f" at {_shown[frames[-1].filename]}:{frames[-1].lineno}" if frames else ""
    return ": ".join([type(error).__name__ + where, *str(error).strip().splitlines()[:1]])


def own_lines(error: BaseException) -> list[str]:
    """Return the part of a traceback that lies in the user's files, a line for each call."""
    return [
        f"  {_shown[frame.filename]}:{frame.lineno}, in {frame.name}: {frame.line}"
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename in _shown
    ][-MOST_LINES:]


def _installed(module: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise InputError(
            f"there is no module '{module}': install it on every node, or name its file as "
            "file.py:function"
        ) from error


def _folder(path: str, sources: Sources) -> Path:
    """Return the files' original folder if it has the same content, or else a temporary copy."""
    root = Path(path).parents[next(iter(sources)).count("/")]
    with suppress(OSError, SyntaxError, ValueError):
        if all(decode_source((root / name).read_bytes()) == sources[name] for name in sources):
            return root
    return _copied(tuple(sources.items()))


@cache
def _copied(sources: tuple[tuple[str, str], ...]) -> Path:
    root = Path(tempfile.mkdtemp(prefix="multiswag-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    for name, text in sources:
        write_whole(root / name, text.encode())
    return root


@dataclass
class _Import:
    """One run of a user's files, with the modules that it made."""

    root: Path
    sources: Sources
    modules: dict[str, ModuleType] = field(default_factory=dict, compare=False)
    first: ModuleType = field(init=False, compare=False)

    def run(self) -> None:
        for earlier in _last_import:
            for name in (n for n, one in earlier.modules.items() if sys.modules.get(n) is one):
                del sys.modules[name]
        for name in self.sources:
            _shown[path := str(self.root / name)] = name
            # Cached bytecode would hide an edit that keeps a file's length, within the same second.
            with suppress(OSError):
                Path(cache_from_source(path)).unlink()
        first = next(iter(self.sources))
        with self.active():
            if "/" in first:
                self.first = import_module(first.removesuffix(".py").replace("/", "."))
            else:
                spec = spec_from_file_location(_LONE_FILE, self.root / first)
                assert spec and spec.origin
                self.first = sys.modules[spec.name] = module_from_spec(spec)
                exec(compile(self.sources[first], spec.origin, "exec"), vars(self.first))

    @contextmanager
    def active(self) -> Iterator[None]:
        """Let imports find these files. The caller's modules of the same names are set aside."""
        beside = Path(next(iter(self.sources))).parent
        names = [name for name in self._names(beside) if _may_replace(name)]
        aside = {name: sys.modules.pop(name) for name in names if name in sys.modules}
        sys.modules.update(self.modules)
        sys.path[:0] = folders = [str(self.root), str(self.root / beside)]
        invalidate_caches()
        try:
            yield
        finally:
            for folder in folders:
                sys.path.remove(folder)
            self.modules = {name: sys.modules[name] for name in names if name in sys.modules}
            _ours.update(self.modules.values())
            sys.modules.update({name: one for name, one in aside.items() if one not in _ours})

    def _names(self, beside: Path) -> set[str]:
        """Name the files and their packages, from the root and from `beside` the first file."""
        files = [Path(name).with_suffix("") for name in self.sources]
        files += [file.relative_to(beside) for file in files if file.is_relative_to(beside)]
        names = {".".join(one.parts) for file in files for one in (file, *file.parents[:-1])}
        return names - {"__main__"} | {_LONE_FILE}


def _may_replace(name: str) -> bool:
    """Whether a user's file may take that module's name. A library that is in use keeps its own."""
    package = name.partition(".")[0]
    loaded = sys.modules.get(package)
    return loaded is None or loaded in _ours or not is_library(package)

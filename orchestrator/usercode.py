"""A function in the user's own Python file, with the source that lets it run on any node."""

import ast
import atexit
import inspect
import re
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from importlib import invalidate_caches
from importlib.util import decode_source, module_from_spec, spec_from_file_location
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from members.errors import InputError
from members.files import write_whole

Sources = Mapping[str, str]

_REFERENCE = re.compile(r"(.+\.py):(\w+)")
_OURS = ("members", "orchestrator")
# Sources that came with a job, by the path that their first file has on the sender's machine.
shipped: dict[str, Sources] = {}
# The name by which each imported file is shown.
_shown: dict[str, str] = {}


def split_reference(name: str) -> tuple[str, str] | None:
    """The two parts of "file.py:function"."""
    match = _REFERENCE.fullmatch(name)
    return (match[1], match[2]) if match else None


@dataclass(frozen=True)
class Code:
    """`sources` holds the file at `path`, first, and the files beside it that it imports."""

    path: str
    function: str
    sources: Sources

    @classmethod
    def named(cls, name: str) -> "Code | None":
        """Read the files, and run none of them. None unless the name is "file.py:function"."""
        if not (parts := split_reference(name)):
            return None
        return cls(*parts, shipped.get(parts[0]) or _gather(Path(parts[0])))

    def load(self) -> Callable[..., Any]:
        """The function, taking only those of its caller's keyword arguments that it names."""
        root, module = _imported(self.path, tuple(self.sources.items()))
        function = getattr(module, self.function, None)
        if not callable(function):
            own = [
                name
                for name, value in vars(module).items()
                if callable(value) and getattr(value, "__module__", None) == module.__name__
            ]
            raise InputError(
                f"{self.path} has no function '{self.function}'; it has {', '.join(own) or 'none'}"
            )
        parameters = inspect.signature(function).parameters.values()

        def call(**offered: Any) -> Any:
            for one in parameters:
                named = one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
                if named and one.default is one.empty and one.name not in offered:
                    raise InputError(
                        f"{self.function} needs the argument '{one.name}', and can be given only "
                        f"{', '.join(offered)}"
                    )
            with _first_on_path(root):
                return function(
                    **{p.name: offered[p.name] for p in parameters if p.name in offered}
                )

        return call


def same_program(one: Sources, other: Sources) -> bool:
    """Whether the two differ only in comments, layout and the names of files."""
    trees = [sorted(ast.dump(ast.parse(text)) for text in s.values()) for s in (one, other)]
    return trees[0] == trees[1]


def one_line(error: BaseException) -> str:
    """An error's type, the last of the user's lines that it came through, and its first line."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in _shown]
    where = f" at {_shown[frames[-1].filename]}:{frames[-1].lineno}" if frames else ""
    return ": ".join([type(error).__name__ + where, *str(error).strip().splitlines()[:1]])


def _gather(path: Path) -> dict[str, str]:
    if not path.is_file():
        raise InputError(f"{path} does not exist")
    sources: dict[str, str] = {}
    waiting = [PurePosixPath(path.name)]
    for name in waiting:
        file = path.parent / name
        if str(name) not in sources and file.is_file():
            try:
                sources[str(name)] = decode_source(file.read_bytes())
                tree = ast.parse(sources[str(name)], str(name))
            except (SyntaxError, ValueError) as error:
                raise InputError(f"{file} is not valid Python: {error}") from None
            waiting += _candidates(tree, name)
    return sources


def _candidates(tree: ast.AST, name: PurePosixPath) -> Iterator[PurePosixPath]:
    """Every file that the imports of the file `name` might mean."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start: list[str] = []
            if isinstance(node, ast.ImportFrom):
                start += name.parts[: -node.level] if node.level else ()
                start += node.module.split(".") if node.module else ()
            for parts in ([*start, *alias.name.split(".")] for alias in node.names):
                for depth in range(len(parts) if parts[0] not in _OURS else 0):
                    module = PurePosixPath(*parts[: depth + 1])
                    yield from (module.with_suffix(".py"), module / "__init__.py")


@lru_cache(1)
def _imported(path: str, sources: tuple[tuple[str, str], ...]) -> tuple[Path, ModuleType]:
    """From their own folder where it holds the same files, else from a copy."""
    root = Path(path).parent
    try:
        in_place = all(decode_source((root / n).read_bytes()) == text for n, text in sources)
    except (OSError, SyntaxError, ValueError):
        in_place = False
    if not in_place:
        root = Path(tempfile.mkdtemp(prefix="multiswag-"))
        atexit.register(shutil.rmtree, root, ignore_errors=True)
        for name, text in sources:
            write_whole(root / name, text.encode())
    for name, earlier in list(sys.modules.items()):
        if name != "__main__" and getattr(earlier, "__dict__", {}).get("__file__") in _shown:
            del sys.modules[name]
    _shown.clear()
    _shown.update({str(root / name): name for name, _ in sources})
    spec = spec_from_file_location("multiswag_user_code", root / sources[0][0])
    assert spec and spec.origin
    module = sys.modules[spec.name] = module_from_spec(spec)
    with _first_on_path(root):
        exec(compile(sources[0][1], spec.origin, "exec"), vars(module))
    return root, module


@contextmanager
def _first_on_path(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))

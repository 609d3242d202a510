"""Find and compare the files behind "file.py:function", running none of them."""

import ast
import hashlib
import re
from collections.abc import Iterator, Mapping
from importlib.util import decode_source
from pathlib import Path, PurePosixPath

from members.errors import InputError

Sources = Mapping[str, str]

# The name of a caller's Python object starts with this.
HELD = "/<python>"
_REFERENCE = re.compile(r"(.+\.py):(\w+)")
_HELD_FUNCTION = re.compile(rf"({HELD}/.+)/(\w+)")
_MODULE = re.compile(r"([A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*):([A-Za-z_]\w*)")
_LIBRARIES = ("torchvision", "timm", "hf")
OURS = ("members", "orchestrator", "multiswag")


def split_reference(name: str) -> tuple[str, str] | None:
    """The two parts of "file.py:function", or of the name of a Python object that is no table."""
    match = _REFERENCE.fullmatch(name) or _HELD_FUNCTION.fullmatch(name)
    return (match[1], match[2]) if match else None


def split_module(name: str) -> tuple[str, str] | None:
    """The two parts of "module:function". A library's network, such as "timm:vgg16", is not one."""
    match = None if split_reference(name) else _MODULE.fullmatch(name)
    return (match[1], match[2]) if match and match[1] not in _LIBRARIES else None


def is_user_defined(name: str) -> bool:
    """Whether the name refers to a user-defined function."""
    return bool(split_reference(name) or split_module(name))


def gather(path: Path) -> dict[str, str]:
    """Read a file and the local files that it imports, keyed by path from the project's root."""
    if not path.is_file():
        raise InputError(f"{path} does not exist")
    root = _root(path)
    first = PurePosixPath(path.relative_to(root).as_posix())
    sources: dict[str, str] = {}
    waiting = [first, *(package / "__init__.py" for package in first.parents[:-1])]
    for name in waiting:
        if str(name) not in sources and (root / name).is_file():
            sources[str(name)], tree = _parsed(root / name)
            for candidate in _candidates(tree, name):
                waiting += [candidate, first.parent / candidate]
    return sources


def _root(path: Path) -> Path:
    """The folder above the package that the file is in; or, if it is in none, its own."""
    root = path.parent
    while (root / "__init__.py").is_file():
        root = root.parent
    # A package without __init__.py is recognised by its files' imports.
    for node in ast.walk(_parsed(path)[1]) if root == path.parent else ():
        if isinstance(node, ast.ImportFrom):
            first, _, second = (node.module or "").partition(".")
            if node.level or (first == root.name and (root / f"{second}.py").is_file()):
                return root.parent
    return root


def _parsed(file: Path) -> tuple[str, ast.AST]:
    try:
        source = decode_source(file.read_bytes())
        return source, ast.parse(source, file.name)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{file} is not valid Python: {error}") from None


def _candidates(tree: ast.AST, name: PurePosixPath) -> Iterator[PurePosixPath]:
    """Every file that the imports of the file `name` might mean."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start: list[str] = []
            if isinstance(node, ast.ImportFrom):
                start += name.parts[: -node.level] if node.level else ()
                start += node.module.split(".") if node.module else ()
            for parts in ([*start, *alias.name.split(".")] for alias in node.names):
                for depth in range(len(parts) if parts[0] not in OURS else 0):
                    module = PurePosixPath(*parts[: depth + 1])
                    yield from (module.with_suffix(".py"), module / "__init__.py")


def same_program(one: Sources, other: Sources) -> bool:
    """Whether the two differ only in comments, docstrings, layout and the names of files."""
    ours, theirs = ({name: _normalised(text) for name, text in s.items()} for s in (one, other))
    in_place = all(ours[name] == theirs[name] for name in ours.keys() & theirs.keys())
    return in_place and sorted(ours.values()) == sorted(theirs.values())


def fingerprint(sources: Sources) -> str:
    """Return a short hash that is equal whenever `same_program` holds."""
    return hashlib.sha256(repr(sorted(map(_normalised, sources.values()))).encode()).hexdigest()[:8]


def _normalised(source: str) -> str:
    class WithoutDocstrings(ast.NodeTransformer):
        def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
            return None if isinstance(node.value, ast.Constant) else node

    return ast.dump(WithoutDocstrings().visit(ast.parse(source)))

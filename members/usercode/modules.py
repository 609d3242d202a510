"""Identify code that is imported from a module, whose files are not sent with a run.

Variables are left out of its digest, since they may rightly differ between two processes.
"""

import ast
import hashlib
import inspect
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from importlib import import_module
from types import (
    FunctionType,
    ModuleType,
)
from typing import Any

from members.usercode.digests import digest_of
from members.usercode.libraries import is_library

# A package's `version` may say whether it was built for a GPU.
_VARIES = re.compile(r"^__main__$|\._?version$")


def modules_behind(module: str) -> list[str]:
    """Name a module, and the user's other modules that it has imported from, directly or not."""
    package, found = module.partition(".")[0], [module]
    for name in found:
        for value in list(vars(sys.modules[name]).values()):
            other = _home_of(value)
            is_new = other in sys.modules and other not in found and not _VARIES.search(other)
            if is_new and ((top := other.partition(".")[0]) == package or not is_library(top)):
                found.append(other)
    return found


def module_digests(names: Iterable[str]) -> dict[str, str]:
    """Hash each module's text, and its constants and bytecode, which may be older or changed."""
    return {
        name: hashlib.sha256(repr(list(_module_parts(import_module(name)))).encode()).hexdigest()
        for name in names
    }


def _home_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    return value.__module__ if isinstance(value, type | FunctionType) else ""


def _module_parts(module: ModuleType) -> Iterator[Any]:
    try:
        tree = ast.parse(inspect.getsource(module))
    except (OSError, TypeError):  # It is compiled, empty, or only a folder.
        return
    yield ast.dump(tree)
    names = (one for one in ast.walk(tree) if isinstance(one, ast.Name))
    assigned = Counter(one.id for one in names if isinstance(one.ctx, ast.Store))
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Constant()) if assigned[name] == 1:
                yield getattr(module, name, None)
            case ast.FunctionDef(name) | ast.ClassDef(name):
                value = getattr(module, name, None)
                for one in vars(value).values() if isinstance(value, type) else [value]:
                    if isinstance(one, FunctionType) and one.__globals__ is vars(module):
                        yield digest_of(one.__code__, "").rpartition("-")[2]

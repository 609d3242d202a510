"""Write a function of a notebook or a script as a file, with the definitions that it uses.

Of the variables that it uses, only short, plain values are written. Others may be the user's data.
"""

import __future__

import ast
import dis
import inspect
import linecache
import math
import sys
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from members.errors import InputError
from members.redaction import redacted_settings
from members.usercode.bytecode import with_nested
from members.usercode.libraries import is_library
from members.usercode.sources import Sources, gather

FILE = "notebook.py"
# The most characters of a variable's value.
LONGEST_VALUE = 500

Definition = ast.FunctionDef | ast.ClassDef | ast.Lambda


def as_sources(function: Any, name: str) -> Sources:
    """Return a file that defines the function as `name`, then the user's files that it imports."""
    program = _Program()
    program.bind(name, function)
    lines = ["from __future__ import annotations", *sorted(program.imports)]
    text = "\n\n\n".join(["\n".join(lines), *program.statements])
    return {FILE: f"{text}\n"} | program.files


class _Program:
    def __init__(self) -> None:
        self.imports: set[str] = set()
        self.statements: list[str] = []
        self.files: dict[str, str] = {}
        self._bound: dict[str, Any] = {}

    def bind(self, name: str, value: Any) -> None:
        """Add what gives that name its value, after all that the value needs."""
        if name in self._bound:
            if self._bound[name] is not value:
                raise InputError(f"it uses two different things that are named '{name}'")
            return
        self._bound[name] = value
        if isinstance(value, ModuleType):
            module = self._imported(value.__name__)
            self.imports.add(f"import {module}" + f" as {name}" * (name != module))
        elif not _is_importable(value) and getattr(value, "__name__", None) == name:
            self.statements.append(self._defined(value))
        else:
            self.statements.append(f"{name} = {self._expression(value, name)}")

    def _expression(self, value: Any, name: str) -> str:
        """Write a value that the code knows by that name."""

        def call(function: Any, *args: Any, **keywords: Any) -> str:
            parts = [self._expression(one, name) for one in args]
            parts += [f"{key}={self._expression(one, key)}" for key, one in keywords.items()]
            return f"{self._expression(function, name)}({', '.join(parts)})"

        value = value.item() if isinstance(value, np.number | np.bool_) else value
        kind = type(value)
        if kind in (str, int, list, tuple, dict):
            if len(repr(value)) > LONGEST_VALUE:
                raise InputError(f"it uses '{name}', which is long and may hold your data")
            if redacted_settings({name: value}) != {name: value}:
                raise InputError(f"it uses '{name}', which looks like a password, token or key")
        if kind is float and not math.isfinite(value):
            return f"float('{value}')"
        if kind in (type(None), bool, int, float, str, range):
            return repr(value)
        if kind in (list, tuple, torch.Size):
            items = "".join(f"{self._expression(one, name)}, " for one in value)
            return f"[{items[:-2]}]" if kind is list else f"({items[:-1]})"
        if kind is dict:
            pairs = (
                f"{self._expression(key, name)}: {self._expression(one, str(key))}"
                for key, one in value.items()
            )
            return "{" + ", ".join(pairs) + "}"
        if kind in (torch.dtype, torch.device):
            self.bind("torch", torch)
            # A predictor is built on the CPU, and then moved.
            return repr(value) if kind is torch.dtype else "torch.device('cpu')"
        if kind is partial:
            return call(partial, value.func, *value.args, **value.keywords)
        if kind is SimpleNamespace:
            return call(kind, **vars(value))
        if is_dataclass(kind):
            return call(kind, **{f.name: getattr(value, f.name) for f in fields(kind) if f.init})
        if _is_importable(value):
            self.imports.add(f"import {self._imported(value.__module__)}")
            return f"{value.__module__}.{value.__name__}"
        if not isinstance(inspect.unwrap(value), FunctionType | type):
            raise InputError(f"it uses '{name}', a {kind.__name__}, which may hold your data")
        if value.__name__ == "<lambda>":
            return self._defined(value)
        self.bind(value.__name__, value)
        return str(value.__name__)

    def _imported(self, module: str) -> str:
        if not is_library(module.partition(".")[0]):
            if not (file := getattr(sys.modules.get(module), "__file__", None)):
                raise InputError(f"it uses the module {module}, which has no file")
            self.files |= gather(Path(file))
        return module

    def _defined(self, value: Any) -> str:
        """Return the text that defines a function or a class, and bind the names in it."""
        node, variables = _definition(value), _variables(value)
        node = _WithSizes(node, variables).visit(node)
        text = ast.unparse(node)
        code = compile(text, FILE, "exec", __future__.annotations.compiler_flag)
        steps = (step for one in with_nested(code) for step in dis.get_instructions(one))
        for name in (step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")):
            if name in variables and not name.startswith("__"):
                self.bind(name, variables[name])
        return text


class _WithSizes(ast.NodeTransformer):
    """Replaces `X.shape` and `len(X)` by their values, so that the data `X` is not needed."""

    def __init__(self, root: Definition, variables: dict[str, Any]) -> None:
        nodes = list(ast.walk(root))
        local = {one.arg for one in nodes if isinstance(one, ast.arg)}
        local |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        self._outer = {name: one for name, one in variables.items() if name not in local}

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Attribute(ast.Name(name), "shape"):
                if isinstance(shape := getattr(self._outer.get(name), "shape", None), tuple):
                    return ast.Tuple([ast.Constant(int(size)) for size in shape])
            case ast.Call(ast.Name("len"), [ast.Name(name)]):
                if hasattr(self._outer.get(name), "__len__"):
                    return ast.Constant(len(self._outer[name]))
        return self.generic_visit(node)


def _is_importable(value: Any) -> bool:
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    if not (isinstance(module, str) and isinstance(name, str)) or module == "__main__":
        return False
    return getattr(sys.modules.get(module), name, None) is value


def _functions(value: Any) -> list[FunctionType]:
    """Return a function without its decorators, or the methods of a class."""
    parts = vars(value).values() if isinstance(value, type) else [value]
    unwrapped = (inspect.unwrap(getattr(one, "__func__", one)) for one in parts)
    return [one for one in unwrapped if isinstance(one, FunctionType)]


def _variables(value: Any) -> dict[str, Any]:
    found = dict(getattr(sys.modules.get(value.__module__), "__dict__", {}))
    for function in _functions(value):
        if function.__globals__.get("__name__") == value.__module__:
            found |= function.__globals__ | inspect.getclosurevars(function).nonlocals  # type: ignore[operator]
    return found


def _definition(value: Any) -> Definition:
    """Find a function by its line, and a class by a method's, or else by its latest definition."""
    for code in (one.__code__ for one in _functions(value)):
        nodes = _definitions(code.co_filename, value.__name__)
        if len(found := [node for node in nodes if _holds(node, code)]) == 1:
            return found[0]
    if isinstance(value, type):
        # A notebook's cells are the entries without a time of modification.
        cells = [name for name, entry in list(linecache.cache.items()) if entry[1:2] == (None,)]
        script = getattr(sys.modules.get(value.__module__), "__file__", None) or ""
        for file in (*reversed(cells), script):
            if found := list(_definitions(file, value.__name__)):
                return found[-1]
    raise InputError(f"the text of '{value.__name__}' cannot be found")


def _definitions(file: str, name: str) -> Iterator[Definition]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return
    for node in ast.walk(tree):
        if isinstance(node, Definition) and getattr(node, "name", "<lambda>") == name:
            yield node


def _holds(node: Definition, code: CodeType) -> bool:
    first = min(one.lineno for one in (node, *getattr(node, "decorator_list", ())))
    last = node.end_lineno if isinstance(node, ast.ClassDef) else first
    return first <= code.co_firstlineno <= (last or first)

"""Hash all that a function would run, since one from a notebook has no file to read."""

import argparse
import hashlib
import io
import logging
import platform
import re
import zlib
from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import date, timedelta
from enum import Enum
from functools import cached_property, partial
from importlib import import_module
from importlib.util import resolve_name
from numbers import Number
from pathlib import PurePath
from random import Random, SystemRandom
from types import (
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from members.files import checksum
from members.usercode.bytecode import (
    counters_of,
    layout_of,
    steps_of,
    with_nested,
    written_variables,
)
from members.usercode.libraries import is_library

_PLAIN = (type(None), Number, str, bytes, range, slice, Enum, torch.dtype)
_AS_TEXT = (PurePath, date, timedelta, re.Pattern, np.bool_, np.datetime64)
_CONTAINERS = (dict, list, set, deque, np.ndarray, torch.Tensor)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, Random)
_WRAPPERS = (staticmethod, classmethod, MethodType, property, cached_property, partial)
_WRAPPED = ("__func__", "fget", "func", "args", "keywords")
# A path or a device says where the code runs, and not what it computes.
_DEVICE = r"cpu|mps|cuda(:\d+)?"
_OF_THE_MACHINE = re.compile(rf"/.*|{_DEVICE}")


def digest_of(function: Any, module: str, deep: bool = False) -> str:
    """Hash the function's bytecode, with the user's functions, classes and values that it names.

    Bytecode differs between versions of Python, so the result begins with the version. With
    `deep`, paths, tables, weights and the attributes of any object count too.
    """
    described = (_DeepDescription if deep else _Description)(module.partition(".")[0]).of(function)
    return f"{platform.python_version()}-{hashlib.sha256(described.encode()).hexdigest()[:16]}"


class _Description:
    """Follows names into `package` and the user's other modules. A library's are only named."""

    IGNORED = _OF_THE_MACHINE

    def __init__(self, package: str) -> None:
        self._package = package
        # Each value is kept, so that its id is not used again.
        self._seen: dict[int, tuple[Any, str]] = {}

    def of(self, value: Any, names: tuple[str, ...] = ()) -> str:
        """Describe a value as text. Of a module, only the attributes in `names` count."""
        if isinstance(value, _PLAIN):
            return repr(value)
        key = hash((id(value), names)) if isinstance(value, ModuleType) else id(value)
        if key not in self._seen:
            self._seen[key] = value, "itself"
            parts = repr([self.of(part, names) for part in self._parts(value, names)])
            self._seen[key] = value, hashlib.sha256(parts.encode()).hexdigest()
        return self._seen[key][1]

    def _parts(self, value: Any, names: tuple[str, ...]) -> list[Any]:
        if isinstance(value, list | tuple):
            return list(value)
        if isinstance(value, set | frozenset):
            return sorted(map(self.of, value))
        if isinstance(value, dict):
            return list(value.items())
        if isinstance(value, CodeType):
            return [value.co_varnames, *steps_of(value)]
        if isinstance(value, _WRAPPERS):
            return [getattr(value, name, None) for name in _WRAPPED]
        if isinstance(value, ModuleType):
            found = vars(value) if self._is_own(value.__name__) else {}
            return [value.__name__, *(found[n] for n in names if self._is_setting(n, found))]
        if isinstance(value, FunctionType) and self._is_own(value.__globals__.get("__name__")):
            return list(self._function(value))
        if isinstance(value, type):
            found = dict(vars(value)) if self._is_own(value.__module__) else {}
            found |= dict.fromkeys(found.keys() & counters_of(value)) if found else {}
            found.pop("__annotate_func__", None)  # From Python 3.14, it holds the class's line.
            kept = [(n, one) for n, one in found.items() if n[0] != "_" or hasattr(one, "__get__")]
            return [value.__name__, *(value.__bases__ if found else ()), *kept]
        if isinstance(value, nn.Module):
            return [(type(one), one.extra_repr()) for one in value.modules()]
        if isinstance(value, torch.Tensor | np.ndarray):
            return [tuple(value.shape), _checksum(value)]
        return self._instance(value)

    def _instance(self, value: Any) -> list[Any]:
        state = getattr(value, "__dict__", {})
        if is_dataclass(value) or isinstance(value, SimpleNamespace | argparse.Namespace):
            return [type(value), state]
        if self._is_own(type(value).__module__):
            plain = {n: one for n, one in state.items() if n[0] != "_" and isinstance(one, _PLAIN)}
            return [type(value), plain]
        name = getattr(value, "__name__", None) if callable(value) else None
        return [name or type(value).__name__, state.get("__wrapped__")]

    def _function(self, function: FunctionType) -> Iterator[Any]:
        code, found = function.__code__, function.__globals__
        yield code, function.__defaults__, function.__kwdefaults__
        steps = [step for one in with_nested(code) for step in steps_of(one)]
        names = tuple(name for one in with_nested(code) for name in one.co_names)
        state = written_variables(steps)

        def described(name: str, value: Any) -> str:
            return self.of(_unwritten(value, state[name]) if name in state else value, names)

        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                yield described(name, cell.cell_contents)
        for at, (operation, name) in enumerate(steps):
            if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
                if name in state or self._is_setting(name, found):
                    yield described(name, found.get(name))
            elif operation == "IMPORT_NAME":
                with suppress(ImportError):
                    module = resolve_name("." * steps[at - 2][1] + name, found.get("__package__"))
                    if self._is_own(module):
                        yield self.of(__import__(module, fromlist=steps[at - 1][1] or ()), names)
                        yield self.of(import_module(module), names)

    def _is_own(self, module: str | None) -> bool:
        package = (module or "__main__").partition(".")[0]
        return package == self._package or not is_library(package)

    def _is_setting(self, name: str, found: dict[str, Any]) -> bool:
        if name not in found or name.startswith("__"):
            return False
        return not (isinstance(found[name], str) and self.IGNORED.fullmatch(found[name]))


class _DeepDescription(_Description):
    IGNORED = re.compile(_DEVICE)
    # Attributes are followed through this many objects. A figure's would lead on for thousands.
    MOST_NESTED = 6
    _nested = 0

    def _parts(self, value: Any, names: tuple[str, ...]) -> list[Any]:
        if isinstance(value, pd.Series):  # It may be looked up by its labels.
            return [value.to_frame(), value.index.to_flat_index()]
        if isinstance(value, pd.Index) or _holds_objects(value):
            value = pd.DataFrame(value.ravel() if _holds_objects(value) else value)
        if isinstance(value, pd.DataFrame):
            return [(str(name), _cells(cells)) for name, cells in value.items()]
        if isinstance(value, nn.Module):
            attributes = [self._attributes(one) | {"training": None} for one in value.modules()]
            weights = [one.detach() for one in value.parameters() if not is_lazy(one)]
            # Running statistics are left out, since every forward pass in training changes them.
            fixed = (one for one in value.modules() if not hasattr(one, "running_mean"))
            buffers = [b for one in fixed for b in one.buffers(recurse=False) if not is_lazy(b)]
            return [*super()._parts(value, names), attributes, weights, buffers]
        if isinstance(value, deque | bytearray | memoryview | array):
            return list(value)
        if isinstance(value, _GENERATORS):
            return [_origin(value)]
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, type) and self._is_own(value.__module__):
            stepped = counters_of(value)
            private = [
                (name, one)
                for name, one in vars(value).items()
                if re.match("_[^_]", name) and isinstance(one, Number | str) and name not in stepped
            ]
            return [*super()._parts(value, names), *private]
        return [str(value)] if isinstance(value, _AS_TEXT) else super()._parts(value, names)

    def _instance(self, value: Any) -> list[Any]:
        # These lead to the state of the whole process.
        is_opaque = isinstance(value, logging.Logger | io.IOBase | FunctionType)
        if is_opaque or self._nested == self.MOST_NESTED:
            return super()._instance(value)
        self._nested += 1
        attributes = self.of(self._attributes(value))
        self._nested -= 1
        return [*super()._instance(value), attributes]

    def _attributes(self, value: Any) -> dict[str, Any]:
        """Return the public attributes, and the private ones that are not caches or counters."""
        if (kind := type(value)) not in self._layouts:
            self._layouts[kind] = layout_of(kind)
        slots, constant, filled = self._layouts[kind]
        found = {**getattr(value, "__dict__", {}), **{n: getattr(value, n, None) for n in slots}}
        caches = {name for name in filled if isinstance(found.get(name), _CONTAINERS)}
        return {n: one for n, one in found.items() if n[:1] != "_" or n in constant - caches}

    @cached_property
    def _layouts(self) -> dict[type, tuple[list[str], set[str], set[str]]]:
        return {}


def _origin(generator: Any) -> Any:
    """Return a random generator's seed, or its state if it keeps no seed."""
    if isinstance(generator, torch.Generator):
        return generator.initial_seed()
    if isinstance(generator, np.random.Generator):
        return repr(generator.bit_generator.seed_seq)
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return None if isinstance(generator, SystemRandom) else generator.getstate()


def _holds_objects(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.hasobject


def _cells(column: pd.Series) -> int:
    hashable = column.astype(str) if column.dtype.kind == "O" else column
    return zlib.crc32(pd.util.hash_pandas_object(hashable, index=False).to_numpy().tobytes())


def _unwritten(value: Any, keys: set[str] | None) -> Any:
    """Return the part of a variable that its code leaves alone."""
    is_partial = keys and isinstance(value, dict)
    return {k: one for k, one in value.items() if k not in (keys or ())} if is_partial else None


def _checksum(values: Any) -> int | None:
    """Return None for weights, which training changes, and for what is not an array of numbers."""
    if isinstance(values, torch.Tensor):
        is_left_out = values.requires_grad or values.layout != torch.strided
        return None if is_left_out else checksum({"values": values})
    return None if values.dtype.hasobject else zlib.crc32(np.ravel(values).view(np.uint8).data)

"""Read from bytecode what a function does, and which variables and attributes it changes."""

import dis
import inspect
from collections.abc import Iterator
from itertools import takewhile
from types import (
    CodeType,
    FunctionType,
    MemberDescriptorType,
)
from typing import Any

from members.usercode.libraries import is_library

# These follow the layout of the text, and which imports were compiled with it.
_SKIPPED = ("NOP", "EXTENDED_ARG", "PUSH_NULL")
_ADDING = ("append", "extend", "add", "update", "setdefault")


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from with_nested(constant) if isinstance(constant, CodeType) else ()


def steps_of(code: CodeType) -> list[tuple[str, Any]]:
    """List the operations and their arguments. A jump's is the number of the step it leads to."""
    kept = [one for one in dis.get_instructions(code) if one.opname not in _SKIPPED]
    steps: list[tuple[str, Any]] = []
    for one in kept:
        argument = one.argval
        if one.opcode in dis.hasjrel:
            argument = sum(other.offset < one.argval for other in kept)
        elif one.opname == "KW_NAMES":
            argument = code.co_consts[one.arg or 0]
        elif (one.opname, argument) == ("STORE_NAME", "__firstlineno__"):
            steps.pop()  # From Python 3.13, a class stores the number of its line.
        steps.append((one.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument))
    return steps


def written_variables(steps: list[tuple[str, Any]]) -> dict[str, set[str] | None]:
    """Name the outer variables that the code itself changes, such as counters, logs and caches.

    Each has the keys that are changed, or None if the code does not spell them all out.
    """
    stores = ("STORE_GLOBAL", "STORE_DEREF")
    found: dict[str, set[str] | None] = {name: None for kind, name in steps if kind in stores}
    for at, (operation, name) in enumerate(steps):
        if operation not in ("LOAD_GLOBAL", "LOAD_DEREF"):
            continue
        second, third, fourth = [*steps[at + 1 : at + 4], *[("", None)] * 3][:3]
        if _adds(second):  # As in config.update(outputs=3).
            call = takewhile(lambda step: not step[0].startswith("CALL"), steps[at + 2 :])
            keywords = [one for _, one in call if isinstance(one, tuple)]
            keys = {key for one in keywords for key in one} if second[1] == "update" else set()
        elif third[0] == "STORE_SUBSCR" or (third[0].startswith("BINARY") and _adds(fourth)):
            keys = {second[1]} if second[0] == "LOAD_CONST" else set()
        else:
            continue
        earlier = found.get(name, set())
        found[name] = earlier | keys if keys and earlier is not None else None
    return found


def _adds(step: tuple[str, Any]) -> bool:
    return step[0] == "LOAD_ATTR" and step[1] in _ADDING


def counters_of(kind: type) -> set[str]:
    """Name the attributes that a class's methods step on the class, as in `Block.count += 1`."""
    methods = (getattr(one, "__func__", one) for one in vars(kind).values())
    steps = [s for one in methods if isinstance(one, FunctionType) for s in steps_of(one.__code__)]
    return {
        name
        for (_, owner), (middle, _), (last, name) in zip(steps, steps[1:], steps[2:], strict=False)
        if (middle, last) == ("COPY", "LOAD_ATTR") and owner != "self"
    }


def layout_of(kind: type) -> tuple[list[str], set[str], set[str]]:
    """Name the slots of a user's class, what only its constructor sets, and what it may add to."""
    own = [one for one in kind.__mro__ if not is_library(str(one.__module__).partition(".")[0])]
    parts = [part for one in own for part in vars(one).items()]
    first, later, filled = set[str](), set[str](), set[str]()
    for name, part in parts:
        if isinstance(method := getattr(part, "fget", part), FunctionType):
            steps = steps_of(getattr(inspect.unwrap(method), "__code__", method.__code__))
            builds = name in ("__init__", "__post_init__")
            (first if builds else later).update(n for step, n in steps if step == "STORE_ATTR")
            if not builds and any(one[0] == "STORE_SUBSCR" or _adds(one) for one in steps):
                filled.update(n for step, n in steps if step == "LOAD_ATTR")
    slots = [name for name, part in parts if isinstance(part, MemberDescriptorType)]
    return slots, first - later, filled

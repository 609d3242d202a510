"""The base class of settings sections, with validators and one-line error messages."""

import difflib
import json
import os
import re
import reprlib
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import numpy as np
import tomli_w
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from members.errors import InputError
from members.redaction import redacted, redacted_settings
from members.usercode import is_user_defined
from orchestrator.settings.limits import LONGEST_LIST, written
from orchestrator.stages import Stage


class Section(BaseModel):
    """A group of settings. Each field's docstring is its comment in `multiswag init`'s file."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    # The stage of the section's settings, unless one is annotated with its own.
    STAGE: ClassVar[Stage]

    @field_validator("*", mode="before")
    @classmethod
    def _plain_field(cls, value: Any, info: ValidationInfo) -> Any:
        """Convert a value. A nested section converts its own, so that errors name the whole key."""
        is_section = isinstance(cls.model_fields[info.field_name or ""].default, Section)
        return value if is_section else cls._plain(value)

    @classmethod
    def _plain(cls, value: Any) -> Any:
        """Convert NumPy scalars, tuples and paths from Python callers to TOML's plain values."""
        if isinstance(value, tuple | list | np.ndarray):
            if len(value) > LONGEST_LIST:
                raise ValueError(f"should give at most {LONGEST_LIST:,} items; got {len(value):,}")
            return [cls._plain(item) for item in value]
        if isinstance(value, dict):
            return {key: cls._plain(item) for key, item in value.items()}
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, str):
            _check_text(value)
        return value.item() if isinstance(value, np.generic) else value


def _check_text(text: str) -> None:
    """Refuse a NUL, which no path may hold, and text that cannot be stored as UTF-8."""
    if "\0" in text:
        raise ValueError(f"should hold no NUL character; got {shown(text)}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(
            f"{shown(text)} is not UTF-8 text: if it is a path, rename that file or folder"
        ) from None


class _Short(reprlib.Repr):
    def repr_str(self, x: str, level: int) -> str:
        """Redact first, since a URL that is cut short may no longer be recognised."""
        return super().repr_str(redacted(x), level)


def shown(value: object) -> str:
    """Format a value for a message, cut short if it is long."""
    short = _Short()
    short.maxstring = short.maxother = 200
    try:
        return short.repr(value)
    except ValueError:  # Python does not print integers of thousands of digits.
        return "a number of thousands of digits"


def one_of(choices: Collection[str]) -> AfterValidator:
    def check(value: str) -> str:
        if value not in choices:
            raise ValueError(f"{shown(value)} is not known{offer(value, choices)}")
        return value

    return AfterValidator(check)


def or_all(choices: Collection[str]) -> BeforeValidator:
    """Return a validator for a list of names, which expands "all" to every choice."""
    return BeforeValidator(lambda value: list(choices) if value in ("all", ["all"]) else value)


def storable(values: dict[str, Any]) -> dict[str, Any]:
    """Refuse values that a run's TOML and JSON files cannot both hold."""
    for key, value in values.items():
        try:
            json.dumps(value, allow_nan=False)
            tomli_w.dumps({key: value})
        except (TypeError, ValueError):
            raise ValueError(
                f"{key} should be text, a finite number, true or false, or a list or table of "
                f"those; got {shown(value)}"
            ) from None
    return values


def without_secrets(values: dict[str, Any]) -> dict[str, Any]:
    for key in (key for key, one in redacted_settings(values).items() if one != values[key]):
        raise ValueError(
            f"{key} looks like a password, token or key, and a predictor stores these values: "
            "read it from the environment in your function, or give it another name"
        )
    return values


def function_name(name: str) -> str:
    if not is_user_defined(name):
        raise ValueError(f"should be file.py:function or module:function; got {shown(name)}")
    return name


distinct = AfterValidator(lambda values: list(dict.fromkeys(values)))


def offer(wrong: str, choices: Collection[str]) -> str:
    """Return the end of a message that lists the choices and suggests the closest."""
    close = difflib.get_close_matches(wrong, choices, n=1)
    guess = f" (did you mean '{close[0]}'?)" if close else ""
    return f"{guess}; choose from {', '.join(choices)}"


def explain(error: ValidationError, root: type[Section]) -> InputError:
    """Convert pydantic's first error to the form `key: what is wrong`."""
    mistakes = error.errors()
    first = mistakes[0]
    path = _key_path(first["loc"], root)
    kind, given = first["type"], first["input"]
    if kind == "less_than_equal" and "points" not in first["loc"]:
        text = f"should be at most {written(first['ctx']['le'])}; got {shown(given)}"
    elif "range" in first["loc"][2:] and kind != "value_error":
        part, problem = first["loc"][-1], first["msg"]
        text = f"a range has min, max and perhaps points; {part}: {problem}"
    elif kind == "extra_forbidden":
        *sections, key = map(str, first["loc"])
        path = [*sections, key]
        text = f"unknown key{offer(key, _section_at(sections, root).model_fields)}"
    elif kind == "string_unicode":
        return InputError(f"{'.'.join(path) or 'a key'}: {shown(given)} is not UTF-8 text")
    elif kind == "value_error":
        text = str(first["ctx"]["error"])
    elif kind == "model_type":
        keys = ", ".join(_section_at(path, root).model_fields)
        text = f"should be a section with keys from {keys}; got {shown(given)}"
    else:
        # A value that fits no side of a union fails once for each side.
        wants = [m["msg"] for m in mistakes if _key_path(m["loc"], root) == path]
        wanted = " or ".join(dict.fromkeys(w.removeprefix("Input should be ") for w in wants))
        prefix = "should be " if wants[0].startswith("Input should be ") else ""
        text = f"{prefix}{wanted}; got {shown(given)}"
    return InputError(f"{'.'.join(path)}: {text}")


def _key_path(location: Sequence[int | str], root: type[Section]) -> list[str]:
    """Return the keys in pydantic's location, without list positions and union labels."""
    path: list[str] = []
    for part in map(str, location):
        if part in _section_at(path, root).model_fields:
            path.append(part)
    return path


def _section_at(path: Sequence[str], section: type[Section]) -> type[Section]:
    for key in path:
        inner = section.model_fields[key].annotation
        section = inner if isinstance(inner, type) and issubclass(inner, Section) else Section
    return section


def label_selector(labels: dict[str, str]) -> dict[str, str]:
    """Refuse what Ray would not take as a selector of nodes."""
    word = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
    for key, value in labels.items():
        pattern = rf"({word}/)?{word}=!?({word}|in\({word}(, ?{word})*\))"
        if not re.fullmatch(pattern, f"{key}={value}", re.ASCII):
            raise ValueError(
                f"{shown(key)} = {shown(value)} is not a label of Ray's: use up to 63 letters and "
                "digits, with - _ or . between them"
            )
    return labels

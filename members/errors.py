"""Errors whose message alone tells the user what to change."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from numbers import Integral
from typing import Any

from members.redaction import redacted


class MultiswagError(Exception):
    """A failure with a known cause. The command line prints it without a traceback."""

    def __init__(self, *parts: object) -> None:
        super().__init__(*(redacted(one) if isinstance(one, str) else one for one in parts))


class InputError(MultiswagError, ValueError):
    """A setting, argument or file cannot be used as given."""

    @classmethod
    def too_new(cls, path: object, found: int, known: int) -> "InputError":
        return cls(
            f"{path} has format version {found} and this multiswag reads up to {known}: upgrade "
            "multiswag"
        )


class DamagedError(InputError):
    """A stored file is corrupt."""


class DivergedError(MultiswagError):
    """Training or a draw gave a loss, weights or outputs that blew up."""

    # Among members that train together, the one that it came from.
    member = 0


class LostWorker(Exception):
    """A worker's process or node ended, or its GPU failed. Its task is retried."""


class StorageError(MultiswagError, OSError):
    """A file could not be written. Files stored earlier are intact."""

    @classmethod
    def writing(cls, path: object, error: Exception) -> "StorageError":
        cause = getattr(error, "strerror", None) or error
        return cls(
            f"cannot write {path}: {cause}. Once that is put right, the same command resumes"
        )


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def whole_number(value: object, name: str, least: int) -> int:
    """Return an argument, which may be one of NumPy's integers, as Python's. Refuse any other."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise InputError(f"{name} must be a whole number, {least} or more; got {value!r}")
    return int(value)


def import_extra(module: str, extra: str) -> Any:
    """Import an optional package, or name the command that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"{module} is missing from this machine: run `pip install 'multiswag[{extra}]'` "
            f"({error})"
        ) from None


@contextmanager
def error_context(where: object) -> Iterator[None]:
    """Prefix an `InputError`'s message with the setting or file that caused it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from error


def is_caused_by(error: BaseException | None, kind: type[Exception]) -> bool:
    """Whether the error is of that kind, or was before `error_context` added to its message."""
    return error is not None and (isinstance(error, kind) or is_caused_by(error.__cause__, kind))


@contextmanager
def attributed_to_member(member: int) -> Iterator[None]:
    """Record in a `DivergedError` which member of a stack it came from."""
    try:
        yield
    except DivergedError as error:
        error.member = member
        raise

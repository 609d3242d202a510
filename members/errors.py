"""Errors whose message alone tells the user what to change."""

from collections.abc import Iterator
from contextlib import contextmanager


class MultiswagError(Exception):
    """A failure with a known cause. The command line prints it without a traceback."""


class InputError(MultiswagError, ValueError):
    """A setting, argument or file cannot be used as given."""

    @classmethod
    def too_new(cls, path: object, found: int, known: int) -> "InputError":
        return cls(
            f"{path} has format version {found} and this multiswag reads up to {known}: upgrade "
            "multiswag"
        )


class DamagedError(InputError):
    """A stored file is not as it was written."""


class DivergedError(MultiswagError):
    """Training or a draw gave numbers that mean nothing."""

    # Among members that train together, the one that it came from.
    member = 0


class StorageError(MultiswagError, OSError):
    """A file could not be written. What was stored before is whole."""

    @classmethod
    def writing(cls, path: object, error: Exception) -> "StorageError":
        cause = getattr(error, "strerror", None) or error
        return cls(
            f"cannot write {path}: {cause}. Once that is put right, the same command resumes"
        )


@contextmanager
def error_context(where: object) -> Iterator[None]:
    """Name the setting or the file behind an error from code that knows neither."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from error


@contextmanager
def attributed_to_member(member: int) -> Iterator[None]:
    try:
        yield
    except DivergedError as error:
        error.member = member
        raise

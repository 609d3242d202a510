"""Errors whose message alone tells the user what to change."""


class MultiswagError(Exception):
    """A failure with a known cause. The command line prints it without a traceback."""


class InputError(MultiswagError, ValueError):
    """A setting, argument or file cannot be used as given."""


class DamagedError(InputError):
    """A stored file is not as it was written."""


class DivergedError(MultiswagError):
    """Training or a draw gave numbers that mean nothing."""


class StorageError(MultiswagError, OSError):
    """A file could not be written. What was stored before is whole."""

    @classmethod
    def writing(cls, path: object, error: Exception) -> "StorageError":
        cause = getattr(error, "strerror", None) or error
        return cls(
            f"cannot write {path}: {cause}. Once that is put right, the same command resumes"
        )

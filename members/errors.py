"""Errors whose message alone tells the user what to change."""


class MultiswagError(Exception):
    """A failure with a known cause. The command line prints it without a traceback."""


class InputError(MultiswagError, ValueError):
    """A setting, argument or file cannot be used as given."""


class DivergedError(MultiswagError):
    """Training or a draw gave numbers that mean nothing."""

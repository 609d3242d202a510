"""Not read from the installed metadata: a job runs a copy that is not installed."""

__version__ = "0.9.0"

"""What a health check reports."""

from collections.abc import Sequence
from typing import NamedTuple

MOST_LISTED = 8


class Finding(NamedTuple):
    check: str
    finding: str
    remedy: str


def listed(names: Sequence[object], conjunction: str = "and") -> str:
    """Join names as "a, b and c". A long list ends with the number of those left out."""
    texts = [str(name) for name in names]
    if len(texts) > MOST_LISTED + 1:
        texts = [*texts[:MOST_LISTED], f"{len(texts) - MOST_LISTED} more"]
    *first, last = texts
    return f"{', '.join(first)} {conjunction} {last}" if first else last

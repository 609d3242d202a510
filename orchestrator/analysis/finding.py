"""What a health check reports, and the thresholds that the checks and the verdict share."""

from collections.abc import Sequence
from typing import NamedTuple

MOST_LISTED = 8
# A gap in NLL up to this is too small to matter: it is 2% of the probability given to the truth.
NEGLIGIBLE = 0.02
# An answer with at least this probability counts as confident.
CONFIDENT = 0.9


class Finding(NamedTuple):
    """A problem and its remedy. `spoils` names the methods that it keeps from being recommended."""

    check: str
    finding: str
    remedy: str
    spoils: tuple[str, ...] = ()


def listed(names: Sequence[object], conjunction: str = "and") -> str:
    """Join names as "a, b and c". A long list ends with the number of those left out."""
    texts = [str(name) for name in names]
    if len(texts) > MOST_LISTED + 1:
        texts = [*texts[:MOST_LISTED], f"{len(texts) - MOST_LISTED} more"]
    *first, last = texts
    return f"{', '.join(first)} {conjunction} {last}" if first else last

"""The limits that several settings share, and those on totals that several decide together."""

from members.errors import InputError

MOST_MEMBERS = 100_000
# Optimisers can multiply this learning rate and stay below float32's largest number.
LARGEST_RATE = 1e30
# For sizes that the data or the work bounds anyway. A huge value is then a way to say "all".
LARGEST_INTEGER = 2**63 - 1
LONGEST_LIST = 1_000_000
MOST_RUNS = 100_000
LARGEST_FILE_BYTES = 100_000_000
MOST_CHAIN_SAMPLES = 1_000_000
MOST_SETTINGS_PER_RATE = 100_000
MOST_SEARCH_ROWS = 10_000_000


def check_at_most(keys: str, count: int, limit: int, things: str) -> None:
    """Refuse settings that come to more `things` than the limit."""
    if count > limit:
        raise InputError(f"{keys}: should give at most {limit:,} {things}; got {count:,}")


def written(limit: float) -> str:
    """Format a limit as messages and the manual show it."""
    if limit < LARGEST_INTEGER:
        return f"{limit:,.0f}"
    return f"2^{limit.bit_length()} - 1" if isinstance(limit, int) else f"{limit:.2g}"

"""Name a table's columns, from a file's header or a DataFrame's."""

from collections import Counter
from collections.abc import Sequence

from members.data.preprocessing.cells import column_name
from members.errors import InputError

UNNAMED = "Unnamed: "
MOST_COLUMNS = 1_000_000


def column_names(header: Sequence[str]) -> list[str]:
    if len(header) > MOST_COLUMNS:
        raise InputError(f"it has {len(header):,} columns, and the limit is {MOST_COLUMNS:,}")
    names = [column_name(cell) or f"{UNNAMED}{at}" for at, cell in enumerate(header)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"two columns are named '{repeated[0]}'")
    return names

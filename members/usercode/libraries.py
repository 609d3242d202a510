"""Tell the user's own modules from installed ones."""

import re
import sysconfig
from importlib.util import find_spec

from members.usercode.sources import OURS

_LIBRARY_FOLDERS = re.compile(
    rf"[/\\](site|dist)-packages[/\\]|^{re.escape(sysconfig.get_path('stdlib'))}"
)


def is_library(package: str) -> bool:
    """Whether a top-level name is Python's, multiswag's, or that of an installed distribution."""
    if package == "__main__":
        return False
    try:
        spec = find_spec(package)
    except (ImportError, ValueError):  # It was made in memory.
        return False
    if spec is None:
        return True
    place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    return (
        package in OURS or place in ("built-in", "frozen") or bool(_LIBRARY_FOLDERS.search(place))
    )

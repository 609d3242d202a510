"""Find the files that came with a job, by the paths that they have on the sender's machine.

Settings keep the sender's paths, so a run's folder is the same wherever the run was made.
"""

import fnmatch
import glob
import json
import os
import sys
from functools import cache
from pathlib import Path

# Every process of a submitted job has this variable: JSON that gives each sent path's place.
SENT = "MULTISWAG_SENT"
# A place that starts like this is in a package that every node has on `sys.path`.
PACKAGE = "multiswag-sent-"


def in_submitted_job() -> bool:
    return SENT in os.environ


def here(path: str) -> str:
    """Return where this machine has the sender's file or folder. Any other path stays as it is."""
    for given, place in places().items():
        if f"{path}/".startswith(f"{given}/"):
            return place + path.removeprefix(given)
    return path


def matches(pattern: str) -> list[str]:
    """List the sent paths that match a pattern, or else this machine's."""
    alike = (path for path in places() if path.count("/") == pattern.count("/"))
    return fnmatch.filter(alike, pattern) or glob.glob(pattern)  # noqa: PTH207


def places() -> dict[str, str]:
    return _places(os.environ.get(SENT, "{}"))


@cache
def _places(listed: str) -> dict[str, str]:
    found = {}
    for given, place in json.loads(listed).items():
        if "://" not in place:
            paths = (Path(entry, place) for entry in sys.path if place.startswith(PACKAGE))
            place = str(next(filter(Path.exists, paths), under_home(place)))
        found[str(under_home(given).resolve())] = place  # As the job resolves its settings.
    return dict(sorted(found.items(), reverse=True))  # The innermost is first.


def under_home(path: str) -> Path:
    return Path.home() / os.path.expanduser(path)  # noqa: PTH111

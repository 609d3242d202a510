"""A temporary folder that suits Ray's sockets."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from members.errors import MultiswagError

# A socket's path has room for 103 bytes on macOS, and Ray adds up to 68 to its folder's. It also
# passes the folder through command lines, so only plain characters are safe.
_FIT_FOR_SOCKETS = re.compile(r"[\w/.-]{1,35}", re.ASCII)
SHORT_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")


def temporary_root() -> Path:
    """Return the first usable folder of RAY_TMPDIR, TMPDIR and /tmp, for Ray's own files."""
    for name in filter(None, (os.environ.get("RAY_TMPDIR"), os.environ.get("TMPDIR"), "/tmp")):
        with suppress(OSError, UnicodeEncodeError):
            folder = Path(name).absolute()
            str(folder).encode()  # Ray sends its paths as UTF-8.
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK | os.X_OK):
                return folder
    return Path(tempfile.gettempdir())


@contextmanager
def short_name(folder: Path) -> Iterator[Path]:
    """Yield a path to `folder` that is short enough for Ray's sockets, through a link if needed.

    Logs and spilled objects thus stay on the disk that the user chose.
    """
    if _FIT_FOR_SOCKETS.fullmatch(str(folder)):
        yield folder
        return
    for parent in SHORT_FOLDERS:
        try:
            private = tempfile.TemporaryDirectory(prefix="multiswag-", dir=parent)
        except OSError:
            continue
        with private:
            link = Path(private.name, "tmp")
            link.symlink_to(folder)
            yield link
        return
    raise MultiswagError(
        f"Ray cannot keep its sockets in {folder}: set RAY_TMPDIR or TMPDIR to a folder whose path "
        "has at most 35 characters, and no spaces or accents"
    )

"""A hidden folder in which a command prepares its output, and clears what a killed one left."""

import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from members.errors import InputError

_MOVING = "moving.txt"


@contextmanager
def scratch_for(out: Path) -> Iterator[Path]:
    """Yield an unused path beside `out`. First undo what a killed command did toward `out`."""
    folder = _folder_for(out)
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / "lock", timeout=0))
        except Timeout:
            raise InputError(f"another command is writing {out}: give another --out") from None
        except (OSError, NotImplementedError):  # The disk has no locks.
            pass
        try:
            _undo(folder / "work", out)
            (folder / "work").mkdir()
            yield folder / "work" / "out"
        finally:
            _undo(folder / "work", out)
            shutil.rmtree(folder, ignore_errors=True)


def clean_up_after_kill(out: Path) -> None:
    if _folder_for(out).exists():
        with scratch_for(out):
            pass


def move_files(scratch: Path, out: Path, last: str) -> None:
    """Move a folder's files into `out`, which may exist. The move is done once `last` arrives."""
    names = sorted((path.name for path in scratch.iterdir()), key=last.__eq__)
    scratch.with_name(_MOVING).write_text("\n".join(names), encoding="utf-8")
    out.mkdir(exist_ok=True)
    for name in names:
        (scratch / name).rename(out / name)


def _undo(work: Path, out: Path) -> None:
    """Take back the files of a move that did not finish, and delete the work."""
    scratch, listing = work / "out", work / _MOVING
    if listing.exists() and scratch.exists() and any(scratch.iterdir()):
        for name in listing.read_text(encoding="utf-8").splitlines():
            if (out / name).exists() and not (scratch / name).exists():
                (out / name).rename(scratch / name)
    listing.unlink(missing_ok=True)
    shutil.rmtree(work, ignore_errors=True)


def _folder_for(out: Path) -> Path:
    return out.parent / f".multiswag-{zlib.crc32(os.fsencode(out.name)):08x}"

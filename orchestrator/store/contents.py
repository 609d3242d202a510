"""Identify a file or a folder by its content, and keep one copy of each content that is sent."""

import hashlib
import os
import re
import shutil
import tarfile
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from members.errors import InputError, MultiswagError

# Content that no job has named for this long is deleted.
KEPT_DAYS = 30
# What an entry takes in an archive, beside its bytes.
ENTRY_BYTES = 1024
# A project's history and its credentials often lie beside its data.
_LEFT_OUT = re.compile(r"\.(git|env|env\..*|envrc|netrc|aws|ray|ssh)")


def entries(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield a file, or a folder and all that it holds but `_LEFT_OUT`. Links are followed."""
    if path.is_file():
        yield path
    elif path.is_dir():
        if path.resolve() in above:
            raise InputError(f"{path} is a link to a folder that holds it, so it cannot be sent")
        yield path
        for inner in sorted(path.iterdir(), key=lambda one: one.name):
            if not _LEFT_OUT.fullmatch(inner.name):
                yield from entries(inner, (*above, path.resolve()))


def size_of(path: Path, most: int) -> int:
    """Count the bytes to send. Counting stops once they are above `most`."""
    size = 0
    for entry in entries(path):
        if (size := size + ENTRY_BYTES + entry.is_file() * entry.stat().st_size) > most:
            break
    return size


def digest_of(path: Path) -> str:
    """Hash the bytes, and a folder's names. Neither the path nor any time of change counts."""
    digest = hashlib.sha256()
    for entry in entries(path):
        digest.update(os.fsencode(entry.relative_to(path).as_posix()) + b"\0")
        if entry.is_file():
            with entry.open("rb") as file:
                digest.update(b"\1" + hashlib.file_digest(file, "sha256").digest())
        digest.update(b"\2")
    return digest.hexdigest()[:32]


def pack(path: Path, archive: IO[bytes]) -> None:
    with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=1) as packed:
        for entry in entries(path):
            about = tarfile.TarInfo((path.name / entry.relative_to(path)).as_posix())
            if entry.is_dir():
                about.type = tarfile.DIRTYPE
                packed.addfile(about)
            else:
                about.size, about.mode = entry.stat().st_size, entry.stat().st_mode
                with entry.open("rb") as file:
                    packed.addfile(about, file)


class Contents:
    """A folder with a subfolder for each digest, which holds that content under its names."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def has(self, digest: str) -> bool:
        """Whether it holds that content, and nothing has changed it."""
        original = self._original(digest)
        if original is None or digest_of(original) != digest:
            return False
        os.utime(original.parent)
        return True

    def place(self, digest: str, name: str) -> Path:
        """Return the content under that name, since a file's name tells its kind."""
        original = self._original(digest)
        assert original
        with suppress(FileExistsError):
            original.with_name(name).symlink_to(original.name)
        return original.with_name(name)

    def add(self, digest: str, name: str, parts: Iterable[bytes]) -> None:
        """Keep what `pack` wrote, once all of it has arrived and has that digest."""
        self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            with tempfile.TemporaryFile(dir=scratch) as archive:
                archive.writelines(parts)
                archive.seek(0)
                with tarfile.open(fileobj=archive) as packed:
                    packed.extractall(new := Path(scratch, "new"), filter="data")
            if digest_of(new / name) != digest:
                raise MultiswagError(f"{name} changed while it was being sent: send the job again")
            if not self.has(digest):  # Another job may have brought it, and be reading it.
                self.remove([digest])
                new.rename(self._folder / digest)

    def remove(self, digests: Iterable[str]) -> None:
        for folder in set(self._folder.glob("*")) & {self._folder / one for one in digests}:
            shutil.rmtree(folder, ignore_errors=True)

    def unused(self) -> list[str]:
        oldest = time.time() - KEPT_DAYS * 86400
        with suppress(FileNotFoundError):
            return [one.name for one in self._folder.iterdir() if one.stat().st_mtime < oldest]
        return []

    def _original(self, digest: str) -> Path | None:
        names = (self._folder / digest).glob("*")
        return next((one for one in names if not one.is_symlink()), None)

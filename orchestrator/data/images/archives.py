"""Unpack zip and tar archives of image folders, within limits on size."""

import io
import shutil
import tarfile
import zlib
from gzip import BadGzipFile
from lzma import LZMAError
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from members.errors import InputError
from orchestrator.data.file_kinds import is_image
from orchestrator.data.images.listing import listing, subfolders

MOST_FILES = 5_000_000
# An archive may unpack to this many times its size, and to this many bytes however small it is.
MOST_GROWTH, ALWAYS_ALLOWED_BYTES = 200, 2 * 10**9
# A zip with a password, or with a compression that Python lacks, raises RuntimeError.
_NOT_UNPACKED = (
    *(tarfile.TarError, BadZipFile, RuntimeError, KeyError, ValueError),
    *(EOFError, OSError, LZMAError, zlib.error),
)


def unpacked(archive: Path, scratch: Path, encoding: str | None) -> Path:
    """Unpack an archive and return its folder of splits or classes. Return a folder as it is.

    `encoding` is for the names that a zip does not mark as UTF-8.
    """
    if archive.is_dir():
        return archive
    scratch.mkdir(exist_ok=True)
    try:
        if archive.suffix.lower() == ".zip":
            _unzip(archive, scratch, encoding or "UTF-8")
        else:
            _untar(archive, scratch)
    except InputError:
        raise
    except _NOT_UNPACKED as error:
        if isinstance(error, OSError) and error.errno:
            raise InputError(f"{archive} cannot be unpacked ({error})") from error
        cause = str(error).partition(":\n")[0]
        raise InputError(
            f"{archive} is not a table, a folder of images, or a whole zip or tar "
            f"archive of one ({cause})"
        ) from error
    return innermost(scratch)


def innermost(folder: Path) -> Path:
    """Return the one folder that wraps all that an archive held, or else `folder`."""
    top = listing(folder)
    only_wraps = len(top.folders) == 1 and (not top.images or subfolders(top.folders[0]))
    return top.folders[0] if only_wraps else folder


def _unzip(archive: Path, scratch: Path, encoding: str) -> None:
    try:
        packed = ZipFile(archive, metadata_encoding=encoding)
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"the names in {archive} cannot be read as {encoding} ({error}); give their encoding "
            "as data.encoding, such as cp437 or shift_jis"
        ) from None
    with packed:
        entries = packed.infolist()
        size = sum(entry.file_size for entry in entries)
        _check_size(archive, len(entries), size, shutil.disk_usage(scratch).free)
        checksums: dict[str, int] = {}
        for entry in entries:
            # Some Windows tools write backslashes.
            name = entry.filename = entry.filename.replace("\\", "/")
            if is_image(name) and checksums.setdefault(name, entry.CRC) != entry.CRC:
                raise InputError(f"{archive} holds two different images named {name}; rename one")
        packed.extractall(scratch, entries)


def _untar(archive: Path, scratch: Path) -> None:
    free, files, size = shutil.disk_usage(scratch).free, 0, 0

    def checked(entry: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
        nonlocal files, size
        files, size = files + 1, size + entry.size
        _check_size(archive, files, size, free)
        return tarfile.data_filter(entry, folder)

    with tarfile.open(archive) as tar:
        tar.extractall(scratch, filter=checked)
        if isinstance(tar.fileobj, io.BufferedReader):
            # Without compression there is no checksum, and a damaged header passes for the end.
            tar.fileobj.seek(tar.offset)
            if any(tar.fileobj.read(tarfile.BLOCKSIZE)):
                raise tarfile.ReadError(f"the header at byte {tar.offset:,} is damaged")
        else:
            _read_to_checksum(tar)


def _check_size(archive: Path, files: int, size: int, free: int) -> None:
    remedy = "unpack it yourself, and give the folder"
    if files > MOST_FILES:
        raise InputError(f"{archive} holds more than the limit of {MOST_FILES:,} files; {remedy}")
    if size > ALWAYS_ALLOWED_BYTES and size > MOST_GROWTH * archive.stat().st_size:
        raise InputError(
            f"{archive} unpacks to {size / 1e9:,.1f} GB or more, and the limit is {MOST_GROWTH} "
            f"times its own size; {remedy}"
        )
    if size > free:
        raise InputError(
            f"{archive} unpacks to more than the {free / 1e9:,.1f} GB that are free for temporary "
            f"files; set TMPDIR to a larger disk, or {remedy}"
        )


def _read_to_checksum(tar: tarfile.TarFile) -> None:
    """Read to the end, so that gzip verifies its checksum. Ignore stray bytes after that."""
    try:
        while tar.fileobj.read(2**20):
            pass
    except BadGzipFile as error:
        if not str(error).startswith("Not a gzipped file"):
            raise

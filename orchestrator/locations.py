"""Check, read and write locations: local paths, or URIs in an object store."""

import errno
import fnmatch
import glob
import os
import string
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path, PurePath
from typing import IO, Any, Self
from urllib.parse import quote

from upath import UPath
from upath.implementations.cloud import S3Path

from members import files
from members.errors import InputError, MultiswagError, StorageError
from members.redaction import redacted_settings, was_redacted
from members.sent import here, matches, under_home

Location = Path | UPath
Address = str | os.PathLike[str] | UPath
S3 = ("s3://", "s3a://")
WEB = ("http://", "https://")
# An upload holds a few parts in memory. S3 takes 10,000 parts, so a file may have 167 GB.
UPLOAD_PART_BYTES = 2**24


class _WaitingS3Path(S3Path):
    """A path whose client waits out an outage, in any process that it is sent to."""

    __slots__ = ()

    def __new__(cls, *_: Any, **__: Any) -> Self:
        # UPath makes only registered classes, and registering would change the user's own paths.
        return object.__new__(cls)

    @classmethod
    def _fs_factory(cls, urlpath: str, protocol: str, storage_options: Mapping[str, Any]) -> Any:
        from orchestrator.s3 import WaitingS3  # s3fs is optional.

        return WaitingS3(**storage_options)


def remote_path(uri: str, **options: Any) -> UPath:
    """Make a path object without asking its store anything."""
    return (_WaitingS3Path if uri.startswith(S3) else UPath)(uri, **options)


def is_uri(address: Address) -> bool:
    return "://" in str(address)


def file_name(address: Address) -> str:
    """Return the last part of an address, without the login or the query of a URL."""
    text = redacted_settings(str(address))
    return PurePath(text.partition("?")[0] if is_uri(text) else text).name


def check_whole(key: str, value: object) -> None:
    """Refuse a setting that was read from a run's folder, which keeps no secret."""
    if was_redacted(value):
        raise InputError(
            f"{key}: {value} was stored without its password, token or signature. Give it again "
            f"with --set {key}=..."
        )


def is_file(address: str) -> bool:
    """Whether a file can be read at that address. A URL without its secret cannot be read."""
    return not was_redacted(address) and locate(address).is_file()


def check_installed(address: Address) -> None:
    """Raise for an S3 URI if the optional S3 client is missing."""
    if str(address).startswith(S3) and not find_spec("s3fs"):
        raise InputError(f"{address}: s3fs is not installed; run `pip install s3fs`")


def locate(address: Address) -> Location:
    """Convert an address to a path object. Raise if its store is unreachable or refuses access."""
    if type(address) is S3Path:
        return remote_path(str(address), **address.storage_options)
    if isinstance(address, UPath):
        return address
    if not isinstance(address, str | os.PathLike):
        raise InputError(f"expected a path or a URI; got {type(address).__name__}")
    if not is_uri(address := here(os.fspath(address))):
        return _checked(Path(address))
    if was_redacted(address):
        raise InputError(f"{address} lacks its password, token or signature: give the whole URL")
    check_installed(address)
    try:
        # Another machine may be writing, so nothing is cached. Nor is anything read ahead.
        options: dict[str, Any] = {}
        if address.startswith(S3):
            # Cloudflare R2 refuses an upload whose parts differ in size.
            options |= {"default_cache_type": "none", "fixed_upload_size": True}
        elif address.startswith(WEB) and "?" in address:
            # A signature covers the URL as it is spelt, so the client must not quote it anew.
            address, options["encoded"] = quote(address, safe=string.punctuation), True
        location = remote_path(address, use_listings_cache=False, **options)
        if location.protocol == "file":
            return _checked(Path(location.path))
        location.fs.info(location.path)
    except FileNotFoundError:
        pass
    except MultiswagError:
        raise
    except ImportError as error:
        raise InputError(f"{address} needs a package that is missing: {error}") from error
    except Exception as error:  # Each store's client has errors of its own.
        raise InputError(f"{address} cannot be opened: {error}") from None
    return location


def absolute(path: str, folder: Location) -> Location:
    """Resolve `path` relative to `folder`, following links. An unknown `~name` stays as it is."""
    local = Path(os.path.expanduser(path))  # noqa: PTH111
    location = local if local.is_absolute() else folder / str(local)
    return (_checked(location) if isinstance(location, Path) else location).resolve()


def _checked(path: Path) -> Path:
    """Refuse a path that no file can have, such as one that is too long. It need not exist."""
    try:
        path.stat()
    except ValueError as error:
        raise InputError(f"{str(path)!r:.200} is not a usable path: {error}") from None
    except OSError as error:
        if error.errno in (errno.ENAMETOOLONG, errno.ELOOP):
            raise InputError(f"{str(path)!r:.200} is not a usable path: {error.strerror}") from None
    return path


def check_folder(folder: Location) -> None:
    """Refuse a folder that cannot be made, because a file stands in its place or above it."""
    if isinstance(folder, Path):
        for location in (folder, *folder.parents):
            if os.path.lexists(location) and not location.is_dir():
                raise InputError(f"{location} is in use and is not a folder: give another --out")


def check_run_folder(folder: Location) -> None:
    """Refuse a path at which a run or a search could not be kept."""
    if isinstance(folder, Path) and not folder.is_file():  # Claiming a file is refused anyway.
        check_folder(folder)
    try:
        str(folder).encode()
    except UnicodeEncodeError:
        raise InputError(
            f"{str(folder)!r} is not a UTF-8 path, so its tensor files could not be read: "
            "rename it, or give another --out"
        ) from None


def from_home(address: str) -> Location:
    """Locate a path relative to the home folder, since a job's working directory is temporary."""
    return locate(address) if is_uri(address) else under_home(address)


def is_in_use(folder: Location) -> bool:
    """Whether it is a file, or holds anything that is not hidden."""
    if folder.is_file():
        return True
    inside = folder.iterdir() if folder.exists() else ()
    visible = (one for one in inside if not one.name.startswith("."))
    # SeaweedFS still lists a folder for some minutes after its last file has gone.
    return any(isinstance(one, Path) or is_in_use(one) for one in visible)


def files_in(folder: Location) -> list[str]:
    """List visible files at any depth, without `glob`, which would misread [ ] in a URI."""
    if isinstance(folder, Path):
        found = [one.relative_to(folder).as_posix() for one in folder.rglob("*") if one.is_file()]
    else:
        start, found = folder.path.rstrip("/") + "/", []
        with suppress(FileNotFoundError):
            found = [one.removeprefix(start) for one in folder.fs.find(start) if one[-1] != "/"]
    return sorted(name for name in found if "/." not in f"/{name}")


def files_matching(key: str, pattern: str, used: Iterable[str] = ()) -> list[str]:
    """List the files that match. Those `used` before are included, even if now deleted."""
    if is_uri(pattern) or "*" not in pattern or Path(pattern).exists():
        return [pattern]
    # Only * is special: a folder's name may hold brackets.
    stars = glob.escape(pattern).replace("[*]", "*")
    if not (found := {*matches(stars), *fnmatch.filter(used, stars)}):
        raise InputError(f"{key}: no file matches {pattern}")
    return sorted(found)


def is_store_error(error: BaseException) -> bool:
    """Whether an error comes from the S3 or HTTP client, whose errors are not all `OSError`."""
    return type(error).__module__.startswith(("botocore", "aiobotocore", "aiohttp"))


def read(location: Location) -> bytes:
    """Read in one request. `read_bytes` makes two, and fails if the object changes in between."""
    if isinstance(location, UPath):
        return location.fs.cat_file(location.path)
    return location.read_bytes()


def read_part(location: Location, start: int, count: int) -> bytes:
    if isinstance(location, UPath):
        return location.fs.cat_file(location.path, start=start, end=start + count)
    with location.open("rb") as file:
        file.seek(start)
        return file.read(count)


def download(source: UPath, copy: Path) -> None:
    """Copy a file or a folder to this machine."""
    try:
        # `get` would take ? or [ ] for a pattern.
        is_web = source.protocol.startswith("http")
        if ("?" in source.path) if is_web else (glob.has_magic(source.path) and source.is_file()):
            source.fs.get_file(source.path, str(copy))
        else:
            source.fs.get(source.path, str(copy), recursive=True)
    except Exception as error:  # Each store's client has errors of its own, which quote the URL.
        raise MultiswagError(f"{source} could not be downloaded: {error}") from None


def write(location: Location, content: bytes) -> None:
    """Replace the file with `content`, or leave it as it was."""
    with _as_storage_error(location):
        if isinstance(location, Path):
            files.write_whole(location, content)
        else:
            location.fs.pipe_file(location.path, content)


@contextmanager
def creating(location: Location) -> Iterator[IO[bytes]]:
    """Yield a new file to write in pieces. It is absent if the block raises."""
    with _as_storage_error(location):
        if isinstance(location, Path):
            with files.writing(location) as file:
                yield file
            return
        file = location.fs.open(location.path, "wb", block_size=UPLOAD_PART_BYTES)
        try:
            yield file
            file.close()
        except BaseException:
            with suppress(Exception):  # Closing would publish it, so it must count as closed.
                file.closed = True
                file.discard()
            with suppress(Exception):  # Some stores show a file from the moment that it is opened.
                location.fs.rm_file(location.path)
            raise


def move(source: Location, target: Location) -> None:
    """Replace `target` atomically. An object store copies the bytes itself."""
    with _as_storage_error(target):
        if isinstance(source, Path):
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(str(target))
        else:  # `mv` would take [ ] in a name for a pattern.
            source.fs.cp_file(source.path, UPath(target).path)
            source.fs.rm_file(source.path)


def remove(location: Location) -> None:
    """Delete a file, if it is there."""
    with _as_storage_error(location), suppress(FileNotFoundError):
        if isinstance(location, Path):
            location.unlink()
        else:
            location.fs.rm_file(location.path)


def remove_folder(folder: Location) -> None:
    for name in files_in(folder):
        remove(folder / name)
    remove_if_empty(folder)


def remove_if_empty(folder: Location) -> None:
    if isinstance(folder, Path):  # An object store has no empty folders.
        with suppress(OSError):
            folder.rmdir()


def partial_files(folder: Location, subfolders: Iterable[str]) -> Iterator[Location]:
    """Yield what killed writers left on a disk. An object store shows no unfinished upload."""
    if isinstance(folder, Path):
        for within in ("", *(f"{name}/**/" for name in subfolders)):
            yield from folder.glob(f"{within}.*.partial")


@contextmanager
def _as_storage_error(location: Location) -> Iterator[None]:
    try:
        yield
    except (MultiswagError, MemoryError, RuntimeError):  # From making the content.
        raise
    except Exception as error:  # Each store's client has errors of its own.
        raise StorageError.writing(location, error) from error

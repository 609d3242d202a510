"""Where files lie: a local path, or a URI in an object store."""

import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from upath import UPath

from members.errors import InputError, StorageError
from members.files import write_whole

Place = Path | UPath
Address = str | os.PathLike[str] | UPath


def is_uri(address: Address) -> bool:
    return "://" in str(address)


def check_installed(address: Address) -> None:
    """S3's client is an optional extra."""
    if str(address).startswith(("s3://", "s3a://")) and not find_spec("s3fs"):
        raise InputError(f"{address}: s3fs is not installed; run `pip install s3fs`")


def locate(address: Address) -> Place:
    """A store that cannot be reached, or that refuses the credentials, is an error here."""
    if isinstance(address, UPath):
        return address
    if not is_uri(address):
        return Path(address)
    check_installed(address)
    try:
        # Another machine may be writing, so nothing is cached. Nor is anything read ahead.
        place = UPath(address, use_listings_cache=False, default_cache_type="none")
        if place.protocol == "file":
            return Path(place.path)
        place.fs.info(place.path)
    except FileNotFoundError:
        pass
    except ImportError as error:
        raise InputError(f"{address} needs a package that is missing: {error}") from error
    except Exception as error:  # Each store's client has errors of its own.
        raise InputError(f"{address} cannot be opened: {error}") from error
    return place


def from_home(address: str) -> Place:
    """A job's working directory does not last, so its relative paths start at home."""
    return locate(address) if is_uri(address) else Path.home() / Path(address).expanduser()


def is_in_use(folder: Place) -> bool:
    """Whether it is a file, or holds anything that is not hidden."""
    if folder.is_file():
        return True
    return folder.exists() and any(not one.name.startswith(".") for one in folder.iterdir())


def files_in(folder: Place) -> list[str]:
    """The files at any depth that are not hidden. `glob` would take a URI's [ ] for a pattern."""
    if isinstance(folder, Path):
        found = [one.relative_to(folder).as_posix() for one in folder.rglob("*") if one.is_file()]
    else:
        start, found = folder.path.rstrip("/") + "/", []
        with suppress(FileNotFoundError):
            found = [one.removeprefix(start) for one in folder.fs.find(start) if one[-1] != "/"]
    return sorted(name for name in found if "/." not in f"/{name}")


def is_store_error(error: BaseException) -> bool:
    """S3's client raises errors of its own, beside `OSError`."""
    return type(error).__module__.startswith(("botocore", "aiobotocore"))


def read(place: Place) -> bytes:
    """In one request: `read_bytes` makes two, and fails if the object is replaced in between."""
    return place.read_bytes() if isinstance(place, Path) else place.fs.cat_file(place.path)


def write(place: Place, content: bytes) -> None:
    """Replace the file with `content`, or leave it as it was."""
    try:
        if isinstance(place, Path):
            write_whole(place, content)
        else:
            place.fs.pipe_file(place.path, content)
    except Exception as error:
        raise StorageError.writing(place, error) from error

"""Find the classes and splits of images in a folder, a bucket or archives, and read them anywhere.

The rules for folders decide. Where the images are in no folder on this machine, they are given a
temporary one, with a small file of each image's name.
"""

import io
import re
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self

from members.data.preprocessing.decoding import as_shown
from members.data.shards import READING_THREADS
from members.errors import MultiswagError, error_context
from orchestrator import locations
from orchestrator.data.file_kinds import ARCHIVES, is_image
from orchestrator.data.images import archives
from orchestrator.data.images.folders import image_folder
from orchestrator.data.images.loading import SIZED_IMAGES
from orchestrator.data.images.source import Source
from orchestrator.data.splits import SPLIT_OF_WORD
from orchestrator.locations import Location
from orchestrator.store.storage import Storage
from orchestrator.streaming.files import Files, listed
from orchestrator.streaming.preparation import Preparation

# Images are streamed from this many on, or if their files take more bytes than this.
LARGE_IMAGES, LARGE_BYTES = 100_000, 2**30

Sizes = list[tuple[int, int]]
# Takes the names of some images, and returns them as files in memory.
ReadImages = Callable[[Sequence[str]], list[Any]]


class Origin(NamedTuple):
    """An image's name in its folder, or in its `archive` if that is not ""."""

    archive: str
    name: str


class Layout(NamedTuple):
    """`origin` finds each path of the source. `sizes` has some images', if they are in archives."""

    source: Source
    origin: Callable[[str], Origin]
    sizes: Sizes
    shown: Callable[[str], str]


@dataclass(frozen=True)
class ImageFiles:
    """The images at `address`, or else its archives. `others` names its remaining files."""

    address: Location
    files: Files
    others: list[str]
    are_packed: bool

    @classmethod
    def at(cls, source: Location) -> Self:
        with error_context("data.source"):
            every = listed(source, of_images=True)
            images = list(filter(is_image, every.stamps)) if source.is_dir() else []
            names = images or [one for one in every.stamps if one.lower().endswith(ARCHIVES)]
            others = sorted(every.stamps.keys() - set(names))
            return cls(source, every.only(names), others, not images)

    @property
    def is_large(self) -> bool:
        """A folder of archives counts as large, since it cannot be loaded in another way."""
        is_many = len(self.files.stamps) >= LARGE_IMAGES or self.files.size > LARGE_BYTES
        return is_many or (self.are_packed and self.address.is_dir())

    @contextmanager
    def layout(self, job: Preparation, relay: Storage) -> Iterator[Layout]:
        """In an error of the block, the temporary folder is named as the user's own."""
        with tempfile.TemporaryDirectory(prefix="multiswag-") as scratch:
            root, origins, sizes = Path(scratch), dict[str, Origin](), Sizes()
            with _naming(scratch, self.address):
                if self.are_packed:
                    origins, sizes = self._outline_archives(job, relay, root)
                elif isinstance(self.files.root, Path):
                    root = self.files.root
                else:
                    for name in [*self.files.stamps, *self.others]:
                        _outline(root, name, self.files.stamps.get(name, ""))
                start = len(str(root / "x")) - 1
                with error_context("data.source"):
                    source = image_folder(archives.innermost(root) if self.are_packed else root)
                find = origins.__getitem__ if origins else lambda path: Origin("", path[start:])
                meant = str(self.address)
                yield Layout(source, find, sizes, lambda note: note.replace(scratch, meant))

    def _outline_archives(
        self, job: Preparation, relay: Storage, root: Path
    ) -> tuple[dict[str, Origin], Sizes]:
        """Outline each archive as if it were unpacked in its own folder."""
        origins, sizes, names = {}, Sizes(), list(self.files.stamps)
        work = partial(_contents, relay, job.settings.encoding)
        each = job.each("listing", work, [self.files.only([name]) for name in names])
        for archive, (stamps, some) in zip(names, each, strict=True):
            sizes += some
            folder, images = PurePosixPath(archive).parent, filter(is_image, stamps)
            # In train-01.tar, cat/1.jpg is a training image.
            has_splits = all(_split_in(f"{folder / name}".partition("/")[0]) for name in images)
            if not has_splits and len(names) > 1:
                folder /= _split_in(PurePosixPath(archive).name)
            for name, stamp in stamps.items():
                path = _outline(root, str(folder / name), stamp)
                origins[str(path)] = Origin(archive, name)
        return origins, sizes


@contextmanager
def reading(
    files: Files, is_archive: bool, relay: Storage, encoding: str | None
) -> Iterator[ReadImages]:
    """Read images among `files`, or in the one archive that it has."""
    if is_archive:
        with _unpacked(files, relay, encoding) as folder:
            where = f"{files.root / next(iter(files.stamps))}"
            yield lambda names: [_Named((folder / n).read_bytes(), f"{where}/{n}") for n in names]
        return
    root = files.root
    # Asking a store about each file would double the requests.
    first = files.reach(next(iter(files.stamps)), relay)
    is_direct = not isinstance(root, Path) and isinstance(first, type(root))

    def read(name: str) -> _Named:
        content = (
            locations.read(root / name) if is_direct else files.reach(name, relay).read_bytes()
        )
        return _Named(content, f"{root}/{name}")

    with ThreadPoolExecutor(READING_THREADS) as threads:
        yield lambda names: list(threads.map(read, names))


class _Named(io.BytesIO):
    """A file in memory, which messages call by its name."""

    def __init__(self, content: bytes, name: str) -> None:
        super().__init__(content)
        self._name = name

    def __repr__(self) -> str:
        return self._name


@contextmanager
def _unpacked(archive: Files, relay: Storage, encoding: str | None) -> Iterator[Path]:
    name = next(iter(archive.stamps))
    with tempfile.TemporaryDirectory(prefix="multiswag-") as scratch:
        copy, folder = Path(scratch, PurePosixPath(name).name), Path(scratch, "all")
        with _naming(str(folder), archive.root / name), _naming(str(copy), archive.root / name):
            archive.bring(name, copy, relay)
            archives.unpacked(copy, folder, encoding)
            yield folder


@error_context("data.source")
def _contents(relay: Storage, encoding: str | None, archive: Files) -> tuple[dict[str, str], Sizes]:
    """Return a checksum of each file in the archive, by name, and the sizes of a few images."""
    with _unpacked(archive, relay, encoding) as folder:
        names = [one for one in listed(folder, of_images=True).stamps if (folder / one).is_file()]
        images = list(filter(is_image, names))
        some = images[:: max(len(images) // SIZED_IMAGES, 1)]
        stamps = {one: str(zlib.crc32((folder / one).read_bytes())) for one in names}
        return stamps, [as_shown(folder / one).size for one in some]


def _split_in(name: str) -> str:
    """Return the split that a word of the name stands for, or ""."""
    words = re.findall("[a-z]+", name.lower())
    return next((SPLIT_OF_WORD[word] for word in words if word in SPLIT_OF_WORD), "")


def _outline(root: Path, name: str, content: str) -> Path:
    """Write a small file of that name, or with a number added if the name is taken."""
    first = root.joinpath(*(part for part in name.split("/") if part != ".."))
    first.parent.mkdir(parents=True, exist_ok=True)
    others = (first.with_stem(f"{first.stem} ({number})") for number in count(2))
    path = first if not first.exists() else next(one for one in others if not one.exists())
    path.write_text(content, encoding="utf-8")
    return path


@contextmanager
def _naming(temporary: str, meant: Location) -> Iterator[None]:
    try:
        yield
    except MultiswagError as error:
        error.args = (str(error).replace(temporary, str(meant)),)
        raise

"""List the images and subfolders of a folder, and report the files that are skipped."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from members.data.preprocessing.decoding import has_several_frames
from members.data.preprocessing.names import escaped
from members.errors import InputError
from orchestrator.data.file_kinds import is_image

DEEPEST = 100
_WITH_FRAMES = (".tif", ".tiff", ".gif", ".webp", ".avif")
# Files that often lie beside images. Skipping them needs no note.
_NEVER_IMAGES = (
    *(".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".xmp", ".yaml", ".yml"),
    *(".db", ".ini", ".py", ".ipynb", ":zone.identifier"),
)


class Listing(NamedTuple):
    """A folder's direct entries that are not hidden, each kind sorted by name."""

    folders: list[Path]
    images: list[str]
    others: list[str]


def listing(folder: Path) -> Listing:
    found = Listing([], [], [])
    try:
        with os.scandir(folder) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if entry.name.startswith((".", "__MACOSX")):
                    continue
                link = entry.is_symlink()
                if Path(entry).is_dir() if link else entry.is_dir():
                    found.folders.append(folder / entry.name)
                elif is_image(entry.name) and (link or entry.is_file()):
                    found.images.append(entry.path)
                else:
                    found.others.append(entry.path)
    except OSError as error:
        raise InputError(f"{error.filename or folder} cannot be read ({error.strerror})") from error
    return found


def subfolders(folder: Path) -> list[Path]:
    return listing(folder).folders


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Listing]:
    """Yield the listing of a folder, then of each subfolder, depth first. Links are followed."""
    if (real := folder.resolve()) in above:
        raise InputError(f"{folder} is a link to a folder that it lies in")
    if len(above) > DEEPEST:
        raise InputError(f"{above[0]} has folders more than {DEEPEST} deep; move the images up")
    yield (found := listing(folder))
    for sub in found.folders:
        yield from walk(sub, (*above, real))


def images_under(folder: Path) -> Iterator[str]:
    """Yield the paths of all images under a folder lazily, in the order of `walk`."""
    for found in walk(folder):
        yield from found.images


def left_out(*folders: Path) -> Iterator[str]:
    """Yield notes on files that may be images but are skipped, and on frames that are ignored."""
    skipped: list[str] = []
    framed: list[str] = []
    for found in (found for folder in folders for found in walk(folder)):
        skipped += [path for path in found.others if not path.lower().endswith(_NEVER_IMAGES)]
        candidates = (path for path in found.images if path.lower().endswith(_WITH_FRAMES))
        framed += filter(has_several_frames, candidates)
    if skipped:
        yield escaped(
            f"Ignoring {len(skipped):,} file(s) without the suffix of a supported image format, "
            f"such as {skipped[0]}"
        )
    if framed:
        yield escaped(
            f"Only the first page or frame is read of {len(framed):,} file(s) that have several, "
            f"such as {framed[0]}"
        )


def loose_images(folder: Path) -> Iterator[str]:
    """Yield notes on images and broken links that lie beside the class or split folders."""
    found = listing(folder)
    if found.images:
        yield escaped(
            f"Ignoring {len(found.images)} image(s) in {folder} that are in no class folder"
        )
    for path in found.others:
        if not Path(path).exists():
            yield escaped(f"Ignoring {path}: it is a link to something that does not exist")

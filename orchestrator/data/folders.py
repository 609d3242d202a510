"""Folders of images, one subfolder a class."""

import re
import shutil
import tarfile
import unicodedata
import zlib
from collections.abc import Iterator
from functools import partial
from gzip import BadGzipFile
from lzma import LZMAError
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from members.errors import InputError, blame
from orchestrator.data.source import Pool, Source

SPLIT_NAMES = {
    "train": ("train", "training"),
    "test": ("test", "testing"),
    "validation": ("validation", "val", "valid"),
}
# Photo formats that Pillow needs a plug-in for are listed too: an error beats leaving them out.
SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".avif", ".heic", ".heif"),
}
# A zip with a password, or with a compression that Python lacks, raises RuntimeError.
_NOT_UNPACKED = (
    *(shutil.ReadError, tarfile.TarError, BadZipFile, RuntimeError),
    *(EOFError, BadGzipFile, LZMAError, zlib.error),
)


def unpacked(archive: Path, scratch: Path) -> Path:
    """The folder in a zip or tar archive that holds the splits or classes; or a folder itself."""
    if archive.is_dir():
        return archive
    scratch.mkdir(exist_ok=True)
    try:
        if archive.suffix.lower() == ".zip":
            shutil.unpack_archive(archive, scratch, "zip")
        else:
            with tarfile.open(archive) as tar:
                tar.extractall(scratch, filter="data")
                _read_to_checksum(tar)
    except _NOT_UNPACKED as error:
        cause = str(error).partition(":\n")[0]
        raise InputError(
            f"{archive} is not a table, a folder of images, or a whole zip or tar "
            f"archive of one ({cause})"
        ) from error
    inside = _subfolders(scratch)
    return inside[0] if len(inside) == 1 else scratch


def _read_to_checksum(tar: tarfile.TarFile) -> None:
    """gzip's lies beyond the last file. Stray bytes after it do no harm."""
    try:
        while tar.fileobj.read(2**20):
            pass
    except BadGzipFile as error:
        if not str(error).startswith("Not a gzipped file"):
            raise


def image_folder(root: Path, lasts: bool) -> Source:
    """Read `root/CLASS/`, or `root/train/CLASS/` with or without `test/` and `val/` beside it."""
    splits = _find_splits(root)
    notes = [
        f"Ignoring {folder}: splits are named train, test and val"
        for folder in _subfolders(root)
        if splits["train"] != root and folder not in splits.values()
    ]
    notes += loose_images(splits["train"])
    files = files_by_class(splits["train"])
    classes = list(files)
    if len(classes) < 2:
        raise InputError(
            f"{splits['train']} needs a subfolder of images for each of two or more "
            f"classes, and has {len(classes)}"
        )
    for name, paths in files.items():
        if not paths:
            raise InputError(f"the class folder {splits['train'] / name} has no images")

    def pool(split: str) -> Pool:
        return pool_of(files_by_class(splits[split]), classes, splits[split])

    train = pool_of(files, classes, splits["train"])
    # It is opened later, by a caller that adds no setting's name.
    test = blame("data.source")(partial(pool, "test")) if "test" in splits else None
    validation = pool("validation") if "validation" in splits else None
    return Source(classes, 3, None, "crop_flip", train, test, validation, notes, lasts)


def scored_folder(root: Path, labelled: bool) -> Path:
    """Its test split or else its validation split, if it is laid out in splits; or all of it."""
    splits = _named_splits(root)
    alone = len(splits) == len(_subfolders(root)) and not any(map(is_image, root.iterdir()))
    for split in ("test", "validation", "train") if alone else ("test", "validation"):
        # A class may have such a name too.
        among_splits = split in splits and (alone or "train" in splits)
        if among_splits and (not labelled or _subfolders(splits[split])):
            return splits[split]
    return root


def _named_splits(root: Path) -> dict[str, Path]:
    """By a word in the folder's name, as in `training_set`; the shortest name wins."""
    return {
        split: folder
        for folder in sorted(_subfolders(root), key=lambda folder: -len(folder.name))
        for split, words in SPLIT_NAMES.items()
        if set(re.findall("[a-z]+", folder.name.lower())).intersection(words)
    }


def _find_splits(root: Path) -> dict[str, Path]:
    folders, splits = _subfolders(root), _named_splits(root)
    # A class may be called "train"; the split of that name holds the classes' folders.
    if "train" in splits and len(_subfolders(splits["train"])) > 1:
        return splits
    inner = {tuple(sub.name for sub in _subfolders(folder)) for folder in folders}
    if len(inner) == 1 and len(names := inner.pop()) > 1:
        raise InputError(
            f"each folder in {root} holds the same subfolders ({names[0]}, "
            f"{names[1]}); if those are the classes, name the outer folders train, test and val, "
            "and if not, move the images up into the class folders"
        )
    return {"train": root}


def loose_images(folder: Path) -> Iterator[str]:
    if loose := sum(map(is_image, folder.iterdir())):
        yield f"Ignoring {loose} image(s) in {folder} that are in no class folder"


def pool_of(files: dict[str, list[str]], classes: list[str], folder: Path) -> Pool:
    if strangers := [name for name in files if name not in classes]:
        raise InputError(f"{folder} has the class '{strangers[0]}', which the training images lack")
    paths = [path for name in files for path in files[name]]
    if not paths:
        raise InputError(
            f"{folder} has no subfolders of images by class; if its images have no "
            "labels, rename it, and some training images are held out instead"
        )
    labels = np.repeat([classes.index(name) for name in files], list(map(len, files.values())))
    return Pool(labels.astype(np.int64), paths.__getitem__, paths)


def files_by_class(folder: Path) -> dict[str, list[str]]:
    # macOS and Linux spell accented names with different code points.
    named = {unicodedata.normalize("NFC", sub.name): sub for sub in _subfolders(folder)}
    return {name: list(images_under(named[name])) for name in sorted(named)}


def images_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """A folder's own images by name, then each subfolder's. Only one folder's names are held."""
    if (real := folder.resolve()) in above:
        raise InputError(f"{folder} is a link to a folder that it lies in")
    yield from sorted(str(path) for path in folder.iterdir() if is_image(path))
    for sub in _subfolders(folder):
        yield from images_under(sub, (*above, real))


def _subfolders(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.iterdir()
        if not path.name.startswith((".", "__MACOSX")) and not is_image(path) and path.is_dir()
    )


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".")

"""Folders of images, one subfolder a class."""

import re
import shutil
import unicodedata
import zipfile
from functools import partial
from pathlib import Path
from tarfile import TarError

import numpy as np
from PIL import Image, ImageOps

from members.errors import InputError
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


def unpacked(archive: Path, scratch: Path) -> Path:
    """Unpack a zip or tar archive, and give the folder in it that holds the splits or classes."""
    scratch.mkdir(exist_ok=True)
    try:
        shutil.unpack_archive(archive, scratch, filter=None if archive.suffix == ".zip" else "data")
    except (shutil.ReadError, TarError, zipfile.BadZipFile, EOFError) as error:
        raise InputError(
            f"data.source: {archive} is neither a folder of images nor a whole zip or tar archive "
            f"of one ({error})"
        ) from error
    inside = _subfolders(scratch)
    return inside[0] if len(inside) == 1 else scratch


def image_folder(root: Path) -> Source:
    """Read `root/CLASS/`, or `root/train/CLASS/` with or without `test/` and `val/` beside it."""
    splits = _find_splits(root)
    notes = [
        f"Ignoring {folder}: splits are named train, test and val"
        for folder in _subfolders(root)
        if splits["train"] != root and folder not in splits.values()
    ]
    if loose := sum(map(_is_image, splits["train"].iterdir())):
        notes.append(f"Ignoring {loose} image(s) in {splits['train']} that are in no class folder")
    if "test" not in splits:
        notes.append("There is no test folder, so data.test_fraction of the images is held out")
    files = _files_by_class(splits["train"])
    classes = list(files)
    if len(classes) < 2:
        raise InputError(
            f"data.source: {splits['train']} needs a subfolder of images for each of two or more "
            f"classes, and has {len(classes)}"
        )
    for name, paths in files.items():
        if not paths:
            raise InputError(
                f"data.source: the class folder {splits['train'] / name} has no images"
            )

    def pool(split: str) -> Pool:
        return _pool(_files_by_class(splits[split]), classes, splits[split])

    train = _pool(files, classes, splits["train"])
    test = partial(pool, "test") if "test" in splits else None
    validation = pool("validation") if "validation" in splits else None
    return Source(classes, 3, None, "crop_flip", train, test, validation, notes)


def _find_splits(root: Path) -> dict[str, Path]:
    """By a word in the folder's name, as in `training_set`; the shortest name wins."""
    folders = _subfolders(root)
    splits = {
        split: folder
        for folder in sorted(folders, key=lambda folder: -len(folder.name))
        for split, words in SPLIT_NAMES.items()
        if set(re.findall("[a-z]+", folder.name.lower())).intersection(words)
    }
    # A class may be called "train"; the split of that name holds the classes' folders.
    if "train" in splits and len(_subfolders(splits["train"])) > 1:
        return splits
    inner = {tuple(sub.name for sub in _subfolders(folder)) for folder in folders}
    if len(inner) == 1 and len(names := inner.pop()) > 1:
        raise InputError(
            f"data.source: each folder in {root} holds the same subfolders ({names[0]}, "
            f"{names[1]}); if those are the classes, name the outer folders train, test and val, "
            "and if not, move the images up into the class folders"
        )
    return {"train": root}


def _pool(files: dict[str, list[Path]], classes: list[str], folder: Path) -> Pool:
    if strangers := [name for name in files if name not in classes]:
        raise InputError(
            f"data.source: {folder} has the class '{strangers[0]}', which the training images lack"
        )
    paths = [path for name in files for path in files[name]]
    if not paths:
        raise InputError(
            f"data.source: {folder} has no subfolders of images by class; if its images have no "
            "labels, rename it, and some training images are held out instead"
        )
    labels = np.repeat([classes.index(name) for name in files], list(map(len, files.values())))
    return Pool(labels.astype(np.int64), lambda row: _read_image(paths[row]))


def _files_by_class(folder: Path) -> dict[str, list[Path]]:
    # macOS and Linux spell accented names with different code points.
    named = {unicodedata.normalize("NFC", sub.name): sub for sub in _subfolders(folder)}
    return {name: _images_under(named[name]) for name in sorted(named)}


def _images_under(folder: Path) -> list[Path]:
    own = sorted(filter(_is_image, folder.iterdir()), key=lambda path: path.name)
    return own + [path for sub in _subfolders(folder) for path in _images_under(sub)]


def _subfolders(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.iterdir()
        if not path.name.startswith((".", "__MACOSX")) and not _is_image(path) and path.is_dir()
    )


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".")


def _read_image(path: Path) -> Image.Image:
    """As a viewer shows it: upright, 8 bits a channel, with white behind what is transparent."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"data.source: the image {path} cannot be read ({error})") from error
    if image.mode.startswith(("I", "F")):
        levels = np.asarray(image)
        # Scanners often fill only the low bits, and how many cannot be told from one image.
        if not image.mode.startswith("I;16") or 0 < levels.max() < 2**12:
            raise InputError(
                f"data.source: the range of {path} is unclear (its pixels reach {levels.max():g}); "
                "save the images with 8 bits, or as PNG or TIFF that spans all of 16 bits"
            )
        image = Image.fromarray((levels >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")

"""Folders of images, one subfolder a class."""

import shutil
import statistics
import unicodedata
import zipfile
from pathlib import Path
from tarfile import TarError

import numpy as np
from PIL import Image, ImageOps

from members.errors import InputError
from orchestrator.data.source import Pool, Source

LARGEST_DEFAULT_SIZE = 64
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
    by_name = {folder.name.lower(): folder for folder in _subfolders(root)}
    splits = {
        split: by_name[name]
        for split, names in SPLIT_NAMES.items()
        for name in names
        if name in by_name
    }
    # A class may be called "train"; the split of that name holds folders and no images.
    if "train" not in splits or any(map(_is_image, splits["train"].iterdir())):
        splits = {"train": root}
    files = {split: _files_by_class(folder) for split, folder in splits.items()}
    classes = list(files["train"])
    if len(classes) < 2:
        raise InputError(
            f"data.source: {splits['train']} needs a subfolder of images for each of two or more "
            f"classes, and has {len(classes)}"
        )
    for name, paths in files["train"].items():
        if not paths:
            raise InputError(
                f"data.source: the class folder {splits['train'] / name} has no images"
            )
    pools = {split: _pool(files[split], classes, splits[split]) for split in splits}
    train = pools["train"]
    spread = range(0, len(train.labels), max(len(train.labels) // 32, 1))
    size = statistics.median_low(min(train.image(row).size) for row in spread)
    return Source(classes, 3, max(min(size, LARGEST_DEFAULT_SIZE), 2), "crop_flip", **pools)


def _pool(files: dict[str, list[Path]], classes: list[str], folder: Path) -> Pool:
    if strangers := [name for name in files if name not in classes]:
        raise InputError(
            f"data.source: {folder} has the class '{strangers[0]}', which the training images lack"
        )
    paths = [path for name in files for path in files[name]]
    if not paths:
        raise InputError(f"data.source: {folder} has no subfolders of images by class")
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
    if image.mode in ("I", "F"):
        raise InputError(f"data.source: {path} has 32-bit pixels; save it with 8 or 16 bits")
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")

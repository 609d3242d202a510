"""Read folders of images that have a subfolder for each class."""

import re
import unicodedata
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from members.data.preprocessing.names import escaped
from members.errors import InputError, error_context
from orchestrator.data.images.layouts import find_splits, named_splits
from orchestrator.data.images.listing import (
    images_under,
    left_out,
    listing,
    loose_images,
    subfolders,
)
from orchestrator.data.images.source import Pool, Source

_MASK_ENDING = re.compile(r"[-_. ](mask|seg|segmentation|gt)(_\d+)?$", re.IGNORECASE)


def image_folder(root: Path) -> Source:
    """Read `root/CLASS/`, or `root/train/CLASS/` with or without `test/` and `val/` beside it."""
    splits, notes = find_splits(root)
    files = files_by_class(splits["train"])
    classes = list(files)
    if len(classes) < 2:
        raise InputError(
            f"{splits['train']} needs a subfolder of images for each of two or more "
            f"classes, and has {len(classes)}"
        )
    for name, paths in files.items():
        if not paths:
            raise InputError(
                f"the class folder {splits['train'] / name} has no images in a supported format, "
                "such as JPEG, PNG or TIFF"
            )
    for folder in dict.fromkeys([root, *splits.values()]):
        notes += loose_images(folder)
    notes += left_out(*(sub for folder in splits.values() for sub in subfolders(folder)))

    def pool(split: str) -> Pool:
        return pool_of(files_by_class(splits[split]), classes, splits[split])

    train = pool_of(files, classes, splits["train"])
    notes += _masks_note(files)
    # The test pool is opened later, outside the caller's error context.
    test = error_context("data.source")(partial(pool, "test")) if "test" in splits else None
    validation = pool("validation") if "validation" in splits else None
    return Source(classes, 3, None, "crop_flip", train, test, validation, notes)


def scored_pool(
    whole: Path, key: str, labelled: bool, unpacked: Path, notes: list[str]
) -> tuple[Pool, list[str]]:
    """Return the images that `evaluate.KEY` gives, and their classes.

    If they came in an archive, it was unpacked into the folder `unpacked`.
    """
    if (root := _scored_folder(whole, labelled)) != whole:
        notes.append(f"Of evaluate.{key}, only the split '{root.name}' is scored")
    if not labelled:
        files = {"": [*images_under(root)]}
    elif files := files_by_class(root):
        notes += loose_images(root)
    elif root.parent == unpacked:  # The archive's one folder is a class.
        files = files_by_class(unpacked)
    if not any(files.values()):
        raise InputError(f"{root} has no {'subfolders of images' if labelled else 'images'}")
    notes += left_out(root)
    return pool_of(files, list(files), root), list(files)


def _scored_folder(root: Path, labelled: bool) -> Path:
    """Choose what to evaluate on: the test split, else the validation split, else everything."""
    splits, found = named_splits(root), listing(root)
    alone = len(splits) == len(found.folders) and not found.images
    for split in ("test", "validation", "train") if alone else ("test", "validation"):
        # A class may have such a name too.
        among_splits = split in splits and (alone or "train" in splits)
        if among_splits and (not labelled or subfolders(splits[split])):
            return splits[split]
    return root


def pool_of(files: dict[str, list[str]], classes: list[str], folder: Path) -> Pool:
    label_of = {name: label for label, name in enumerate(classes)}
    if unknown := [name for name in files if name not in label_of]:
        raise InputError(f"{folder} has the class '{unknown[0]}', which the training images lack")
    paths = [path for name in files for path in files[name]]
    if not paths:
        raise InputError(
            f"{folder} has no subfolders of images by class; if its images have no "
            "labels, rename it, and some training images are held out instead"
        )
    labels = np.repeat([label_of[name] for name in files], list(map(len, files.values())))
    return Pool(labels.astype(np.int64), paths.__getitem__, paths)


def files_by_class(folder: Path) -> dict[str, list[str]]:
    # macOS and Linux spell accented names with different code points.
    spelt = sorted((unicodedata.normalize("NFC", sub.name), sub) for sub in subfolders(folder))
    files: dict[str, list[str]] = {}
    for name, sub in spelt:
        paths = list(images_under(sub))
        if paths and files.get(escaped(name)):
            raise InputError(
                f"{folder} has two folders for the class '{escaped(name)}', whose names differ "
                "only in how they are encoded; move their images into one"
            )
        files.setdefault(escaped(name), []).extend(paths)
    return files


def _masks_note(files: dict[str, list[str]]) -> Iterator[str]:
    stems = {path.rpartition(".")[0]: path for paths in files.values() for path in paths}
    endings = ((path, _MASK_ENDING.search(stem), stem) for stem, path in stems.items())
    if masks := [path for path, end, stem in endings if end and stem[: end.start()] in stems]:
        yield (
            f"{len(masks):,} image(s) are named like the segmentation mask of another, such as "
            f"{masks[0]}; they count as examples of their class unless you remove them"
        )

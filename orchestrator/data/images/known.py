"""Data sets known by name: scikit-learn's digits and photographs, and six of torchvision's."""

import os
import pickle
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from tarfile import TarError
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from members.data.images import Augment
from members.data.preprocessing.images import as_shown
from members.errors import InputError
from members.sent import here
from orchestrator.data.images.source import Pool, Source
from orchestrator.settings.experiment import PHOTO_PATCHES

_IDX = tuple(
    f"{split}-{part}-ubyte.gz"
    for split in ("train", "t10k")
    for part in ("images-idx3", "labels-idx1")
)
# torchvision checks no unpacked file of MNIST, and asserts on what it finds there.
_NOT_READ = (
    *(RuntimeError, OSError, EOFError, TarError, zlib.error, pickle.PickleError),
    *(ValueError, AssertionError, KeyError),
)


class TorchvisionSet(NamedTuple):
    """torchvision's class, the folder it reads under its root, and the archives it comes in."""

    loader: str
    folder: str
    archives: tuple[str, ...]
    augment: Augment = "crop_flip"
    named_splits: bool = False


TORCHVISION_SETS = {
    "mnist": TorchvisionSet("MNIST", "MNIST/raw", _IDX, "crop"),
    "fashion_mnist": TorchvisionSet("FashionMNIST", "FashionMNIST/raw", _IDX),
    "cifar10": TorchvisionSet("CIFAR10", "cifar-10-batches-py", ("cifar-10-python.tar.gz",)),
    "cifar100": TorchvisionSet("CIFAR100", "cifar-100-python", ("cifar-100-python.tar.gz",)),
    "svhn": TorchvisionSet("SVHN", "", (), "crop", named_splits=True),
    "stl10": TorchvisionSet("STL10", "stl10_binary", ("stl10_binary.tar.gz",), named_splits=True),
}


def source_of(name: str, root: str | None, scratch: Path, section: str) -> Source:
    """Load a known data set from `root`, which is only read, or download it to the cache."""
    if name == "digits":
        return _digits()
    if name == PHOTO_PATCHES:
        return _photo_patches()
    return _torchvision_set(name, Path(here(root)) if root else None, scratch, section)


def _digits() -> Source:
    from sklearn.datasets import load_digits

    bunch = load_digits()
    pixels = np.round(bunch.images * (255 / 16)).astype(np.uint8)
    return Source([str(n) for n in bunch.target_names], 1, 8, "none", _pool(pixels, bunch.target))


def _photo_patches() -> Source:
    """Cut scikit-learn's two photographs into 8×8 grey tiles: inputs that are plainly no digits."""
    from sklearn.datasets import load_sample_image

    names, tiles, labels = ["china", "flower"], [], []
    for label, name in enumerate(names):
        photo = Image.fromarray(load_sample_image(f"{name}.jpg")).convert("L").reduce(5)
        for top, left in product(range(0, photo.height - 7, 8), range(0, photo.width - 7, 8)):
            tiles.append(photo.crop((left, top, left + 8, top + 8)))
            labels.append(label)
    return Source(names, 1, 8, "none", _pool(np.stack(list(map(np.asarray, tiles))), labels))


def _torchvision_set(name: str, root: Path | None, scratch: Path, section: str) -> Source:
    from torchvision import datasets

    known = TORCHVISION_SETS[name]
    if root is not None and not root.is_dir():
        raise InputError(f"{section}.root: {root} is not a folder")
    with _load_errors(name, root, section):
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "multiswag"
        folder = cache if root is None else _torchvision_root(known, root, scratch)

    def read(split: str) -> tuple[Pool, list[str]]:
        which = {"split": split} if known.named_splits else {"train": split == "train"}
        with _load_errors(name, root, section):
            found = getattr(datasets, known.loader)(folder, download=root is None, **which)
            labels = found.labels if known.named_splits else found.targets
            if len(labels) != len(found.data):
                raise ValueError(f"{len(found.data):,} images have {len(labels):,} labels")
        classes = list(getattr(found, "classes", "0123456789"))
        if known.named_splits:
            return _pool(found.data.transpose(0, 2, 3, 1), labels), classes
        return _pool(np.asarray(found.data), labels), classes

    train, classes = read("train")
    first = as_shown(train.image(0))
    channels = len(first.getbands())
    return Source(classes, channels, first.width, known.augment, train, lambda: read("test")[0])


@contextmanager
def _load_errors(name: str, root: Path | None, section: str) -> Iterator[None]:
    try:
        yield
    except _NOT_READ as error:
        cause = " ".join(str(error).split()).partition(" You can use download")[0]
        cause = cause or "a file is damaged"
        if root is None:
            raise InputError(
                f"{name} could not be downloaded ({cause}); set {section}.root to a folder that "
                "holds its files"
            ) from error
        wanted = ", ".join(TORCHVISION_SETS[name].archives) or "train_32x32.mat, test_32x32.mat"
        raise InputError(
            f"{section}.root: {root} does not hold {name} ({cause}); it needs {wanted}, packed or "
            "not"
        ) from error


def _torchvision_root(known: TorchvisionSet, root: Path, scratch: Path) -> Path:
    """Return a folder in torchvision's layout. `root` may be one, or hold the bare files."""
    from torchvision.datasets.utils import extract_archive

    if (root / known.folder).is_dir():
        return root
    folder = scratch / known.folder
    folder.parent.mkdir(exist_ok=True)
    if not all((root / archive).is_file() for archive in known.archives):
        folder.symlink_to(root)
        return scratch
    folder.mkdir()
    for archive in known.archives:
        extract_archive(root / archive, scratch if ".tar" in archive else folder)
    return scratch


def _pool(pixels: Any, labels: Any) -> Pool:
    return Pool(np.asarray(labels).astype(np.int64), lambda row: Image.fromarray(pixels[row]))

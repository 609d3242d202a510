"""An experiment's training, validation and test images."""

import hashlib
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from PIL import ImageOps

from members.errors import InputError
from members.images import Augment, Images
from members.seeds import derive_seed
from orchestrator.data import folders, known
from orchestrator.data.source import Pool, Source
from orchestrator.data.splits import Rows, hold_out, stratified_order
from orchestrator.places import is_uri, locate
from orchestrator.settings.checking import offer
from orchestrator.settings.experiment import DATA_SETS
from orchestrator.settings.sections import Data

LARGEST_DEFAULT_SIZE = 64


class Labelled(NamedTuple):
    """uint8 pixels shaped (rows, height, width, channels). NumPy, so that workers share them."""

    pixels: NDArray[np.uint8]
    labels: Rows


@dataclass(frozen=True)
class Dataset:
    """`mean` and `std` are the training images', by channel, on the scale 0 to 255."""

    splits: dict[str, Labelled]
    classes: list[str]
    augment: Augment
    mean: list[float]
    std: list[float]
    notes: list[str]
    channels_last: bool = True

    @property
    def shape(self) -> tuple[int, int, int]:
        _, height, width, channels = self.splits["train"].pixels.shape
        return channels, height, width

    def rows(self, split: str) -> int:
        return len(self.splits[split].labels)

    def images(self, split: str, batch_size: int, device: torch.device | str = "cpu") -> Images:
        with warnings.catch_warnings():
            # Arrays in Ray's object store are read-only, and `Images` never writes to them.
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            pixels, labels = (torch.from_numpy(array).to(device) for array in self.splits[split])
        mean, std = torch.tensor([self.mean, self.std], device=device)
        return Images(pixels, labels, mean, std, batch_size, self.augment, self.channels_last)

    def describe(self) -> dict[str, Any]:
        """What a run records of its data. Digests identify it wherever its files lie."""
        return {
            "classes": self.classes,
            "shape": list(self.shape),
            "mean": self.mean,
            "std": self.std,
            "rows": {split: self.rows(split) for split in self.splits},
            "digests": {split: _digest(rows) for split, rows in self.splits.items()},
        }


def load_dataset(settings: Data, seed: int, test: bool = True) -> Dataset:
    """Without `test`, the other splits are the same and no test image is decoded."""
    with tempfile.TemporaryDirectory() as scratch:
        source = _open(settings, Path(scratch))
        chosen = _choose(source, settings, seed, test)
        pool, rows = chosen["train"]
        short, long = np.median([sorted(pool.image(row).size) for row in rows[:32]], axis=0)
        size = settings.image_size or source.size or int(np.clip(short, 2, LARGEST_DEFAULT_SIZE))
        _check_fits(sum(len(rows) for _, rows in chosen.values()), size, source.channels)
        splits = {name: _decode(*chosen[name], size, source.channels) for name in chosen}
    mean, std = _channel_moments(splits["train"].pixels)
    notes = list(source.notes)
    if long > 1.5 * short:
        notes.append(
            f"Images are cropped to their central square, about {short / long:.0%} of each"
        )
    return Dataset(splits, source.classes, settings.augment or source.augment, mean, std, notes)


def _open(settings: Data, scratch: Path) -> Source:
    if settings.source in known.TORCHVISION_SETS:
        return known.torchvision_set(
            settings.source, Path(settings.root) if settings.root else None, scratch
        )
    if settings.root is not None:
        raise InputError(
            f"data.root: goes with {', '.join(known.TORCHVISION_SETS)} only; give a folder of "
            "images as data.source"
        )
    if settings.source == "digits":
        return known.digits()
    path = (
        _downloaded(settings.source, scratch) if is_uri(settings.source) else Path(settings.source)
    )
    if not path.exists():
        raise InputError(
            f"data.source: {path} does not exist, and '{path.name}' is not a known data set"
            f"{offer(path.name, DATA_SETS)}, or a folder of images by class"
        )
    return folders.image_folder(path if path.is_dir() else folders.unpacked(path, scratch / "all"))


def _downloaded(uri: str, scratch: Path) -> Path:
    place = locate(uri)
    if isinstance(place, Path):
        return place
    if not place.exists():
        raise InputError(f"data.source: {uri} does not exist")
    copy = scratch / "download" / (place.name or "bucket")
    copy.parent.mkdir()
    place.fs.get(place.path, str(copy), recursive=True)
    return copy


def _choose(source: Source, settings: Data, seed: int, test: bool) -> dict[str, tuple[Pool, Rows]]:
    """Which rows of which pool go to each split."""

    def order(pool: Pool, name: str) -> Rows:
        return stratified_order(pool.labels, derive_seed(seed, "split", name))

    train = order(source.train, "train")
    tested = {}
    if source.test is None:
        train, held = hold_out(train, max(round(settings.test_fraction * len(train)), 1))
        if test:
            tested["test"] = source.train, held[::-1][: settings.test_examples]
    elif test:
        pool = source.test()
        tested["test"] = pool, order(pool, "test")[: settings.test_examples]
    if source.validation:
        validation = source.validation, order(source.validation, "validation")
    else:
        fraction = settings.validation_fraction
        used = min(len(train), (settings.train_examples or len(train)) / (1 - fraction))
        train, held = hold_out(train, round(fraction * used))
        validation = source.train, held
    train = train[: settings.train_examples]
    if len(train) < len(source.classes):
        raise InputError(
            f"data: {len(train)} training images are left for {len(source.classes)} classes; add "
            "images, raise data.train_examples, or lower data.validation_fraction or "
            "data.test_fraction"
        )
    return {"train": (source.train, train), "validation": validation} | tested


def _check_fits(rows: int, size: int, channels: int) -> None:
    # Once in the driver and once in Ray's object store, which gets 30% of the memory.
    needed, limit = rows * size * size * channels, psutil.virtual_memory().total / 4
    if needed > limit:
        raise InputError(
            f"data: {rows:,} images of {size}×{size} take {needed / 1e9:,.1f} GB, and the limit "
            f"is a quarter of the memory, {limit / 1e9:,.1f} GB; lower data.image_size or "
            "data.train_examples"
        )


def _decode(pool: Pool, rows: Rows, size: int, channels: int) -> Labelled:
    pixels = np.empty((len(rows), size, size, channels), dtype=np.uint8)
    for index, row in enumerate(rows):
        image = pool.image(row)
        if image.size != (size, size):
            image = ImageOps.fit(image, (size, size))
        pixels[index] = np.asarray(image).reshape(size, size, channels)
    return Labelled(pixels, pool.labels[rows])


def _channel_moments(pixels: NDArray[np.uint8]) -> tuple[list[float], list[float]]:
    """From histograms, which are exact and need no float copy of the data."""
    levels = np.arange(256)
    means, stds = [], []
    for channel in torch.from_numpy(pixels).unbind(-1):
        counts = torch.bincount(channel.flatten(), minlength=256).numpy()
        means.append(float(np.average(levels, weights=counts)))
        stds.append(float(np.average((levels - means[-1]) ** 2, weights=counts)) ** 0.5 or 1.0)
    return means, stds


def _digest(rows: Labelled) -> str:
    digest = hashlib.sha256(rows.pixels.data)
    digest.update(rows.labels.data)
    return digest.hexdigest()

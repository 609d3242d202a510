"""Split an experiment's images, and decode them into memory."""

import base64
import io
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PurePath
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from members.data.batches import batch_slices
from members.data.images import Images
from members.data.preprocessing.images import ImageFormat, as_shown, pixel_identities
from members.data.preprocessing.names import escaped
from members.data.shifts import IMAGE_SHIFTS
from members.deploy.fingerprint import RowKeys, keys_of
from members.errors import InputError, error_context
from members.likelihoods import Categorical
from members.nn.transfer import send
from orchestrator.data.dataset import Dataset, Device, as_tensor, check_fits, digest_of
from orchestrator.data.duplicates import copies_note, fingerprints
from orchestrator.data.extras import SECOND, extra_source, match_classes, split_rows
from orchestrator.data.images import archives, folders, known, overlaps
from orchestrator.data.images.source import Pool, Source
from orchestrator.data.label_noise import with_noise
from orchestrator.data.origin import EARLIER, Origin
from orchestrator.data.splits import Keys, RowNumbers, choose_rows, drawn_splits, gathered
from orchestrator.settings import Experiment
from orchestrator.settings.sections import Data

LARGEST_DEFAULT_SIZE = 64
# The default size is chosen from this many training images.
SIZED_IMAGES = 32
DECODED_AT_ONCE_BYTES = 2**22
# The longest side of an image in the report.
THUMBNAIL = 96


class Labelled(NamedTuple):
    """uint8 pixels shaped (rows, height, width, channels). NumPy, so that workers share them."""

    pixels: NDArray[np.uint8]
    labels: RowNumbers


@dataclass(frozen=True, kw_only=True)
class ImageData(Dataset):
    KIND, SHIFTS = "images", IMAGE_SHIFTS
    preprocessing: ImageFormat
    splits: dict[str, Labelled]
    # For the held-out splits, each image's file name. The known sets have none.
    places: dict[str, list[str]]

    def batches(self, split: str, batch_size: int, device: Device = "cpu") -> Images:
        pixels, labels = self.splits[split]
        inputs = self._inputs_on(device, split, pixels)
        return self._images(inputs, as_tensor(labels, device), batch_size)

    def _images(self, pixels: Tensor, labels: Tensor, batch_size: int) -> Images:
        form, options = self.preprocessing, (self.chosen["augment"], self.channels_last)
        mean, std = send(torch.tensor([form.mean, form.std]), labels.device)
        return Images(pixels, labels, mean, std, batch_size, *options)

    def targets(self, split: str, batch_size: int) -> Tensor:
        return as_tensor(self.splits[split].labels)

    def row_keys(self) -> dict[str, RowKeys]:
        return self.keys | {
            name: keys_of(pixel_identities(pixels), labels)
            for name, (pixels, labels) in self.splits.items()
        }

    def describe(self) -> dict[str, Any]:
        return super().describe() | asdict(self.preprocessing)

    @property
    def nbytes(self) -> int:
        return sum(pixels.nbytes for pixels, _ in self.splits.values())

    def defaults(self) -> dict[str, Any]:
        """The settings' own defaults are those for images."""
        return {}

    def place(self, split: str, row: int) -> str:
        return self.places[split][row] if self.places[split] else super().place(split, row)

    def shown(self, split: str, row: int) -> dict[str, Any]:
        pixels = self.batches(split, 1).subset(torch.tensor([row])).pixels[0]
        image = Image.fromarray(pixels.squeeze(2).numpy())
        image.thumbnail((THUMBNAIL, THUMBNAIL))
        image.save(file := io.BytesIO(), "PNG")
        return {"png": base64.b64encode(file.getvalue()).decode()}

    def load_extra(self, key: str, experiment: Experiment) -> Self:
        data, form = replace(self, notes=list(self.notes)), self.preprocessing
        with tempfile.TemporaryDirectory() as scratch:
            source = extra_source(key, experiment, Path(scratch), table=False)
            with error_context(f"evaluate.{key}"):
                pool, names = _extra_pool(source, key, experiment, Path(scratch), data.notes)
                labels = np.full(len(pool.labels), -1)
                if key == SECOND:
                    classes = list(self.likelihood.classes)
                    labels = match_classes(names, classes, data.notes)[pool.labels]
                for split, rows in split_rows(labels, pool.labels, experiment, key).items():
                    check_fits(len(rows) * form.image_bytes, f"{len(rows):,} images", "give fewer")
                    pixels = form.pixels([pool.image(row) for row in rows])
                    if pool.paths and not self.STREAMED:
                        prints = fingerprints(pixels), fingerprints(self.splits["train"].pixels)
                        what = f"images of evaluate.{key}"
                        data.notes.extend(copies_note(*prints, what, "training images"))
                    found = Labelled(pixels, labels[rows].clip(0))
                    data = data._with_split(
                        split,
                        splits=found,
                        sizes=len(rows),
                        extras=digest_of(pixels, found.labels),
                        places=file_names(pool, rows),
                    )
        return data


def load_images(
    source: Source,
    settings: Data,
    seed: int,
    test: bool,
    published: ImageFormat | None,
    origin: Origin | None = None,
) -> ImageData:
    if origin and isinstance(origin.preprocessing, ImageFormat):
        published = origin.preprocessing
    chosen, drawn, notes = choose_images(source, settings, seed, test)
    with error_context("data.source"):
        first = [
            as_shown(source.train.image(row)).size for row in chosen["train"][1][:SIZED_IMAGES]
        ]
    form = format_for(source, first, settings, published, notes)
    sizes = {split: len(rows) for split, (_, rows) in chosen.items()}
    what = f"data: {sum(sizes.values()):,} images of {form.size}×{form.size}"
    remedy = "lower data.image_size or data.train_examples"
    check_fits(sum(sizes.values()) * form.image_bytes, what, remedy)

    splits, counts = {}, np.zeros((form.channels, 256), np.int64)
    hashes = {split: np.empty(size, np.int64) for split, size in sizes.items()}
    step = min(max(DECODED_AT_ONCE_BYTES // form.image_bytes, 1), 1024)
    for split, (pool, rows) in chosen.items():
        pixels = np.empty((len(rows), form.size, form.size, form.channels), np.uint8)
        for some in batch_slices(len(rows), step):
            with error_context("data.source"):
                pixels[some] = form.pixels([pool.image(row) for row in rows[some]])
            if pool.paths:
                hashes[split][some] = fingerprints(pixels[some])
            if split == "train":
                counts += histograms(pixels[some])
        splits[split] = Labelled(pixels, pool.labels[rows])
    if source.train.paths:
        notes += overlaps.duplicate_notes(chosen, hashes)
    data = ImageData(
        likelihood=Categorical(source.classes),
        shape=(form.channels, form.size, form.size),
        preprocessing=with_moments(form, None if published else counts, settings),
        chosen={"image_size": form.size, "augment": settings.augment or source.augment},
        notes=list(map(escaped, notes)),
        sizes=sizes,
        splits=splits,
        drawn=drawn,
        places={split: file_names(*chosen[split]) for split in chosen if split != "train"},
    )
    if origin:
        data = _continued(data, origin, file_names(*chosen["train"]))
    # Only now, since a continuation moves images between the splits, and test labels stay clean.
    noise = len(data.likelihood.classes), settings.label_noise, seed
    splits = {
        split: Labelled(pixels, with_noise(labels, *noise, split))
        for split, (pixels, labels) in data.splits.items()
    }
    return replace(data, splits=splits, digests={one: digest_of(*splits[one]) for one in splits})


def _continued(data: ImageData, origin: Origin, trained_files: list[str]) -> ImageData:
    """Give images the class numbers and the splits that they had in the first run."""
    classes = origin.classes_with(data.likelihood.classes, data.notes)
    numbers = np.array(list(map(classes.index, data.likelihood.classes)))
    old = {
        name: Labelled(pixels, numbers[labels]) for name, (pixels, labels) in data.splits.items()
    }
    dealt = origin.dealt(replace(data, splits=old).row_keys(), data.drawn, data.notes)
    files, splits, places = data.places | {"train": trained_files}, {}, {}
    for name, sources in dealt.parts.items():
        splits[name] = Labelled(*gathered(old, sources))
        places[name] = [
            files[one][at] for one, rows in sources.items() if files[one] for at in rows
        ]
    return replace(
        data,
        likelihood=Categorical(classes),
        splits=splits,
        sizes={name: len(one.labels) for name, one in splits.items()},
        places=places | {"train": []},
        origin=origin,
        keys={EARLIER: dealt.earlier},
    )


def choose_images(
    source: Source, settings: Data, seed: int, test: bool
) -> tuple[overlaps.Chosen, tuple[str, ...], list[str]]:
    """Return each split's images, the splits that were held out and not given, and notes."""
    if settings.task == "regression":
        raise InputError("data.task: regression on images needs your own datasets")
    pools = {"train": source.train, "validation": source.validation}
    pools["test"] = source.test() if source.test and test else None
    keys = {name: Keys(pool.labels) for name, pool in pools.items() if pool}
    picked = choose_rows(keys, settings, seed, test, source.test is not None, len(source.classes))
    chosen = {split: (pools[name] or source.train, rows) for split, (name, rows) in picked.items()}
    notes = list(source.notes)
    if source.test is None and not settings.folds and source.train.paths:
        notes.append("There is no test folder, so data.test_fraction of the images is held out")
    if source.train.paths:
        with error_context("data.source"):
            chosen = overlaps.without_shared_files(chosen, notes)
    return chosen, drawn_splits(picked), notes


def format_for(
    source: Source,
    sizes: list[tuple[int, int]],
    settings: Data,
    published: ImageFormat | None,
    notes: list[str],
) -> ImageFormat:
    """Choose how images are resized, given the `sizes` of some. `with_moments` completes it."""
    short, long = np.median(list(map(sorted, sizes)), axis=0)
    usual = source.size or int(np.clip(short, 2, LARGEST_DEFAULT_SIZE))
    form = published or ImageFormat(usual, source.channels)
    if long > 1.5 * short:
        notes.append(
            f"Images are cropped to their central square, about {short / long:.0%} of each"
        )
    _given_moments(settings, form.channels)  # Refuses wrong ones before any image is decoded.
    return replace(form, size=settings.image_size or form.size)


def with_moments(
    form: ImageFormat, counts: NDArray[np.int64] | None, settings: Data
) -> ImageFormat:
    """Add the means and deviations that are set, or else those of the training `histograms`."""
    own = {} if counts is None else _moments(counts)
    return replace(form, **(own | _given_moments(settings, form.channels)))


def _extra_pool(
    source: Path | str, key: str, experiment: Experiment, scratch: Path, notes: list[str]
) -> tuple[Pool, list[str]]:
    """Return the images to score in a folder, an archive or a known set, and their classes."""
    if isinstance(source, Path):
        root = archives.unpacked(source, scratch / "all", experiment.data.encoding)
        return folders.scored_pool(root, key, key == SECOND, scratch / "all", notes)
    whole = known.source_of(source, experiment.evaluate.root, scratch, "evaluate")
    return whole.test() if whole.test else whole.train, whole.classes


def file_names(pool: Pool, rows: RowNumbers) -> list[str]:
    """Name images without their folders, since an image's folder tells its class."""
    return [escaped(PurePath(pool.paths[row]).name) for row in rows] if pool.paths else []


def histograms(pixels: NDArray[np.uint8]) -> NDArray[np.int64]:
    channels = torch.from_numpy(pixels).unbind(-1)
    return torch.stack([torch.bincount(one.flatten(), minlength=256) for one in channels]).numpy()


def _moments(by_channel: NDArray[np.int64]) -> dict[str, Any]:
    """Compute each channel's mean and standard deviation exactly, without a float copy."""
    levels = np.arange(256)
    means, stds = [], []
    for counts in by_channel:
        means.append(float(np.average(levels, weights=counts)))
        stds.append(float(np.average((levels - means[-1]) ** 2, weights=counts)) ** 0.5 or 1.0)
    return {"mean": means, "std": stds}


def _given_moments(settings: Data, channels: int) -> dict[str, Any]:
    given = {key: values for key in ("mean", "std") if (values := getattr(settings, key))}
    for key, values in given.items():
        if len(values) not in (1, channels):
            raise InputError(f"data.{key}: has {len(values)} values for {channels} channel(s)")
    return {key: (255 * np.resize(values, channels)).tolist() for key, values in given.items()}

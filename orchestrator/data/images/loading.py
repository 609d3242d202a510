"""Split an experiment's images, and decode them into memory or prepare to stream them."""

import base64
import hashlib
import io
import os
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PurePath
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from members.data.images import Images
from members.data.preprocessing.images import ImageFiles, ImageFormat, as_shown
from members.data.preprocessing.names import escaped
from members.data.shifts import IMAGE_SHIFTS
from members.errors import InputError, error_context
from members.likelihoods import Categorical
from orchestrator.data.dataset import (
    Dataset,
    Device,
    as_tensor,
    check_fits,
    digest_of,
    memory_limit,
)
from orchestrator.data.duplicates import copies_note, fingerprints
from orchestrator.data.extras import SECOND, extra_source, match_classes, split_rows
from orchestrator.data.images import archives, folders, known, overlaps
from orchestrator.data.images.source import Pool, Source
from orchestrator.data.label_noise import with_noise
from orchestrator.data.splits import Keys, RowNumbers, choose_rows, drawn_splits
from orchestrator.settings import Experiment
from orchestrator.settings.sections import Data

LARGEST_DEFAULT_SIZE = 64
LARGEST_SIZE = 8192
DECODED_AT_ONCE_BYTES = 2**22
# The longest side of an image in the report.
THUMBNAIL = 96


class Labelled(NamedTuple):
    """uint8 pixels shaped (rows, height, width, channels). NumPy, so that workers share them."""

    pixels: NDArray[np.uint8] | ImageFiles
    labels: RowNumbers


@dataclass(frozen=True, kw_only=True)
class ImageData(Dataset):
    KIND, SHIFTS = "images", IMAGE_SHIFTS
    preprocessing: ImageFormat
    splits: dict[str, Labelled]
    # For the held-out splits, each image's file name. The known sets have none.
    places: dict[str, list[str]]

    def batches(self, split: str, batch_size: int, device: Device = "cpu") -> Images:
        stored, labels = self.splits[split]
        if isinstance(stored, ImageFiles):
            _check_visible(stored)
        pixels = (
            stored if isinstance(stored, ImageFiles) else self._inputs_on(device, split, stored)
        )
        mean, std = torch.tensor([self.preprocessing.mean, self.preprocessing.std], device=device)
        options = batch_size, self.chosen["augment"], self.channels_last
        return Images(pixels, as_tensor(labels, device), mean, std, *options)

    def targets(self, split: str, batch_size: int) -> Tensor:
        return as_tensor(self.splits[split].labels)

    def describe(self) -> dict[str, Any]:
        return super().describe() | asdict(self.preprocessing)

    @property
    def nbytes(self) -> int:
        stored = (pixels for pixels, _ in self.splits.values())
        return sum((one.paths if isinstance(one, ImageFiles) else one).nbytes for one in stored)

    def defaults(self) -> dict[str, Any]:
        """The settings' own defaults are those for images."""
        return {}

    def place(self, split: str, row: int) -> str:
        return self.places[split][row] if self.places[split] else super().place(split, row)

    def shown(self, split: str, row: int) -> dict[str, Any]:
        pixels = self.batches(split, 1).pixels[row : row + 1].to("cpu")[0]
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
                    data.notes.extend(self._copies_note(pixels, key) if pool.paths else ())
                    found = Labelled(pixels, labels[rows].clip(0))
                    data = data._with_split(
                        split,
                        splits=found,
                        sizes=len(rows),
                        extras=digest_of(pixels, found.labels),
                        places=file_names(pool, rows),
                    )
        return data

    def _copies_note(self, pixels: NDArray[np.uint8], key: str) -> list[str]:
        if isinstance(trained := self.splits["train"].pixels, ImageFiles):
            return []
        names = f"images of evaluate.{key}", "training images"
        return copies_note(fingerprints(pixels), fingerprints(trained), *names)


def load_images(
    source: Source, settings: Data, seed: int, test: bool, published: ImageFormat | None
) -> ImageData:
    """Load the splits. Even streamed images are decoded once, to find broken files early."""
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

    with error_context("data.source"):
        if source.train.paths:
            chosen = overlaps.without_shared_files(chosen, notes)
        first = (as_shown(source.train.image(row)) for row in chosen["train"][1][:32])
        short, long = np.median([sorted(image.size) for image in first], axis=0)
    usual = source.size or int(np.clip(short, 2, LARGEST_DEFAULT_SIZE))
    form = published or ImageFormat(usual, source.channels)
    form = replace(form, size=settings.image_size or form.size)
    if long > 1.5 * short:
        notes.append(
            f"Images are cropped to their central square, about {short / long:.0%} of each"
        )
    given = _given_moments(settings, form.channels)
    sizes = {split: len(rows) for split, (_, rows) in chosen.items()}
    if streams := _should_stream(source, settings, form, sum(sizes.values())):
        notes.append("Images are read from their files in each epoch, by every node")

    splits, digests, counts = {}, {}, np.zeros((form.channels, 256), np.int64)
    hashes = {split: np.empty(size, np.int64) for split, size in sizes.items()}
    for split, (pool, rows) in chosen.items():
        shape = (0 if streams else len(rows), form.size, form.size, form.channels)
        pixels, digest = np.empty(shape, np.uint8), hashlib.sha256()
        for at, block in _decoded(pool, rows, form):
            digest.update(block.data)
            if pool.paths:
                hashes[split][at : at + len(block)] = fingerprints(block)
            if split == "train":
                counts += _histograms(block)
            if not streams:
                pixels[at : at + len(block)] = block
        labels = with_noise(
            pool.labels[rows], len(source.classes), settings.label_noise, seed, split
        )
        digest.update(labels.data)
        digests[split] = digest.hexdigest()
        splits[split] = Labelled(_files(pool, rows, form) if streams else pixels, labels)
    if source.train.paths:
        notes += overlaps.duplicate_notes(chosen, hashes)
    form = replace(form, **(({} if published else _moments(counts)) | given))
    return ImageData(
        likelihood=Categorical(source.classes),
        shape=(form.channels, form.size, form.size),
        preprocessing=form,
        chosen={"image_size": form.size, "augment": settings.augment or source.augment},
        notes=list(map(escaped, notes)),
        sizes=sizes,
        digests=digests,
        splits=splits,
        drawn=drawn_splits(picked),
        places={split: file_names(*chosen[split]) for split in chosen if split != "train"},
    )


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


def _should_stream(source: Source, settings: Data, form: ImageFormat, rows: int) -> bool:
    needed = rows * form.image_bytes
    streamable = form.size <= LARGEST_SIZE
    if source.persistent and settings.stream is not False and streamable:
        return bool(settings.stream) or needed > memory_limit()
    way = "set data.stream" if source.persistent else "give a plain folder, which can be streamed"
    remedy = "lower data.image_size or data.train_examples"
    what = f"data: {rows:,} images of {form.size}×{form.size}"
    check_fits(needed, what, f"{remedy}, or {way}" if streamable else remedy)
    if settings.stream:
        raise InputError("data.stream: only a plain folder of images can be streamed")
    return False


def _decoded(
    pool: Pool, rows: RowNumbers, form: ImageFormat
) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    step = min(max(DECODED_AT_ONCE_BYTES // form.image_bytes, 1), 1024)
    for at in range(0, len(rows), step):
        with error_context("data.source"):
            block = form.pixels([pool.image(row) for row in rows[at : at + step]])
        yield at, block


def _files(pool: Pool, rows: RowNumbers, form: ImageFormat) -> ImageFiles:
    return ImageFiles(np.array([os.fsencode(pool.paths[row]) for row in rows], np.bytes_), form)


def _check_visible(files: ImageFiles) -> None:
    for path in map(os.fsdecode, files.paths[:1]):
        if not os.access(path, os.R_OK):
            raise InputError(
                f"data.source: a worker cannot read {path}; streamed images must lie at the same "
                "path on every node"
            )


def _histograms(pixels: NDArray[np.uint8]) -> NDArray[np.int64]:
    channels = torch.from_numpy(pixels).unbind(-1)
    return torch.stack([torch.bincount(one.flatten(), minlength=256) for one in channels]).numpy()


def _moments(histograms: NDArray[np.int64]) -> dict[str, Any]:
    """Compute each channel's mean and standard deviation exactly, without a float copy."""
    levels = np.arange(256)
    means, stds = [], []
    for counts in histograms:
        means.append(float(np.average(levels, weights=counts)))
        stds.append(float(np.average((levels - means[-1]) ** 2, weights=counts)) ** 0.5 or 1.0)
    return {"mean": means, "std": stds}


def _given_moments(settings: Data, channels: int) -> dict[str, Any]:
    given = {key: values for key in ("mean", "std") if (values := getattr(settings, key))}
    for key, values in given.items():
        if len(values) not in (1, channels):
            raise InputError(f"data.{key}: has {len(values)} values for {channels} channel(s)")
    return {key: (255 * np.resize(values, channels)).tolist() for key, values in given.items()}

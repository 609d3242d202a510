"""The input format of images, which are resized and cropped to square arrays of 8-bit pixels."""

import base64
import hashlib
import io
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from members.data.preprocessing.decoding import Picture, as_shown
from members.data.preprocessing.formats import EncodedChunks, InputFormat, OrderedBatches
from members.errors import InputError
from members.nn.devices import is_gpu
from members.nn.models import Inputs

# Scaling the shorter side of a thin strip up can take any amount of memory.
MOST_RESIZED_PIXELS = 2**28
# A batch has this many images. On a GPU, one of small images grows to this many pixel values.
BATCH_IMAGES, GPU_BATCH_VALUES = 32, 2**20
# The resampling filters that an ONNX graph reproduces.
ONNX_FILTERS = ("bilinear", "bicubic", "lanczos")


@dataclass(frozen=True)
class ImageFormat(InputFormat):
    """Keeps the central `crop` share of an image, resizes it to `size`, and normalises it.

    `mean` and `std` are on the scale 0 to 255. `resample` names one of Pillow's filters.
    """

    kind = "images"
    drift_names = ("brightness", "contrast", "sharpness", "saturation")

    size: int
    channels: int = 3
    crop: float = 1.0
    resample: str = "bicubic"
    mean: Sequence[float] = ()
    std: Sequence[float] = ()

    @property
    def image_bytes(self) -> int:
        return self.size**2 * self.channels

    @property
    def short_side(self) -> int:
        """The length that an image's shorter side is resized to, before it is cropped."""
        return int(self.size / self.crop + 1e-6)

    @property
    def why_not_onnx(self) -> str:
        if self.resample in ONNX_FILTERS:
            return ""
        return (
            f"this network's images are resized with the {self.resample} filter, and the graph "
            f"has only {', '.join(ONNX_FILTERS)}"
        )

    def pixels(self, pictures: Sequence[Picture]) -> NDArray[np.uint8]:
        """Decode and resize on several threads, to an array (rows, height, width, channels)."""
        pixels = np.empty((len(pictures), self.size, self.size, self.channels), dtype=np.uint8)

        def fill(rows: range) -> None:
            for row in rows:
                pixels[row] = np.asarray(self._fitted(pictures[row])).reshape(pixels.shape[1:])

        if (threads := min(torch.get_num_threads(), len(pictures))) < 2:
            fill(range(len(pictures)))
            return pixels
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(fill, (range(at, len(pictures), threads) for at in range(threads))))
        return pixels

    def chunks(self, inputs: Any, rows: int) -> EncodedChunks:
        if (fitted := self._as_fitted(inputs)) is not None:
            return (fitted[at : at + rows].copy() for at in range(0, len(fitted), rows)), []
        pictures = as_pictures(inputs)
        return (self.pixels(pictures[at : at + rows]) for at in range(0, len(pictures), rows)), []

    def identities(self, inputs: Any) -> pd.DataFrame:
        return pd.concat(map(pixel_identities, self.chunks(inputs, BATCH_IMAGES)[0]))

    def batches(
        self, encoded: Tensor, size: int | None, device: torch.device, channels_last: bool
    ) -> OrderedBatches:
        mean, std = torch.tensor([self.mean, self.std], device=device)
        floats = normalised(encoded.to(device).permute(0, 3, 1, 2), mean, std, channels_last)
        on_gpu = GPU_BATCH_VALUES // self.image_bytes if is_gpu(device) else 0
        return floats.split(size or max(on_gpu, BATCH_IMAGES)), None

    def unbatched(self, batch: Inputs) -> Tensor:
        mean, std = torch.tensor([self.mean, self.std])
        return (batch.permute(0, 2, 3, 1) * std + mean).round()

    def drift_measures(self, encoded: Tensor) -> NDArray[np.float32]:
        return torch.cat([_drift_measures(some.float()) for some in encoded.split(64)]).numpy()

    def schema(self) -> dict[str, Any]:
        return {"type": "string", "contentEncoding": "base64"}

    def example(self) -> Any:
        Image.new("RGB", (1, 1), "grey").save(file := io.BytesIO(), "PNG")
        return base64.b64encode(file.getvalue()).decode()

    def _as_fitted(self, inputs: Any) -> NDArray[np.uint8] | None:
        """Return the pixels of a tensor or an array that needs no resizing, or else None."""
        if isinstance(inputs, Tensor) and inputs.ndim == 4 and inputs.dtype == torch.uint8:
            inputs = inputs.permute(0, 2, 3, 1).numpy(force=True)
        if not isinstance(inputs, np.ndarray) or inputs.dtype != np.uint8 or self.crop != 1:
            return None
        return inputs if inputs.shape[1:] == (self.size, self.size, self.channels) else None

    def _fitted(self, picture: Picture) -> Image.Image:
        image = as_shown(picture).convert("RGB" if self.channels == 3 else "L")
        resample = Image.Resampling[self.resample.upper()]
        if self.crop == 1:
            square = (self.size, self.size)
            return image if image.size == square else ImageOps.fit(image, square, resample)
        # The roundings are those of torchvision's Resize and CenterCrop, which timm uses too.
        width, height = (int(self.short_side * side / min(image.size)) for side in image.size)
        if width * height > MOST_RESIZED_PIXELS:
            name = "an image" if isinstance(picture, Image.Image) else f"the image {picture}"
            raise InputError(
                f"{name} would be resized from {image.width}×{image.height} to {width}×{height}, "
                f"and the limit is {MOST_RESIZED_PIXELS:,} pixels; crop it"
            )
        left, top = (round((side - self.size) / 2) for side in (width, height))
        image = image.resize((width, height), resample)
        return image.crop((left, top, left + self.size, top + self.size))


def normalised(images: Tensor, mean: Tensor, std: Tensor, channels_last: bool) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    floats = images.to(torch.float32, memory_format=layout)
    return floats.sub_(mean[:, None, None]).div_(std[:, None, None])


def _drift_measures(pixels: Tensor) -> Tensor:
    """Measure images. Sharpness is the mean step between neighbouring pixels, over the contrast."""
    grey = pixels.mean(dim=3)
    contrast, brightness = torch.std_mean(grey, dim=(1, 2), correction=0)
    steps = sum(grey.diff(dim=at).abs().sum(dim=(1, 2)) for at in (1, 2)) / grey[0].numel()
    saturation = (pixels.amax(dim=3) - pixels.amin(dim=3)).mean(dim=(1, 2))
    return torch.stack([brightness, contrast, steps / (contrast + 1), saturation], dim=1)


def as_pictures(inputs: Any) -> list[Picture]:
    """Convert one image, a list of them, or a batch in a tensor or an array to a list."""
    if isinstance(inputs, Image.Image | str | os.PathLike):
        return [inputs]
    if isinstance(inputs, np.ndarray) and inputs.ndim == 1 and inputs.dtype.kind in "OU":
        inputs = inputs.tolist()
    if isinstance(inputs, Tensor | np.ndarray):
        return list(map(_from_array, inputs if inputs.ndim == 4 else [inputs]))
    is_table = isinstance(inputs, Mapping) or hasattr(inputs, "columns")
    is_sequence = isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")
    if is_table or not is_sequence or isinstance(inputs, bytes):
        raise _not_an_image(type(inputs).__name__)
    return [
        one if isinstance(one, Image.Image | str | os.PathLike) else _from_array(one)
        for one in inputs
    ]


def _from_array(pixels: Any) -> Image.Image:
    """Convert a tensor (channels first, as in PyTorch) or an array (channels last) to an image."""
    if isinstance(pixels, Tensor):
        tensor = pixels.detach().cpu()
        array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    else:
        try:
            array = np.asarray(pixels)
        except (ValueError, TypeError, RuntimeError) as error:
            raise _not_an_image(f"a {type(pixels).__name__} that makes no array") from error
    given = f"{array.dtype} shaped {list(array.shape)}"
    # The rows of one colour image, given as nested lists, would pass for many grey images.
    row_of_colours = isinstance(pixels, list) and array.ndim == 2 and array.shape[1] in (1, 3, 4)
    if array.ndim not in (2, 3) or not array.size or row_of_colours:
        raise _not_an_image(given)
    channels_first = isinstance(pixels, Tensor) and array.ndim == 3
    array = array.transpose(1, 2, 0) if channels_first else np.atleast_3d(array)
    if array.dtype.kind == "f":
        if not 0 <= array.min() <= array.max() <= 1:
            raise _not_an_image(f"{given}, from {array.min():g} to {array.max():g}")
        array = (array * 255).round().astype(np.uint8)
    if array.dtype != np.uint8 or array.shape[2] not in (1, 3, 4):
        raise _not_an_image(given)
    return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)


def _not_an_image(given: str) -> InputError:
    return InputError(
        "an image is a path, a PIL image, a tensor (channels, height, width) or an array "
        "(height, width, channels), of uint8 or of floats from 0 to 1 that are not normalised; "
        f"got {given}"
    )


def pixel_identities(pixels: NDArray[np.uint8]) -> pd.DataFrame:
    """Return the `identities` of images that are resized and cropped already."""
    return pd.DataFrame({0: [hashlib.sha256(one.tobytes()).hexdigest() for one in pixels]})

"""Image files of any size and kind, as square arrays of 8-bit pixels."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch import Tensor

from members.errors import InputError

Picture = Image.Image | str | os.PathLike[str]


@dataclass(frozen=True)
class ImageFormat:
    """Keep the central `crop` of the shorter side, at `size` pixels, then normalise by channel.

    `mean` and `std` are on the scale 0 to 255. `resample` names one of Pillow's filters.
    """

    size: int
    channels: int = 3
    crop: float = 1.0
    resample: str = "bicubic"
    mean: Sequence[float] = ()
    std: Sequence[float] = ()

    @property
    def image_bytes(self) -> int:
        return self.size**2 * self.channels

    def pixels(self, pictures: Sequence[Picture]) -> NDArray[np.uint8]:
        """Shaped (rows, height, width, channels). Pillow decodes on several threads at once."""
        pixels = np.empty((len(pictures), self.size, self.size, self.channels), dtype=np.uint8)

        def fill(rows: range) -> None:
            for row in rows:
                pixels[row] = np.asarray(self._fitted(pictures[row])).reshape(pixels.shape[1:])

        threads = torch.get_num_threads()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(fill, (range(at, len(pictures), threads) for at in range(threads))))
        return pixels

    def _fitted(self, picture: Picture) -> Image.Image:
        image = as_shown(picture).convert("RGB" if self.channels == 3 else "L")
        resample = Image.Resampling[self.resample.upper()]
        if self.crop == 1:
            square = (self.size, self.size)
            return image if image.size == square else ImageOps.fit(image, square, resample)
        # The roundings are those of torchvision's Resize and CenterCrop, which timm uses too.
        short = int(self.size / self.crop + 1e-6)
        width, height = (int(short * side / min(image.size)) for side in image.size)
        left, top = (round((side - self.size) / 2) for side in (width, height))
        image = image.resize((width, height), resample)
        return image.crop((left, top, left + self.size, top + self.size))


@dataclass(frozen=True, eq=False)
class ImageFiles:
    """Stands for a tensor of pixels: rows are chosen freely, and decoded when they go to a device.

    `paths` holds encoded paths, which take little room and are shared between processes.
    """

    paths: NDArray[np.bytes_]
    format: ImageFormat

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self.paths), self.format.size, self.format.size, self.format.channels

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return replace(self, paths=self.paths[rows if isinstance(rows, slice) else rows.tolist()])

    def to(self, device: torch.device | str) -> Tensor:
        pixels = self.format.pixels(list(map(os.fsdecode, self.paths)))
        return torch.from_numpy(pixels).to(device)


def as_shown(picture: Picture) -> Image.Image:
    """As a viewer shows it: upright, 8 bits a channel, with white behind what is transparent."""
    if isinstance(picture, Image.Image):
        return _eight_bits(ImageOps.exif_transpose(picture), "an image")
    try:
        with Image.open(picture) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"the image {picture} cannot be read ({error})") from error
    return _eight_bits(image, str(picture))


def _eight_bits(image: Image.Image, name: str) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        levels = np.asarray(image)
        # Scanners often fill only the low bits, and how many cannot be told from one image.
        if not image.mode.startswith("I;16") or 0 < levels.max() < 2**12:
            raise InputError(
                f"the range of {name} is unclear (its pixels reach {levels.max():g}); save the "
                "images with 8 bits, or as PNG or TIFF that spans all of 16 bits"
            )
        image = Image.fromarray((levels >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def as_pictures(inputs: Any) -> list[Picture]:
    """What a caller may give for images: one, a list, or a batch in a tensor or an array."""
    if isinstance(inputs, Image.Image | str | os.PathLike):
        return [inputs]
    if isinstance(inputs, Tensor | np.ndarray):
        return list(map(_from_array, inputs if inputs.ndim == 4 else [inputs]))
    return [
        one if isinstance(one, Image.Image | str | os.PathLike) else _from_array(one)
        for one in inputs
    ]


def _from_array(pixels: Any) -> Image.Image:
    """Tensors have their channels first, as in PyTorch; arrays last, as in Pillow."""
    if isinstance(pixels, Tensor) and pixels.ndim == 3:
        pixels = pixels.detach().cpu().permute(1, 2, 0)
    array = np.atleast_3d(pixels)
    if array.dtype.kind == "f" and 0 <= array.min() <= array.max() <= 1:
        array = (array * 255).round().astype(np.uint8)
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] not in (1, 3, 4):
        raise InputError(
            "an image is a path, a PIL image, a tensor (channels, height, width) or an array "
            "(height, width, channels), of uint8 or of floats from 0 to 1 that are not normalised; "
            f"got {array.dtype} shaped {list(array.shape)}"
        )
    return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)

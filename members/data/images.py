"""Serve batches of images, which stay as uint8 until they are needed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from members.data.batches import GatheredBatches
from members.data.preprocessing.images import normalised
from members.data.shifts import shifted
from members.nn.models import Batch
from members.nn.transfer import gathered, send
from members.seeds import derive_seed, seeded_generator

Augment = Literal["none", "crop", "crop_flip"]


@dataclass(frozen=True, eq=False)
class Images(GatheredBatches):
    """Batches of images. `pixels` is uint8, (rows, height, width, channels), and is only read.

    `mean` and `std` hold one value a channel, on the scale 0 to 255. Batches are made on the
    device of `labels`, wherever the pixels are.
    """

    PER_ROW = ("labels", "pixels")
    pixels: Tensor
    labels: Tensor
    mean: Tensor
    std: Tensor
    batch_size: int
    augment: Augment = "none"
    channels_last: bool = True
    # The first row's number in its split, by which corruptions are seeded.
    first_row: int = 0

    def batch(self, rows: slice) -> Batch:
        return self.inputs(rows), self.labels[rows]

    def inputs(self, rows: slice) -> Tensor:
        return self._normalised(self._channels_first(rows))

    def shifted(self, rows: slice, shift: str, severity: int, seed: int) -> Batch:
        return self.shifted_inputs(rows, shift, severity, seed), self.labels[rows]

    def shifted_inputs(self, rows: slice, shift: str, severity: int, seed: int) -> Tensor:
        indices: Sequence[int] = range(len(self.labels))[rows]
        seeds = [derive_seed(seed, shift, severity, self.first_row + row) for row in indices]
        return self._normalised(shifted(self._channels_first(rows), shift, severity, seeds))

    def _flat_batches(self, seeds: Sequence[int], start: int) -> Iterator[Batch]:
        pad = max(min(self.pixels.shape[1:3]) // 8, 1)
        choices = torch.stack([self._choices(seed, pad) for seed in seeds], dim=1)
        device, batches = self.labels.device, self._slices(start)
        sent = send(choices, device)
        loaded = gathered(self.pixels, choices[0], batches, device)
        for rows, pixels in zip(batches, loaded, strict=True):
            order, *window = sent[:, :, rows].flatten(1)
            if self.augment != "none":
                pixels = _crop_and_flip(pixels, pad, *window)
            yield self._normalised(pixels.permute(0, 3, 1, 2)), self.labels[order]

    def _choices(self, seed: int, pad: int) -> Tensor:
        """Return an epoch's order of rows, and the top, left and flip of each crop."""
        count, generator = self.rows, seeded_generator(seed)
        return torch.stack(
            [
                torch.randperm(count, generator=generator),
                torch.randint(2 * pad + 1, (count,), generator=generator),
                torch.randint(2 * pad + 1, (count,), generator=generator),
                torch.randint(1 + (self.augment == "crop_flip"), (count,), generator=generator),
            ]
        )

    def _channels_first(self, rows: slice) -> Tensor:
        return send(self.pixels[rows], self.labels.device).permute(0, 3, 1, 2)

    def _normalised(self, images: Tensor) -> Tensor:
        return normalised(images, self.mean, self.std, self.channels_last)


def _crop_and_flip(pixels: Tensor, pad: int, top: Tensor, left: Tensor, flip: Tensor) -> Tensor:
    """Pad with black, then take each image's own window, mirrored or not, in one gather."""
    image, down, across = (torch.arange(n, device=pixels.device) for n in pixels.shape[:3])
    rows = top[:, None] + down
    columns = left[:, None] + torch.where(flip[:, None].bool(), across.flip(0), across)
    padded = functional.pad(pixels, (0, 0, pad, pad, pad, pad))
    return padded[image[:, None, None], rows[:, :, None], columns[:, None, :]]

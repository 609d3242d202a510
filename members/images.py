"""Images that stay on the device as uint8, and become augmented floats a batch at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, Self

import torch
from torch import Tensor
from torch.nn import functional

from members.models import Batch
from members.seeds import derive_seed, seeded_generator
from members.shifts import shifted

Augment = Literal["none", "crop", "crop_flip"]


def batch_slices(rows: int, size: int) -> list[slice]:
    """Cover the rows. A last lone row joins the batch before it: batch norm needs two."""
    starts = list(range(0, rows, size))
    if len(starts) > 1 and starts[-1] == rows - 1:
        starts.pop()
    return [slice(start, stop) for start, stop in pairwise([*starts, rows])]


@dataclass(frozen=True, eq=False)
class Images:
    """`pixels` is uint8, shaped (rows, height, width, channels), and is never written to.

    `mean` and `std` hold one value a channel, on the scale 0 to 255.
    """

    pixels: Tensor
    labels: Tensor
    mean: Tensor
    std: Tensor
    batch_size: int
    augment: Augment = "none"
    channels_last: bool = True

    def __len__(self) -> int:
        """Batches in an epoch."""
        return len(batch_slices(len(self.labels), self.batch_size))

    def __iter__(self) -> Iterator[Batch]:
        """Batches in order, not augmented."""
        for rows in batch_slices(len(self.labels), self.batch_size):
            yield self.inputs(rows), self.labels[rows]

    def subset(self, rows: Tensor) -> Self:
        return replace(self, pixels=self.pixels[rows], labels=self.labels[rows])

    def inputs(self, rows: slice) -> Tensor:
        return self._normalised(self.pixels[rows].permute(0, 3, 1, 2))

    def shifted_inputs(self, rows: slice, shift: str, severity: int, seed: int) -> Tensor:
        indices: Sequence[int] = range(len(self.labels))[rows]
        seeds = [derive_seed(seed, shift, severity, row) for row in indices]
        return self._normalised(
            shifted(self.pixels[rows].permute(0, 3, 1, 2), shift, severity, seeds)
        )

    def epoch(self, seed: int, start: int = 0) -> Iterator[Batch]:
        """Shuffled, augmented batches from the `start`-th on. The seed alone decides them."""
        count, height, width, _ = self.pixels.shape
        pad = max(min(height, width) // 8, 1)
        generator = seeded_generator(seed)
        # One transfer an epoch, so that no step waits for the host.
        order, top, left, flip = torch.stack(
            [
                torch.randperm(count, generator=generator),
                torch.randint(2 * pad + 1, (count,), generator=generator),
                torch.randint(2 * pad + 1, (count,), generator=generator),
                torch.randint(1 + (self.augment == "crop_flip"), (count,), generator=generator),
            ]
        ).to(self.pixels.device)
        for rows in batch_slices(count, self.batch_size)[start:]:
            pixels = self.pixels.index_select(0, order[rows])
            if self.augment != "none":
                pixels = _crop_and_flip(pixels, pad, top[rows], left[rows], flip[rows])
            yield self._normalised(pixels.permute(0, 3, 1, 2)), self.labels[order[rows]]

    def _normalised(self, images: Tensor) -> Tensor:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        floats = images.to(torch.float32, memory_format=layout)
        return floats.sub_(self.mean[:, None, None]).div_(self.std[:, None, None])


def _crop_and_flip(pixels: Tensor, pad: int, top: Tensor, left: Tensor, flip: Tensor) -> Tensor:
    """Pad with black, then take each image's own window, mirrored or not, in one gather."""
    image, down, across = (torch.arange(n, device=pixels.device) for n in pixels.shape[:3])
    rows = top[:, None] + down
    columns = left[:, None] + torch.where(flip[:, None].bool(), across.flip(0), across)
    padded = functional.pad(pixels, (0, 0, pad, pad, pad, pad))
    return padded[image[:, None, None], rows[:, :, None], columns[:, None, :]]

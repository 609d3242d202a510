"""Corruptions of test images, each at five severities."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from members.seeds import seeded_generator


def gaussian_blur(images: Tensor, sigma: float, seeds: Sequence[int]) -> Tensor:
    """σ is in pixels. The kernel ends at 4σ, and edge pixels repeat outwards."""
    radius = int(4 * sigma + 0.5)
    offsets = torch.arange(-radius, radius + 1, device=images.device, dtype=images.dtype)
    line = torch.softmax(-0.5 * (offsets / sigma) ** 2, dim=0)
    channels = images.shape[1]
    images = functional.pad(images, [radius] * 4, mode="replicate")
    for kernel in (line[:, None], line[None, :]):
        images = functional.conv2d(images, kernel.expand(channels, 1, -1, -1), groups=channels)
    return images


def gaussian_noise(images: Tensor, sigma: float, seeds: Sequence[int]) -> Tensor:
    """σ is a share of the pixel range. Each row has its own seed, so batching changes nothing."""
    noise = [torch.randn(images.shape[1:], generator=seeded_generator(seed)) for seed in seeds]
    return images + sigma * torch.stack(noise).to(images.device)


class Shift(NamedTuple):
    corrupt: Callable[[Tensor, float, Sequence[int]], Tensor]
    sigmas: tuple[float, ...]


SHIFTS = {
    "gaussian_blur": Shift(gaussian_blur, (0.4, 0.6, 0.7, 0.8, 1.0)),
    "gaussian_noise": Shift(gaussian_noise, (0.04, 0.06, 0.08, 0.09, 0.10)),
}


def shifted(images: Tensor, shift: str, severity: int, seeds: Sequence[int]) -> Tensor:
    """Corrupt uint8 images shaped (rows, channels, height, width); the result is uint8 too."""
    corrupt, sigmas = SHIFTS[shift]
    corrupted = corrupt(images / 255, sigmas[severity - 1], seeds)
    return (corrupted * 255).round().clamp(0, 255).to(torch.uint8)

"""What every source of data provides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from members.images import Augment


@dataclass(frozen=True)
class Pool:
    """Labelled images that are decoded only if a split takes them."""

    labels: NDArray[np.int64]
    image: Callable[[int], Image.Image]


@dataclass(frozen=True)
class Source:
    """`size` and `augment` are the defaults that suit these images. `test` opens its pool."""

    classes: list[str]
    channels: int
    size: int | None
    augment: Augment
    train: Pool
    test: Callable[[], Pool] | None = None
    validation: Pool | None = None
    notes: Sequence[str] = ()

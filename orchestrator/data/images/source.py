"""What every source of images provides."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from members.data.images import Augment
from members.data.preprocessing.images import Picture


@dataclass(frozen=True)
class Pool:
    """Labelled images that are decoded only if a split takes them. Those in files have `paths`."""

    labels: NDArray[np.int64]
    image: Callable[[int], Picture]
    paths: Sequence[str] | None = None


@dataclass(frozen=True)
class Source:
    """`size` and `augment` are the defaults that suit these images. `test` opens its pool.

    `lasts` says that the pools' files will still be there during training.
    """

    classes: list[str]
    channels: int
    size: int | None
    augment: Augment
    train: Pool
    test: Callable[[], Pool] | None = None
    validation: Pool | None = None
    notes: Sequence[str] = ()
    lasts: bool = False

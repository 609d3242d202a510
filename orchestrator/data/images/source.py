"""The common form of every source of images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from members.data.images import Augment
from members.data.preprocessing.images import Picture


@dataclass(frozen=True)
class Pool:
    """Images that splits are drawn from. `image(row)` gives one; only files have `paths`."""

    labels: NDArray[np.int64]
    image: Callable[[int], Picture]
    paths: Sequence[str] = ()


@dataclass(frozen=True)
class Source:
    """A set of images. `size` and `augment` are its defaults, and `test()` opens its test pool."""

    classes: list[str]
    channels: int
    size: int | None
    augment: Augment
    train: Pool
    test: Callable[[], Pool] | None = None
    validation: Pool | None = None
    notes: Sequence[str] = ()

"""Serve labelled rows in batches: in order for evaluation, or shuffled by a seed for training."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar, Protocol, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from members.nn.models import Batch
from members.nn.transfer import gathered, send
from members.seeds import seeded_generator


def batch_count(rows: int, size: int) -> int:
    """Count the batches. A last single row joins the previous batch: batch norm needs two."""
    return -(-rows // size) - (rows > 1 and (rows - 1) % size == 0)


def batch_slices(rows: int, size: int) -> list[slice]:
    """Cut rows into `batch_count` batches."""
    starts = range(0, batch_count(rows, size) * size, size)
    return [slice(start, stop) for start, stop in pairwise([*starts, rows])]


class TrainingRows(Protocol):
    """What training and the batch-norm refresh need. It has no random access, so a stream fits."""

    def __len__(self) -> int:
        """Count the batches of an epoch."""

    def epoch(self, seed: int, start: int = 0) -> Iterator[Batch]:
        """Yield shuffled, augmented batches from number `start` on. The seed decides them."""

    def sample(self, rows: int, seed: int) -> "Batches":
        """Return up to that many random rows. With one seed, a smaller sample starts a larger."""


class Batches(ABC):
    """Labelled rows with random access. Iterating gives batches in order, without augmentation.

    Subclasses are dataclasses, and implement `TrainingRows`.
    """

    # The fields that hold an entry for each row, unless they are None. The first never is.
    PER_ROW: ClassVar[tuple[str, ...]]
    batch_size: int
    # If rows have weights, an epoch draws each in proportion to its own.
    weights: Tensor | None = None

    @property
    def rows(self) -> int:
        return len(getattr(self, self.PER_ROW[0]))

    @property
    def is_weighted(self) -> bool:
        return self.weights is not None

    @abstractmethod
    def batch(self, rows: slice) -> Batch:
        """Return those rows, not augmented."""

    @abstractmethod
    def epoch(self, seed: int, start: int = 0) -> Iterator[Batch]: ...

    def subset(self, rows: Tensor) -> Self:
        chosen = {
            name: one[rows.numpy() if isinstance(one, np.ndarray) else rows]
            for name in self.PER_ROW
            if (one := getattr(self, name)) is not None
        }
        return replace(self, **chosen)  # type: ignore[type-var]

    def sample(self, rows: int, seed: int) -> Self:
        order = torch.randperm(self.rows, generator=seeded_generator(seed, "rows"))
        return self.subset(order[:rows])

    def shifted(self, rows: slice, shift: str, severity: int, seed: int) -> Batch:
        """Return those rows with corrupted inputs, for a kind of data that has that shift."""
        raise ValueError(f"{type(self).__name__} has no shift '{shift}'")

    def epochs(self, seeds: Sequence[int], start: int = 0) -> Iterator[Batch]:
        """Yield one epoch for each seed, with their batches stacked along a new first dimension."""
        for batches in zip(*(self.epoch(seed, start) for seed in seeds), strict=True):
            yield tree_map(lambda *tensors: torch.stack(tensors), *batches)

    def __len__(self) -> int:
        return batch_count(self.rows, self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        return map(self.batch, batch_slices(self.rows, self.batch_size))

    def _slices(self, start: int) -> list[slice]:
        return batch_slices(self.rows, self.batch_size)[start:]

    def _order(self, seed: int) -> Tensor:
        """Shuffle the rows, or if they have weights, resample them systematically (Kitagawa, 1996).

        A row of 2.4 times the mean weight then comes 2 or 3 times, so the expected loss is the
        weighted one. Unlike a weight on the loss, that survives clipping of the gradient.
        """
        generator = seeded_generator(seed)
        order = torch.randperm(self.rows, generator=generator)
        if self.weights is None:
            return order
        ends = self.weights[order].double().cumsum(0)
        start = torch.rand((), generator=generator, dtype=torch.float64)
        points = (torch.arange(self.rows).double() + start) * ends[-1] / self.rows
        drawn = order[torch.searchsorted(ends, points).clamp_max(self.rows - 1)]
        return drawn[torch.randperm(self.rows, generator=generator)]


class GatheredBatches(Batches):
    """Batches that are gathered for all the members of a stack at once."""

    def epoch(self, seed: int, start: int = 0) -> Iterator[Batch]:
        return self._flat_batches([seed], start)

    def epochs(self, seeds: Sequence[int], start: int = 0) -> Iterator[Batch]:
        for inputs, targets in self._flat_batches(seeds, start):
            yield inputs.unflatten(0, (len(seeds), -1)), targets.unflatten(0, (len(seeds), -1))

    @abstractmethod
    def _flat_batches(self, seeds: Sequence[int], start: int) -> Iterator[Batch]:
        """Yield batches that hold each seed's rows in turn."""


@dataclass(frozen=True, eq=False)
class Vectors(GatheredBatches):
    """Rows of numbers. Batches are copies on the targets' device: a model may work in place.

    `groups` numbers the rows that belong together, from 0. It and `weights` stay on the CPU.
    """

    PER_ROW = ("targets", "features", "weights", "groups")
    features: Tensor
    targets: Tensor
    batch_size: int
    weights: Tensor | None = None
    groups: Tensor | None = None

    def batch(self, rows: slice) -> Batch:
        return send(self.features[rows].clone(), self.targets.device), self.targets[rows]

    def shuffled(self, generator: torch.Generator) -> Tensor:
        """Return the rows in a random order that keeps each group together, to hold some out."""
        if self.groups is None:
            return torch.randperm(self.rows, generator=generator)
        places = torch.randperm(int(self.groups.max()) + 1, generator=generator)
        return places[self.groups].argsort(stable=True)

    def _flat_batches(self, seeds: Sequence[int], start: int) -> Iterator[Batch]:
        order = torch.stack(list(map(self._order, seeds)))
        where = order, self._slices(start), self.targets.device
        return zip(gathered(self.features, *where), gathered(self.targets, *where), strict=True)

"""A posterior's file, from which only the tensors that are used get read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from members import files
from members.files import Readable, Tensors
from members.posteriors.posterior import Posterior


@dataclass(frozen=True)
class StoredPosterior:
    """`unread` may hold a `files.StoredTensor` in place of each tensor, so it cannot be sampled."""

    unread: Posterior

    @classmethod
    def open(cls, path: Readable) -> Self:
        return cls(Posterior.from_stored(*files.read_lazily(path, "posterior"), path))

    @property
    def rank(self) -> int:
        return self.unread.rank

    @property
    def sampled(self) -> Sequence[str]:
        return self.unread.sampled

    def sliced(self, rank: int, sampled: Iterable[str]) -> Self:
        return type(self)(self.unread.sliced(rank, sampled))

    def load(self) -> Posterior:
        """Read all that sampling needs."""
        return _loaded(self.unread)

    def at_mean(self) -> Posterior:
        return _loaded(self.unread.at_mean())

    def column(self, index: int) -> Tensors:
        """Read one snapshot's deviation from the mean."""
        columns = self.unread.deviations
        return {name: files.loaded(columns[name][index : index + 1])[0] for name in columns}

    def last(self) -> Tensors:
        """Read the final weights of training, if they were kept."""
        return _read(self.unread.last)


def _read(tensors: Tensors) -> Tensors:
    return {name: files.loaded(tensor) for name, tensor in tensors.items()}


def _loaded(unread: Posterior) -> Posterior:
    return replace(
        unread,
        mean=_read(unread.mean),
        buffers=_read(unread.buffers),
        variance=_read(unread.variance),
        deviations=_read(unread.deviations),
        last={},
    )

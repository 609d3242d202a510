"""A posterior's file, from which only the tensors that are used get read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

from members import files
from members.files import Readable, Tensors, all_loaded
from members.posteriors.posterior import Posterior


@dataclass(frozen=True)
class StoredPosterior:
    """An open posterior file. `lazy` cannot be sampled, since its tensors may be still unread."""

    lazy: Posterior

    @classmethod
    def open(cls, path: Readable) -> Self:
        return cls(Posterior.from_stored(*files.read_lazily(path, "posterior"), path))

    @property
    def rank(self) -> int:
        return self.lazy.rank

    @property
    def sampled(self) -> Sequence[str]:
        return self.lazy.sampled

    def sliced(self, rank: int, sampled: Iterable[str]) -> Self:
        return type(self)(self.lazy.sliced(rank, sampled))

    def windowed(self, snapshots: int) -> Self:
        """Fit the Gaussian again, to the last snapshots alone.

        The rank must be at least `snapshots`, and the deviations' centre the final mean.
        """
        lazy = self.lazy
        mean, variance, deviations = dict(lazy.mean), {}, {}
        mean |= all_loaded({name: mean[name] for name in lazy.deviations})
        recents = all_loaded({name: one[:snapshots] for name, one in lazy.deviations.items()})
        for name in lazy.deviations:
            recent = recents.pop(name)
            shift = recent.mean(dim=0)
            mean[name], deviations[name] = mean[name] + shift, recent - shift
            variance[name] = deviations[name].abs().square().mean(dim=0)
        return type(self)(
            replace(lazy, snapshots=snapshots, mean=mean, variance=variance, deviations=deviations)
        )

    def load(self) -> Posterior:
        """Read all that sampling needs."""
        return replace(
            self.lazy,
            mean=all_loaded(self.lazy.mean),
            buffers=all_loaded(self.lazy.buffers),
            variance=all_loaded(self.lazy.variance),
            deviations=all_loaded(self.lazy.deviations),
            last={},
        )

    def at_mean(self) -> Posterior:
        return StoredPosterior(self.lazy.at_mean()).load()

    def column(self, index: int) -> Tensors:
        """Read one snapshot's deviation from the mean."""
        columns = self.lazy.deviations
        found = all_loaded({name: one[index : index + 1] for name, one in columns.items()})
        return {name: one[0] for name, one in found.items()}

    def last(self) -> Tensors:
        """Read the final weights of training, if they were kept."""
        return all_loaded(self.lazy.last)


class Snapshots:
    """A posterior that is n stored sets of weights θᵢ, each with a share wᵢ of the prediction:

        p(y | x) = Σᵢ wᵢ p(y | x, θᵢ) / Σᵢ wᵢ

    They are the snapshots of fast geometric ensembling (Garipov et al., 2018), or an MCMC chain's
    samples. Shares are equal unless cycles are weighted (Zhang et al., 2020). Each θᵢ is the mean
    plus one deviation column, which is read when it is first drawn.
    """

    def __init__(self, stored: StoredPosterior) -> None:
        centre = stored.at_mean()
        self.mean, self.buffers, self.stale_norms = centre.mean, centre.buffers, centre.stale_norms
        self.sampled = stored.sampled
        self._column, self._shares = cache(stored.column), stored.lazy.shares

    def draw_keys(self, seed: int, member: int, draws: range) -> Sequence[int]:
        """Return the snapshots' indices. Index 0 is the newest."""
        return draws

    def share(self, key: int) -> float:
        return self._shares[key] if self._shares else 1.0

    def sample_branch(self, key: int, scale: float | None, /) -> Tensors:
        return {name: self.mean[name] + self._column(key)[name] for name in self.sampled}

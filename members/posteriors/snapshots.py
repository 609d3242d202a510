"""A posterior that is a few stored sets of weights: FGE's, or an MCMC chain's."""

from collections.abc import Sequence

from members.files import Tensors
from members.posteriors.posterior import Posterior


class Snapshots:
    """Draws each stored snapshot in turn, as the posterior's mean plus one deviation column."""

    def __init__(self, posterior: Posterior) -> None:
        self.mean, self.buffers = posterior.mean, posterior.buffers
        self.stale_norms = posterior.stale_norms
        self.sampled = posterior.sampled
        self._deviations, self._shares = posterior.deviations, posterior.shares

    def draw_keys(self, seed: int, member: int, draws: range) -> Sequence[int]:
        """Draw 0 is the newest snapshot."""
        return draws

    def share(self, key: int) -> float:
        return self._shares[key] if self._shares else 1.0

    def sample_branch(self, key: int, scale: float | None, /) -> Tensors:
        return {name: self.mean[name] + self._deviations[name][key] for name in self.sampled}

"""A likelihood for skewed, heavy-tailed or many-peaked noise: a mixture of Gaussians."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from members.errors import InputError
from members.likelihoods.normal_mixtures import log_density
from members.likelihoods.regression import Gaussian
from members.likelihoods.regression_prediction import RegressionPrediction
from members.nn.transfer import constants

# A component on a repeated value would otherwise lower the NLL without bound.
LEAST_STD = 1e-3
# softplus(this) = 2, so that an output of 0 stands for the target's mean.
_AT_MEAN = 1.8545865421311408
# A target whose mean is this many standard deviations above zero needs no bound at zero.
FAR_FROM_ZERO = 100
# A mixture's deviation is scored where its usual error is under this share of the target's spread,
# and the deviation is this many times larger. Scoring it everywhere harms the NLL of real tables.
NARROW, INFLATED = 0.05, 1.5


@dataclass(frozen=True)
class GaussianMixture(Gaussian):
    """A mixture density network's likelihood (Bishop, 1994).

    The network outputs the components' means, then their noises, then the logits of their weights.
    If the target is `nonnegative`, a softplus keeps each mean above zero and shrinks its noise
    there, and no quantile is below zero.
    """

    output_meaning: ClassVar[str] = "a mean, a noise and a weight for each component"

    components: int = 5
    nonnegative: bool = False

    @property
    def outputs(self) -> int:  # type: ignore[override]
        return 3 * self.components

    @property
    def nears_zero(self) -> bool:
        """Whether to apply the softplus. Far from zero, it would only cost float32 its digits."""
        return self.nonnegative and self.centre < FAR_FROM_ZERO * self.spread

    def _log_densities(self, scaled: Tensor, *parts: Tensor) -> Tensor:
        means, stds, log_weights = parts
        return (log_density(scaled[..., None], means, stds) + log_weights).logsumexp(dim=-1)

    def _score_and_noises(self, logs: Tensor, scaled: Tensor, *parts: Tensor) -> tuple[Tensor, ...]:
        """Also score the deviation itself, where a narrow mixture's is far above its usual error.

        The NLL barely trains a component of little weight, which can still decide the deviation.
        The added score is that of one Gaussian. It is proper (Dawid and Sebastiani, 1999), so rare
        large errors that really occur keep their share.
        """
        (means, stds, _), weights = parts, parts[2].exp()
        mean, variance = _moments(means, stds, weights)
        std = variance.detach().sqrt()
        usual = (weights * stds.hypot(means - mean[..., None])).sum(dim=-1)
        is_inflated = (usual < NARROW) & (std > INFLATED * usual)
        penalty = variance.log() + (scaled - mean).square() / variance
        return logs.sub(penalty * is_inflated, alpha=0.25), std

    def predict(self, outputs: Tensor) -> RegressionPrediction:
        return self._prediction(*self._parts(outputs.cpu().double()))

    def _prediction(self, means: Tensor, stds: Tensor, log_weights: Tensor) -> RegressionPrediction:
        mean, variance = _moments(means, stds, weights := log_weights.exp())
        mean, std = mean[..., None], variance.sqrt()[..., None]
        shapes = torch.stack([(means - mean) / std, stds / std, weights], dim=-2)
        return RegressionPrediction(
            self.centre + self.spread * mean,
            self.spread * std,
            mean.new_ones(1),
            shapes.unsqueeze(-2).float(),
            mean.new_zeros(()) if self.nonnegative else None,
        )

    def _parts(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the means and deviations on the target's standard scale, and the log weights."""
        if outputs.ndim < 2 or outputs.shape[-1] != self.outputs:
            raise InputError(
                f"the model's output has shape {list(outputs.shape)}; model.components = "
                f"{self.components} needs {self.outputs} numbers last: {self.output_meaning}"
            )
        means, noises, logits = outputs.chunk(3, dim=-1)
        means, stds = self._bounded(means, functional.softplus(noises))
        return means, stds + LEAST_STD, logits.log_softmax(dim=-1)

    def _bounded(self, means: Tensor, stds: Tensor) -> tuple[Tensor, Tensor]:
        half = self.centre / self.spread / 2
        return _above_zero(means, stds, half) if self.nears_zero else (means, stds)


@dataclass(frozen=True)
class StandardMixtures(GaussianMixture):
    """The loss of several standardised targets in one pass. `parts` has each one's likelihood."""

    parts: Sequence[GaussianMixture] = ()

    def _bounded(self, means: Tensor, stds: Tensor) -> tuple[Tensor, Tensor]:
        each = [one.nears_zero * one.centre / one.spread / 2 for one in self.parts]
        halves = constants(each, means.dtype, means.device)[:, None]
        bounded = _above_zero(means, stds, halves.where(is_bounded := halves > 0, 1))
        return bounded[0].where(is_bounded, means), bounded[1].where(is_bounded, stds)


def _above_zero(means: Tensor, stds: Tensor, half: Tensor | float) -> tuple[Tensor, Tensor]:
    """Keep each component's mean positive with a softplus, and shrink its noise near zero.

    `half` is half of the target's mean, in its standard deviations.
    """
    inner = means / half + _AT_MEAN
    return half * (functional.softplus(inner) - 2), stds * inner.sigmoid()


def _moments(means: Tensor, stds: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return a mixture's mean, which has no gradient, and its variance."""
    mean = (weights * means).sum(dim=-1).detach()
    return mean, (weights * (stds.square() + (means - mean[..., None]).square())).sum(dim=-1)

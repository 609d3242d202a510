"""Regression: the Gaussian likelihood and its metrics."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from members.errors import InputError
from members.likelihoods.interface import Likelihood, Metric, Number, Predictive, TaskKind
from members.likelihoods.normal_mixtures import log_density
from members.likelihoods.regression_prediction import RegressionPrediction
from members.likelihoods.scores import Score, WeightsAndGroups, mean_score, share_score

# Keeps the likelihood bounded where a network fits its training rows exactly.
LEAST_STD = 1e-4


def rmse(prediction: RegressionPrediction, targets: Tensor, sample: WeightsAndGroups) -> Score:
    squared = mean_score(prediction.errors(targets), sample)
    return Score(*(None if value is None else math.sqrt(value) for value in squared))


class Quantities(Likelihood):
    """What the likelihoods of all regressions share, such as their metrics."""

    task: ClassVar[TaskKind] = "regression"
    predictive: ClassVar[type[Predictive]] = RegressionPrediction
    takes_beta: ClassVar[bool] = True
    metrics: ClassVar[Mapping[str, Metric]] = {
        # The NLL of a density can be negative, and it shifts with the target's units.
        "nll": lambda p, y, sample: mean_score(-p.log_prob(y), sample, least=-math.inf),
        "rmse": rmse,
        "crps": lambda p, y, sample: mean_score(p.crps(y), sample),
        "coverage": lambda p, y, sample: share_score((p.lower <= y) & (y <= p.upper), sample),
        "width": lambda p, _, sample: mean_score(p.upper - p.lower, sample),
        "total_std": lambda p, _, sample: mean_score(p.std, sample),
        "aleatoric_std": lambda p, _, sample: mean_score(p.aleatoric.sqrt(), sample),
        "epistemic_std": lambda p, _, sample: mean_score(p.epistemic_std, sample),
    }
    main_metrics: ClassVar[tuple[str, ...]] = ("nll", "rmse", "coverage", "width")

    def labelled(self, targets: Tensor) -> Tensor:
        return ~targets.isnan()

    @staticmethod
    def point_sum(errors: Number, rows: int) -> Number:
        return errors

    @staticmethod
    def from_mean(mean: Number) -> Number:
        return mean.sqrt() if isinstance(mean, Tensor) else math.sqrt(mean)


@dataclass(frozen=True)
class Gaussian(Quantities):
    """The heteroscedastic Gaussian likelihood (Nix and Weigend, 1994).

    The network outputs the mean of `(target − centre) / spread`, and a number whose softplus is the
    standard deviation. The loss takes a target beyond `limits` to be at the nearer one.
    """

    output_meaning: ClassVar[str] = "a mean and a noise"
    outputs: ClassVar[int] = 2

    centre: float = 0.0
    spread: float = 1.0
    limits: tuple[float, float] | None = field(default=None, kw_only=True)

    def loss(self, outputs: Tensor, targets: Tensor, beta: float = 0.0) -> Tensor:
        """Return the mean NLL, with the gradient of β-NLL (Seitzer et al., 2022).

        Each target's gradient is weighted by its predicted variance to the power `beta`, so that
        the network keeps learning what is hard to fit. The weights average 1, so that weight decay
        keeps its strength.
        """
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        if outputs.ndim > 1 and targets.shape != outputs.shape[:-1]:
            raise InputError(
                f"outputs shaped {list(outputs.shape)} need targets shaped "
                f"{list(outputs.shape[:-1])}; got {list(targets.shape)}"
            )
        labelled = self.labelled(targets)
        scaled = self.standardised(targets.clamp(*self.limits) if self.limits else targets)
        scaled = scaled.where(labelled, 0).to(outputs.dtype)
        parts, count = self._parts(outputs), labelled.sum()
        each = self._log_densities(scaled, *parts).where(labelled, 0)
        if beta:
            score, noises = self._score_and_noises(each, scaled, *parts)
            weights = noises.detach().pow(2 * beta).where(labelled, 0)
            weights = weights * count / weights.sum().where(count > 0, 1)
            each = each.detach() + weights * (score - score.detach())
        return -each.sum() / count.clamp_min(1)

    def standardised(self, targets: Tensor) -> Tensor:
        return (targets - self.centre) / self.spread

    def slack_unit(self, prediction: Any) -> Tensor:
        return torch.full_like(prediction.mean, self.spread)

    def _parts(self, outputs: Tensor) -> tuple[Tensor, ...]:
        """Return the parameters of each target's distribution, on the standard scale."""
        if outputs.ndim < 2 or outputs.shape[-1] != 2:
            raise InputError(
                f"the model's output has shape {list(outputs.shape)}; regression needs two numbers "
                "last, a mean and a noise"
            )
        means, noise = outputs.unbind(-1)
        return means, functional.softplus(noise) + LEAST_STD

    def _log_densities(self, scaled: Tensor, *parts: Tensor) -> Tensor:
        return log_density(scaled, *parts)

    def _score_and_noises(self, logs: Tensor, scaled: Tensor, *parts: Tensor) -> tuple[Tensor, ...]:
        """Return what β-NLL maximises, given the log densities, and the standard deviations."""
        return logs, parts[1]

    def predict(self, outputs: Tensor) -> RegressionPrediction:
        means, stds = (part[..., None] for part in self._parts(outputs.cpu().double()))
        one = means.new_ones(1)
        return RegressionPrediction(self.centre + self.spread * means, self.spread * stds, one)

    def describe(self) -> dict[str, Any]:
        names = [one.name for one in fields(self) if not one.kw_only]
        return super().describe() | {name: getattr(self, name) for name in names}

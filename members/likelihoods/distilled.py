"""The likelihood of a student: one network that learns an ensemble's predictions.

The student learns the ensemble's distribution (Hinton et al., 2015). Its last outputs are the
logits of the share of the uncertainty that is epistemic, which it learns too.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from members.likelihoods.interface import Likelihood, Predictive

# A regression's student sees this many values of each target, drawn from the ensemble's mixture.
SAMPLES = 32
# The weight of the shares in the loss, and the least share that is learned.
SHARE_WEIGHT, LEAST_SHARE = 0.2, 1e-4


@dataclass(frozen=True)
class Distilled:
    """It is `inner`, the ensemble's likelihood, in all that is not defined here."""

    inner: Likelihood

    predict_labelled = Likelihood.predict_labelled

    def __getattr__(self, name: str) -> Any:
        if name == "inner" or name.startswith("__"):  # Copying asks before there is an `inner`.
            raise AttributeError(name)
        return getattr(self.inner, name)

    @property
    def outputs(self) -> int:
        return self.inner.outputs + self._shares

    @property
    def _shares(self) -> int:
        """Classes have two: of the entropy, and of the largest variance of the probabilities."""
        return (len(self.inner.target_names) or 1) * (1 + self.inner.predictive.discrete)

    def describe(self) -> dict[str, Any]:
        return self.inner.describe() | {"distilled": True}

    def predict(self, outputs: Tensor) -> Predictive:
        own, logits = outputs.split([self.inner.outputs, self._shares], dim=-1)
        whole: Any = self.inner.predict(own)
        shares = (
            logits.cpu().double().sigmoid().reshape(-1, *whole.target_shape[1:], 1 + whole.discrete)
        )
        if not whole.discrete:
            return replace(whole, epistemic_share=shares[..., 0].clamp_max(1 - LEAST_SHARE))
        chances = whole.log_mean.exp()
        variance = shares[..., 1:] * chances * (1 - chances)
        aleatoric = whole.aleatoric * (1 - shares[..., 0])
        return replace(whole, aleatoric=aleatoric, variance=variance, draws=2)

    def lesson(self, teacher: Any, generator: torch.Generator) -> Tensor:
        """Return the targets of `loss`, one row for each of the ensemble's prediction."""
        shares = [teacher.epistemic / teacher.total]
        if teacher.discrete:
            chances = teacher.log_mean.exp()
            shares.append(teacher.variance.sum(dim=-1) / (chances * (1 - chances)).sum(dim=-1))
        logits = torch.stack(shares, dim=-1).nan_to_num(0).logit(LEAST_SHARE).flatten(1)
        if teacher.discrete:
            return torch.cat([teacher.mean, logits], dim=1).float()
        means, stds, weights = teacher.components()
        shape = (*means.shape[:-1], SAMPLES)
        # Stratified sampling, so that few values represent the components well.
        levels = (torch.arange(SAMPLES) + torch.rand(shape, generator=generator).double()) / SAMPLES
        chosen = torch.searchsorted(weights.cumsum(dim=-1), levels).clamp_max(means.shape[-1] - 1)
        noise = torch.randn(shape, generator=generator)
        values = means.gather(-1, chosen) + stds.gather(-1, chosen) * noise
        return torch.cat([values.movedim(-1, 1).flatten(1), logits], dim=1)

    def loss(
        self, outputs: Tensor, lesson: Tensor, beta: float = 0.0, temperature: float = 1.0
    ) -> Tensor:
        """A `temperature` above 1 gives more weight to the unlikely classes."""
        own, logits = outputs.float().split([self.inner.outputs, self._shares], dim=1)
        targets, wanted = lesson[:, : -self._shares], lesson[:, -self._shares :].float()
        if self.inner.task == "classification":
            softened = functional.normalize(targets ** (1 / temperature), p=1)
            fit = temperature**2 * functional.cross_entropy(own / temperature, softened)
        elif self.inner.task == "multilabel":
            fit = functional.binary_cross_entropy_with_logits(own, targets) * own.shape[1]
        else:
            inner: Any = self.inner
            targets = targets.reshape(-1, self._shares) if inner.target_names else targets.flatten()
            fit = inner.loss(own[:, None].expand(-1, SAMPLES, -1).flatten(0, 1), targets, beta)
        return (
            fit + SHARE_WEIGHT * functional.smooth_l1_loss(logits, wanted, reduction="none").mean()
        )

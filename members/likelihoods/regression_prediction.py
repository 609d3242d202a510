"""The predictive distribution of a regression: a mixture for each row."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import NormalDist
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from members.ambient import without_autocast
from members.errors import InputError
from members.likelihoods.interface import Calibrator, Columns, RowFields, TaskKind, by_draw
from members.likelihoods.normal_mixtures import NormalMixture, in_blocks, log_density
from members.likelihoods.scores import PLAIN, WeightsAndGroups
from members.nn.inputs import as_targets

# The levels of `lower` and `upper`, before any calibration.
ENDS = 0.025, 0.975


@dataclass(frozen=True, eq=False)
class RegressionPrediction(RowFields):
    """A mixture for each row, of one distribution for each draw.

    `means` and `stds` are in the target's units, with the draws last, and `weights` sums to one.
    `total`, `aleatoric` and `epistemic` are variances. No quantile is below `floor`, which is one
    number, or one for each target.

    Each draw is a Gaussian, unless `shapes` makes it a mixture of several. `shapes` is shaped
    (..., 3, draws, components). Its three entries are the components' means, their deviations and
    their weights. The first two are standardised by the draw's own mean and deviation.

    A predictor also sets the rest. `reach` is the conformal threshold of `lower` and `upper`, for
    each named target or the only one. `outside` marks the input columns in which a row is unlike
    training. `slack` moves a target's bounds outward, and empties them if it is infinite. A student
    has one draw, and gives the `epistemic_share` of each target's variance.
    """

    task: ClassVar[TaskKind] = "regression"
    discrete: ClassVar[bool] = False
    missing: ClassVar[float] = math.nan
    outlier_nll: ClassVar[float] = 10.0  # 4.5 standard deviations: real errors have heavy tails.
    region_metric: ClassVar[str] = "conformal_width"

    means: Tensor
    stds: Tensor
    weights: Tensor
    shapes: Tensor | None = None
    floor: Tensor | None = None
    reach: Sequence[float | None] = field(default=(), kw_only=True)
    outside: Tensor | None = field(default=None, kw_only=True)
    slack: Tensor | None = field(default=None, kw_only=True)
    epistemic_share: Tensor | None = field(default=None, kw_only=True)

    @property
    def draws(self) -> int:
        return len(self.weights)

    @property
    def target_shape(self) -> torch.Size:
        return self.means.shape[:-1]

    @property
    def mean(self) -> Tensor:
        return self._over_draws(self.means)

    @property
    def std(self) -> Tensor:
        return self.total.sqrt()

    @property
    def total(self) -> Tensor:
        epistemic = self.epistemic
        return self.aleatoric if epistemic is None else self.aleatoric + epistemic

    @property
    def aleatoric(self) -> Tensor:
        """The mean of the draws' own variances."""
        variance = self._over_draws(self.stds.square())
        return variance if self.epistemic_share is None else variance * (1 - self.epistemic_share)

    @property
    def epistemic(self) -> Tensor | None:
        """The variance of the draws' means. None when there is one draw."""
        if self.epistemic_share is not None:
            return self._over_draws(self.stds.square()) * self.epistemic_share
        if self.draws == 1:
            return None
        return self._over_draws((self.means - self.mean[..., None]).square())

    @property
    def epistemic_std(self) -> Tensor | None:
        return None if (variance := self.epistemic) is None else variance.sqrt()

    def _over_draws(self, values: Tensor) -> Tensor:
        with without_autocast():
            return values @ self.weights.to(values.dtype)

    @property
    def lower(self) -> Tensor:
        """The lower end of the 95% interval. A predictor calibrates it, or leaves it NaN."""
        return self._bounds[0]

    @property
    def upper(self) -> Tensor:
        return self._bounds[1]

    @cached_property
    def _bounds(self) -> tuple[Tensor, Tensor]:
        if not self.reach:
            return self.quantile(ENDS[0]), self.quantile(ENDS[1])
        empty = torch.full_like(self.mean, math.nan)
        return (empty, empty) if self.reach[0] is None else self._region(self.reach[0])

    def log_prob(self, targets: Any) -> Tensor:
        """The log density of each target, and NaN where the target is NaN."""
        targets = self._one_for_each(targets)
        if self.shapes is not None:
            return self._by_rows(NormalMixture.log_prob, targets)
        each = log_density(targets[..., None], self.means, self.stds)
        return (each + self.weights.log()).logsumexp(dim=-1)

    def cdf(self, targets: Any) -> Tensor:
        """The probability of a value up to each target. One number may stand for all targets."""
        targets, shape = self._comparable(targets), self.target_shape
        pairs = zip(reversed(targets.shape), reversed(shape), strict=False)
        fits = all(ours == theirs or 1 in (ours, theirs) for ours, theirs in pairs)
        # A column of targets would broadcast to a table of every target under every row.
        if not fits or (targets.shape == (*shape, 1) and targets.numel() > 1):
            raise self._misshapen(targets)
        means, stds, weights = self.components()
        return (weights * torch.special.ndtr((targets[..., None] - means) / stds)).sum(dim=-1)

    def crps(self, targets: Any) -> Tensor:
        """The continuous ranked probability score of each target, in its units. Lower is better."""
        return self._by_rows(NormalMixture.crps, self._one_for_each(targets))

    def components(self) -> NormalMixture:
        """Return the Gaussians of all draws, along the last dimension."""
        if self.shapes is None:
            return NormalMixture(self.means, self.stds, self.weights.expand_as(self.means))
        offsets, scales, shares = self.shapes.to(self.means.dtype).unbind(-3)
        means, stds = self.means[..., None], self.stds[..., None]
        fields = means + stds * offsets, stds * scales, self.weights[:, None] * shares
        return NormalMixture(*(one.flatten(-2) for one in fields))

    def _by_rows(self, work: Callable[..., Tensor], *targets: Tensor) -> Tensor:
        """Apply a function of a `NormalMixture`, and of any targets, to a few rows at a time."""
        flat = replace(self, outside=None)._with_rows(
            lambda rows: rows.reshape(-1, *rows.shape[self.means.ndim - 1 :])
        )
        values = [one.reshape(-1).double() for one in targets]

        def block(rows: slice) -> Tensor:
            return work(flat[rows].to(torch.float64).components(), *(one[rows] for one in values))

        size = self.draws * (1 if self.shapes is None else self.shapes.shape[-1])
        return in_blocks(len(flat.means), size, block).view(self.target_shape).to(self.means.dtype)

    def _fields_by_row(self) -> list[str]:
        names = ("means", "stds", "shapes", "floor", "outside", "slack", "epistemic_share")
        return [name for name in names if (one := getattr(self, name)) is not None and one.ndim]

    def rescaled(self, factor: float, offset: float) -> Self:
        """Return the prediction of `factor` times the target plus `offset`."""
        floor = None if self.floor is None else self.floor * factor + offset
        means, stds = self.means * factor + offset, self.stds * factor
        return replace(self, means=means, stds=stds, floor=floor)

    def _at_z(self, z: float) -> Tensor:
        found = self._by_rows(lambda mixture: mixture.at_z(z))
        return found if self.floor is None else found.clamp_min(self.floor)

    def _comparable(self, targets: Any) -> Tensor:
        targets = as_targets(targets, "targets").to(self.means.device)
        return targets if targets.is_floating_point() else targets.to(self.means.dtype)

    def _one_for_each(self, targets: Any) -> Tensor:
        if (targets := self._comparable(targets)).shape != self.target_shape:
            raise self._misshapen(targets)
        return targets

    def _misshapen(self, targets: Tensor) -> InputError:
        return InputError(
            f"targets must be shaped {list(self.target_shape)}; got {list(targets.shape)}"
        )

    def quantile(self, level: float) -> Tensor:
        """Return the value that each target stays below with the probability `level`."""
        if not 0 < level < 1:
            raise InputError(f"a quantile's level lies between 0 and 1; got {level}")
        return self._at_z(NormalDist().inv_cdf(float(level)))

    def tempered(self, temperature: float) -> Self:
        """Multiply the variance by the temperature, by stretching the mixture about its mean."""
        factor, centre = math.sqrt(temperature), self.mean[..., None]
        means = centre + factor * (self.means - centre) if self.draws > 1 else self.means
        return replace(self, means=means, stds=factor * self.stds)

    def to(self, dtype: torch.dtype) -> Self:
        means, stds, weights = (one.to(dtype) for one in (self.means, self.stds, self.weights))
        return replace(self, means=means, stds=stds, weights=weights)

    def compact(self) -> Self:
        """Keep float64: float32 cannot resolve targets such as timestamps."""
        return self

    def is_sound(self) -> bool:
        return bool(self.means.isfinite().all() and self.stds.isfinite().all())

    def added_to(self, total: Self | None, held: float, weight: float) -> Self:
        if total is None:
            return replace(self, weights=weight * self.weights)
        shapes = [one.shapes for one in (total, self) if one.shapes is not None]
        return replace(
            self,
            means=torch.cat([total.means, self.means], dim=-1),
            stds=torch.cat([total.stds, self.stds], dim=-1),
            weights=torch.cat([total.weights, weight * self.weights]),
            shapes=torch.cat(shapes, dim=-2) if shapes else None,
        )

    def divided(self, weight: float) -> Self:
        return replace(self, weights=self.weights / weight)

    def pooled(self, weights: Tensor) -> Self:
        def draws_at(place: int, values: Tensor) -> Tensor:
            return torch.movedim(by_draw(values.squeeze(place), weights), 0, place).contiguous()

        if len(weights) == 1:
            return self
        shapes = None if self.shapes is None else draws_at(-2, self.shapes)
        means, stds = draws_at(-1, self.means), draws_at(-1, self.stds)
        floor = self.floor
        if floor is not None and floor.ndim:
            floor = by_draw(floor, weights)[0]
        weights = weights.clone()
        return replace(self, means=means, stds=stds, weights=weights, shapes=shapes, floor=floor)

    @classmethod
    def from_stored(cls, tensors: Mapping[str, Tensor], draws: int) -> Self:
        stored: Any = tensors
        return cls(**stored)

    def checked_targets(self, values: Tensor) -> Tensor:
        if values.isinf().any():
            raise InputError("targets must be finite, or NaN where they are missing; got infinity")
        return values

    def errors(self, targets: Tensor) -> Tensor:
        return (self.mean - targets).square()

    def rejection_scores(self) -> Tensor:
        return self.std

    def conformal_scores(self, targets: Tensor) -> Tensor:
        """Return each absolute error in predicted standard deviations (Lei et al., 2018).

        For draws that are not Gaussian it is |Φ⁻¹(F(y))|, so that an interval follows their skew
        (Chernozhukov et al., 2021).
        """
        if self.shapes is not None:
            return self._by_rows(NormalMixture.z_scores, targets)
        return (targets - self.mean).abs() / self.std

    def conformal_region(self, threshold: float) -> tuple[Tensor, Tensor]:
        return self._bounds if [threshold] == list(self.reach) else self._region(threshold)

    def _region(self, threshold: float) -> tuple[Tensor, Tensor]:
        if self.shapes is not None:
            lower, upper = self._at_z(-threshold), self._at_z(threshold)
        else:
            lower, upper = self.mean - threshold * self.std, self.mean + threshold * self.std
        if self.slack is None:
            return lower, upper
        slack = self.slack.where(self.slack < math.inf, math.nan)
        lower = lower - slack
        return lower if self.floor is None else lower.maximum(self.floor), upper + slack

    def slack_needed(self, threshold: float, targets: Tensor) -> Tensor:
        lower, upper = self.conformal_region(threshold)
        return torch.maximum(lower - targets, targets - upper).clamp_min(0)

    def region_stats(self, threshold: float, targets: Tensor) -> tuple[Tensor, Tensor]:
        lower, upper = self.conformal_region(threshold)
        return (lower <= targets) & (targets <= upper), upper - lower

    def calibration_curves(
        self, targets: Tensor, levels: Tensor, sample: WeightsAndGroups = PLAIN
    ) -> dict[str, Any]:
        central = (2 * self._by_rows(NormalMixture.cdf, targets) - 1).abs()
        return {"coverage": sample.mean(central[:, None] <= levels).tolist()}

    def against_constant(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        std, mean = torch.std_mean(targets.double(), correction=0)
        return self.log_prob(targets) - log_density(targets, mean, std), (targets - mean).square()

    def variation(self, targets: Tensor) -> float:
        deviations = (targets.double() - targets.median()).abs()
        outputs = torch.stack([self.mean, self.std], dim=1) / deviations[deviations > 0].median()
        return float((outputs - outputs[0]).abs().max())

    def columns(self, classes: Sequence[str], calibration: Calibrator | None) -> Columns:
        columns: Columns = {name: getattr(self, name) for name in ("mean", "std", "lower", "upper")}
        columns |= {"aleatoric_std": self.aleatoric.sqrt(), "epistemic_std": self.epistemic_std}
        if calibration:
            ends = calibration.conformal_interval(self)
            columns["conformal_lower"], columns["conformal_upper"] = ends or (None, None)
        return columns

    def examples(
        self, targets: Tensor, classes: Sequence[str], calibration: Calibrator
    ) -> Iterator[dict[str, Any]]:
        ends = calibration.conformal_interval(self)
        for at, target in enumerate(targets.tolist()):
            yield {
                "truth": target,
                "mean": float(self.mean[at]),
                "interval": [float(self.lower[at]), float(self.upper[at])],
                "conformal": ends and [float(end[at]) for end in ends],
            }

"""Regression of several targets at once, each with a likelihood and units of its own.

The targets are independent given a draw of the weights, and any of them may be missing in a row.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from members.errors import InputError
from members.likelihoods.interface import Calibrator, Columns, Predictive
from members.likelihoods.log_mixture import LogMixture
from members.likelihoods.mixture_density import GaussianMixture, StandardMixtures
from members.likelihoods.regression import Gaussian, Quantities
from members.likelihoods.regression_prediction import RegressionPrediction
from members.nn.transfer import constants


@dataclass(frozen=True, eq=False)
class TargetsPrediction(RegressionPrediction):
    """A `RegressionPrediction` shaped (rows, targets), in the order of `target_names`."""

    target_names: Sequence[str] = ()

    def of_target(self, at: int) -> RegressionPrediction:
        values = self.means, self.stds, self.weights, self.shapes, self.floor
        rows: Any = slice(None), at
        reach, share = self.reach[at : at + 1], self.epistemic_share
        whole = RegressionPrediction(*values, reach=reach, slack=self.slack, epistemic_share=share)
        return whole[rows]

    @cached_property
    def _bounds(self) -> tuple[Tensor, Tensor]:
        each = [torch.stack(self.of_target(at)._bounds) for at in range(len(self.target_names))]
        lower, upper = torch.stack(each, dim=-1)
        return lower, upper

    def columns(self, classes: Sequence[str], calibration: Calibrator | None) -> Columns:
        """Give each target the columns of a single one, with its name before theirs."""
        columns: Columns = {}
        for at, name in enumerate(self.target_names):
            own = self.of_target(at).columns((), calibration and calibration.of_target(at))
            columns |= {f"{name}_{kind}": column for kind, column in own.items()}
        return columns


@dataclass(frozen=True)
class SeveralTargets(Quantities):
    """The network's outputs are those of each of `parts` in turn, and targets are (rows, targets).

    Scores that pool the targets measure each in its own standard deviations.
    """

    output_meaning: ClassVar[str] = "the outputs for each target in turn"

    target_names: Sequence[str] = ()
    parts: Sequence[Gaussian] = ()

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.parts)

    def loss(self, outputs: Tensor, targets: Tensor, beta: float = 0.0) -> Tensor:
        """Return the mean over rows of their joint NLL, which is the sum over their targets."""
        if any(part.limits or isinstance(part, LogMixture) for part in self.parts):
            each = zip(self._by_part(outputs), targets.unbind(-1), strict=True)
            losses = torch.stack([part.loss(own, truth, beta) for (part, own), truth in each])
            return (losses * self.labelled(targets).to(losses.dtype)).sum(dim=-1).mean()
        standard, parts = Gaussian(), [p for p in self.parts if isinstance(p, GaussianMixture)]
        if parts:
            standard = StandardMixtures(components=parts[0].components, parts=parts)
        mean = standard.loss(self._by_target(outputs), self._standardised(targets), beta)
        return mean * self.labelled(targets).sum(dim=-1).to(mean.dtype).mean()

    def predict(self, outputs: Tensor) -> TargetsPrediction:
        each = [part.predict(own) for part, own in self._by_part(outputs)]
        return TargetsPrediction(*_side_by_side(each), tuple(self.target_names))

    def predict_labelled(self, batches: Iterable[tuple[Tensor, Tensor | None]]) -> Predictive:
        outputs, masks = zip(*batches, strict=True)
        if masks[0] is None:
            return self.predict(torch.cat(outputs))
        each = [
            part.predict(own).rescaled(1 / part.spread, -part.centre / part.spread)
            for part, own in self._by_part(torch.cat(outputs))
        ]
        return RegressionPrediction(*_side_by_side(each))[torch.cat(masks).cpu()]

    def slack_unit(self, prediction: Any) -> Tensor:
        each = [part.slack_unit(prediction.of_target(at)) for at, part in enumerate(self.parts)]
        return torch.stack(each, dim=-1)

    def labelled_targets(self, targets: Tensor) -> Tensor:
        return self._standardised(targets)[self.labelled(targets)]

    def of_target(self, at: int) -> Gaussian:
        return self.parts[at]

    def in_own_units(self, at: int, prediction: Any, targets: Tensor) -> tuple[Predictive, Tensor]:
        centre, spread = self.parts[at].centre, self.parts[at].spread
        return prediction.rescaled(spread, centre), targets * spread + centre

    def describe(self) -> dict[str, Any]:
        parts = [part.describe() for part in self.parts]
        return super().describe() | {"targets": list(self.target_names), "parts": parts}

    def _standardised(self, targets: Tensor) -> Tensor:
        """Round as `rescaled` does, so that a target at its floor stays exactly there."""
        each = [(1 / part.spread, -part.centre / part.spread) for part in self.parts]
        factors, shifts = (
            constants(one, torch.float64, targets.device) for one in zip(*each, strict=True)
        )
        return targets * factors + shifts

    def _by_part(self, outputs: Tensor) -> Iterable[tuple[Gaussian, Tensor]]:
        return zip(self.parts, self._by_target(outputs).unbind(-2), strict=True)

    def _by_target(self, outputs: Tensor) -> Tensor:
        if outputs.ndim < 2 or outputs.shape[-1] != self.outputs:
            raise InputError(
                f"the model's output has shape {list(outputs.shape)}; {len(self.parts)} targets "
                f"need {self.outputs} numbers last: {self.output_meaning}"
            )
        return outputs.unflatten(-1, (len(self.parts), -1))


def _side_by_side(
    each: Sequence[RegressionPrediction],
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """Return the fields of one prediction, with the targets as the last of its positions."""
    means, stds = (torch.stack([getattr(p, name) for p in each], -2) for name in ("means", "stds"))
    shapes, floor = [one.shapes for one in each if one.shapes is not None], None
    # A logarithmic scale gives more components. The others are repeated, at less weight, to match.
    for at, one in enumerate(shapes):
        if (copies := max(other.shape[-1] for other in shapes) // one.shape[-1]) > 1:
            shapes[at] = torch.cat(
                [one / one.new_tensor([1, 1, copies])[:, None, None]] * copies, -1
            )
    if any(one.floor is not None for one in each):
        floors = [means.new_full((), -math.inf) if p.floor is None else p.floor for p in each]
        floor = torch.stack(floors).expand(means.shape[:-1])
    return means, stds, each[0].weights, torch.stack(shapes, -4) if shapes else None, floor

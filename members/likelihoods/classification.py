"""Classification: the categorical likelihood, its predictive distribution and its metrics."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from members.errors import InputError
from members.likelihoods.bins import Bins, log_bins, top_class_bins
from members.likelihoods.interface import (
    Calibrator,
    Columns,
    ConformalThreshold,
    Likelihood,
    Metric,
    Number,
    Predictive,
    RowFields,
    TaskKind,
    by_draw,
)
from members.likelihoods.ranking import Measure, average_precision, roc_auc
from members.likelihoods.scores import PLAIN, Score, WeightsAndGroups, mean_score, share_score
from members.nn.inputs import as_targets

# Marks a position without a label.
UNLABELLED = -100
# The conformal score of a label with probability 0. Infinity could not be stored as JSON.
MAX_SCORE = 1e30
# How many classes of a conformal set an example names.
CLASSES_SHOWN = 5
# Ranking takes a pass over the rows for each class, and is left out for more classes than this.
MOST_RANKED = 1000


class OfClasses(RowFields, ABC):
    """The scores that follow from each row's top class, and the probability of its label."""

    task: ClassVar[TaskKind] = "classification"
    discrete: ClassVar[bool] = True
    missing: ClassVar[float] = UNLABELLED
    outlier_nll: ClassVar[float] = 7.0  # About a thousandth of the median row's probability.
    region_metric: ClassVar[str] = "conformal_size"

    @property
    @abstractmethod
    def top_class(self) -> Tensor: ...

    @abstractmethod
    def log_prob(self, labels: Any) -> Tensor: ...

    def to(self, dtype: torch.dtype) -> Self:
        return self._with_rows(lambda one: one.to(dtype) if one.is_floating_point() else one)

    def errors(self, labels: Tensor) -> Tensor:
        return (self.top_class != labels).double()

    def conformal_scores(self, labels: Tensor) -> Tensor:
        """Return each label's NLL, which gives the least ambiguous sets (Sadinle et al., 2019)."""
        return (-self.log_prob(labels)).clamp_max(MAX_SCORE)

    def slack_needed(self, threshold: ConformalThreshold, labels: Tensor) -> Tensor:
        limits = (scores := self.conformal_scores(labels)).new_tensor(threshold)
        limits = limits[labels] if limits.ndim else limits
        return (scores - limits).clamp_min(0) * self.errors(labels)

    def against_constant(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        frequencies = labels.long().bincount().double() / len(labels)
        gains = self.log_prob(labels) - frequencies[labels.long()].log()
        # One wrong label must not outweigh every other row.
        return gains.clamp_min(-self.outlier_nll), (labels != frequencies.argmax()).double()


@dataclass(frozen=True, eq=False)
class Prediction(OfClasses):
    """Class probabilities averaged over `draws`, classes last. Uncertainties are in nats.

    `aleatoric` is the mean of the draws' own entropies. `variance` is that of each class's
    probability over the draws, and None when there is one draw.

    A predictor also sets the rest. `outside` marks the input columns in which a row is unlike
    training. `slack` raises a row's conformal threshold, and an infinite one admits every class.
    """

    log_mean: Tensor
    aleatoric: Tensor
    draws: int
    variance: Tensor | None = None
    outside: Tensor | None = field(default=None, kw_only=True)
    slack: Tensor | None = field(default=None, kw_only=True)

    @property
    def target_shape(self) -> torch.Size:
        return self.log_mean.shape[:-1]

    @property
    def mean(self) -> Tensor:
        return self.log_mean.exp()

    @property
    def top_class(self) -> Tensor:
        return self.log_mean.argmax(dim=-1)

    @property
    def total(self) -> Tensor:
        """The entropy of the mean."""
        return _entropy(self.log_mean)

    @property
    def epistemic(self) -> Tensor | None:
        """Mutual information: total minus aleatoric (Depeweg et al., 2018). None for one draw."""
        return (self.total - self.aleatoric).clamp_min(0) if self.draws > 1 else None

    def log_prob(self, labels: Any) -> Tensor:
        """The log probability of each label, and NaN where the label is −100."""
        labels = as_targets(labels, "labels").to(self.log_mean.device, torch.float64)
        if labels.shape != (shape := self.target_shape):
            raise InputError(f"labels must be shaped {list(shape)}; got {list(labels.shape)}")
        labelled = labels != UNLABELLED
        indices = self.checked_targets(labels.where(labelled, 0))
        return self.log_mean.gather(-1, indices[..., None])[..., 0].where(labelled, math.nan)

    def tempered(self, temperature: float) -> "Prediction":
        """Divide the log probabilities by the temperature, and normalise them again.

        The draws are not kept, so their disagreement keeps its share of the entropy, and of the
        largest variance that each probability allows.
        """
        new = from_logits(self.log_mean.double() / temperature)
        if self.variance is None:
            return type(self)(new.log_mean, new.aleatoric, new.draws)
        old = self.to(torch.float64)
        aleatoric = new.total * (old.aleatoric / old.total).nan_to_num(1).clamp(0, 1)
        before, after = (one.log_mean.exp() * -one.log_mean.expm1() for one in (old, new))
        variance = after * (self.variance / before).nan_to_num(0).clamp(0, 1)
        return type(self)(new.log_mean, aleatoric, self.draws, variance)

    def of_top_class(self) -> Self:
        """Keep only the top class's probability and variance, for its credible interval."""
        top = self.log_mean.argmax(dim=-1, keepdim=True)
        variance = None if self.variance is None else self.variance.gather(-1, top)
        return replace(self, log_mean=self.log_mean.gather(-1, top), variance=variance)

    def compact(self) -> Self:
        return self.to(torch.float32)

    def is_sound(self) -> bool:
        return not self.log_mean.isnan().any()

    def added_to(self, total: Self | None, held: float, weight: float) -> Self:
        log_sum, entropy = self.log_mean + math.log(weight), weight * self.aleatoric
        squares = None if self.variance is None else weight * self.variance
        if total is None:
            return type(self)(log_sum, entropy, self.draws, squares)
        gaps = (total.log_mean.exp() / held).sub_(self.log_mean.exp())
        pooled = gaps.square_().mul_(held * weight / (held + weight))
        for within in (total.variance, squares):
            pooled += 0 if within is None else within
        # torch.logaddexp rounds an element differently depending on its position in the tensor.
        with np.errstate(all="ignore"):
            log_sum = torch.from_numpy(np.logaddexp(total.log_mean.numpy(), log_sum.numpy()))
        return type(self)(log_sum, total.aleatoric + entropy, total.draws + self.draws, pooled)

    def divided(self, weight: float) -> Self:
        variance = None if self.variance is None else self.variance / weight
        log_mean = self.log_mean - math.log(weight)
        return type(self)(log_mean, self.aleatoric / weight, self.draws, variance)

    def pooled(self, weights: Tensor) -> Self:
        if len(weights) == 1:
            return self
        logs, entropies = (by_draw(one, weights) for one in (self.log_mean, self.aleatoric))
        shares = weights.view(-1, *[1] * (logs.ndim - 1))
        log_mean = (logs + shares.log()).logsumexp(dim=0)
        return replace(
            self,
            log_mean=log_mean,
            aleatoric=(entropies * weights.view(-1, *[1] * (entropies.ndim - 1))).sum(dim=0),
            draws=len(weights),
            variance=((logs.exp() - log_mean.exp()).square() * shares).sum(dim=0),
        )

    @classmethod
    def from_stored(cls, tensors: Mapping[str, Tensor], draws: int) -> Self:
        return cls(**tensors, draws=draws)

    def checked_targets(self, values: Tensor) -> Tensor:
        classes = self.log_mean.shape[-1]
        wrong = (values < 0) | (values >= classes) | (values != values.round())
        if wrong.any():
            raise InputError(
                f"labels must be whole numbers from 0 to {classes - 1}, or {UNLABELLED} where they "
                f"are missing; got {float(values[wrong][0]):g}"
            )
        return values.long()

    def rejection_scores(self) -> Tensor:
        return -self.log_mean.amax(dim=-1)

    def conformal_region(self, threshold: ConformalThreshold) -> Tensor:
        """Mark the classes in each row's set. The top class is always in it, so none is empty."""
        logs, limits = self.log_mean, self.log_mean.new_tensor(threshold)
        limits = limits if self.slack is None else limits + self.slack[..., None]
        return ((-logs).clamp_max(MAX_SCORE) <= limits) | (logs == logs.amax(-1, keepdim=True))

    def region_stats(self, threshold: ConformalThreshold, labels: Tensor) -> tuple[Tensor, Tensor]:
        within = self.conformal_region(threshold)
        return within.gather(-1, labels[:, None]), within.sum(dim=-1)

    def squared_errors(self, labels: Tensor) -> Tensor:
        at, errors = labels[..., None], self.mean
        return errors.scatter_(-1, at, errors.gather(-1, at) - 1).square_().sum(dim=-1)

    def reliability(self, labels: Tensor, weights: Tensor | None) -> Bins:
        confidence, chosen = self.mean.double().flatten(end_dim=-2).max(dim=-1)
        return top_class_bins(confidence, chosen == labels.flatten(), weights)

    def calibration_curves(
        self, labels: Tensor, levels: Tensor, sample: WeightsAndGroups = PLAIN
    ) -> dict[str, Any]:
        top = self.reliability(labels, sample.weights)
        every = log_bins(self.mean, labels, sample.weights)
        return {"bins": top.as_lists(), "log_bins": every.as_lists()}

    def variation(self, labels: Tensor) -> float:
        return float((self.mean - self.mean[0]).abs().max())

    def columns(self, classes: Sequence[str], calibration: Calibrator | None) -> Columns:
        columns: Columns = {"label": [classes[at] for at in self.log_mean.argmax(-1).tolist()]}
        columns |= {f"p_{name}": p for name, p in zip(classes, self.mean.unbind(-1), strict=True)}
        for kind in ("total", "aleatoric", "epistemic"):
            columns[f"{kind}_uncertainty"] = getattr(self, kind)
        if calibration is None:
            return columns
        top = self.of_top_class()
        for name, recalibrated in (("label", False), ("recalibrated", True)):
            ends = calibration.credible_interval(top, recalibrated=recalibrated)
            columns[f"{name}_lower"], columns[f"{name}_upper"] = ends or (None, None)
        if (within := calibration.conformal_set(self)) is None:
            return columns | {"conformal_size": None, "conformal_set": [""] * len(self.log_mean)}
        sizes, order = within.sum(dim=-1), self._likeliest_of(within)
        sets = [
            json.dumps([classes[at] for at in row[:size]], ensure_ascii=False)
            for row, size in zip(order.numpy(), sizes.tolist(), strict=True)
        ]
        return columns | {"conformal_size": sizes, "conformal_set": sets}

    def _likeliest_of(self, within: Tensor | None) -> Tensor:
        """Order each row's classes by probability, but with those of its conformal set first."""
        logs = self.log_mean.clamp_min(-MAX_SCORE)
        logs = logs if within is None else logs.where(within, -math.inf)
        return logs.argsort(stable=True, descending=True)

    def examples(
        self, labels: Tensor, classes: Sequence[str], calibration: Calibrator
    ) -> Iterator[dict[str, Any]]:
        top, within = self.of_top_class(), calibration.conformal_set(self)
        raw = calibration.credible_interval(top)
        recalibrated = calibration.credible_interval(top, recalibrated=True)
        orders = self._likeliest_of(within).tolist()
        for at, (label, order) in enumerate(zip(labels.tolist(), orders, strict=True)):
            size = None if within is None else int(within[at].sum())
            yield {
                "truth": classes[label],
                "label": classes[order[0]],
                "probability": float(top.mean[at]),
                "interval": raw and [float(end[at]) for end in raw],
                "recalibrated": recalibrated and [float(end[at]) for end in recalibrated],
                "set_size": size,
                "set": size and [classes[one] for one in order[: min(size, CLASSES_SHOWN)]],
            }


def ece(prediction: Prediction, labels: Tensor, sample: WeightsAndGroups) -> Score:
    """Return the top class's expected calibration error (Naeini et al., 2015; Guo et al., 2017)."""
    return Score(prediction.reliability(labels, sample.weights).error)


def ece_log(prediction: OfClasses, labels: Tensor, sample: WeightsAndGroups) -> Score:
    """Return the calibration error of every class's probability, if those were kept."""
    if not isinstance(prediction, Prediction):
        return Score(None)
    return Score(log_bins(prediction.mean, labels, sample.weights).error)


def brier(prediction: Prediction, labels: Tensor, sample: WeightsAndGroups) -> Score:
    """Return the squared error summed over classes, from 0 to 2 (Brier, 1950)."""
    return mean_score(prediction.squared_errors(labels), sample)


def ranking_score(
    measure: Measure,
    prediction: OfClasses,
    labels: Tensor,
    sample: WeightsAndGroups,
    positive: int | None = None,
) -> Score:
    """Score how well the class `positive` is ranked above all others.

    By default that is the rarer of two classes. For more, it is the mean over those with rows.
    The score is empty unless every class's probability was kept.
    """
    if not isinstance(prediction, Prediction):
        return Score(None)
    logs, counts = prediction.log_mean, labels.bincount(minlength=prediction.log_mean.shape[-1])
    if positive is None and len(counts) == 2:
        positive = int(counts[1] <= counts[0])
    asked = range(len(counts)) if positive is None else [positive]
    classes = [at for at in asked if 0 < counts[at] < len(labels)]
    if not 0 < len(classes) <= MOST_RANKED:
        return Score(None)
    shares, total = sample.shares(len(labels)).numpy(), np.zeros(len(labels))
    for at in classes:
        total += measure(logs[:, at].double().numpy(force=True), (labels == at).numpy(), shares)
    value, _, high = score = mean_score(torch.from_numpy(total / len(classes)), sample)
    # Equal values say nothing of the sampling error.
    return score._replace(high=min(high, 1.0)) if high and np.ptp(total) else Score(value)


@dataclass(frozen=True)
class Categorical(Likelihood):
    """The softmax likelihood: the network outputs one logit for each class."""

    task: ClassVar[TaskKind] = "classification"
    predictive: ClassVar[type[Predictive]] = Prediction
    output_meaning: ClassVar[str] = "a logit for each class"
    takes_beta: ClassVar[bool] = False
    metrics: ClassVar[Mapping[str, Metric]] = {
        "nll": lambda p, labels, sample: mean_score(-p.log_prob(labels), sample),
        "accuracy": lambda p, labels, sample: share_score(p.errors(labels) == 0, sample),
        "ece": ece,
        "brier": brier,
        "total_uncertainty": lambda p, _, sample: mean_score(p.total, sample),
        "aleatoric_uncertainty": lambda p, _, sample: mean_score(p.aleatoric, sample),
        "epistemic_uncertainty": lambda p, _, sample: mean_score(p.epistemic, sample),
        "ece_log": ece_log,
        "roc_auc": partial(ranking_score, roc_auc),
        "average_precision": partial(ranking_score, average_precision),
    }
    main_metrics: ClassVar[tuple[str, ...]] = ("nll", "accuracy", "ece", "brier")

    classes: Sequence[str] = ()

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def labelled(self, targets: Tensor) -> Tensor:
        return targets != UNLABELLED

    def slack_unit(self, prediction: Any) -> Tensor:
        return torch.ones_like(prediction.aleatoric)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        mean = functional.cross_entropy(outputs.flatten(end_dim=-2), targets.flatten())
        return mean.where(self.labelled(targets).any(), 0)

    def predict(self, outputs: Tensor) -> Prediction:
        return from_logits(outputs)

    @staticmethod
    def point_sum(errors: Number, rows: int) -> Number:
        return rows - errors

    @staticmethod
    def from_mean(mean: Number) -> Number:
        return mean


def from_logits(logits: Tensor) -> Prediction:
    """Return the prediction of a single draw, in float64 on the CPU."""
    if logits.ndim < 2 or logits.shape[-1] < 2:
        raise InputError(
            f"the model's output has shape {list(logits.shape)}; it must be (rows, classes) or "
            "(rows, ..., classes), with two or more classes"
        )
    log_probs = logits.cpu().double().log_softmax(dim=-1)
    return Prediction(log_probs, _entropy(log_probs), draws=1)


def _entropy(log_probs: Tensor) -> Tensor:
    return torch.special.entr(log_probs.exp()).sum(dim=-1)

"""What a likelihood and its predictive distribution must provide.

A network's outputs have one more dimension than its targets, the last. So a row may have one
target, or one for each token or node. Several named targets instead share that last dimension.
Missing targets are left out of every loss and score.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal, Protocol, Self, TypeVar

import torch
from torch import Tensor

from members.likelihoods.scores import Score, WeightsAndGroups

# The name of a likelihood, in settings and in stored files.
TaskKind = Literal["classification", "regression", "multilabel"]
# Scores a prediction against a flat tensor of targets, none of which is missing.
Metric = Callable[[Any, Tensor, WeightsAndGroups], Score]
# Columns of the file that `multiswag predict` writes. None leaves a column empty.
Columns = dict[str, Tensor | list[str] | None]
# A bound on the conformal score: one for all classes, or one for each.
ConformalThreshold = float | Sequence[float]
Number = TypeVar("Number", Tensor, float)


class Calibrator(Protocol):
    """What a prediction asks of a `Calibration`, to describe its rows with their bounds."""

    def of_target(self, at: int) -> Self: ...
    def conformal_set(self, prediction: Any) -> Tensor | None: ...
    def conformal_interval(self, prediction: Any) -> tuple[Tensor, Tensor] | None: ...
    def credible_interval(
        self, prediction: Any, *, recalibrated: bool = False
    ) -> tuple[Tensor, Tensor] | None: ...


class Predictive(Protocol):
    """A predictive distribution for each row, averaged over one or more draws of the weights."""

    task: ClassVar[TaskKind]
    # Whether the targets are labels, so that a row's error is 0 or 1.
    discrete: ClassVar[bool]
    # The value that marks a missing target.
    missing: ClassVar[float]
    # A row is an outlier if its NLL is this many nats above the median.
    outlier_nll: ClassVar[float]
    # The name of the metric for the size of a conformal region.
    region_metric: ClassVar[str]

    @property
    def draws(self) -> int: ...
    @property
    def target_shape(self) -> torch.Size: ...
    @property
    def mean(self) -> Tensor: ...
    @property
    def total(self) -> Tensor: ...
    @property
    def aleatoric(self) -> Tensor: ...
    @property
    def epistemic(self) -> Tensor | None: ...
    @property
    def outside(self) -> Tensor | None: ...
    def log_prob(self, targets: Any, /) -> Tensor: ...
    def tempered(self, temperature: float) -> "Predictive": ...
    def __getitem__(self, rows: slice | Tensor) -> Self: ...
    def to(self, dtype: torch.dtype) -> Self: ...
    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self: ...

    def is_sound(self) -> bool:
        """Return False if NaN or infinite outputs made the prediction unusable."""

    def added_to(self, total: Self | None, held: float, weight: float) -> Self:
        """Add this, times `weight`, to the running sum `total`, whose weights sum to `held`."""

    def divided(self, weight: float) -> Self:
        """Turn a running sum into an average."""

    def pooled(self, weights: Tensor) -> Self:
        """Average in a few tensor operations, which convert to ONNX, what a running sum would.

        The rows are all those of the first draw, then those of the second, and so on. `weights`
        has a float64 for each draw, and sums to one.
        """

    def compact(self) -> Self:
        """Convert to the precision that is stored. A run stores the fields that are tensors."""

    @classmethod
    def from_stored(cls, tensors: Mapping[str, Tensor], draws: int) -> Self: ...

    def checked_targets(self, values: Tensor) -> Tensor:
        """Convert float64 values, none missing, to targets. Raise InputError for invalid ones."""

    def errors(self, targets: Tensor, /) -> Tensor:
        """Return the error of each row's point prediction."""

    def rejection_scores(self) -> Tensor:
        """Return the uncertainty by which selective prediction rejects rows, highest first."""

    def conformal_scores(self, targets: Tensor, /) -> Tensor:
        """Return each target's nonconformity score."""

    def region_stats(self, threshold: Any, targets: Tensor, /) -> tuple[Tensor, Tensor]:
        """Return whether each row's conformal region contains its target, and the region's size."""

    def slack_needed(self, threshold: Any, targets: Tensor, /) -> Tensor:
        """Return the least `slack` at which each row's conformal region contains its target."""

    def calibration_curves(
        self, targets: Tensor, levels: Tensor, sample: WeightsAndGroups = ..., /
    ) -> dict[str, Any]:
        """Return the data of the report's calibration figures, as plain lists."""

    def against_constant(self, targets: Tensor, /) -> tuple[Tensor, Tensor]:
        """Return each row's gain in NLL over the best constant, and the constant's error."""

    def variation(self, targets: Tensor, /) -> float:
        """Return how much the prediction differs between rows, independent of units."""

    def columns(self, classes: Sequence[str], calibration: Calibrator | None) -> Columns: ...

    def examples(
        self, targets: Tensor, classes: Sequence[str], calibration: Calibrator, /
    ) -> Iterator[dict[str, Any]]:
        """Describe each row for the example cards in the report."""


class Likelihood(Protocol):
    """The distribution of a target given a network's outputs. All its fields have defaults.

    A likelihood is a dataclass that inherits from this. The methods that have a body suit a row
    whose targets are of one kind.
    """

    task: ClassVar[TaskKind]
    predictive: ClassVar[type[Predictive]]
    # What the last dimension of the outputs holds, for error messages.
    output_meaning: ClassVar[str]
    # Whether `loss` takes the `beta` of β-NLL.
    takes_beta: ClassVar[bool]
    metrics: ClassVar[Mapping[str, Metric]]
    # The metrics that rank methods: "nll", the metric of the point prediction, then any others.
    main_metrics: ClassVar[tuple[str, ...]]

    @property
    def classes(self) -> Sequence[str]:
        return ()

    @property
    def target_names(self) -> Sequence[str]:
        """The names of a row's targets, if it has several of different kinds."""
        return ()

    @property
    def outputs(self) -> int: ...
    def labelled(self, targets: Tensor) -> Tensor: ...
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor: ...

    def predict(self, outputs: Tensor) -> Predictive:
        """Return the prediction of a single draw, in float64 on the CPU."""

    def slack_unit(self, prediction: Any) -> Tensor:
        """Return the size of one unit of slack for each target: its deviation, or a nat."""

    @staticmethod
    def point_sum(errors: Number, rows: int) -> Number:
        """Convert the summed errors of `rows` rows to the sum that the point metric averages."""

    @staticmethod
    def from_mean(mean: Number) -> Number:
        """Convert a mean of errors, or of `point_sum`, to the value that is reported."""

    def describe(self) -> dict[str, Any]:
        """Return JSON values for `likelihood_of`, with each field that is not keyword-only."""
        return {"task": self.task, "classes": list(self.classes)}

    def predict_labelled(self, batches: Iterable[tuple[Tensor, Tensor | None]]) -> Predictive:
        """Predict batches of outputs for scoring, each with a mask of its `labelled` targets.

        The result has one row for each such target. Without masks it is that of `predict`.
        """
        # A mask makes the host wait for a GPU, so masks of rows are applied once, at the end.
        # Tokens are masked at once, since most of them may be unlabelled.
        outputs, masks = [], []
        for one, keep in batches:
            is_of_rows = keep is not None and keep.ndim == 1
            outputs.append(one if keep is None or is_of_rows else one[keep])
            masks += [keep] if keep is not None and is_of_rows else []
        every = torch.cat(outputs)
        return self.predict(every[torch.cat(masks)] if masks else every)

    def labelled_targets(self, targets: Tensor) -> Tensor:
        """Return the targets that go with `predict_labelled`, in its units."""
        return targets[self.labelled(targets)]

    def of_target(self, at: int) -> "Likelihood":
        """Return the likelihood of one of several targets."""
        return self

    def in_own_units(self, at: int, prediction: Any, targets: Tensor) -> tuple[Predictive, Tensor]:
        """Convert target `at`'s rows of `predict_labelled` and `labelled_targets` to its units."""
        return prediction, targets


def by_draw(values: Tensor, weights: Tensor) -> Tensor:
    """Give the rows that `Predictive.pooled` takes a first dimension for the draws."""
    return values.unflatten(0, (len(weights), -1))


class RowFields:
    """Selects and joins the rows of a dataclass. `_fields_by_row` names the fields with rows."""

    def _fields_by_row(self) -> list[str]:
        return [name for name, one in vars(self).items() if isinstance(one, Tensor)]

    def _with_rows(self: Any, change: Callable[[Tensor], Tensor]) -> Any:
        changed = {name: change(getattr(self, name)) for name in self._fields_by_row()}
        return replace(self, **changed)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return self._with_rows(lambda values: values[rows])

    def __setitem__(self, rows: slice, other: Self) -> None:
        for name in self._fields_by_row():
            getattr(self, name)[rows] = getattr(other, name)

    def new_empty(self, rows: int) -> Self:
        return self._with_rows(lambda values: values.new_empty(rows, *values.shape[1:]))

    @classmethod
    def concatenate(cls, parts: Sequence[Any]) -> Self:
        names = parts[0]._fields_by_row()
        joined = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
        return replace(parts[0], **joined)

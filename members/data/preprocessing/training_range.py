"""Find where encoded rows are unlike the training rows, and make them fit for the network.

All of it is tensor arithmetic on the features, so every way in and the ONNX graph share it.
"""

import math

import numpy as np
import torch
from torch import Tensor

from members.data.preprocessing.columns import Column, Date, Numeric, TargetEncoded
from members.data.preprocessing.layout import TableLayout

# The network learns what to do with an unknown category from training's rare ones. With n rows of
# those, its excess is `LEAST_UNKNOWN + UNLEARNED / n`.
LEAST_UNKNOWN, UNLEARNED = 0.003, 0.1
# The relative error of a feature, which is a float32.
ROUNDING = 1e-6


class TrainingRange:
    """The range of one feature for each column: a number, a time, or a category's frequency."""

    def __init__(self, form: TableLayout) -> None:
        self.names = form.names
        self.is_ordered = [isinstance(column, Numeric | Date) for column in form.columns]
        spans = list(zip(form.columns, form.spans, strict=True))
        self.features = [span.start + _measured(column) for column, span in spans]
        each = list(map(_intervals, form.columns))
        most = max(map(len, each))
        padded = [(one * most)[:most] for one in each]
        # Shaped (intervals, 4, columns).
        self._intervals = torch.tensor(padded).float().permute(1, 2, 0)
        width = form.required.width
        self._least, self._most = (torch.full((width,), end) for end in (-math.inf, math.inf))
        for at, column in enumerate(form.required.columns):
            if isinstance(column, Date) and column.clamped:
                self._least[self.features[at]], self._most[self.features[at]] = each[at][0][:2]
        self._one_hot = {
            at: span for at, (column, span) in enumerate(spans) if not column.quantities
        }
        self._unknown = torch.tensor(list(map(_unknown_excess, form.columns)))

    def filled(self, encoded: Tensor) -> Tensor:
        """Return the network's inputs: the mean for an empty cell, and times within their range."""
        inputs = encoded[:, : len(self._least)]
        return inputs.where(~inputs.isnan(), 0).maximum(self._least).minimum(self._most)

    def excess(self, encoded: Tensor) -> Tensor:
        """Return how far each row is beyond each column's range, in widths of that range.

        It is negative below the range, and infinite where nothing like the value was seen.
        """
        values = encoded[:, self.features]
        if self._one_hot:
            each = list(values.unbind(1))
            for at, span in self._one_hot.items():
                each[at] = encoded[:, span].sum(dim=1)
            values = torch.stack(each, dim=1)
        beyond = torch.full_like(values, math.inf)
        for low, high, below, above in self._intervals:
            found = (values - low).clamp_max(0) / below + (values - high).clamp_min(0) / above
            beyond = found.where(found.abs() < beyond.abs(), beyond)
        beyond = self._unknown.where((self._unknown > 0) & (beyond < 0), beyond)
        return beyond.where(~values.isnan(), math.inf)


def _measured(column: Column) -> int:
    """Return the place of the feature to measure, among the column's own."""
    return column.quantities - 1 if isinstance(column, TargetEncoded) else 0


def _intervals(column: Column) -> list[list[float]]:
    """Return `Numeric.intervals` for that feature. An unknown category is below its interval."""
    if isinstance(column, Date):
        mean, std = column.parts["time"]
        low, high = (column.low - mean) / std, (column.high - mean) / std
        return [[low, high, high - low, high - low]]
    if not isinstance(column, Numeric):
        unknown = column.statistics[-1][-1] if isinstance(column, TargetEncoded) else 0
        return [[unknown + 0.1, 1e6, 1, 1]]
    # An empty cell gets 0 in a flagged column.
    found = [[0.0, 0.0, ROUNDING, ROUNDING]] if column.flagged else []
    first, last = column.usual if column.low is None else (column.low, column.high or 0)
    for low, high, below, above in column.intervals or [(first, last, *[last - first] * 2)]:
        # The feature may be logarithmic, so a width is measured next to its end.
        points = np.array([low - below / 10, low, high, high + above / 10])
        before, low, high, after = (column.compressed(points) - column.mean) / column.std
        widths = np.maximum([10 * (low - before), 10 * (after - high)], ROUNDING)
        found.append([low - ROUNDING * abs(low), high + ROUNDING * abs(high), *widths])
    return found


def _unknown_excess(column: Column) -> float:
    if isinstance(column, Numeric | Date):
        return 0.0
    return LEAST_UNKNOWN + UNLEARNED / column.other_rows if column.other_rows else math.inf

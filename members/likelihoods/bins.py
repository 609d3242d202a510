"""Reliability diagrams: predicted probabilities against observed frequencies, in bins."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Fifteen bins on each side of one half. The outermost take all within 0.0001 of 0 or of 1.
HALF_EDGES = torch.from_numpy(np.geomspace(1e-4, 0.5, 15))
LOG_EDGES = torch.cat([HALF_EDGES, 1 - HALF_EDGES.flip(0)[1:]])
# The equal bins of the top class's probability.
TOP_BINS = 15


class Bins(NamedTuple):
    """The bins that are not empty: their cases, mean prediction and observed frequency."""

    cases: Tensor
    predicted: Tensor
    observed: Tensor

    @property
    def error(self) -> float:
        """The expected calibration error."""
        return float((self.predicted - self.observed).abs() @ self.cases / self.cases.sum())

    def as_lists(self) -> dict[str, list[float]]:
        return {name: values.tolist() for name, values in self._asdict().items()}


def top_class_bins(confidence: Tensor, is_right: Tensor, weights: Tensor | None) -> Bins:
    """Bin the top class's probability into equal bins, which include their upper edge."""
    index = ((confidence * TOP_BINS).ceil().long() - 1).clamp(0, TOP_BINS - 1)
    return _binned(index, confidence, is_right, weights)


def log_bins(probabilities: Tensor, labels: Tensor, weights: Tensor | None = None) -> Bins:
    """Bin every class's probability into 30 bins that narrow logarithmically toward 0 and 1."""
    happened = labels[..., None] == torch.arange(probabilities.shape[-1])
    chances = probabilities.double().flatten()
    each = None if weights is None else weights.repeat_interleave(probabilities.shape[-1])
    return _binned(torch.bucketize(chances, LOG_EDGES), chances, happened.flatten(), each)


def _binned(index: Tensor, chances: Tensor, happened: Tensor, weights: Tensor | None) -> Bins:
    cases = torch.bincount(index, weights).double()
    values = (one.double() if weights is None else one * weights for one in (chances, happened))
    sums = (torch.bincount(index, one)[cases > 0] for one in values)
    return Bins(cases[cases > 0], *(total / cases[cases > 0] for total in sums))

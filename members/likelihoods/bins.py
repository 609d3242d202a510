"""Reliability diagrams: predicted probabilities against observed frequencies, in bins."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Fifteen bins on each side of one half. The outermost take all within 0.0001 of 0 or of 1.
HALF_EDGES = torch.from_numpy(np.geomspace(1e-4, 0.5, 15))
LOG_EDGES = torch.cat([HALF_EDGES, 1 - HALF_EDGES.flip(0)[1:]])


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


def top_class_bins(probabilities: Tensor, labels: Tensor, bins: int = 15) -> Bins:
    """Bin the top class's probability into equal bins, which include their upper edge."""
    confidence, chosen = probabilities.double().flatten(end_dim=-2).max(dim=-1)
    index = ((confidence * bins).ceil().long() - 1).clamp(0, bins - 1)
    return _binned(index, confidence, chosen == labels.flatten())


def log_bins(probabilities: Tensor, labels: Tensor) -> Bins:
    """Bin every class's probability into 30 bins that narrow logarithmically toward 0 and 1."""
    happened = labels[..., None] == torch.arange(probabilities.shape[-1])
    chances = probabilities.double().flatten()
    return _binned(torch.bucketize(chances, LOG_EDGES), chances, happened.flatten())


def _binned(index: Tensor, chances: Tensor, happened: Tensor) -> Bins:
    cases = torch.bincount(index).double()
    sums = (torch.bincount(index, weights=one)[cases > 0] for one in (chances, happened.double()))
    return Bins(cases[cases > 0], *(total / cases[cases > 0] for total in sums))

"""What tables of numbers and tables of text share: their targets, weights and groups."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from members.likelihoods.scores import Sample
from orchestrator.data.dataset import Dataset, as_tensor
from orchestrator.data.tables.roles import RowSample


@dataclass(frozen=True)
class RowData(Dataset):
    """Each of `splits` has its inputs first, and then its labels or unscaled float64 targets."""

    splits: dict[str, Any]
    samples: dict[str, RowSample] = field(default_factory=dict, kw_only=True)
    # Each row's line in its file. A table of texts has none for its training rows.
    places: dict[str, pd.Index] = field(default_factory=dict, kw_only=True)

    def values(self, split: str) -> Tensor:
        """Return the targets as the batches have them."""
        return as_tensor(self.splits[split][1])

    def targets(self, split: str, batch_size: int) -> Tensor:
        return self.likelihood.labelled_targets(self.values(split))

    def positions(self, split: str) -> Tensor | None:
        is_several = bool(self.likelihood.target_names)
        return self.likelihood.labelled(self.values(split)).nonzero() if is_several else None

    def row_weights(self, split: str) -> Tensor | None:
        return self._of_rows(split)[0]

    def sample(self, split: str) -> Sample:
        weights, groups = self._of_rows(split)
        sample = Sample(None if weights is None else weights.double(), groups)
        if (positions := self.positions(split)) is None:
            return sample
        # The targets of one row are not independent.
        rows = positions[:, 0]
        return sample[rows] if groups is not None else Sample(sample[rows].weights, rows)

    def item_sizes(self, split: str, batch_size: int) -> Tensor:
        if (groups := self.sample(split).groups) is None:
            return super().item_sizes(split, batch_size)
        return torch.unique_consecutive(groups, return_counts=True)[1]

    def _of_rows(self, split: str) -> Sequence[Tensor | None]:
        sample = self.samples.get(split, RowSample())
        return [None if one is None else as_tensor(one) for one in sample]

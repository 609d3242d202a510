"""The object that the user's training function receives."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from members.errors import InputError
from orchestrator.data import Dataset
from orchestrator.store.phases import Epoch


@dataclass
class Member:
    """One member of a run, as `train.function` sees it.

    `model` is on `device`, with its initial weights. `seed` is the member's own. `params` is
    `train.params`. Files in `folder` outlive a lost worker.

    If the worker cannot reach the run's folder, or a lost worker still uses it, `folder` is a copy,
    which is uploaded as it changes and at each `report`. Hidden files are not uploaded.
    """

    model: nn.Module
    index: int
    seed: int
    device: torch.device
    params: dict[str, Any]
    folder: Path
    _data: Dataset = field(repr=False)
    _record: Callable[[Epoch], None] = field(repr=False)
    _took_rows: bool = field(default=False, repr=False)

    def report(self, **scores: Any) -> None:
        """Add a point to the member's curves. Without `epoch`, points are counted from 1."""
        self._record({name: _number(name, value) for name, value in scores.items()})

    def dataset(self, split: str = "train") -> torch.utils.data.Dataset[Any]:
        """Return the run's "train" or "validation" rows. `collate` makes batches of its items."""
        if split not in ("train", "validation"):
            raise InputError(f'member.dataset takes "train" or "validation"; got {split!r}')
        self._took_rows = True
        return self._data.items(split)

    def weights(self, split: str = "train") -> Tensor:
        """Return `data.weight` for each item of `dataset`, scaled to a mean of 1."""
        rows = len(self.dataset(split))  # type: ignore[arg-type]
        found = self._data.row_weights(split)
        return torch.ones(rows) if found is None else found.clone()

    @property
    def collate(self) -> Callable[[list[Any]], Any]:
        """The `collate_fn` for a `DataLoader` of `dataset`."""
        return self._data.collate

    @property
    def loss(self) -> Callable[[Tensor, Tensor], Tensor]:
        """The run's loss of `(outputs, targets)`. For a table's regression, it scales targets."""
        return self._data.loss


def _number(name: str, value: Any) -> float | None:
    """Return None for NaN and infinities, which JSON lacks."""
    if getattr(value, "shape", None) in ((), (1,)):
        value = value.item()
    if not isinstance(value, Real) or (name == "epoch" and not math.isfinite(value)):
        raise InputError(f"member.report takes numbers, and {name} is {value!r:.60}")
    return float(value) if math.isfinite(value) else None

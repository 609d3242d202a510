"""Serve batches of texts. Each batch is tokenised when it is needed, and padded to its longest."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from members.data.batches import Batches
from members.data.preprocessing.texts import Strings, TextFormat, text_inputs
from members.data.shifts import shifted_text
from members.nn.models import Batch, Inputs
from members.nn.transfer import send
from members.seeds import derive_seed, seeded_generator

# Training sorts this many batches' rows by length. More would pad less, and shuffle less.
BATCHES_SORTED = 16


@dataclass(frozen=True, eq=False)
class Texts(Batches):
    """Batches of texts, on the device of `targets`. `lengths` has each row's number of tokens."""

    PER_ROW = ("targets", "strings", "lengths", "weights")
    strings: Strings
    lengths: Tensor
    targets: Tensor
    format: TextFormat
    batch_size: int
    weights: Tensor | None = None

    def batch(self, rows: slice) -> Batch:
        return self.inputs(self.strings[rows]), self.targets[rows]

    def inputs(self, strings: Strings) -> Inputs:
        tokens = torch.from_numpy(self.format.tokens(strings))
        return send(text_inputs(tokens), self.targets.device)

    def shifted(self, rows: slice, shift: str, severity: int, seed: int) -> Batch:
        strings = [
            [
                shifted_text(text, shift, severity, derive_seed(seed, shift, severity, row, at))
                for at, text in enumerate(self.strings[row])
            ]
            for row in range(self.rows)[rows]
        ]
        return self.inputs(np.array(strings, object)), self.targets[rows]

    def epoch(self, seed: int, start: int = 0) -> Iterator[Batch]:
        """Yield batches of rows that are about equally long, in a random order."""
        groups = self._order(seed).split(min(BATCHES_SORTED * self.batch_size, self.rows))
        order = torch.cat([rows[self.lengths[rows].argsort(stable=True)] for rows in groups])
        batches = self._slices(0)
        for at in torch.randperm(len(batches), generator=seeded_generator(seed, "batches"))[start:]:
            rows = order[batches[at]]
            inputs = self.inputs(self.strings[rows.numpy()])
            yield inputs, self.targets[send(rows, self.targets.device)]

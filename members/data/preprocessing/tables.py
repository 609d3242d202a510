"""The input format of a table, whose columns become float features."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from members.data.preprocessing.cells import texts
from members.data.preprocessing.columns import Column, Date, Numeric, Unseen, column_from
from members.data.preprocessing.formats import EncodedChunks, InputFormat, OrderedBatches
from members.data.preprocessing.layout import TableLayout, as_pandas
from members.data.preprocessing.numbers import floats_of
from members.data.preprocessing.rows import RowEncoder
from members.data.preprocessing.training_range import TrainingRange
from members.errors import InputError
from members.nn.models import Inputs

BATCH_ROWS = 2048
# A large table is encoded this many features at a time, which bounds the memory for the steps.
BLOCK_VALUES = 2**18
# The most features that are checked for drift.
MOST_WATCHED = 1000
IDENTIFIER_SCHEMA = {"type": ["string", "number", "null"], "description": "Copied to the answer"}


class UnseenWarning(UserWarning):
    """Rows hold categories, empty cells or extreme numbers that training did not."""


@dataclass(frozen=True)
class TableFormat(TableLayout, InputFormat):
    """Encodes the rows of a table with that layout."""

    kind = "table"

    def encode(self, frame: pd.DataFrame) -> NDArray[Any]:
        """Return the features of a frame that has the format's columns."""
        parsed, size = self._encoder.parse(frame), max(BLOCK_VALUES // self.width, 256)
        features = np.empty((len(frame), self.width), np.float32)
        for rows in _slices(len(frame), size):
            features[rows] = self._encoder.features(parsed, rows)
        return features

    def unseen(self, frame: pd.DataFrame) -> list[Unseen]:
        """Report the rows of such a frame that are unlike training's."""
        return self._encoder.unseen(self._encoder.parse(frame))

    def blank(self, frame: pd.DataFrame) -> NDArray[np.bool_]:
        """Mark the rows of such a frame that have no input at all."""
        return self._encoder.parse(frame).blank

    def encode_few(
        self, inputs: Any, index: pd.Index | None = None
    ) -> tuple[NDArray[np.float32], list[Unseen]] | None:
        """Return the results of `encode` and `unseen`, or None if they would need pandas."""
        parsed = self._encoder.parse_few(inputs, index)
        return parsed and (self._encoder.features(parsed), self._encoder.unseen(parsed))

    def decode(self, features: NDArray[np.float32]) -> dict[str, str]:
        """Format one encoded row as text, by column."""
        pairs = zip(self.columns, self.spans, strict=True)
        return {column.name: column.decode(features[span]) for column, span in pairs}

    def chunks(self, inputs: Any, rows: int) -> EncodedChunks:
        inputs, encoder = as_pandas(inputs), self._encoder
        parsed = encoder.parse_few(inputs) or encoder.parse(self.matched(inputs))
        chunks = (encoder.features(parsed, some) for some in _slices(len(parsed.places), rows))
        return chunks, encoder.unseen(parsed)

    def identities(self, inputs: Any) -> pd.DataFrame:
        frame, layout = self.matched(as_pandas(inputs)), self.required
        cells = {name: self.cells(frame, name) for name in layout.names}
        numbers = floats_of({name: cells[name] for name in layout.names_of(Numeric)}, self.decimal)

        def values(column: Column) -> NDArray[Any]:
            if isinstance(column, Date):
                moments = column.moments(cells[column.name])
                return np.asarray(moments, "datetime64[s]").view(np.int64)
            if isinstance(column, Numeric):
                return numbers[column.name] + 0.0  # −0 is 0.
            return texts(cells[column.name]).to_numpy(object)

        return pd.DataFrame(dict(enumerate(map(values, layout.columns))))

    def batches(
        self, encoded: Tensor, size: int | None, device: torch.device, channels_last: bool
    ) -> OrderedBatches:
        assert self.training_range
        return self.training_range.filled(encoded).split(size or BATCH_ROWS), None

    def unbatched(self, batch: Inputs) -> Tensor:
        return batch.float()

    @cached_property
    def training_range(self) -> TrainingRange | None:
        return TrainingRange(self)

    @property
    def drift_names(self) -> Sequence[str]:
        return list(self._watched.values())

    def drift_measures(self, encoded: Tensor) -> NDArray[np.float32]:
        return np.nan_to_num(encoded.numpy()[:, list(self._watched)])

    def schema(self) -> dict[str, Any]:
        cells = dict.fromkeys(self.identifiers, IDENTIFIER_SCHEMA)
        cells |= {column.name: column.schema() for column in self.columns}
        return {"type": "object", "properties": cells, "required": self.required.names}

    def example(self) -> Any:
        return {column.name: column.example() for column in self.required.columns}

    def as_row(self, item: Any) -> dict[str, Any]:
        """Convert one input of a request to its cells by name. Raise unless it has them all."""
        if not isinstance(item, dict):
            raise InputError(f"it must be an object with the keys {', '.join(self.names[:30])}")
        row = self.completed(item)
        if missing := [one.name for one in self.columns if one.name not in row]:
            raise InputError(
                f"it lacks the column(s) {', '.join(missing[:30])}; an empty cell is null"
            )
        for name in self._known:
            if isinstance(row.get(name), list | dict):
                raise InputError(f"'{name}' must hold one value")
        return row

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        columns = list(map(column_from, stored["columns"]))
        return cls(**{**stored, "columns": columns})

    @cached_property
    def _encoder(self) -> RowEncoder:
        return RowEncoder(self)

    @cached_property
    def _watched(self) -> dict[int, str]:
        """The column of each feature that is checked for drift. New rows always have new dates."""
        pairs = zip(self.required.columns, self.spans, strict=False)
        kept = [(one.name, span) for one, span in pairs if not isinstance(one, Date)]
        features = [(at, name) for name, span in kept for at in range(span.start, span.stop)]
        return dict(features[:MOST_WATCHED])


def _slices(rows: int, size: int) -> Iterator[slice]:
    return (slice(at, at + size) for at in range(0, rows, size))

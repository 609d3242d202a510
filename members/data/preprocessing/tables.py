"""Encode a table's columns as float features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from members.data.preprocessing.cells import (
    column_name,
    float_columns,
    texts,
)
from members.data.preprocessing.columns import Column, Date, Numeric, Text, Unseen, column_from
from members.data.preprocessing.missing import MissingCodes, blanked
from members.data.preprocessing.numbers import floats_of
from members.data.preprocessing.rows import RowEncoder, completed
from members.errors import InputError

# Pickles of earlier versions look for `Numeric` and `Text` in this module.
__all__ = ["Numeric", "TableFormat", "Text", "UnseenWarning"]

MOST_WATCHED = 1000


class UnseenWarning(UserWarning):
    """Rows hold categories, empty cells or extreme numbers that training did not."""


@dataclass(frozen=True)
class TableFormat:
    """The encoding of a table's input columns.

    `identifiers` names the columns that were left out as row identifiers. `decimal_commas` is true
    if the training file had any decimal comma, and `decimal` is its mark if it showed just one.
    `missing` holds the codes that mean an empty cell.

    In a predictor, the last columns may be ones that were constant in training, with the values
    `constants`. They are optional. Their features show where a row differs, and the network does
    not get them.
    """

    columns: Sequence[Column]
    identifiers: Sequence[str] = ()
    decimal_commas: bool = False
    decimal: str | None = field(default=None, kw_only=True)
    missing: Sequence[float | str] = field(default=(), kw_only=True)
    constants: Sequence[float | str] = field(default=(), kw_only=True)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        columns = list(map(column_from, stored["columns"]))
        return cls(**{**stored, "columns": columns})

    @cached_property
    def missing_codes(self) -> MissingCodes | None:
        return MissingCodes(self.missing) if self.missing else None

    @cached_property
    def defaults(self) -> dict[str, float | str]:
        """The optional columns, each with the value that it has if it is not given."""
        return dict(zip(self.names[len(self.required.columns) :], self.constants, strict=True))

    @property
    def required(self) -> Self:
        """The format of the network's inputs."""
        if not self.constants:
            return self
        return replace(self, columns=self.columns[: -len(self.constants)], constants=())

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    @property
    def spans(self) -> list[slice]:
        """Where each column's features lie."""
        ends = accumulate((column.width for column in self.columns), initial=0)
        return [slice(*pair) for pair in pairwise(ends)]

    @property
    def quantities(self) -> list[int]:
        """The positions of the continuous features. The others are 0 or 1."""
        pairs = zip(self.columns, self.spans, strict=True)
        return [span.start + at for column, span in pairs for at in range(column.quantities)]

    @cached_property
    def watched(self) -> dict[int, str]:
        """The column of each feature that is checked for drift. New rows always have new dates."""
        pairs = zip(self.required.columns, self.spans, strict=False)
        kept = [(one.name, span) for one, span in pairs if not isinstance(one, Date)]
        features = [(at, name) for name, span in kept for at in range(span.start, span.stop)]
        return dict(features[:MOST_WATCHED])

    def names_of(self, kind: type[Column]) -> list[str]:
        return [column.name for column in self.columns if isinstance(column, kind)]

    def matched(self, inputs: Any) -> pd.DataFrame:
        """Select the format's columns by name, ignoring case. An array goes by position."""
        if isinstance(inputs, Tensor | np.ndarray):
            array = inputs.numpy(force=True) if isinstance(inputs, Tensor) else inputs
            names = self.required.names
            if array.ndim != 2 or array.shape[1] != len(names):
                raise InputError(
                    f"an array must have a row an input and the columns {', '.join(names)}; "
                    f"got the shape {list(array.shape)}"
                )
            return self._with_defaults(pd.DataFrame(array, columns=names))
        if isinstance(inputs, Mapping | pd.Series) and not any(map(np.ndim, dict(inputs).values())):
            inputs = [dict(inputs)]
        names = self.names
        if self.constants and isinstance(inputs, list):
            inputs = [
                completed(row, names, self.defaults) if isinstance(row, Mapping) else row
                for row in inputs
            ]
        try:
            frame = pd.DataFrame(inputs).rename(columns=column_name)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"give a DataFrame, a dict of columns or a list of dicts ({error})"
            ) from error
        present = set(frame.columns)
        absent = {name.casefold(): name for name in names if name not in present}
        others = present.difference(names)
        frame = frame.rename(columns={n: absent.get(n.casefold(), n) for n in others})
        if missing := [name for name in names if name not in frame and name not in self.defaults]:
            has = ", ".join(frame.columns[:30])
            raise InputError(
                f"the table lacks the column(s) {', '.join(missing[:30])}; it has {has}"
            )
        frame = self._with_defaults(frame)[names]
        if len(repeated := frame.columns[frame.columns.duplicated()]):
            raise InputError(f"two columns are named '{repeated[0]}'")
        return frame

    def _with_defaults(self, frame: pd.DataFrame) -> pd.DataFrame:
        absent = {name: value for name, value in self.defaults.items() if name not in frame}
        return pd.concat([frame, pd.DataFrame(absent, frame.index)], axis=1) if absent else frame

    def numbers(self, frame: pd.DataFrame) -> dict[str, NDArray[np.float64]]:
        """Return the numeric columns, with NaN for an empty cell. Raise on text or infinities."""
        ready = {n: one for n, one in float_columns(frame).items() if not np.isinf(one).any()}
        names, codes = self.names_of(Numeric), self.missing_codes
        self.check_signs(frame)
        ready |= floats_of({n: self.cells(frame, n) for n in names if n not in ready}, self.decimal)
        return {name: codes.emptied(ready[name]) if codes else ready[name] for name in names}

    def check_signs(self, frame: pd.DataFrame) -> None:
        kinds = frame.dtypes.to_dict()
        for column in self.columns:
            if isinstance(column, Numeric) and kinds[column.name].kind == "O":
                column.check_signs(frame[column.name])

    def cells(self, frame: pd.DataFrame, name: str) -> pd.Series:
        """Return one column, with the `missing` codes made empty."""
        cells, codes = frame[name], self.missing_codes
        return blanked(cells, codes.among(cells)) if codes else cells

    def encode(self, frame: pd.DataFrame) -> NDArray[np.float32]:
        # Columns are filled where each is contiguous, which is several times faster.
        features = np.empty((len(frame), self.width), np.float32, order="F")
        values = self.numbers(frame)
        for column, span in zip(self.columns, self.spans, strict=True):
            out = features[:, span]
            if isinstance(column, Numeric):
                column.encode(values[column.name], out)
            else:
                column.encode(self.cells(frame, column.name), out)
        return np.ascontiguousarray(features)

    def encode_few(
        self, inputs: Any, index: pd.Index | None = None
    ) -> tuple[NDArray[np.float32], list[Unseen]] | None:
        """Do `matched`, `encode` and `unseen` without pandas. Return None if it is needed."""
        return self._row_encoder.encode(inputs, index)

    @cached_property
    def _row_encoder(self) -> RowEncoder:
        return RowEncoder(self)

    def decode(self, features: NDArray[np.float32]) -> dict[str, str]:
        """Format one encoded row as text, by column."""
        pairs = zip(self.columns, self.spans, strict=True)
        return {column.name: column.decode(features[span]) for column, span in pairs}

    def unseen(self, frame: pd.DataFrame) -> list[Unseen]:
        """Find values that are unlike training's, and rows that have no input at all."""
        found, values = [], self.numbers(frame)
        blank = np.full(len(frame), len(self.columns) > 1)
        for one in self.columns:
            if isinstance(one, Numeric):
                found += one.unseen(values[one.name], frame.index)
                blank &= np.isnan(values[one.name])
            else:
                found += one.unseen(cells := self.cells(frame, one.name))
                if blank.any():
                    blank[blank] = texts(cells[blank]) == ""
        if blank.any():
            what = "no input at all, as a note below a table would; they are predicted all the same"
            found.append(Unseen.among(frame.iloc[:, 0].rename(""), blank, "blank", what))
        return found

"""A table's input columns: where their features lie, and how to find them in a caller's table."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
from torch import Tensor

from members.data.preprocessing.cells import column_name
from members.data.preprocessing.columns import Column, Numeric
from members.data.preprocessing.missing import MissingCodes, blanked
from members.errors import InputError


def as_pandas(inputs: Any) -> Any:
    """Convert a polars or Arrow table, with its columns' types. Anything else stays as it is."""
    is_foreign = not isinstance(inputs, pd.DataFrame) and hasattr(inputs, "columns")
    return inputs.to_pandas() if is_foreign and hasattr(inputs, "to_pandas") else inputs


@dataclass(frozen=True)
class TableLayout:
    """A table's input columns, and how its training file was written.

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

    @cached_property
    def missing_codes(self) -> MissingCodes | None:
        return MissingCodes(self.missing) if self.missing else None

    @cached_property
    def defaults(self) -> dict[str, float | str]:
        """The optional columns, each with the value that it has if it is not given."""
        return dict(zip(self.names[len(self.required.columns) :], self.constants, strict=True))

    @property
    def required(self) -> Self:
        """The same without the optional columns, which leaves the network's inputs."""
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

    def names_of(self, kind: type[Column]) -> list[str]:
        return [column.name for column in self.columns if isinstance(column, kind)]

    def matched(self, inputs: Any) -> pd.DataFrame:
        """Select the columns by name, ignoring case. An array's are taken by position."""
        if isinstance(inputs, Tensor | np.ndarray):
            inputs = self._named(inputs.numpy(force=True) if isinstance(inputs, Tensor) else inputs)
        if isinstance(inputs, Mapping | pd.Series) and not any(map(np.ndim, dict(inputs).values())):
            inputs = [dict(inputs)]
        if isinstance(inputs, list):
            inputs = [self.completed(row) if isinstance(row, Mapping) else row for row in inputs]
        try:
            frame = pd.DataFrame(inputs)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"give a DataFrame, a dict of columns or a list of dicts ({error})"
            ) from error
        frame = frame.set_axis(self._respelled(frame.columns), axis=1)
        if missing := [name for name in self.required.names if name not in frame]:
            has = ", ".join(frame.columns[:30])
            raise InputError(
                f"the table lacks the column(s) {', '.join(missing[:30])}; it has {has}"
            )
        if absent := {name: value for name, value in self.defaults.items() if name not in frame}:
            frame = pd.concat([frame, pd.DataFrame(absent, frame.index)], axis=1)
        return frame[self.names]

    def completed(self, row: Mapping[Any, Any]) -> dict[str, Any]:
        """Spell a row's keys as training did, and add the optional columns that it lacks."""
        if not (row.keys() <= self._known.keys() or row.keys() >= self._known.keys()):
            row = dict(zip(self._respelled(row), row.values(), strict=True))
        return {**self.defaults, **row}

    def cells(self, frame: pd.DataFrame, name: str) -> pd.Series:
        """Return one column, with the `missing` codes made empty."""
        cells, codes = frame[name], self.missing_codes
        return blanked(cells, codes.among(cells)) if codes else cells

    def check_signs(self, frame: pd.DataFrame) -> None:
        """Raise if a numeric column has another currency or percent sign than in training."""
        kinds = frame.dtypes.to_dict()
        for column in self.columns:
            if isinstance(column, Numeric) and kinds[column.name].kind == "O":
                column.check_signs(frame[column.name])

    @cached_property
    def _known(self) -> dict[str, str]:
        """The case-folded name of each identifier and input."""
        return {name: name.casefold() for name in (*self.identifiers, *self.names)}

    def _respelled(self, headings: Iterable[Any]) -> list[str]:
        """Normalise headings. One that spells an absent column in another case gets its name."""
        known = self._known
        names = [one if one in known else column_name(one) for one in headings]
        present = set(names)
        absent = {folded: name for name, folded in known.items() if name not in present}
        names = [one if one in known else absent.get(one.casefold(), one) for one in names]
        if len(set(names)) < len(names):
            for name in self.names:
                if names.count(name) > 1:
                    raise InputError(f"two columns are named '{name}'")
        return names

    def _named(self, array: np.ndarray) -> pd.DataFrame:
        names = self.required.names
        if array.ndim != 2 or array.shape[1] != len(names):
            raise InputError(
                f"an array must have a row an input and the columns {', '.join(names)}; "
                f"got the shape {list(array.shape)}"
            )
        return pd.DataFrame(array, columns=names)

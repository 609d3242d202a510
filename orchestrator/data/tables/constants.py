"""Describe a column that training left out for being constant, so that another value is marked."""

from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from members.data.preprocessing.cells import NO_NUMBER, texts
from members.data.preprocessing.columns import Column, Date, Numeric, Text
from members.redaction import may_be_credential
from orchestrator.data.tables.rare_values import rare_values

# A fraction that was stored as a float32 is off by less than this share.
FLOAT32_ERROR = 1e-7
SECOND = 1 / 86_400


def constant_of(
    cells: pd.Series, date: Date | None, groups: NDArray[np.int64] | None
) -> tuple[Column, float | str] | None:
    """Return a column that accepts only the usual value, and that value.

    Return None for a value that names a person or grants access. Like an identifier, it may not be
    stored, and another one does not make a row unusual.
    `cells` are floats for a column of numbers. `date` reads a column of dates.
    """
    name, is_numeric = str(cells.name), cells.dtype == np.float64
    values = pd.Series(date.moments(cells), cells.index) if date else cells
    spelt = texts(values).rename(name)
    is_shared = ~spelt.isin({"", *rare_values(spelt, groups)})
    has_empty = bool((spelt == "").any())
    if not is_shared.any():
        if not has_empty:
            return None
        placeholders = texts(cells[spelt == ""])  # Such as the date 9999-12-31.
        return Text(name, sorted({"", *NO_NUMBER, *placeholders}), True), ""
    value = values[is_shared].mode()[0]
    # Several random keys are usually a database's, but a single one may be a service's.
    if may_be_credential(name, spelt[is_shared].mode()[0]):
        return None
    if date:
        moment = np.datetime64(value, "s")
        day = float(moment.astype(np.int64)) * SECOND
        one_day = replace(date, parts={"time": [day, 1.0]}, low=day - SECOND, high=day + SECOND)
        return one_day, str(moment)
    if is_numeric:
        number = float(value)
        margin = 0.0 if number.is_integer() else FLOAT32_ERROR * abs(number)
        unit = min(abs(number), 1.0) or 1.0
        return Numeric(name, number, unit, has_empty, number - margin, number + margin), number
    return Text(name, [str(value)], True), str(value)

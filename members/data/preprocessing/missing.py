"""Recognise the codes that `data.missing` declares to be empty cells."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_bool_dtype, is_numeric_dtype

from members.data.preprocessing.cells import column_name, factorized, literal_name, number_of


class MissingCodes:
    """Finds the cells that hold one of the codes.

    Words match in any case, and −200 also matches −200.0 and "-200,0". `pattern` matches the codes
    as text, both in Python and in an ONNX graph.
    """

    def __init__(self, codes: Sequence[float | str]) -> None:
        exact = [value for code in codes if not math.isnan(value := _value(code))]
        with np.errstate(over="ignore"):  # A column of float32 holds a code such as 99.9 rounded.
            rounded = np.array(exact, np.float32).tolist()
        self.numbers = sorted({*exact, *filter(math.isfinite, rounded)})
        names = filter(None, map(column_name, codes))
        spellings = [*map(_as_words, names), *map(_spellings, exact)]
        self.pattern = rf"(?i)\s*(?:{'|'.join(spellings)})\s*"
        self._compiled = re.compile(self.pattern)

    def holds(self, cell: object) -> bool:
        return bool(self._compiled.fullmatch(literal_name(cell)))

    def among(self, cells: pd.Series) -> NDArray[np.bool_]:
        if is_numeric_dtype(cells) and not is_bool_dtype(cells):
            return np.isin(cells.to_numpy(np.float64, na_value=np.nan), self.numbers)
        places, names = factorized(cells, literal=True)
        return np.array([bool(name) and self.holds(name) for name in names])[places]


def blanked(cells: pd.Series, chosen: NDArray[np.bool_]) -> pd.Series:
    """Empty the chosen cells. Text stays text, and numbers stay numbers."""
    if not chosen.any():
        return cells
    if isinstance(cells.dtype, pd.StringDtype):
        return cells.mask(chosen, "")
    return cells.astype(np.float64 if is_numeric_dtype(cells) else object).mask(chosen)


def _value(code: float | str) -> float:
    with suppress(ValueError):
        return number_of(code)
    return math.nan


def _as_words(code: str) -> str:
    """Return a pattern for a code with any spacing. A date also matches with 00:00:00 after it."""
    return r"\s+".join(map(re.escape, code.split())) + "(?:[ T]00:00:00)?" * code[-1].isdigit()


def _spellings(code: float) -> str:
    """Return a pattern for a number with either decimal mark, and any zeros after it."""
    whole, _, fraction = np.format_float_positional(abs(code)).partition(".")
    # Exactly three zeros may be thousands, which only the parser of numbers can tell.
    ending = f"[.,]{fraction}0*" if fraction else "(?:[.,](?:0{0,2}|0{4,}))?"
    return f"{'[-−]' if code < 0 else '[+]?'}{whole}{ending}"

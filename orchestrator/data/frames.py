"""Convert a DataFrame to a table that a Parquet file can hold."""

import pandas as pd
from pandas.api.types import is_complex_dtype, is_object_dtype

from members.errors import InputError
from orchestrator.data.column_names import column_names

FRAME_FILE = "DataFrame.parquet"


def plain_table(frame: pd.DataFrame) -> pd.DataFrame:
    """Give the columns distinct names, and only numbers, dates and text. The index is dropped."""
    names = column_names(list(map(str, frame.columns)))
    table = frame.set_axis(names, axis=1).reset_index(drop=True).infer_objects()
    for name, kind in table.dtypes.items():
        if is_complex_dtype(kind):
            raise InputError(f"Complex data not supported: '{name}' holds complex numbers")
        if kind.kind == "m":  # A duration, in NumPy or in Arrow.
            table[name] = table[name].dt.total_seconds()
        elif is_object_dtype(kind) or isinstance(kind, pd.CategoricalDtype | pd.PeriodDtype):
            table[name] = table[name].astype("string")
        elif isinstance(kind, pd.SparseDtype):
            table[name] = table[name].to_numpy()
    return table


def categorical_names(frame: pd.DataFrame) -> list[str]:
    """Return the names in `plain_table` of the columns that pandas holds as categories."""
    pairs = zip(column_names(list(map(str, frame.columns))), frame.dtypes, strict=True)
    return [name for name, kind in pairs if isinstance(kind, pd.CategoricalDtype)]

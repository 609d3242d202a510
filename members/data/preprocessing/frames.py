"""Read other libraries' data frames, without importing those libraries."""

from typing import Any

import pandas as pd


def as_pandas(inputs: Any) -> Any:
    """Convert a polars or Arrow table, with its columns' types. Anything else stays as it is."""
    is_foreign = not isinstance(inputs, pd.DataFrame) and hasattr(inputs, "columns")
    return inputs.to_pandas() if is_foreign and hasattr(inputs, "to_pandas") else inputs

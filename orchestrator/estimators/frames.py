"""Convert what scikit-learn passes as X to a table that a run and a predictor read alike."""

from typing import Any

import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, validate_data

from members.data.preprocessing.cells import column_name
from members.data.preprocessing.layout import as_pandas
from orchestrator.data.frames import plain_table


def table_of(estimator: BaseEstimator, inputs: Any, fitting: bool) -> pd.DataFrame:
    """Check X as scikit-learn does. Columns without names of text become x0, x1 and so on."""
    table = inputs = as_pandas(inputs)
    if not isinstance(inputs, pd.DataFrame):
        rows = {"ensure_min_samples": 2 if fitting else 1, "estimator": estimator}
        table = pd.DataFrame(check_array(inputs, dtype=None, ensure_all_finite="allow-nan", **rows))
    validate_data(estimator, inputs, reset=fitting, skip_check_array=True)
    given = getattr(estimator, "feature_names_in_", None)
    names = [f"x{at}" for at in range(table.shape[1])] if given is None else given
    return plain_table(table.set_axis(names, axis=1))


def target_names(targets: Any, count: int, table: pd.DataFrame) -> list[str]:
    """Keep the names that y has, unless one is missing or X has it too."""
    given = targets.columns if isinstance(targets, pd.DataFrame) else [getattr(targets, "name", 0)]
    names = [column_name(name) for name in given if isinstance(name, str)]
    if len(set(map(str.casefold, names))) != count:
        names = ["y"] if count == 1 else [f"y{at}" for at in range(count)]
    taken = set(map(str.casefold, table.columns))
    while not taken.isdisjoint(map(str.casefold, names)):
        names = [f"{name}_target" for name in names]
    return names

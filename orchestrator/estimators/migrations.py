"""Bring an estimator's older pickle to the present format.

A pickle without a version holds `Experiment` objects, which it names by their module. So that class
and those of its sections must stay where they are.
"""

from typing import Any

PICKLE_FORMAT = 1


def upgrade_pickle(state: dict[str, Any]) -> dict[str, Any]:
    """Give a pickle without a version its settings as plain values."""
    if "_version" in state:
        return state
    state = state | {"_version": 1}
    for name in state.keys() & {"experiment_", "_given"}:
        state[name] = state[name].model_dump(exclude_unset=True)
    if "_archive" in state:
        # A version that pickled the run also kept the paths of its scratch folder, and quoted cells
        # in its notes and drift test.
        state["experiment_"]["data"] |= {"source": "train.parquet", "test_source": "test.parquet"}
        state["_quotes_cells"] = True
    return state

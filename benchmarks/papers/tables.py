"""The defaults on four UCI regression tables, over their standard splits."""

from pathlib import Path

import pandas as pd

from multiswag import Experiment, compare
from orchestrator.studies.running import repeat

TABLES = ("concrete", "wine", "energy", "yacht")


def measure(folder: Path, out: Path, sets: list[str], splits: int) -> pd.DataFrame:
    """`folder` holds NAME.csv, with the target last, and NAME.test-rows.json."""
    found = {}
    for name in TABLES:
        data = {"source": folder / f"{name}.csv", "test_rows": folder / f"{name}.test-rows.json"}
        experiment = Experiment(
            data=data | {"task": "regression", "validation_fraction": 0},
            evaluate={"branchouts": [], "surface_points": 0},
            resources={"members_per_worker": 4, "workers": 1},
        ).override(sets)
        repeat(experiment, out / name, 1, splits, None).checked()
        means = compare([out / name])
        found[name] = means.set_index(["metric", "method"]).loc[["nll", "rmse", "crps", "coverage"]]
    return pd.concat(found)[["mean", "standard_error"]]

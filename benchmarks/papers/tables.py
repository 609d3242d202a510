"""The defaults on four UCI regression tables, over their 20 standard splits."""

from pathlib import Path

import pandas as pd

from multiswag import Experiment, compare
from orchestrator.workflows.repeating import repeat

TABLES, SPLITS = ("concrete", "wine", "energy", "yacht"), 20


def measure(folder: Path, out: Path) -> pd.DataFrame:
    """`folder` holds NAME.csv, with the target last, and NAME.test-rows.json."""
    found = {}
    for name in TABLES:
        data = {"source": folder / f"{name}.csv", "test_rows": folder / f"{name}.test-rows.json"}
        experiment = Experiment(
            data=data | {"task": "regression", "validation_fraction": 0},
            evaluate={"branchouts": [], "surface_points": 0},
            resources={"members_per_worker": 4, "workers": 1},
        )
        means = compare(list(repeat(experiment, out / name, 1, SPLITS, None)))
        found[name] = means.set_index(["metric", "method"]).loc[["nll", "rmse", "coverage"]]
    return pd.concat(found)[["mean", "standard_error"]]

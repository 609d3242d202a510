"""The defaults on regression tables, over the first few of their standard splits.

python -m benchmarks.tables FOLDER --splits 3

FOLDER holds NAME.csv, with the target last, and NAME.test-rows.json.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd

from orchestrator import Experiment, run
from orchestrator.distributed.runtime import ray_session


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--splits", type=int, default=3)
    arguments = parser.parse_args()
    found = []
    with tempfile.TemporaryDirectory(prefix="tables-") as scratch, ray_session():
        for table in sorted(arguments.folder.glob("*.csv")):
            data = {"source": table, "test_rows": table.with_suffix(".test-rows.json")}
            for fold in range(arguments.splits):
                experiment = Experiment(data=data | {"task": "regression", "fold": fold})
                results = run(experiment, Path(scratch, f"{table.stem}-{fold}"))
                found.append(results.query("members == 4").assign(table=table.stem))
    scores = pd.concat(found).query("metric in ['nll', 'rmse', 'coverage']")
    summary = scores.groupby(["table", "method", "metric"])["value"].agg(["mean", "sem"])
    print(summary.unstack().round(3).to_string())


if __name__ == "__main__":
    main()

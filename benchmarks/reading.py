"""Time the reading of a wide table against `pandas.read_csv`: python benchmarks/reading.py

"Read" is the same work as pandas does, from the file to typed columns. "Load" adds the splits, the
scales, the search for outliers, encoding and digests.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from orchestrator.data import load_dataset
from orchestrator.data.rules import USUAL_RULES
from orchestrator.data.tables.source import SourceTable
from orchestrator.settings.sections import Data

REPEATS = 3
# Rows, columns, and how numbers are written.
TABLES = [
    (10_000, 1000, None),
    (10_000, 1000, "%.3f"),
    (10_000, 500, "%.3f"),
    (5000, 1000, "%.3f"),
    (50, 1000, "%.3f"),
    (50, 2000, "%.3f"),
    (1_000_000, 10, "%.3f"),
]


def seconds(read, path: Path) -> float:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        read(path)
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| Rows | Columns | Decimals | pandas, s | Read, s | Ratio | Load, s | Ratio |")
    print("| --- " * 8 + "|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for rows, columns, spelling in TABLES:
            values = np.random.default_rng(0).normal(5, 1, (rows, columns))
            header = ",".join(f"x{at}" for at in range(columns))
            np.savetxt(path, values, spelling or "%.17g", ",", header=header, comments="")
            theirs = seconds(pd.read_csv, path)
            read = seconds(
                lambda path: SourceTable("data.source", path, Data(source=path), USUAL_RULES, []),
                path,
            )
            load = seconds(lambda path: load_dataset(Data(source=path), 0), path)
            ours = " | ".join(f"{time:.2f} | {time / theirs:.1f}" for time in (read, load))
            size = f"{rows:,} | {columns:,} | {3 if spelling else 16}"
            print(f"| {size} | {theirs:.2f} | {ours} |", flush=True)


if __name__ == "__main__":
    main()

"""Deep ensemble, MultiSWA and MultiSWAG on a 2-D function and on Friedman's three problems.

The noise is known, so each score is shown beside the best that any model could reach.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import make_friedman1, make_friedman2, make_friedman3

from multiswag import Experiment, run

ROWS = 2000


def waves(rows: int, noise: float, random_state: int) -> tuple[np.ndarray, np.ndarray]:
    generator = np.random.default_rng(random_state)
    inputs = generator.uniform(-2, 2, (rows, 2))
    x, y = inputs.T
    exact = 2 * np.cos(np.pi * x * y) - 0.5 * x + 0.08 * y + np.sin(np.pi * x) - np.sin(np.pi * y)
    return inputs, generator.normal(exact, noise)


PROBLEMS = {
    "2d": (waves, 0.4),
    "friedman1": (make_friedman1, 1.0),
    "friedman2": (make_friedman2, 125.0),
    "friedman3": (make_friedman3, 0.1),
}


def solve(name: str, out: Path, overrides: list[str]) -> pd.DataFrame:
    make, noise = PROBLEMS[name]
    inputs, targets = make(ROWS, noise=noise, random_state=0)
    table = out / f"{name}.csv"
    pd.DataFrame(inputs).add_prefix("x").assign(y=targets).to_csv(table, index=False)
    results = run(Experiment(data={"source": table, "target": "y"}).override(overrides), out / name)
    largest = results[results["members"] == results["members"].max()]
    scores = largest.pivot(index="method", columns="metric", values="value")
    scores = scores[["nll", "rmse", "coverage"]]
    scores.loc["the truth"] = math.log(noise * math.sqrt(2 * math.pi * math.e)), noise, 0.95
    return scores


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder for the tables and the runs")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    solved = {name: solve(name, arguments.out, arguments.set) for name in PROBLEMS}
    print(pd.concat(solved).round(3).to_string())

"""Coverage on the dates after training's, for made-up tables that change slowly or not at all.

Each table has one row a day. A default run is trained and exported, and predicts as many days
again. The figures are for each quarter of that time, over the seeds.

    python -m benchmarks.later_dates --out DIR
"""

import argparse
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from benchmarks.coverage import trained

# Each makes a target of what the inputs explain, normal noise, and the time in spans of training.
KINDS = {
    "steady": lambda signal, noise, time: signal + noise,
    "slow trend": lambda signal, noise, time: signal + noise + time,
    "trend": lambda signal, noise, time: signal + noise + 2 * time,
    "growth": lambda signal, noise, time: np.exp((signal + noise + 2 * time) / 2),
    "rising noise": lambda signal, noise, time: signal + noise * (1 + time),
    "steady classes": lambda signal, noise, time: np.where(signal + 2 * noise > 0, "a", "b"),
    "class trend": lambda signal, noise, time: np.where(signal + 2 * (noise + time) > 1, "a", "b"),
}
# Each day after training is predicted this many times, with other inputs and noise.
REPEATS = 4


def table_of(kind: str, days: int, seed: int) -> pd.DataFrame:
    generator = np.random.default_rng([seed, days, list(KINDS).index(kind)])
    day = np.append(np.arange(days), np.arange(days, 2 * days).repeat(REPEATS))
    dates = pd.to_datetime(day, unit="D", origin="2018-01-01")
    size, noise = generator.uniform(-2, 2, len(day)), generator.normal(size=len(day))
    target = KINDS[kind](2 * size + (dates.day_of_week >= 5), noise, day / days)
    return pd.DataFrame({"day": dates, "size": size, "y": target})


def measured(kind: str, days: int, seed: int, out: Path) -> pd.DataFrame:
    """Return a row for each quarter. `held` and `width` are of the rows that have bounds."""
    table = table_of(kind, days, seed)
    predictor, _ = trained(table[:days], out / f"{kind}-{days}-{seed}", seed)
    with warnings.catch_warnings(action="ignore"):
        found, truth = predictor.predict(table[days:]), table["y"][days:].to_numpy()
    if predictor.classes and predictor.calibration:
        sets = predictor.calibration.conformal_set(found)
        assert sets is not None
        held = sets[torch.arange(len(truth)), list(map(predictor.classes.index, truth))].numpy()
        width = sets.sum(dim=1).numpy()
    else:
        lower, upper = found.lower.numpy(), found.upper.numpy()
        held, width = (lower <= truth) & (truth <= upper), upper - lower
    rows = pd.DataFrame({"held": held.astype(float), "width": width})[~np.isnan(width)]
    rows = rows.reindex(range(len(truth)))
    rows = rows.assign(marked=found.outside[:, 0].numpy(), empty=np.isnan(width))
    quarters = rows.groupby(1 + 4 * rows.index // len(rows)).mean().rename_axis("quarter")
    return quarters.reset_index().assign(kind=kind, days=days, seed=seed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="keeps the runs, and resumes")
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS))
    parser.add_argument("--days", nargs="+", type=int, default=[600])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    given = parser.parse_args()
    cases = product(given.seeds, given.kinds, given.days)
    rows = pd.concat(measured(kind, days, seed, given.out) for seed, kind, days in cases)
    rows.to_csv(given.out / "quarters.csv", index=False)
    figures = ["held", "width", "marked", "empty"]
    print(rows.pivot_table(figures, ["kind", "days"], "quarter", sort=False).round(2).to_string())


if __name__ == "__main__":
    main()

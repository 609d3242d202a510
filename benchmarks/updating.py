"""Predict a table in time order, and call `Predictor.update` as the targets become known.

python -m benchmarks.updating hotel hotel.csv.gz --out runs/updating     # each week, at 95%
python -m benchmarks.updating prices prices.csv.gz --out runs/updating   # each day of 2019, at 90%

The last week before the scored rows is the first update, and is not trained on. A row without
bounds counts as missed. The interval score is that of Gneiting and Raftery (2007).
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from multiswag import Experiment, Predictor, export, run

# The columns of time and target, the first date that is scored, the period, the coverage.
CASES = {
    "hotel": ("arrival_date", "avg_price_per_room", "2017-03-01", "W", 0.95),
    "prices": ("Date", "Spot", "2019-01-01", "D", 0.9),
}


def measure(case, table, out, seed):
    time, target, start, period, coverage = CASES[case]
    rows = pd.read_csv(table, parse_dates=[time]).sort_values(time, kind="stable")
    end = pd.Timestamp(start) - pd.Timedelta(weeks=1)
    earlier, later = rows[rows[time] < end], rows[rows[time] >= start]
    first = rows[rows[time].between(end, start, inclusive="left")]
    if not (model := out / f"{case}-{seed}-model").exists():
        data = {"source": earlier, "target": target, "test_fraction": 0.01}
        if case == "prices":  # The published inputs have no date, and a day's hours share theirs.
            data |= {
                "source": earlier.assign(**{time: earlier[time].dt.date.map(str)}),
                "group": time,
            }
        experiment = Experiment(
            seed=seed,
            data=data,
            ensemble={"methods": ["multiswag"]},
            evaluate={"coverage": coverage},
            resources={"engine": "local"},
        )
        run(experiment, out / f"{case}-{seed}")
        export(out / f"{case}-{seed}", model)
    for name in ("fixed", "updated"):
        predictor, bounds = Predictor.load(model), []
        if name == "updated":
            predictor.update(first, first[target])
        for _, batch in later.groupby(later[time].dt.to_period(period)):
            columns = predictor.columns(predictor.predict(batch))
            bounds.append([columns[f"conformal_{end}"].numpy() for end in ("lower", "upper")])
            if name == "updated":
                predictor.update(batch, batch[target])
        (lower, upper), truth = np.concatenate(bounds, axis=1), later[target].to_numpy()
        misses = (lower - truth).clip(0) + (truth - upper).clip(0)
        yield {
            "seed": seed,
            "calibration": name,
            "coverage": np.mean(misses == 0),
            "no bounds": np.isnan(lower).mean(),
            "width": np.nanmean(upper - lower),
            "interval score": np.nanmean(upper - lower + 2 / (1 - coverage) * misses),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("case", choices=CASES)
    parser.add_argument("table", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/updating"))
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    each = (measure(given.case, given.table, given.out, seed) for seed in range(given.seeds))
    print(pd.DataFrame([row for rows in each for row in rows]).round(4).to_string(index=False))

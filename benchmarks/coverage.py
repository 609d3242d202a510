"""Measure how often a default export's `lower` and `upper` hold the targets of new rows.

python -m benchmarks.coverage sizes TABLE... --out runs/coverage       # the target is last
python -m benchmarks.coverage extremes TABLE... --out runs/coverage

`sizes` gives a run 150, 1,000 or all of a table's rows. `extremes` gives it 1,000 rows that lack
both ends of one column, or some of its categories, and tests on the rows that were cut.
Everything runs in this process, on one thread. The same command again goes on where it stopped.
"""

import argparse
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from members.deploy.bounds import FARTHEST, LEVEL
from multiswag import Experiment, Predictor, export
from orchestrator import pipeline

MOST_TESTED, CUT, COLUMNS = 4000, 0.1, 3
# The other methods and the report change nothing in the export.
SETTINGS = {"ensemble": {"methods": ["multiswag"]}, "resources": {"engine": "local"}}


def trained(rows, out, seed):
    """Return the default export of a run on these rows, and the run's own test rows."""
    out.mkdir(parents=True, exist_ok=True)
    rows.to_csv(out / "rows.csv", index=False)
    experiment = Experiment(data={"source": out / "rows.csv"}, seed=seed, **SETTINGS)
    with pipeline.opened(experiment, out / "run") as session:
        session.train()
        lines = session.data.places["test"]
    if not (out / "model").exists():
        export(out / "run", out / "model")
    return Predictor.load(out / "model"), rows.iloc[np.asarray(lines) - 2]


def scored(predictor, rows):
    """Return a row for each input. `needed` is the width at which just 95% of these rows hold."""
    found, truth = predictor.predict(rows), torch.tensor(rows.iloc[:, -1].to_numpy(float))
    plain = replace(found, slack=None)
    low, high = plain.conformal_region(float(plain.conformal_scores(truth).quantile(LEVEL)))
    form = predictor.bundle.preprocessing
    excess = predictor.bundle.training_range.excess(
        torch.from_numpy(form.encode(form.matched(rows)))
    )
    columns = {
        "holds": (found.lower <= truth) & (truth <= found.upper),
        "unwidened": (plain.lower <= truth) & (truth <= plain.upper),
        "marked": found.outside.any(dim=1),
        "empty": found.lower.isnan(),
        "excess": excess.abs().amax(dim=1),
        "width": found.upper - found.lower,
        "plain_width": plain.upper - plain.lower,
        "needed": high - low,
    }
    return pd.DataFrame({name: values.numpy() for name, values in columns.items()})


def summary(rows):
    """An empty bound is a miss in `holds`, and is left out of `of_given`."""
    given, ordinary = rows[~rows["empty"]], rows[~rows["marked"]]
    return pd.Series(
        rows[["holds", "unwidened", "marked", "empty"]].mean().to_dict()
        | {"of_given": given["holds"].mean(), "of_ordinary": ordinary["holds"].mean()}
        | {"width_over_needed": ordinary["width"].mean() / ordinary["needed"].mean()}
        | {"widening": (given["width"] / given["plain_width"]).median(), "rows": len(rows)}
    )


def sizes(table, out, seed, given):
    for size in given.sizes:
        rows = table.sample(frac=1, random_state=seed)
        count = len(rows) if size == "all" else int(size)
        predictor, tested = trained(rows[:count], out / f"{size}-{seed}", seed)
        new = pd.concat([tested, rows[count:]])[:MOST_TESTED]
        yield scored(predictor, new).assign(case=size, run=size)


def extremes(table, out, seed, given):
    """Cut the columns of numbers, and of categories, that have the most distinct values."""
    rows = table.sample(frac=1, random_state=seed)
    inputs = rows.iloc[:, :-1]
    numeric = inputs.select_dtypes("number").nunique().nlargest(COLUMNS).index
    cuts = {name: ~rows[name].between(*rows[name].quantile([CUT, 1 - CUT])) for name in numeric}
    counts = inputs.select_dtypes(exclude="number").nunique()
    for name in counts[counts.between(4, 300)].nlargest(COLUMNS).index:
        cuts[name] = rows[name].isin(rows[name].value_counts().index[1::4])
    for name, is_cut in cuts.items():
        is_cut &= rows[name].notna()
        predictor, _ = trained(rows[~is_cut][:1000], out / f"{name}-{seed}", seed)
        found = scored(predictor, rows[is_cut][:MOST_TESTED]).query("marked")
        bands = pd.cut(found["excess"], [0, 0.02, 0.05, FARTHEST, np.inf]).astype(str)
        yield found.assign(case=bands if name in numeric else "new category", run=name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("study", choices=["sizes", "extremes"])
    parser.add_argument("tables", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/coverage"))
    parser.add_argument("--sizes", nargs="+", default=["150", "1000", "all"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    given = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    study, found = sizes if given.study == "sizes" else extremes, []
    for path in given.tables:
        name = path.name.partition(".")[0]
        for seed in given.seeds:
            each = study(pd.read_csv(path), given.out / name, seed, given)
            found += [rows.assign(table=name, seed=seed) for rows in each]
    runs = pd.concat(found).groupby(["case", "table", "run", "seed"]).apply(summary)
    for keys in (["case", "table"], ["case"]):  # Each run counts alike.
        print(runs.groupby(keys).mean().to_string(float_format="{:.3f}".format), end="\n\n")

"""Compare MultiSWAG at its default settings with the tempered deep ensemble, on tables.

python -m benchmarks.defaults TABLE... --out runs/defaults   # the target is the last column
python -m benchmarks.defaults exact --out runs/defaults      # a made-up table without noise
python -m benchmarks.defaults TABLE... --cost                # CPU time, with and without choosing

NAME.test-rows.json beside NAME.csv gives its test rows; the first fold is used.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from multiswag import Experiment, run
from orchestrator import pipeline
from orchestrator.store.runs import RunFolder

RIVAL, OURS = "deep_ensemble_temp", ("multiswag", "multiswag_temp")
# MultiSWAG counts as level if it is at most this many nats behind, or within the paired interval.
LEVEL = 0.02


def experiment_on(table, out):
    if table == "exact":
        x = np.random.default_rng(0).uniform(-1, 1, (3000, 5)).round(4)
        y = np.sin(np.pi * x[:, 0] * x[:, 1]) + 2 * x[:, 2] ** 2 + x[:, 3] + x[:, 4] / 2
        pd.DataFrame(x).add_prefix("x").assign(y=y).to_csv(table := out / "exact.csv", index=False)
    data = {"source": table}
    if (rows := Path(table).with_suffix(".test-rows.json")).exists():
        data |= {"test_rows": rows, "task": "regression"}
    return Experiment(data=data, resources={"engine": "local"})


def compare(table, out):
    name = Path(table).name.partition(".")[0]
    settings = {"evaluate.surface_points": 0}
    settings["ensemble.methods"] = ["deep_ensemble", RIVAL, *OURS]
    results = run(experiment_on(table, out).override(settings), out / name)
    scores = results.query("members == members.max()").set_index(["method", "metric"])["value"]
    folder = RunFolder(out / name)
    gaps = pd.DataFrame(folder.read_analysis()["differences"])
    gaps = gaps.query("method == @RIVAL and metric == 'nll'").set_index("other")
    row = {"table": name, "rival": scores[RIVAL, "nll"]}
    for method in OURS:
        gap, low, high = (-gaps[column][method] for column in ("value", "high", "low"))
        row[method] = f"{gap:+.3f} ({low:+.3f} to {high:+.3f})"
        row[f"{method} level"] = gap <= LEVEL or low <= 0
    row["coverage"] = scores["multiswag", "conformal_coverage"]
    row["equivalent"] = scores.get(("multiswag", "deep_ensemble_equivalent"))
    return row | folder.record.get("chosen", {})


def cost(table):
    """Time a whole default run, and the same with the two settings given at their defaults."""
    seconds = {}
    with tempfile.TemporaryDirectory() as scratch:
        experiment = experiment_on(table, Path(scratch))
        swag = pipeline.prepare(experiment)[0].experiment.swag
        given = experiment.override({"swag.lr": swag.lr, "swag.scale": swag.scale})
        for name, one in (("choosing", experiment), ("given", given)):
            start = time.process_time()
            run(one, Path(scratch, name))
            seconds[name] = time.process_time() - start
    return {"table": Path(table).name} | seconds | {"ratio": seconds["choosing"] / seconds["given"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("tables", nargs="+")
    parser.add_argument("--out", type=Path, default=Path("runs/defaults"))
    parser.add_argument("--cost", action="store_true")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    rows = [cost(t) if arguments.cost else compare(t, arguments.out) for t in arguments.tables]
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.4g}".format))

"""Measure what follows a first run, on tables whose target is last.

python -m benchmarks.continuing start_from TABLE... --out runs/later   # a tenth more rows
python -m benchmarks.continuing distill TABLE... --out runs/later
python -m benchmarks.continuing select TABLE... --out runs/later       # against random rows

A fifth of each table is tested on. Everything runs on one thread, and a command resumes.
"""

import argparse
import json
import tempfile
import time
import warnings
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_numeric_dtype

from multiswag import Experiment, Predictor, export, run
from orchestrator.deploy import selecting
from orchestrator.deploy.distilling import distill
from orchestrator.deploy.inputs import TableOptions
from orchestrator.deploy.work import Predictors
from orchestrator.streaming.workers import ThisProcess

# `select` starts with this many rows, or ten for each class, and adds a quarter of that each round.
FIRST_ROWS, ROUNDS = 400, 5
# Each round of `select` trains anew, with only what its error needs.
QUICK = {
    "ensemble.methods": ["deep_ensemble"],
    "evaluate": {"calibration_rows": 0, "surface_points": 0},
    "train": {"epochs": 30},
}


def divided(table, seed):
    rows = pd.read_csv(table).sample(frac=1, random_state=seed).reset_index(drop=True)
    return rows[len(rows) // 5 :], rows[: len(rows) // 5]


def trained(rows, test, seed, out, settings=()):
    """Return the default method's scores, and the CPU seconds of the whole run."""
    out.parent.mkdir(parents=True, exist_ok=True)
    data = {"source": out.with_suffix(".csv"), "test_source": out.with_suffix(".test.csv")}
    for frame, path in zip((rows, test), data.values(), strict=True):
        frame.to_csv(path, index=False)
    experiment = Experiment(seed=seed, data=data, resources={"engine": "local"})
    start = time.process_time()
    results = run(experiment.override(settings), out).query("members == members.max()")
    own = results[results["method"] == results["method"].iloc[-1]]
    return dict(zip(own["metric"], own["value"], strict=True)), time.process_time() - start


def start_from(rows, test, seed, out):
    trained(rows[: len(rows) * 10 // 11], test, seed, out / "first")
    more, seconds = trained(rows, test, seed, out / "more", {"model.start_from": out / "first"})
    anew, all_seconds = trained(rows, test, seed, out / "anew")
    return {"nll": more["nll"], "nll anew": anew["nll"], "time": seconds / all_seconds}


def student(rows, test, seed, out):
    trained(rows, test, seed, out / "anew")
    with tempfile.TemporaryDirectory() as folder:
        kept = distill(out / "anew", Path(folder, "student"))
    scores = {name: getattr(kept, name).nll for name in ("single", "ensemble", "student")}
    return scores | {"share": kept.share, "time": kept.student.seconds / kept.single.seconds}


def select(rows, test, seed, out):
    """Return the error after the last round, and its mean over the rounds."""
    target, found = rows.iloc[:, -1], {}
    first = max(FIRST_ROWS, 0 if is_numeric_dtype(target) else 10 * target.nunique())
    for arm in ("random", "select"):
        labelled, pool, errors = rows[:first], rows[first:], []
        for turn in range(ROUNDS + 1):
            folder = out / (f"{arm}-{turn}" if turn else "round-0")
            scores, _ = trained(labelled, test, seed, folder, QUICK)
            errors.append(scores["rmse"] if "rmse" in scores else 1 - scores["accuracy"])
            is_chosen = arm == "select" and turn < ROUNDS
            picks = picked(folder, pool, first // 4) if is_chosen else np.arange(first // 4)
            labelled, pool = pd.concat([labelled, pool.iloc[picks]]), pool.drop(pool.index[picks])
        found |= {arm: errors[-1], f"{arm} mean": np.mean(errors[1:])}
    return found | {"change": found["select"] / found["random"] - 1}


def picked(folder, pool, count):
    with tempfile.TemporaryDirectory() as name:
        predictor = Predictor.load(export(folder, Path(name, "model")))
        pool.iloc[:, :-1].to_csv(source := Path(name, "pool.csv"), index=False)
        here, picks = nullcontext(Predictors(ThisProcess(), lambda: predictor)), Path(name, "p.csv")
        given = count, picks, TableOptions(), folder.with_suffix(".csv")
        selecting.select(predictor.bundle, here, source, *given)
        return pd.read_csv(picks)["line"].to_numpy() - 2


PARTS = {"start_from": start_from, "distill": student, "select": select}


def measure(part, table, seed, out):
    name = table.name.partition(".")[0]
    if not (path := out / f"{name}-{seed}-{part}.json").exists():
        scores = PARTS[part](*divided(table, seed), seed, out / f"{name}-{seed}")
        path.write_text(json.dumps(scores))
    return {"table": name, "seed": seed} | json.loads(path.read_text())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("tables", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/later"))
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    cases = ((table, seed) for seed in range(given.seeds) for table in given.tables)
    found = pd.DataFrame([measure(given.part, *case, given.out.absolute()) for case in cases])
    print(found.sort_values(["table", "seed"]).round(4).to_string(index=False), end="\n\n")
    print(found.drop(columns="seed").groupby("table").mean().round(4).to_string())

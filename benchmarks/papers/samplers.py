"""Cyclical SG-MCMC against plain SG-MCMC, SWAG and SGD, with one network and equal epochs."""

from pathlib import Path

import pandas as pd

from benchmarks.papers.choosing import choose, reusing
from benchmarks.papers.intervals import mean_and_margin
from multiswag import Experiment, run

SEEDS = 4
# The first method of each family chooses its learning rate.
FAMILIES = {
    ("multiswag", "multiswa"): ("swag.lr", [0.03, 0.1, 0.3]),
    ("deep_ensemble",): ("train.final_lr", [0.03, 0.1, 0.3]),
    ("sghmc", "sgld"): ("sampler.lr", [0.5, 1.5, 4.5]),
    ("csghmc", "csgld"): ("sampler.lr", [0.5, 1.5, 4.5]),
}


def measure(experiment: Experiment, out: Path) -> pd.DataFrame:
    results = []
    for methods, (key, values) in FAMILIES.items():
        tuned = choose(experiment, methods[0], key, values, out)
        for seed in range(SEEDS):
            folder = out / f"{methods[0]}-seed-{seed}"
            found = run(tuned.override({"seed": seed, "ensemble.methods": methods}), folder)
            results.append(found.assign(seed=seed))
            experiment = reusing(experiment, folder)
    scores = pd.concat(results).pivot(index=["method", "seed"], columns="metric", values="value")
    scores["nll_less_csghmc"] = scores["nll"].sub(scores["nll"]["csghmc"], level="seed")
    shown = scores[["nll", "nll_less_csghmc", "accuracy", "ece"]]
    return shown.groupby("method").agg(mean_and_margin)

"""Branch-SWAG from each stage of a pretrained ResNet."""

from pathlib import Path

import pandas as pd

from benchmarks.papers.choosing import reusing
from benchmarks.papers.intervals import mean_and_margin
from multiswag import Experiment, study, tune
from orchestrator.store.runs import RunFolder

RATES, SEEDS = [0.001, 0.01, 0.1], 3


def measure(experiment: Experiment, out: Path) -> pd.DataFrame:
    """The learning rate is chosen for the whole network, so no branch has it in its favour."""
    rates = {"tune.lr": RATES, "tune.early_stop": False}
    lr = tune(experiment.override(rates), out / "rates")["lr"].iloc[0]
    tuned = reusing(experiment.override({"swag.lr": lr}), out / "rates")
    study(tuned.override({"study.seeds": SEEDS, "tune": {}}), out / "seeds")
    sweeps = [
        pd.DataFrame(RunFolder(folder).read_analysis()["sweep"]).set_index("branchout")
        for folder in sorted(out.glob("seeds/seed-*"))
    ]
    gaps = [one.assign(nll_less_whole=one["nll"] - one["nll"].iloc[0]) for one in sweeps]
    return pd.concat(gaps).astype(float).groupby(level=0, sort=False).agg(mean_and_margin).T

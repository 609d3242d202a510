"""Start each paper's preset for a few steps, as far as its report. The scores mean nothing."""

import time
from pathlib import Path

import pandas as pd

from multiswag import Experiment, run
from orchestrator.settings.experiment import PRESETS

FEW_STEPS = {
    "data.train_examples": 32,
    "data.validation_fraction": 0.25,
    "data.test_examples": 10,
    "swag.epochs": 2,
    "swag.snapshot_every": 1,
    "sampler.cycles": 1,
    "sampler.sampling_share": 1,
    "evaluate.samples": 2,
    "evaluate.surface_points": 0,
}


def measure(settings: list[str], out: Path) -> pd.DataFrame:
    started = {}
    for name in sorted(PRESETS.keys() - {"demo", "cifar10-small"}):
        preset, start = Experiment.load(name, settings), time.monotonic()
        short = preset.override(FEW_STEPS | {"train.epochs": min(preset.train.epochs, 1)})
        results = run(short, out / name)
        started[name] = (results["members"].max(), time.monotonic() - start)
    return pd.DataFrame.from_dict(started, orient="index", columns=["members", "seconds"])

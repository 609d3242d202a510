"""Measurements of a default run on a made-up table, with the local engine."""

import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd

from benchmarks.speed.measure import Figures, timed
from members.training.trainer import Trainer
from multiswag import Experiment, export, run
from orchestrator import pipeline
from orchestrator.analysis import analyse
from orchestrator.methods import PRETRAIN

INPUTS = 12


def made_up(rows: int, classes: int, seed: int) -> pd.DataFrame:
    """With no `classes`, the target is a number."""
    weights = np.random.default_rng(0).standard_normal((INPUTS, classes or 1))
    inputs = (generator := np.random.default_rng(seed)).standard_normal((rows, INPUTS))
    if classes:  # No class may be so rare that the training rows lack it.
        weights *= 3 / np.linalg.norm(weights, axis=0)
    noisy = np.sin(inputs) @ weights + generator.gumbel(size=(rows, classes or 1)) / 2
    targets = np.char.add("c", noisy.argmax(1).astype(str)) if classes else noisy[:, 0]
    return pd.DataFrame(inputs).add_prefix("x").assign(y=targets)


def experiment_in(folder: str, rows: int, test: int = 100, classes: int = 0) -> Experiment:
    made_up(rows, classes, 1).to_parquet(source := Path(folder, "train.parquet"))
    made_up(test, classes, 2).to_parquet(tested := Path(folder, "test.parquet"))
    resources = {"engine": "local", "gpus_per_member": 0}
    return Experiment(data={"source": source, "test_source": tested}, resources=resources)


def step(batch: int, replays: bool, steps: int) -> Figures:
    """That many steps of one member."""
    with tempfile.TemporaryDirectory() as folder:
        plan, data = pipeline.prepare(experiment_in(folder, 5000))
    recipe, rows = replace(plan.recipes[PRETRAIN], epochs=steps), data.batches("train", batch)
    loss = data.loss_at(plan.experiment.train.beta_nll)
    each = Trainer(plan.new_network(), rows, recipe, 0, loss=loss, replays=replays).steps()
    return {"seconds": timed(lambda: list(islice(each, steps)))}


def analysis(members: int, rows: int, test: int, classes: int) -> Figures:
    """`swag.scale` is set, so that every size has draws to analyse."""
    with tempfile.TemporaryDirectory() as folder:
        experiment = experiment_in(folder, rows, test, classes)
        experiment = experiment.override({"ensemble.members": members, "swag.scale": 0.5})
        start = time.perf_counter()
        with pipeline.opened(experiment, Path(folder, "run")) as steps:
            steps.train()
            training = time.perf_counter() - start
            steps.scheduler.complete(steps._predict(steps.plan, steps.plan.scored))
            given = steps.plan, steps.data, steps.folder, steps.members.remaining
            return {"seconds": timed(lambda: analyse(*given)), "training": training}


def one_row(rounds: int) -> Figures:
    """`multiswag predict`, and a process that only `imports` PyTorch and pandas, in turns."""
    with tempfile.TemporaryDirectory() as folder:
        short = {"train.epochs": 1, "swag.scale": 0.5, "evaluate.calibration_rows": 0}
        run(experiment_in(folder, 1000).override(short), Path(folder, "run"))
        export(Path(folder, "run"), Path(folder, "model"))
        made_up(1, 0, 3).to_csv(Path(folder, "row.csv"), index=False)

        def seconds(*command: object) -> float:
            words = list(map(str, command))
            return timed(lambda: subprocess.run(words, cwd=folder, check=True, capture_output=True))

        predict = Path(sys.executable).with_name("multiswag"), "predict", "model", "row.csv"
        imports = sys.executable, "-c", "import torch, pandas"
        found = [(seconds(*predict, f"--out={n}.csv"), seconds(*imports)) for n in range(rounds)]
    return dict(zip(("seconds", "imports"), map(median, zip(*found, strict=True)), strict=True))

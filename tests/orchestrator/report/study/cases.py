"""Studies whose runs are copies of a real run's records, with scores that a test makes up."""

import shutil
from itertools import product

import numpy as np
import pandas as pd

from orchestrator.store.runs import RunFolder
from orchestrator.store.studies import StudyFolder, StudyRecord, StudyRun

RECORDS = ("run.json", "results.csv", "analysis.json", "losses.safetensors")


def noisy(run, rows):
    """Move each score by about 1%."""
    generator = np.random.default_rng(int(run.name.removeprefix("run-")))
    return rows.assign(value=rows["value"] * generator.normal(1, 0.01, len(rows)))


def copy_run(source, path):
    path.mkdir(parents=True)
    for name in RECORDS:
        shutil.copy(source / name, path)
    return RunFolder(path)


def study_of(source, path, axes=None, seeds=2, change=noisy, folds=(None,)):
    """`source` is a run, or a function from a cell to one. `change` gives each run its results."""
    axes = axes or {}
    cells = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    runs = [
        StudyRun(name=f"run-{at}", cell=cell, seed=seed, fold=fold)
        for at, (cell, seed, fold) in enumerate(product(cells, range(seeds), folds))
    ]
    for run in runs:
        shutil.rmtree(path / run.name, ignore_errors=True)
        folder = copy_run(source(run.cell) if callable(source) else source, path / run.name)
        folder.write_results(change(run, folder.read_results()[0]), {})
    folder = StudyFolder(path)
    folder.save(StudyRecord(id="made-up", axes=axes, searches=False, runs=runs, leaders={}))
    return folder


def with_gaps(gaps):
    """Put a method's NLL at the deep ensemble's plus `gaps(run)[method]`, and drop the others."""

    def change(run, rows):
        ensemble = noisy(run, rows[rows["method"] == "deep_ensemble"])
        is_nll = ensemble["metric"] == "nll"
        return pd.concat(
            ensemble.assign(method=method, value=ensemble["value"] + gap * is_nll)
            for method, gap in gaps(run).items()
        )

    return change


def amend(folder, **entries):
    """Replace entries of a run's analysis."""
    rows = folder.read_results()[0]
    folder.write_analysis(folder.read_analysis() | entries, folder.read_losses())
    folder.write_results(rows, {})

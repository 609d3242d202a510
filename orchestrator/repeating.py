"""Repeat one experiment over several seeds or folds."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from members.errors import InputError
from orchestrator import locations, pipeline
from orchestrator.locations import Address, Location
from orchestrator.planning.loading import data_of
from orchestrator.settings import Experiment
from orchestrator.store.runs import RunFolder


def repeat(
    experiment: Experiment, out: Address, seeds: int, folds: int | None, address: str | None
) -> Iterator[Location]:
    """Run each repeat into a folder of its own inside `out`, and yield that folder.

    `folds` cuts the data into that many, unless the experiment has folds of its own.
    """
    if seeds * (folds or 1) < 2:
        raise InputError("give --seeds or --folds, with 2 or more")
    if RunFolder(out).exists():
        raise InputError(f"{out} holds a single run: give another --out")
    if folds:
        if not (experiment.data.folds or experiment.data.test_rows):
            experiment = experiment.override({"data.folds": folds})
        # A fold that does not exist is refused before the others are trained.
        data_of(experiment.override({"data.fold": folds - 1}).anchored(Path.cwd()))
    for_new_folders: dict[str, Any] = {}
    for seed, fold in product(range(experiment.seed, experiment.seed + seeds), range(folds or 1)):
        folder = locations.locate(out) / (f"seed-{seed}-fold-{fold}" if folds else f"seed-{seed}")
        changes = {"seed": seed} | ({"data.fold": fold} if folds else {})
        changes |= {} if RunFolder(folder).exists() else for_new_folders
        pipeline.run(experiment.override(changes), folder, address=address)
        # Repeats must be comparable, so the rest keep the defaults of an older version's repeat.
        stored = RunFolder(folder).experiment
        if stored.evaluate.pooled_temperature is None:  # Before version 0.7, runs chose nothing.
            for_new_folders = {"swag.lr": stored.swag.lr, "swag.scale": stored.swag.scale}
            for_new_folders["evaluate.pooled_temperature"] = False
        if stored.model.name == "mlp":
            experiment = experiment.override({"model.name": "mlp"})
        if not stored.train.beta_nll:
            experiment = experiment.override({"train.beta_nll": 0.0})
        if stored.data.keep_outliers:
            experiment = experiment.override({"data.keep_outliers": True})
        by_class = stored.evaluate.class_conditional
        experiment = experiment.override({"evaluate.class_conditional": by_class})
        yield folder

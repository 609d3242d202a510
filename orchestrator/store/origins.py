"""The files by which one run continues another.

Every run stores hashes of its rows, and its encoding. A run that continues it keeps a copy, with
the settings that it took over, so that it does not depend on the first run once it has trained.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from members import files
from members.data.preprocessing.images import ImageFormat
from members.data.preprocessing.tables import TableFormat
from members.deploy.bounds import Later
from members.deploy.fingerprint import Fingerprint
from members.errors import InputError, error_context
from members.likelihoods import likelihood_of
from members.networks.tabular import Scaling
from members.usercode.held import is_held
from orchestrator.data import Dataset
from orchestrator.data.origin import EARLIER, SPLITS, Origin
from orchestrator.methods import default_method
from orchestrator.settings import Experiment
from orchestrator.settings.experiment import settings_of
from orchestrator.settings.filling import filled
from orchestrator.stages import Stage
from orchestrator.store.folder import Folder
from orchestrator.store.runs import RunFolder

ROWS_FILE, ORIGIN_FILE, ROWS_FORMAT = "rows.safetensors", "origin.safetensors", 1
_KIND = "list of rows"
_FORMATS: dict[str, Any] = {"table": TableFormat, "images": ImageFormat}
# The shares of the first run's epochs that a continuation takes, in pretraining and after it.
PRETRAINING_SHARE, LATER_SHARE = 0.25, 0.5
_TRAINING = Stage.PRETRAINING, Stage.LATER_PHASES, Stage.OPTIMIZER, Stage.CONSTANT_LR
_INHERITED = {
    *settings_of(Stage.INPUTS, Stage.SPLITS, Stage.TEST_SPLIT, *_TRAINING),
    *("swag.rank", "swag.branchout", "ensemble.methods", "evaluate.coverage"),
} - {
    *("seed", "data.source", "data.test_rows", "data.train_examples", "model.start_from"),
    *(
        "model.hold_out_new",
        "model.checkpoints",
        "model.checkpoint_prefix",
        "evaluate.second_test",
        "evaluate.ood",
    ),
}


def origin_of(experiment: Experiment, folder: Folder | None) -> Origin | None:
    """Return what the experiment continues, if anything. `folder` is its own, if it has begun."""
    if not experiment.model.start_from:
        return None
    with error_context("model.start_from"):
        if folder and (folder.path / ORIGIN_FILE).exists():
            stored = _read(folder, ORIGIN_FILE)
        else:
            stored = _of_first(RunFolder(experiment.anchored(Path.cwd()).model.start_from or ""))
    return replace(_origin(*stored), holds_out_new=experiment.model.hold_out_new)


def with_inherited(given: Experiment, folder: Folder | None) -> Experiment:
    """Fill in the settings of the run that `model.start_from` names, if any."""
    if not (origin := origin_of(given, folder)):
        if not given.model.hold_out_new:
            raise InputError("model.hold_out_new: goes with model.start_from")
        return given
    if given.own_training or given.model.checkpoints or given.data.stream:
        raise InputError(
            "model.start_from: does not go with model.checkpoints, model.posteriors, "
            "train.function or data.stream"
        )
    if not given.model.hold_out_new and (given.data.time or origin.settings.get("data.time")):
        raise InputError("model.hold_out_new: with data.time, the latest rows must be held out")
    for key in ("data.folds", "data.fold"):
        if given.flat()[key] not in (None, origin.settings.get(key)):
            raise InputError(f"{key}: with model.start_from, rows keep the first run's splits")
    return filled(given, dict(origin.settings))


def store_rows(folder: Folder, experiment: Experiment, data: Dataset, scaling: Scaling) -> None:
    """Write the files that the folder lacks. Some kinds of data cannot be continued."""
    if (first := experiment.model.start_from) and not (folder.path / ORIGIN_FILE).exists():
        folder.write(folder.path / ORIGIN_FILE, files.encode(_KIND, *_of_first(RunFolder(first))))
    if (folder.path / ROWS_FILE).exists() or data.STREAMED or not (keys := data.row_keys()):
        return
    rows = {name: torch.tensor(keys.get(name, np.empty((0, 2), np.int64))) for name in SPLITS}
    form = data.preprocessing if data.KIND in _FORMATS else None
    facts = {"format": ROWS_FORMAT, "preprocessing": form and form.to_json(), "scaling": scaling}
    folder.write(folder.path / ROWS_FILE, files.encode(_KIND, {"rows": rows}, facts))


def fingerprint_of(folder: Folder) -> Fingerprint | None:
    """Return the fingerprint of the rows that the members trained on, if the run lists its rows.

    Grouped data gets none, since a hundred rows of one person would show that they trained.
    """
    if folder.experiment.data.group or not (folder.path / ROWS_FILE).exists():
        return None
    rows = _read(folder, ROWS_FILE)[0]["rows"]
    return Fingerprint.of(torch.cat([rows["train"], rows[EARLIER]]).numpy())


def _of_first(first: RunFolder) -> tuple[files.Groups, dict[str, Any]]:
    if first.record["kind"] != first.KIND or first.experiment.own_training:
        raise InputError(f"{first.path} is not a run that multiswag's own loop trained")
    if not (first.record["evaluated"] and (first.path / ROWS_FILE).exists()):
        raise InputError(
            f"{first.path} has no results or no {ROWS_FILE}: `multiswag evaluate` writes them, "
            "given the run's data. Streamed data and your own datasets cannot be continued"
        )
    groups, facts = _read(first, ROWS_FILE)
    details = first.read_analysis()["methods"][default_method(first.experiment.ensemble.methods)]
    described = {key: one for key, one in first.record["data"].items() if key != "columns"}
    more = {"data": described, "later": details.get("later_dates", []), "settings": _taken(first)}
    return groups, facts | more


def _taken(first: RunFolder) -> dict[str, Any]:
    """Return the settings that are taken over. Training is shorter, and begins at its last rate."""
    before, flat = first.experiment, first.experiment.flat()
    given = ((key, flat[key]) for key in sorted(_INHERITED) if flat[key] not in (None, [], {}))
    found = {key: one for key, one in given if not (isinstance(one, str) and is_held(one))}
    found |= {"data.missing": []} if before.data.missing == [] else {}
    found["ensemble.members"] = before.ensemble.members - len(first.failures)
    found["evaluate.surface_points"] = 0  # It would take up to a quarter of so short a run.
    if before.model.start_from:
        return found
    return found | {
        "train.lr": before.train.final_lr,
        "train.epochs": max(math.ceil(PRETRAINING_SHARE * before.train.epochs), 1),
        "swag.epochs": max(math.ceil(LATER_SHARE * before.swag.epochs), min(before.swag.epochs, 2)),
    }


def _read(folder: Folder, name: str) -> tuple[files.Groups, dict[str, Any]]:
    groups, facts = files.read(folder.path / name, _KIND)
    if facts["format"] > ROWS_FORMAT:
        raise InputError.too_new(folder.path / name, facts["format"], ROWS_FORMAT)
    return groups, facts


def _origin(groups: files.Groups, facts: dict[str, Any]) -> Origin:
    form = facts["preprocessing"]
    return Origin(
        {name: rows.numpy() for name, rows in groups["rows"].items()},
        form and _FORMATS[facts["data"]["kind"]].from_json(form),
        likelihood_of(facts["data"]),
        tuple(map(tuple, facts["scaling"])),
        {one["column"]: Later(*map(one.get, Later._fields)) for one in facts["later"]},
        facts["settings"],
        facts["data"]["kind"],
    )

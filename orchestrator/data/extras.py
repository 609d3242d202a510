"""Add the extra evaluation data: a second test set, and out-of-distribution (OOD) inputs."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from members.errors import InputError
from members.seeds import derive_seed
from orchestrator.conditions import OOD, SECOND_TEST
from orchestrator.data.dataset import Dataset
from orchestrator.data.file_kinds import is_table
from orchestrator.data.sources import local_path
from orchestrator.data.splits import RowNumbers, stratified_order
from orchestrator.settings import Experiment
from orchestrator.settings.experiment import DATA_SETS, PHOTO_PATCHES

# Known sets have these names for the same thing.
SYNONYMS = {"car": "automobile", "plane": "airplane", "aeroplane": "airplane"}
# The names of both the settings in `[evaluate]` and the splits.
SECOND, UNKNOWN = SECOND_TEST.shift, OOD.shift


def with_extras(data: Dataset, experiment: Experiment) -> Dataset:
    """Add the extra splits. Second-test rows of unknown classes are the default OOD set."""
    for key in (SECOND, UNKNOWN):
        address = getattr(experiment.evaluate, key)
        # The demo names these images, and its settings are also used on other kinds of data.
        if (key, address) == (UNKNOWN, PHOTO_PATCHES) and not data.image_size:
            skipped = f"evaluate.ood is skipped: {PHOTO_PATCHES} goes with images"
            data = replace(data, notes=[*data.notes, skipped])
        elif address:
            data = data.load_extra(key, experiment)
    return data


def extra_source(key: str, experiment: Experiment, scratch: Path, table: bool) -> Path | str:
    """Return the local path, or the known set, that `evaluate.KEY` names: a `table`, or images."""
    address, setting = getattr(experiment.evaluate, key), f"evaluate.{key}"
    if address == experiment.data.source:
        raise InputError(f"{setting}: is data.source itself; give other data")
    if table and Path(address).is_relative_to(experiment.data.source):
        raise InputError(f"{setting}: is a part of data.source; give other data")
    source = address if address in DATA_SETS else local_path(setting, address, scratch)
    if is_table(source) != table:
        raise InputError(
            f"{setting}: must be {'a table' if table else 'images'}, as data.source is"
        )
    return source


def split_rows(
    labels: RowNumbers, strata: RowNumbers, experiment: Experiment, key: str
) -> dict[str, RowNumbers]:
    """Choose up to `data.test_examples` rows for each split. Rows labelled −1 are OOD."""
    order = stratified_order(strata, derive_seed(experiment.seed, "split", key))
    parts = {SECOND: order[labels[order] >= 0], UNKNOWN: order[labels[order] < 0]}
    most = experiment.data.test_examples
    return {split: rows[:most] for split, rows in parts.items() if len(rows)}


def match_classes(names: list[str], classes: list[str], notes: list[str]) -> RowNumbers:
    """Return each name's label, or −1. Without an exact match, case and separators are ignored."""

    def plain(name: str) -> str:
        words = " ".join(re.split(r"[\s_]+|(?<=\w)-", name.casefold()))
        return SYNONYMS.get(words, words)

    labels, plains = [], list(map(plain, classes))
    for name in names:
        alike = [at for at, one in enumerate(plains) if one == plain(name)]
        if name not in classes and len(alike) > 1:
            raise InputError(f"'{name}' could be '{classes[alike[0]]}' or '{classes[alike[1]]}'")
        labels.append(classes.index(name) if name in classes else alike[0] if alike else -1)
    if max(labels) < 0:
        raise InputError(
            f"none of its classes ({', '.join(names):.60}) is named as one of training's "
            f"({', '.join(classes):.60}); rename them, or give it as evaluate.ood"
        )
    if unmatched := [name for name, label in zip(names, labels, strict=True) if label < 0]:
        notes.append(
            f"The second test set is scored without {len(unmatched)} class(es) that training "
            f"lacks: {', '.join(unmatched):.80}"
        )
    return np.array(labels, np.int64)

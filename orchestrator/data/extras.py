"""Load the extra evaluation data: a second test set, and out-of-distribution (OOD) inputs."""

import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from members.data.preprocessing.cells import column_name, texts
from members.data.preprocessing.columns import Text
from members.errors import InputError, error_context
from members.seeds import derive_seed
from orchestrator.conditions import OOD, SECOND_TEST
from orchestrator.data.dataset import Dataset, check_fits, digest_of
from orchestrator.data.images import archives, folders, known, listing, overlaps
from orchestrator.data.images.loading import ImageData, Labelled, file_names
from orchestrator.data.images.source import Pool
from orchestrator.data.loading import local_path
from orchestrator.data.splits import Rows, stratified_order
from orchestrator.data.tables.dataset import RowData
from orchestrator.data.tables.files import is_table
from orchestrator.data.tables.loading import TableData, encoded
from orchestrator.data.tables.pools import TableRows
from orchestrator.data.tables.roles import RowSample, sample_of, without_weightless
from orchestrator.data.tables.source import SourceTable
from orchestrator.data.tables.texts import TextData, TextSplit, text_split
from orchestrator.settings import Experiment
from orchestrator.settings.experiment import DATA_SETS, PHOTO_PATCHES
from orchestrator.settings.sections import Data

# Known sets have these names for the same thing.
SYNONYMS = {"car": "automobile", "plane": "airplane", "aeroplane": "airplane"}
SECOND, UNKNOWN = SECOND_TEST.shift, OOD.shift

# By split, its inputs and its targets. Inputs of no known class get the target 0.
Splits = dict[str, tuple[Any, ...]]


def with_extras(data: Dataset, experiment: Experiment) -> Dataset:
    """Add the extra splits. Second-test rows of unknown classes are the default OOD set."""
    given = {key: at for key in (SECOND, UNKNOWN) if (at := getattr(experiment.evaluate, key))}
    # The demo names these images, and its settings are also used on other kinds of data.
    if given.get(UNKNOWN) == PHOTO_PATCHES and not isinstance(data, ImageData):
        del given[UNKNOWN]
        skipped = f"evaluate.ood is skipped: {PHOTO_PATCHES} goes with images"
        data = replace(data, notes=[*data.notes, skipped])
    if not given:
        return data
    if not isinstance(data, ImageData | TableData | TextData):
        key = next(iter(given))
        raise InputError(f"evaluate.{key}: goes with images or a table, not your own datasets")
    tabular = not isinstance(data, ImageData)
    found: Splits = {}
    samples: dict[str, RowSample] = {}
    places: dict[str, Any] = dict(data.places)
    notes = list(data.notes)
    for key, address in given.items():
        if address == experiment.data.source:
            raise InputError(f"evaluate.{key}: is data.source itself; give other data")
        if tabular and Path(address).is_relative_to(experiment.data.source):
            raise InputError(f"evaluate.{key}: is a part of data.source; give other data")
        with tempfile.TemporaryDirectory() as folder:
            scratch, named = Path(folder), address in DATA_SETS
            path = None if named else local_path(f"evaluate.{key}", address, scratch)
            if is_table(path or address) != tabular:
                kind = "a table" if tabular else "images"
                raise InputError(f"evaluate.{key}: must be {kind}, as data.source is")
            if isinstance(data, ImageData):
                found |= _images(data, experiment, key, path or address, scratch, notes, places)
            elif path:
                found |= _table(data, experiment, key, path, notes, samples, places)
    if isinstance(data, RowData):
        data = replace(data, samples=data.samples | samples)
    return replace(
        data,
        splits=data.splits | found,  # type: ignore[arg-type]
        sizes=data.sizes | {split: len(one[1]) for split, one in found.items()},
        extras={
            split: one.digest(samples[split])
            if isinstance(one, TextSplit)
            else digest_of(*one, *samples.get(split, RowSample()).arrays)
            for split, one in found.items()
        },
        notes=notes,
        places=places,  # type: ignore[arg-type]
    )


def _images(
    data: ImageData,
    experiment: Experiment,
    key: str,
    source: Path | str,
    scratch: Path,
    notes: list[str],
    places: dict[str, Any],
) -> Splits:
    """Load images from a path, or from the known data set of that name."""
    with error_context(f"evaluate.{key}"):
        if isinstance(source, Path):
            pool, names = _folder(source, key, scratch, experiment.data, notes)
        else:
            whole = known.source_of(source, experiment.evaluate.root, scratch, "evaluate")
            pool, names = whole.test() if whole.test else whole.train, whole.classes
        labels = np.full(len(pool.labels), -1)
        if key == SECOND:
            labels = _match_classes(names, list(data.likelihood.classes), notes)[pool.labels]
        found, form = {}, data.preprocessing
        for split, rows in _split_rows(labels, pool.labels, experiment, key).items():
            check_fits(len(rows) * form.image_bytes, f"{len(rows):,} images", "give fewer")
            pixels = form.pixels([pool.image(row) for row in rows])
            if isinstance(trained := data.splits["train"].pixels, np.ndarray) and pool.paths:
                seen = np.isin(overlaps.fingerprints(pixels), overlaps.fingerprints(trained))
                if seen.any():
                    notes.append(
                        f"{seen.sum():,} image(s) of evaluate.{key} are identical copies of "
                        "training images"
                    )
            found[split] = Labelled(pixels, labels[rows].clip(0))
            places[split] = file_names(pool, rows)
    return dict(found)


def _folder(
    path: Path, key: str, scratch: Path, settings: Data, notes: list[str]
) -> tuple[Pool, list[str]]:
    whole = archives.unpacked(path, scratch / "all", settings)
    if (root := folders.scored_folder(whole, labelled=key == SECOND)) != whole:
        notes.append(f"Of evaluate.{key}, only the split '{root.name}' is scored")
    if key == UNKNOWN:
        files = {"": [*listing.images_under(root)]}
    elif files := folders.files_by_class(root):
        notes += listing.loose_images(root)
    elif root.parent == scratch / "all":  # The archive's one folder is a class.
        files = folders.files_by_class(root.parent)
    if not any(files.values()):
        raise InputError(f"{root} has no {'subfolders of images' if key == SECOND else 'images'}")
    notes += listing.left_out(root)
    return folders.pool_of(files, list(files), root), list(files)


def _table(
    data: TableData | TextData,
    experiment: Experiment,
    key: str,
    path: Path,
    notes: list[str],
    samples: dict[str, RowSample],
    places: dict[str, Any],
) -> Splits:
    """Load a table's splits. Add their weights and groups to `samples`, and lines to `places`."""
    form, classes, target = data.preprocessing, list(data.likelihood.classes), data.chosen["target"]
    settings = experiment.data.model_copy(
        update={"target": target} if key == SECOND else dict.fromkeys(("target", "group", "weight"))
    )
    several = len(data.likelihood.target_names)
    trained = form.names, form.names_of(Text), form.decimal_commas, form.decimal
    table = SourceTable(f"evaluate.{key}", path, settings, notes, *trained)
    with table.error_context():
        frame = table.labelled(target, form.names, not classes) if key == SECOND else table.frame
    frame = without_weightless(table, frame)
    if settings.weight and column_name(settings.weight) not in frame:
        notes.append(
            f"evaluate.{key} lacks the weight '{settings.weight}', so its rows count alike"
        )
    with table.error_context():
        labels = np.full(len(frame), -1 if key == UNKNOWN else 0)
        if key == SECOND and classes and not several:
            spelt = texts(frame[target], literal=True).to_numpy(str)
            names, codes = np.unique(spelt, return_inverse=True)
            labels = _match_classes(names.tolist(), classes, notes)[codes]
    found: Splits = {}
    for split, rows in _split_rows(labels, labels, experiment, key).items():
        if (groups := sample_of(table, frame.iloc[rows]).groups) is not None:
            rows = rows[groups.argsort(kind="stable")]
        part = TableRows(table, frame.iloc[rows])
        inputs, targets = part.inputs(form), labels[rows].clip(0)
        if split == SECOND and (several or not classes):
            targets = part.targets(target, classes)
        elif several or not classes:
            targets = np.zeros(
                (len(rows), several) if several else len(rows), int if classes else float
            )
        if isinstance(data, TextData):
            found[split], samples[split], places[split] = text_split(
                data.preprocessing, inputs, targets, part.sample(), f"evaluate.{key}", notes
            )
            continue
        found[split], samples[split] = (encoded(form, inputs), targets), part.sample()
        places[split] = inputs.index
        notes += [f"In evaluate.{key}, {one.note}" for one in form.unseen(inputs)]
    return found


def _split_rows(labels: Rows, strata: Rows, experiment: Experiment, key: str) -> dict[str, Rows]:
    """Choose up to `data.test_examples` rows for each split. Rows labelled −1 are OOD."""
    order = stratified_order(strata, derive_seed(experiment.seed, "split", key))
    parts = {SECOND: order[labels[order] >= 0], UNKNOWN: order[labels[order] < 0]}
    most = experiment.data.test_examples
    return {split: rows[:most] for split, rows in parts.items() if len(rows)}


def _match_classes(names: list[str], classes: list[str], notes: list[str]) -> Rows:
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

"""An experiment's table, as splits of floats. All that is fitted comes from training rows."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_numeric_dtype
from torch import Tensor

from members.data.batches import Vectors
from members.data.preprocessing.tables import (
    Numeric,
    TableFormat,
    Text,
    float_columns,
    numbers,
    parsed,
)
from members.errors import InputError
from members.likelihoods import Categorical, Likelihood, Task
from orchestrator.data.dataset import Dataset, Device, as_tensor, check_fits, digest_of
from orchestrator.data.splits import choose_rows, drawn_splits
from orchestrator.data.tables import columns, targets
from orchestrator.data.tables.numbers import is_mostly_numbers, with_floats
from orchestrator.data.tables.outliers import Caution, Outliers
from orchestrator.data.tables.source import SourceTable
from orchestrator.settings.sections import Data

# The share of test rows that repeat a training row, from which that is pointed out.
MANY_DUPLICATES = 0.01


@dataclass(frozen=True)
class TableData(Dataset):
    """Each split is its features and its targets: labels, or float64 in the target's own units.

    `outliers` knows the training rows' ranges, and what became of the values far from them.
    """

    KIND = "table"
    preprocessing: TableFormat
    splits: dict[str, tuple[NDArray[np.float32], NDArray[Any]]]
    outliers: Outliers

    @property
    def cautions(self) -> list[Caution]:
        return self.outliers.cautions

    def batches(self, split: str, batch_size: int, device: Device = "cpu") -> Vectors:
        features, values = (as_tensor(array, device) for array in self.splits[split])
        return Vectors(features, values, batch_size)

    def targets(self, split: str, batch_size: int) -> Tensor:
        return as_tensor(self.splits[split][1])

    def describe(self) -> dict[str, Any]:
        return super().describe() | asdict(self.preprocessing)


class Part(NamedTuple):
    sheet: SourceTable
    rows: pd.DataFrame


def load_table(paths: dict[str, Path], settings: Data, seed: int, test: bool) -> TableData:
    """`paths` holds a local file or folder for each key of the settings that names one."""
    _check_sources(paths, settings)
    notes: list[str] = []
    sheet = SourceTable("data.source", paths["source"], settings, notes)
    target, names = _roles(sheet, settings, notes)
    categorical = [sheet.column("categorical", name) for name in settings.categorical]
    task, pools = _pools(sheet, target, names, settings, paths.get("test_rows"), notes)
    with sheet.error_context():
        known = pd.concat([part.rows[target] for name, part in pools.items() if name != "test"])
        classes = [] if task == "regression" else targets.classes_of(known, notes)
    if "test_source" in paths and test:
        for_test = settings.model_copy(update={"target": target, "task": task})
        pools["test"] = _test_pool(paths["test_source"], sheet, names, for_test, notes)
    strata = {
        name: truth_of(part, target, classes) if classes else np.zeros(len(part.rows), np.int64)
        for name, part in pools.items()
        if test or name != "test"
    }
    has_test = "test" in pools or "test_source" in paths
    picked = choose_rows(strata, settings, seed, test, has_test, classes)
    parts = {s: Part(pools[p].sheet, pools[p].rows.iloc[at]) for s, (p, at) in picked.items()}

    outliers = Outliers(keep=bool(settings.keep_outliers))
    train, truth = _trainable(parts.pop("train"), target, classes, outliers)
    form, fitted = _fit(train, names, categorical, outliers, notes)
    with sheet.error_context():
        likelihood: Likelihood = (
            Categorical(classes) if classes else targets.gaussian_for(target, truth)
        )
    _check_size(form, likelihood, len(truth), sum(len(part.rows) for part in parts.values()))
    splits = {"train": (form.encode(fitted), truth)}
    for split, part in parts.items():
        inputs, truth = outliers.scored(
            inputs_of(part, form), truth_of(part, target, classes), f"the {split} split"
        )
        splits[split] = form.encode(inputs), truth
        if split == "test":
            notes += _duplicates_note(splits["train"], splits["test"])
            notes += [f"In the test split, {one.note}" for one in form.unseen(inputs)]
    sizes = {split: len(values) for split, (_, values) in splits.items()}
    units = _units(form)
    digests = {split: digest_of(*arrays, units) for split, arrays in splits.items()}
    form = replace(form, decimal_commas=sheet.numbers.met_commas)
    notes[:0] = [f"Predicting '{target}' from {_listed(form)}", *map(" ".join, outliers.cautions)]
    decided = {"target": target, "task": task, "keep_outliers": bool(settings.keep_outliers)}
    decided |= {"sheet": sheet.chosen_sheet} if sheet.chosen_sheet else {}
    shape = (form.width,)
    return TableData(
        likelihood,
        shape,
        form,
        sizes,
        digests,
        decided,
        notes,
        splits,
        outliers,
        drawn=drawn_splits(picked),
    )


def _check_sources(paths: dict[str, Path], settings: Data) -> None:
    given = [k for k in ("test_source", "test_rows", "split_column") if getattr(settings, k)]
    if len(given) > 1:
        raise InputError(f"data.{given[1]}: give this or data.{given[0]}, not both")
    if "test_source" in paths:
        source, tested = paths["source"].resolve(), paths["test_source"].resolve()
        if tested.samefile(source):
            raise InputError("data.test_source: it is data.source, which is trained on")
        if tested.is_relative_to(source) or source.is_relative_to(tested):
            raise InputError(
                "data.test_source: it and data.source lie one within the other, so the same rows "
                "would train and test"
            )


def _pools(
    sheet: SourceTable,
    target: str,
    names: list[str],
    settings: Data,
    test_rows: Path | None,
    notes: list[str],
) -> tuple[Task, dict[str, Part]]:
    """The task, and the rows of each split that is given. Test rows have no say in the task."""
    marks = sheet.split_marks(settings, test_rows)
    known = sheet.frame[[target]][marks != "test"]
    with sheet.error_context():
        is_number = is_mostly_numbers(known[target])
        if not (task := settings.task):
            task = _task(sheet.values(known, target), notes) if is_number else "classification"
            if not is_number:
                targets.refuse_units(known[target])
        if task == "classification" and is_number:
            sheet.unify_classes(target)
        labelled = sheet.labelled(target, names, task == "regression")
    found = sheet.given_splits(labelled, marks, settings)
    return task, {name: Part(sheet, rows) for name, rows in found.items()}


def _test_pool(
    path: Path, source: SourceTable, names: list[str], settings: Data, notes: list[str]
) -> Part:
    """The rows of `data.test_source`. `settings` has the target and the task of `source`."""
    target, is_regression = str(settings.target), settings.task == "regression"
    codes = [name for name in names if not is_numeric_dtype(source.frame[name])]
    sheet = SourceTable("data.test_source", path, settings, notes, codes=codes)
    with sheet.error_context():
        if not is_regression and is_mostly_numbers(sheet.frame[target]):
            sheet.unify_classes(target)
        return Part(sheet, sheet.labelled(target, names, is_regression))


def _trainable(
    train: Part, target: str, classes: list[str], outliers: Outliers
) -> tuple[Part, NDArray[Any]]:
    """The training rows and their targets, without those whose target is an outlier."""
    truth = truth_of(train, target, classes)
    if classes:
        return train, truth
    usable = outliers.usable_targets(pd.Series(truth, train.rows.index, name=target))
    return (
        (train, truth) if usable.all() else (Part(train.sheet, train.rows[usable]), truth[usable])
    )


def _roles(sheet: SourceTable, settings: Data, notes: list[str]) -> tuple[str, list[str]]:
    """The target, and the columns that may be inputs."""
    aside = [sheet.column("ignore", name) for name in settings.ignore]
    aside += [sheet.column("split_column", settings.split_column)] if settings.split_column else []
    names = [str(name) for name in sheet.frame if name not in aside]
    if len(sheet.frame.columns) < 2 or not names:
        raise InputError(
            f"data.source: the table has only '{sheet.frame.columns[0]:.60}' to work with; columns "
            "are separated by commas, semicolons, tabs or bars"
        )
    target = sheet.column("target", settings.target or names[-1])
    if not settings.target:
        notes.append(f"data.target is absent, so the last column is taken: '{target}'")
    return target, [name for name in names if name != target]


def _task(cells: pd.Series, notes: list[str]) -> Task:
    task = targets.task_of(numbers(cells, targets.ADVICE))
    if task == "classification":
        notes.append(f"'{cells.name}' has few whole numbers, so they are classes: see data.task")
    return task


def _fit(
    train: Part, names: list[str], categorical: list[str], outliers: Outliers, notes: list[str]
) -> tuple[TableFormat, pd.DataFrame]:
    """The format, and the training rows with plain numbers."""
    sheet, rows = train
    with sheet.error_context():
        typed = set(rows.select_dtypes("number").columns)
        inputs = (name for name in names if name not in categorical)
        numeric = [name for name in inputs if name in typed or is_mostly_numbers(rows[name])]
        plain = with_floats(sheet.plain(rows[names], numeric), numeric, columns.ADVICE)
        form = columns.fit_columns(plain, set(numeric), categorical, outliers, notes)
    floats = float_columns(sheet.frame)
    notes += [
        f"'{name}' counts the rows; if it is no real input, list it in data.ignore"
        for name in form.names_of(Numeric)
        if columns.counts_rows(floats[name] if name in floats else parsed(sheet.frame[name])[0])
    ]
    return form, plain


def _check_size(form: TableFormat, likelihood: Likelihood, trained: int, held_out: int) -> None:
    check_fits(
        4 * (trained + held_out) * form.width,
        f"data: {trained + held_out:,} rows of {form.width:,} inputs",
        "lower data.train_examples, or list columns in data.ignore",
    )
    check_fits(
        8 * held_out * likelihood.outputs,
        f"data: predictions for {held_out:,} rows of {likelihood.outputs:,} classes",
        "lower data.test_examples and data.validation_fraction",
    )


def _duplicates_note(*splits: tuple[NDArray[np.float32], NDArray[Any]]) -> list[str]:
    """A note if many rows of the second split are also in the first."""
    hashes = []
    for features, values in splits:
        factors = np.random.default_rng(0).integers(2**63, size=features.shape[1], dtype=np.uint64)
        hashes.append(np.einsum("ij,j->i", features.view(np.uint32), factors))
        hashes[-1] += pd.util.hash_array(values)
    repeated = pd.Series(hashes[1]).isin(hashes[0])
    if repeated.mean() < MANY_DUPLICATES:
        return []
    return [
        f"{repeated.sum():,} of {len(repeated):,} test rows have the same inputs and target as a "
        "training row; if they are copies, remove them, since they flatter the scores"
    ]


def inputs_of(part: Part, form: TableFormat) -> pd.DataFrame:
    with part.sheet.error_context():
        inputs = part.sheet.plain(form.matched(part.rows), form.names_of(Numeric))
        return with_floats(inputs, form.names_of(Numeric), columns.ADVICE)


def truth_of(part: Part, target: str, classes: list[str]) -> NDArray[Any]:
    with part.sheet.error_context():
        if classes:
            return targets.labels_of(part.rows[target], classes)
        return numbers(part.sheet.values(part.rows, target), targets.ADVICE)


def _units(form: TableFormat) -> NDArray[np.uint8]:
    """What encoding hides: names, categories, and scales to nine digits."""
    # Runs stored before ranges were recorded must keep their digests.
    described = [dict(vars(column), low=None, high=None) for column in form.columns]
    exact = json.dumps([{k: v for k, v in one.items() if v is not None} for one in described])
    rounded = json.loads(exact, parse_float=lambda number: f"{float(number):.9g}")
    return np.frombuffer(json.dumps(rounded).encode(), np.uint8)


def _listed(form: TableFormat) -> str:
    return " and ".join(
        f"{len(names)} {kind} column(s) ({', '.join(names[:6])}{', ...' * (len(names) > 6)})"
        for kind, names in (("numeric", form.names_of(Numeric)), ("text", form.names_of(Text)))
        if names
    )

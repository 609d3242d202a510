"""An experiment's table, as splits of floats. All that is fitted comes from training rows."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from members.batches import Vectors
from members.errors import InputError
from members.likelihoods import Categorical, Likelihood, Task
from members.preprocessing.tables import Numeric, TableFormat, Text, numbers
from orchestrator.data import columns, targets
from orchestrator.data.dataset import Dataset, Device, as_tensor, check_fits, digest_of
from orchestrator.data.numbers import is_mostly_numbers
from orchestrator.data.sheets import Sheet
from orchestrator.data.splits import choose_rows
from orchestrator.settings.sections import Data


@dataclass(frozen=True)
class TableData(Dataset):
    """Each split is its features and its targets: labels, or float64 in the target's own units."""

    KIND = "table"
    preprocessing: TableFormat
    splits: dict[str, tuple[NDArray[np.float32], NDArray[Any]]]

    def batches(self, split: str, batch_size: int, device: Device = "cpu") -> Vectors:
        features, values = (as_tensor(array, device) for array in self.splits[split])
        return Vectors(features, values, batch_size)

    def targets(self, split: str, batch_size: int) -> Tensor:
        return as_tensor(self.splits[split][1])

    def describe(self) -> dict[str, Any]:
        return super().describe() | asdict(self.preprocessing)


class Part(NamedTuple):
    sheet: Sheet
    rows: pd.DataFrame


def load_table(paths: dict[str, Path], settings: Data, seed: int, test: bool) -> TableData:
    """`paths` holds a local file for each key of the settings that names one."""
    given = [k for k in ("test_source", "test_rows", "split_column") if getattr(settings, k)]
    if len(given) > 1:
        raise InputError(f"data.{given[1]}: give this or data.{given[0]}, not both")
    if "test_source" in paths and paths["test_source"].samefile(paths["source"]):
        raise InputError("data.test_source: it is data.source, which is trained on")
    notes: list[str] = []
    sheet = Sheet("data.source", paths["source"], settings, notes)
    target, names = _roles(sheet, settings, notes)
    categorical = [sheet.column("categorical", name) for name in settings.categorical]
    with sheet.blamed():
        task = settings.task or _task(sheet, target, notes)
        labelled = sheet.labelled(target, names, task == "regression")
        classes = [] if task == "regression" else targets.classes_of(labelled[target], notes)

    found = sheet.given_splits(labelled, settings, paths.get("test_rows"))
    pools = {name: Part(sheet, rows) for name, rows in found.items()}
    if "test_source" in paths and test:
        settings = settings.model_copy(update={"target": target})
        other = Sheet("data.test_source", paths["test_source"], settings, notes)
        with other.blamed():
            pools["test"] = Part(other, other.labelled(target, names, task == "regression"))
    strata = {
        name: truth_of(part, target, classes) if classes else np.zeros(len(part.rows), np.int64)
        for name, part in pools.items()
    }
    has_test = "test" in pools or "test_source" in paths
    picked = choose_rows(strata, settings, seed, test, has_test, classes)
    parts = {s: Part(pools[p].sheet, pools[p].rows.iloc[at]) for s, (p, at) in picked.items()}

    form, fitted = _fit(parts["train"], names, categorical, notes)
    sizes = {split: len(part.rows) for split, part in parts.items()}
    count = sum(sizes.values())
    check_fits(
        4 * count * form.width,
        f"data: {count:,} rows of {form.width:,} inputs",
        "lower data.train_examples, or list columns in data.ignore",
    )
    splits = {}
    for split, part in parts.items():
        inputs = fitted if split == "train" else inputs_of(part, form)
        splits[split] = form.encode(inputs), truth_of(part, target, classes)
        if split == "test":
            notes += [f"In the test split, {one.note}" for one in form.unseen(inputs)]
    with sheet.blamed():
        likelihood: Likelihood = (
            Categorical(classes) if classes else targets.gaussian_for(target, splits["train"][1])
        )
    digests = {split: digest_of(*arrays, _units(form)) for split, arrays in splits.items()}
    form = replace(form, decimal_commas=sheet.numbers.met_commas)
    notes.insert(0, f"Predicting '{target}' from {_listed(form)}")
    decided = {"target": target, "task": task}
    return TableData(likelihood, (form.width,), form, sizes, digests, decided, notes, splits)


def _roles(sheet: Sheet, settings: Data, notes: list[str]) -> tuple[str, list[str]]:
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


def _task(sheet: Sheet, target: str, notes: list[str]) -> Task:
    if not is_mostly_numbers(sheet.frame[target]):
        return "classification"
    task = targets.task_of(numbers(sheet.plain(sheet.frame, [target])[target], targets.ADVICE))
    if task == "classification":
        notes.append(f"'{target}' has few whole numbers, so they are classes: see data.task")
    return task


def _fit(
    train: Part, names: list[str], categorical: list[str], notes: list[str]
) -> tuple[TableFormat, pd.DataFrame]:
    """The format, and the training rows with plain numbers."""
    sheet, rows = train
    with sheet.blamed():
        numeric = [n for n in names if n not in categorical and is_mostly_numbers(rows[n])]
        plain = sheet.plain(rows[names], numeric)
        form = columns.fit_columns(plain, numeric, categorical, notes)
    notes += [
        f"'{name}' counts the rows; if it is no real input, list it in data.ignore"
        for name in form.names_of(Numeric)
        if columns.counts_rows(sheet.frame[name])
    ]
    return form, plain


def inputs_of(part: Part, form: TableFormat) -> pd.DataFrame:
    with part.sheet.blamed():
        inputs = part.sheet.plain(form.matched(part.rows), form.names_of(Numeric))
        for name in form.names_of(Numeric):
            inputs[name] = numbers(inputs[name], columns.ADVICE)
    return inputs


def truth_of(part: Part, target: str, classes: list[str]) -> NDArray[Any]:
    with part.sheet.blamed():
        if classes:
            return targets.labels_of(part.rows[target], classes)
        return numbers(part.sheet.plain(part.rows, [target])[target], targets.ADVICE)


def _units(form: TableFormat) -> NDArray[np.uint8]:
    """What encoding hides: names, categories, and scales to nine digits."""
    exact = json.dumps(list(map(asdict, form.columns)))
    rounded = json.loads(exact, parse_float=lambda number: f"{float(number):.9g}")
    return np.frombuffer(json.dumps(rounded).encode(), np.uint8)


def _listed(form: TableFormat) -> str:
    return " and ".join(
        f"{len(names)} {kind} column(s) ({', '.join(names[:6])}{', ...' * (len(names) > 6)})"
        for kind, names in (("numeric", form.names_of(Numeric)), ("text", form.names_of(Text)))
        if names
    )

"""An experiment's table, as splits of floats. All that is fitted comes from training rows."""

import json
from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from members.batches import Vectors
from members.errors import InputError, blame
from members.likelihoods import Categorical, Likelihood
from members.preprocessing.tables import (
    NO_NUMBER,
    TableFormat,
    Text,
    column_name,
    is_empty,
    numbers,
    place,
    texts,
    unseen_note,
)
from orchestrator.data import columns, targets
from orchestrator.data.dataset import Dataset, Device, as_tensor, digest_of, memory_limit
from orchestrator.data.folders import SPLIT_NAMES
from orchestrator.data.numbers import Numbers, is_mostly_numbers
from orchestrator.data.splits import choose_rows, fold_of
from orchestrator.data.tablefiles import TableFile
from orchestrator.settings.checking import offer
from orchestrator.settings.sections import Data

SUMMARIES = ("total", "totals", "grand total", "sum", "average", "mean")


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


class _Sheet:
    """One file's rows, and the spelling of its numbers."""

    def __init__(self, key: str, path: Path, wanted: Collection[str], decimal: str | None) -> None:
        self._where = f"data.{key}: {path}"
        file = TableFile(path, wanted)
        with self.blamed():
            self.frame = file.whole()
            _refuse_totals(self.frame)
        self.notes = file.notes
        self.numbers = Numbers(decimal, file.separator, "data.decimal")

    def blamed(self) -> AbstractContextManager[None]:
        return blame(self._where)

    def column(self, key: str, name: str) -> str:
        names = list(map(str, self.frame))
        if (name := column_name(name)) not in names:
            raise InputError(f"data.{key}: the table has no column '{name}'{offer(name, names)}")
        return name


def load_table(paths: dict[str, Path], settings: Data, seed: int, test: bool) -> TableData:
    """`paths` holds a local file for each key of the settings that names one."""
    given = [k for k in ("test_source", "test_rows", "split_column") if getattr(settings, k)]
    if len(given) > 1:
        raise InputError(f"data.{given[1]}: give this or data.{given[0]}, not both")
    wanted = [column_name(settings.target)] if settings.target else []
    sheet = _Sheet("source", paths["source"], wanted, settings.decimal)
    notes = list(sheet.notes)
    target, names = _roles(sheet, settings, notes)
    categorical = [sheet.column("categorical", name) for name in settings.categorical]
    marks = _marks(sheet, paths, settings)

    with sheet.blamed():
        frame = _labelled(sheet.frame, target, names, notes)
        task = settings.task
        if task == "regression" or (not task and is_mostly_numbers(frame[target])):
            # The other columns may show what the target's decimal mark is.
            numeric = [n for n in names if n not in categorical and is_mostly_numbers(frame[n])]
            sheet.numbers.observe(frame, numeric)
            values = numbers(sheet.numbers.plain(frame, [target])[target], targets.ADVICE)
            task = task or targets.task_of(values)
            if task == "classification":
                notes.append(
                    f"'{target}' has few whole numbers, so they are classes: see data.task"
                )
        classes = [] if task == "regression" else targets.classes_of(frame[target], notes)

    parts = {name: frame[marks[frame.index] == name] for name in SPLIT_NAMES}
    pools = {name: (sheet, part) for name, part in parts.items() if len(part) or name == "train"}
    if "test_source" in paths and test:
        other = _Sheet("test_source", paths["test_source"], [target], settings.decimal)
        with other.blamed():
            if target not in other.frame:
                raise InputError(f"it lacks the target '{target}'")
            shared = [name for name in names if name in other.frame]
            pools["test"] = other, _labelled(other.frame, target, shared, notes)
    strata = {}
    for name, (owner, part) in pools.items():
        with owner.blamed():
            zeros = np.zeros(len(part), np.int64)
            strata[name] = targets.labels_of(part[target], classes) if classes else zeros
    has_test = "test" in pools or "test_source" in paths
    picked = choose_rows(strata, settings, seed, test, has_test, classes)
    chosen = {split: (pools[p][0], pools[p][1].iloc[rows]) for split, (p, rows) in picked.items()}

    with sheet.blamed():
        train = chosen["train"][1]
        numeric = [n for n in names if n not in categorical and is_mostly_numbers(train[n])]
        sheet.numbers.observe(frame, numeric)
        plain = sheet.numbers.plain(train[names], numeric)
        form = columns.fit_columns(plain, numeric, categorical, notes)
        numeric = [name for name in form.names if name in numeric]
        notes += [
            f"'{name}' counts the rows; if it is no real input, list it in data.ignore"
            for name in numeric
            if columns.counts_rows(sheet.frame[name])
        ]
    sizes = {split: len(part) for split, (_, part) in chosen.items()}
    _check_fits(sum(sizes.values()), form.width)

    splits = {}
    for split, (owner, part) in chosen.items():
        with owner.blamed():
            inputs = plain if split == "train" else owner.numbers.plain(form.matched(part), numeric)
            for name in numeric if split != "train" else ():
                numbers(inputs[name], columns.ADVICE)
            if classes:
                truth: NDArray[Any] = targets.labels_of(part[target], classes)
            else:
                truth = numbers(owner.numbers.plain(part, [target])[target], targets.ADVICE)
            splits[split] = form.encode(inputs), truth
        for name, cells in form.unseen(inputs).items() if split == "test" else ():
            notes.append(f"In the test split, {unseen_note(name, len(cells), cells.iloc[0])}")
    with sheet.blamed():
        likelihood: Likelihood = (
            Categorical(classes) if classes else targets.gaussian_for(target, splits["train"][1])
        )
    words = [column.name for column in form.columns if isinstance(column, Text)]
    notes.insert(0, f"Predicting '{target}' from {_listed(numeric, words)}")
    digests = {split: digest_of(*arrays) for split, arrays in splits.items()}
    decided = {"target": target, "task": likelihood.task}
    return TableData(likelihood, (form.width,), form, sizes, digests, decided, notes, splits)


def _roles(sheet: _Sheet, settings: Data, notes: list[str]) -> tuple[str, list[str]]:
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


def _marks(sheet: _Sheet, paths: dict[str, Path], settings: Data) -> pd.Series:
    """The split that each row was given to; "train" if none."""
    frame = sheet.frame
    marks = pd.Series("train", frame.index, object)
    if settings.split_column:
        cells = texts(frame[column_name(settings.split_column)])
        known = {word: split for split, words in SPLIT_NAMES.items() for word in words}
        marks = cells.str.lower().map(known)
        if marks.isna().any():
            at = int(marks.isna().argmax())
            raise InputError(
                f"data.split_column: {place(frame, at)} has '{cells.iloc[at]:.40}', which is not "
                "train, validation or test"
            )
    elif "test_rows" in paths:
        with blame(f"data.test_rows: {paths['test_rows']}"):
            folds = _folds(paths["test_rows"], len(frame))
        marks.iloc[folds[fold_of(settings, len(folds))]] = "test"
    return marks


def _folds(path: Path, rows: int) -> list[list[int]]:
    try:
        found = json.loads(path.read_bytes())
        folds = found if isinstance(found[0], list) else [found]
        if all(fold and all(type(n) is int and 0 <= n < rows for n in fold) for fold in folds):
            return list(folds)
    except (ValueError, TypeError, LookupError):
        pass
    raise InputError(
        f"it must be a JSON list of rows from 0 to {rows - 1}, or a list of such lists"
    )


def _labelled(frame: pd.DataFrame, target: str, names: list[str], notes: list[str]) -> pd.DataFrame:
    """Without the rows that lack a target, or that have nothing else, such as a footnote."""
    unlabelled = is_empty(frame[target])
    if is_mostly_numbers(frame[target]):
        unlabelled |= frame[target].astype("string").str.strip().isin(NO_NUMBER).to_numpy(bool)
    if unlabelled.all():
        raise InputError(f"the target '{target}' is empty in every row")
    bare = ~unlabelled & (len(names) > 1)
    for name in names:
        bare[bare] = is_empty(frame[name][bare])
    for rows, lack in ((unlabelled, f"'{target}'"), (bare, "any input")):
        if rows.any():
            first = place(frame, int(rows.argmax()))
            notes.append(f"Skipping {rows.sum():,} row(s) without {lack}; the first is {first}")
    return frame[~(unlabelled | bare)]


def _refuse_totals(frame: pd.DataFrame) -> None:
    for name, cell in frame.iloc[-1].items():
        summary = str(cell).strip(" :").lower() in SUMMARIES
        if summary and len(frame) > 1 and (frame[name] == cell).sum() == 1:
            raise InputError(f"{place(frame, -1)} looks like a summary ('{cell}'); remove it")


def _check_fits(rows: int, width: int) -> None:
    if (needed := 4 * rows * width) > (limit := memory_limit()):
        raise InputError(
            f"data: {rows:,} rows of {width:,} inputs take {needed / 1e9:,.1f} GB, and the limit "
            f"is a quarter of the memory, {limit / 1e9:,.1f} GB; lower data.train_examples, or "
            "list columns in data.ignore"
        )


def _listed(numeric: list[str], words: list[str]) -> str:
    return " and ".join(
        f"{len(names)} {kind} column(s) ({', '.join(names[:6])}{', ...' * (len(names) > 6)})"
        for kind, names in (("numeric", numeric), ("text", words))
        if names
    )

"""Read a table's targets: classes, a quantity, several quantities, or several labels."""

import difflib
from collections.abc import Collection
from itertools import takewhile

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from members.data.preprocessing.cells import is_empty, numbers, parsed, place, texts
from members.data.preprocessing.numbers import is_mostly_numbers
from members.data.preprocessing.targets import label_codes, presence_of
from members.errors import InputError
from members.likelihoods import UNLABELLED, TaskKind
from orchestrator.data.splits import RowNumbers
from orchestrator.data.tables.columns import near_duplicates_note, with_units

# A target with at most this many distinct whole numbers is taken for classes.
MOST_NUMBERED_CLASSES = 10
ADVICE = '; correct or empty the cell, or set data.task = "classification"'
# Each target is predicted, calibrated and reported in turn.
MOST_TARGETS = {"regression": 100, "multilabel": 2000}
# With these endings, a target's columns in `multiswag predict` would be named as another's are.
_ENDINGS = ("_aleatoric", "_epistemic", "_conformal")
LABEL_FORM = "two or more columns, one for each label, that hold 1 or 0"

# The name of one target column, or the names of several.
Target = str | list[str]


def names_of(target: Target) -> list[str]:
    return [target] if isinstance(target, str) else target


def quoted(target: Target) -> str:
    """Name the target, or the first few, for a message."""
    names = names_of(target)
    return ", ".join([*(f"'{name}'" for name in names[:6]), *(["..."] if names[6:] else [])])


def infer_task(cells: pd.Series, notes: list[str]) -> TaskKind:
    """Choose the task for a numeric target."""
    values = numbers(cells, ADVICE)
    distinct = np.unique(values[~np.isnan(values)])
    if len(distinct) > MOST_NUMBERED_CLASSES or (distinct % 1).any():
        return "regression"
    notes.append(f"'{cells.name}' has few whole numbers, so they are classes: see data.task")
    return "classification"


def refuse_units(cells: pd.Series) -> None:
    """Raise if a text target holds numbers with a unit, which would be mistaken for classes."""
    if len(found := with_units(texts(cells))) > MOST_NUMBERED_CLASSES:
        raise InputError(
            f"the target '{cells.name}' holds numbers with a unit, such as '{found[0]}'; remove "
            'the unit, or set data.task = "classification"'
        )


def numbered_classes(
    cells: pd.Series, values: NDArray[np.float64], empty: Collection[str]
) -> pd.Series:
    """Give 1, 01 and +1 the shortest of their spellings, and clear the words in `empty`."""
    names = texts(cells)
    names = names.mask(names.isin(empty), "")
    # Larger numbers may differ in digits that float64 lacks, and 1.1 and 1.10 may be two codes.
    whole = (values % 1 == 0) & (np.abs(values) < 2**53)
    spellings = pd.Series(values[whole], names[whole].to_numpy())
    spellings = spellings[~spellings.index.duplicated()]
    longest_first = sorted(spellings.index, key=lambda name: (len(name), name), reverse=True)
    shortest = {spellings[name]: name for name in longest_first}
    names[whole] = [shortest[value] for value in values[whole]]
    return pd.Series(names, dtype="string[pyarrow]", name=cells.name)


def classes_of(cells: pd.Series, notes: list[str]) -> list[str]:
    """Return a target's classes, sorted by name, or by value if all are numbers."""
    names = texts(cells, literal=True)
    counts = names.value_counts()
    if len(counts) < 2:
        raise InputError(f"the target '{cells.name}' is '{names.iloc[0]}' in every row")
    lone = counts.index[counts == 1]
    if len(lone) > max(len(names) / 2, 1):
        raise InputError(
            f"the target '{cells.name}' has {len(counts):,} classes in {len(names):,} rows, so it "
            "looks like an identifier or a quantity; check data.target and data.task"
        )
    if len(lone):
        common = counts.index[counts > 1].tolist()
        close = difflib.get_close_matches(lone[0], common, n=1)
        note = f"The class in {place(names[names == lone[0]], 0)} has no other row, and one is too "
        note += "few to learn and to test"
        if close:
            note += f"; is it a misspelling of that in {place(names[names == close[0]], 0)}?"
        if len(lone) > 1:
            note += f" {len(lone) - 1} more class(es) have one row"
        notes.append(note)
    classes = sorted(counts.index)
    notes += near_duplicates_note(str(cells.name), classes)
    values, wrong = parsed(pd.Series(classes))
    return classes if wrong.any() else [classes[at] for at in np.argsort(values, kind="stable")]


def last_labels(frame: pd.DataFrame, names: list[str]) -> list[str]:
    """Return the columns at the end of `names` that hold labels."""
    return list(takewhile(lambda name: _holds_labels(frame[name]), reversed(names)))[::-1]


def task_of_several(known: pd.DataFrame, given: TaskKind | None, notes: list[str]) -> TaskKind:
    """Tell the task from the target columns, and check that they suit it."""
    names = list(map(str, known))
    if given == "classification":
        raise InputError(
            'data.task: several targets go with "regression" or "multilabel"; classify just one'
        )
    for name in (name for name in names if is_empty(known[name]).all()):
        raise InputError(f"the target '{name}' is empty in every row")
    task = given or "regression"
    if not given and all(_holds_labels(known[name]) for name in names):
        task = "multilabel"
        notes.append("The targets hold only 1 and 0, so they are labels: see data.task")
    if len(names) > MOST_TARGETS[task]:
        raise InputError(f"data.target: {task} takes {MOST_TARGETS[task]:,}; got {len(names):,}")
    for name in names:
        _check_label(known[name]) if task == "multilabel" else _check_quantity(known[name], names)
    return task


def rarest_labels(presence: RowNumbers) -> RowNumbers:
    """Return each row's rarest label, by which it is stratified."""
    present = presence == 1
    counts = np.where(present, present.sum(axis=0), np.inf)
    return np.where(present.any(axis=1), 1 + counts.argmin(axis=1), 0).astype(np.int64)


def _check_label(cells: pd.Series) -> None:
    if len(found := set(np.unique(presence_of(cells))) - {UNLABELLED}) < 2:
        remedy = "an empty cell is unknown, so write 0 where it is absent" if 1 in found else ""
        raise InputError(
            f"the label '{cells.name}' is never {int(1 not in found)}; "
            + (remedy or "leave it out of data.target, and list it in data.ignore")
        )


def _check_quantity(cells: pd.Series, names: list[str]) -> None:
    if not is_mostly_numbers(cells):
        raise InputError(
            f"the target '{cells.name}' holds text. Several targets must all be numbers, or all be "
            "labels of 1 or 0; predict a column of classes in a run of its own"
        )
    for other in (f"{cells.name}{end}" for end in _ENDINGS if f"{cells.name}{end}" in names):
        raise InputError(f"the predictions of '{cells.name}' and '{other}' would clash; rename one")


def _holds_labels(cells: pd.Series) -> bool:
    codes = label_codes(cells)
    return bool(not np.isnan(codes).any() and (codes >= 0).any())

"""Infer the task from a table's target column, and parse its classes or values."""

import difflib
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from members.data.preprocessing.cells import numbers, parsed, place, texts
from members.data.preprocessing.columns import Text
from members.errors import InputError
from members.likelihoods import Categorical, Gaussian, Likelihood, MultiLabel, SeveralTargets, Task
from orchestrator.data.splits import Rows
from orchestrator.data.tables.columns import near_duplicates_note, with_units
from orchestrator.data.tables.outliers import FEW_CELLS, are_outliers

# A target with at most this many distinct whole numbers is taken for classes.
MOST_NUMBERED_CLASSES = 10
# Above this share of the rows, even a few extreme targets may be a case that can be learned.
LONE_SHARE = 0.02
ADVICE = '; correct or empty the cell, or set data.task = "classification"'

# The name of one target column, or the names of several.
Target = str | list[str]


def names_of(target: Target) -> list[str]:
    return [target] if isinstance(target, str) else target


def quoted(target: Target) -> str:
    """Name the target, or the first few, for a message."""
    names = names_of(target)
    return ", ".join([*(f"'{name}'" for name in names[:6]), *(["..."] if names[6:] else [])])


def infer_task(cells: pd.Series, notes: list[str]) -> Task:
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
        notes.append(
            f"The class in {place(names[names == lone[0]], 0)} has no other row, and one is too "
            "few to learn and to test"
            + (
                f"; is it a misspelling of that in {place(names[names == close[0]], 0)}?"
                if close
                else ""
            )
            + (f" {len(lone) - 1} more class(es) have one row" if len(lone) > 1 else "")
        )
    classes = sorted(counts.index)
    notes += near_duplicates_note(str(cells.name), classes)
    values, wrong = parsed(pd.Series(classes))
    return classes if wrong.any() else [classes[at] for at in np.argsort(values, kind="stable")]


def labels_of(cells: pd.Series, classes: list[str]) -> Rows:
    names = texts(cells, literal=True)
    labels = pd.Index(classes, dtype=object).get_indexer(pd.Index(names)).astype(np.int64)
    if (absent := labels < 0).any():  # Another file may spell a class otherwise.
        labels[absent] = Text("", classes, complete=True, lenient=True).codes(cells[absent])
    if (labels < 0).any():
        at = int(labels.argmin())
        raise InputError(
            f"{place(cells, at)} has the class '{names.iloc[at]}', which training lacks"
        )
    return labels


def likelihood_for(
    target: Target, classes: list[str], train: NDArray[Any], robust: bool
) -> Likelihood:
    """Return the likelihood, given the training rows' targets. For `robust`, see `gaussian_for`."""
    if isinstance(target, str):
        return Categorical(classes) if classes else gaussian_for(target, train, robust)
    if classes:
        return MultiLabel(classes)
    columns = zip(target, train.T, strict=True)
    parts = [gaussian_for(name, one[~np.isnan(one)], robust) for name, one in columns]
    return SeveralTargets(target, parts)


def gaussian_for(name: str, train: NDArray[np.float64], robust: bool = False) -> Gaussian:
    """Standardise a target. If `robust`, outliers that are too few to learn do not set its scale.

    The loss then takes them to lie just beyond the other rows.
    """
    if not len(train):
        raise InputError(f"the target '{name}' is empty in every training row")
    limits, extreme = None, are_outliers(train)
    if robust and 0 < extreme.sum() <= min(FEW_CELLS, LONE_SHARE * len(train)):
        train = train[~extreme]
        limits = float(train.min() - train.std()), float(train.max() + train.std())
    with np.errstate(over="ignore", invalid="ignore"):
        centre, spread = float(train.mean()), float(train.std())
    if train.min() == train.max():
        raise InputError(f"the target '{name}' is {centre:g} in every training row")
    if not 0 < spread < np.inf:
        raise InputError(f"the target '{name}' is too large or too small to work with; rescale it")
    return Gaussian(centre, spread, limits=limits)

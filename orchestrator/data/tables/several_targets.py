"""Read several target columns: quantities, or the labels of a multi-label task."""

from itertools import takewhile

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from members.data.preprocessing.cells import is_empty, place, texts
from members.data.preprocessing.numbers import is_mostly_numbers
from members.errors import InputError
from members.likelihoods import UNLABELLED, Task
from orchestrator.data.splits import Rows

# Each target is predicted, calibrated and reported in turn.
MOST_TARGETS = {"regression": 100, "multilabel": 2000}
SPELLINGS = {
    **dict.fromkeys(("1", "true", "yes", "y"), 1),
    **dict.fromkeys(("0", "false", "no", "n"), 0),
    **dict.fromkeys(("", "?"), UNLABELLED),
}
# With these endings, a target's columns in `multiswag predict` would be named as another's are.
_ENDINGS = ("_aleatoric", "_epistemic", "_conformal")
LABEL_FORM = "two or more columns, one for each label, that hold 1 or 0"


def presence_of(cells: pd.Series) -> Rows:
    """Return 1, 0, or −100 for an empty cell. Raise for anything else."""
    if (wrong := np.isnan(codes := _codes(cells))).any():
        at = int(wrong.argmax())
        raise InputError(
            f"{place(cells, at)}: the label '{cells.name}' is '{cells.iloc[at]!s:.40}', and must "
            "be 1 or 0, yes or no, true or false, or empty where it is not known"
        )
    return codes.astype(np.int64)


def last_labels(frame: pd.DataFrame, names: list[str]) -> list[str]:
    """Return the columns at the end of `names` that hold labels."""
    return list(takewhile(lambda name: _holds_labels(frame[name]), reversed(names)))[::-1]


def task_of(known: pd.DataFrame, given: Task | None, notes: list[str]) -> Task:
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


def rarest_labels(presence: Rows) -> Rows:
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
    codes = _codes(cells)
    return bool(not np.isnan(codes).any() and (codes >= 0).any())


def _codes(cells: pd.Series) -> NDArray[np.float64]:
    numbers, names = pd.factorize(texts(cells))
    return np.array([SPELLINGS.get(name.lower(), np.nan) for name in names], float)[numbers]

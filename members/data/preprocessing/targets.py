"""Convert the cells of target columns to the numbers that a likelihood scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from members.data.preprocessing.cells import EMPTY, column_name, numbers, place, texts
from members.data.preprocessing.columns import Text
from members.data.preprocessing.layout import as_pandas
from members.data.preprocessing.missing import MissingCodes, blanked
from members.errors import InputError
from members.likelihoods import UNLABELLED, Likelihood

SPELLINGS = {
    **dict.fromkeys(("1", "true", "yes", "y"), 1),
    **dict.fromkeys(("0", "false", "no", "n"), 0),
    **dict.fromkeys(("", "?"), UNLABELLED),
}


def encoded_targets(
    likelihood: Likelihood, targets: Any, codes: MissingCodes | None = None
) -> Tensor:
    """Convert a table's targets, with classes by name. Empty cells and `codes` become missing."""
    given = targets.numpy(force=True) if isinstance(targets, Tensor) else as_pandas(targets)
    is_one = pd.api.types.is_scalar(given)
    try:
        frame = pd.DataFrame([given] if is_one else given)
    except (TypeError, ValueError) as error:
        raise InputError(f"targets must be a column, or a table of columns ({error})") from error
    names = list(likelihood.target_names)
    if names and not isinstance(frame.columns, pd.RangeIndex):
        frame = frame.rename(columns=column_name).filter(names)
    if frame.shape[1] != max(len(names), 1):
        wanted = f"the columns {', '.join(names[:30])}" if names else "one column"
        raise InputError(f"targets must have {wanted}; got {frame.shape[1]} of them")
    columns = (blanked(one, codes.among(one)) if codes else one for _, one in frame.items())
    each = np.column_stack([_encoded(likelihood, cells) for cells in columns])
    return torch.from_numpy(each if names else each[:, 0])


def _encoded(likelihood: Likelihood, cells: pd.Series) -> NDArray[Any]:
    if likelihood.task == "regression":
        return numbers(cells)
    if likelihood.task == "multilabel":
        return presence_of(cells)
    empty = {"", *EMPTY} - {*likelihood.classes}
    is_given = ~texts(cells, literal=True).isin(empty).to_numpy(bool)
    labels = np.full(len(cells), UNLABELLED)
    labels[is_given] = labels_of(cells[is_given], likelihood.classes)
    return labels


def labels_of(cells: pd.Series, classes: Sequence[str]) -> NDArray[np.int64]:
    names = texts(cells, literal=True)
    labels = pd.Index(list(classes), dtype=object).get_indexer(pd.Index(names)).astype(np.int64)
    if (absent := labels < 0).any():  # Another file may spell a class otherwise.
        labels[absent] = Text("", classes, complete=True, lenient=True).codes(cells[absent])
    if (labels < 0).any():
        at = int(labels.argmin())
        raise InputError(
            f"{place(cells, at)} has the class '{names.iloc[at]}', which training lacks"
        )
    return labels


def presence_of(cells: pd.Series) -> NDArray[np.int64]:
    """Return 1, 0, or −100 for an empty cell. Raise for anything else."""
    if (wrong := np.isnan(codes := label_codes(cells))).any():
        at = int(wrong.argmax())
        raise InputError(
            f"{place(cells, at)}: the label '{cells.name}' is '{cells.iloc[at]!s:.40}', and must "
            "be 1 or 0, yes or no, true or false, or empty where it is not known"
        )
    return codes.astype(np.int64)


def label_codes(cells: pd.Series) -> NDArray[np.float64]:
    numbers, names = pd.factorize(texts(cells))
    return np.array([SPELLINGS.get(name.lower(), np.nan) for name in names], float)[numbers]

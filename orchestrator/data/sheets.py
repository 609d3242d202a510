"""One file of an experiment's table: which of its rows count, and the splits they were given to."""

import json
from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from members.errors import InputError, blame
from members.preprocessing.tables import (
    NO_NUMBER,
    TableFormat,
    Text,
    column_name,
    is_empty,
    place,
    texts,
)
from orchestrator.data.folders import SPLIT_NAMES
from orchestrator.data.numbers import Numbers
from orchestrator.data.splits import fold_of
from orchestrator.data.tablefiles import TableFile, summary_in
from orchestrator.settings.checking import offer
from orchestrator.settings.sections import Data


class Sheet:
    """`key` is the setting that names the file. What is odd about it joins `notes`.

    `form` is that of the training table, if this file follows it.
    """

    def __init__(
        self,
        key: str,
        path: Path,
        settings: Data,
        notes: list[str],
        form: TableFormat | None = None,
    ) -> None:
        self._where, self._notes = f"{key}: {path}", notes
        expected = [column_name(settings.target)] if settings.target else []
        file = TableFile(path, [*expected, *(form.names if form else ())])
        with self.blamed():
            self.frame = file.whole()
            if summary := summary_in(self.frame):
                raise InputError(f"{summary}; remove it")
        notes += file.notes
        codes = list(map(column_name, [*settings.categorical, *settings.ignore]))
        codes += form.names_of(Text) if form else []
        commas = file.commas_likely or bool(form and form.decimal_commas)
        self.numbers = Numbers(settings.decimal, commas, "data.decimal", codes)

    def blamed(self) -> AbstractContextManager[None]:
        return blame(self._where)

    def column(self, key: str, name: str) -> str:
        names = list(map(str, self.frame))
        if (name := column_name(name)) not in names:
            raise InputError(f"data.{key}: the table has no column '{name}'{offer(name, names)}")
        return name

    def plain(self, part: pd.DataFrame, names: list[str]) -> pd.DataFrame:
        return self.numbers.plain(part, names, self.frame)

    def labelled(self, target: str, inputs: Collection[str], quantity: bool) -> pd.DataFrame:
        """Without the rows that lack a target, or that have nothing else, such as a footnote."""
        frame = self.frame
        if target not in frame:
            raise InputError(f"it lacks the target '{target}'")
        unlabelled = is_empty(frame[target])
        if quantity:
            unlabelled |= frame[target].astype("string").str.strip().isin(NO_NUMBER).to_numpy(bool)
        if unlabelled.all():
            raise InputError(f"the target '{target}' is empty in every row")
        inputs = [name for name in inputs if name in frame]
        bare = ~unlabelled & (len(inputs) > 1)
        for name in inputs:
            bare[bare] = is_empty(frame[name][bare])
        for rows, lack in ((unlabelled, f"'{target}'"), (bare, "any input")):
            if rows.any():
                first = place(frame, int(rows.argmax()))
                self._notes.append(
                    f"Skipping {rows.sum():,} row(s) without {lack}; the first is {first}"
                )
        if (unlabelled | bare).all():
            raise InputError("no row has both a target and an input")
        return frame[~(unlabelled | bare)]

    def given_splits(
        self, rows: pd.DataFrame, settings: Data, test_rows: Path | None
    ) -> dict[str, pd.DataFrame]:
        """Some of the sheet's `rows` by split. Those that were given to none are "train"."""
        marks: NDArray[np.object_] = np.full(len(self.frame), "train", object)
        used = self.frame.index.isin(rows.index)
        if settings.split_column:
            cells = texts(self.frame[column_name(settings.split_column)])
            known = {word: split for split, words in SPLIT_NAMES.items() for word in words}
            marks = cells.str.lower().map(known).to_numpy(object)
            if (wrong := pd.isna(marks) & used).any():
                raise InputError(
                    f"data.split_column: {place(cells, int(wrong.argmax()))} has "
                    f"'{cells[wrong].iloc[0]:.40}', which is not train, validation or test"
                )
        elif test_rows:
            with blame(f"data.test_rows: {test_rows}"):
                folds = _folds(test_rows, len(marks))
            marks[folds[fold_of(settings, len(folds))]] = "test"
        given = [split for split in SPLIT_NAMES if split == "train" or (marks == split).any()]
        parts = {split: rows[marks[used] == split] for split in given}
        for split, part in parts.items():
            if part.empty:
                raise InputError(f"data: no row that has a target is given to the {split} split")
        return parts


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

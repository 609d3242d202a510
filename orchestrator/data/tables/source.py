"""One table file of an experiment: its parsed cells, and which of its rows are usable."""

import json
from collections.abc import Collection
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_numeric_dtype

from members.data.preprocessing.cells import (
    EMPTY,
    FORMULA_ERRORS,
    NO_NUMBER,
    column_name,
    float_columns,
    is_empty,
    parsed,
    place,
    texts,
)
from members.data.preprocessing.columns import Column, Numeric, Text
from members.data.preprocessing.missing import MissingCodes, blanked
from members.data.preprocessing.numbers import (
    UNKNOWN,
    Numbers,
    is_mostly_numbers,
    looks_like_number,
    signs_of,
    with_floats,
)
from members.data.preprocessing.tables import TableFormat
from members.errors import InputError, error_context
from orchestrator.data.frames import FRAME_FILE
from orchestrator.data.rules import Rules
from orchestrator.data.tables.columns import ADVICE, IDENTIFYING
from orchestrator.data.tables.files import Cells, NoRows, ReadOptions, TableFile
from orchestrator.data.tables.parquet import ParquetTable
from orchestrator.data.tables.summaries import labelled_summary, summed_row
from orchestrator.data.tables.targets import Target, names_of, numbered_classes, quoted
from orchestrator.settings.checking import offer
from orchestrator.settings.sections import Data

# Formatted numbers such as $1,200 are slow to parse, and a few columns reveal a row of totals.
FORMATTED_COLUMNS_SUMMED = 4
# Programs write these for an empty cell, but they may also name a class, as NA does North America.
POSSIBLE_CLASSES = [word for word in EMPTY if word[:1].isalpha()]


def table_file(
    key: str, path: Path | ParquetTable, settings: Data, inputs: Collection[str] = ()
) -> TableFile:
    """Open the file of the setting `key`. It is known to have the columns `inputs`."""
    wanted = [*map(column_name, settings.targets), *inputs, *map(column_name, settings.text)]
    options = ReadOptions(settings.encoding, settings.sheet, prefer_sheet=key != "data.source")
    return TableFile(path, wanted, options)


class SourceTable:
    """A table from the file that the setting `key` names: read whole, or some of its `Cells`.

    Remarks on it are appended to `notes`. A test file is read like the training table, which had
    the columns `inputs`, text in the columns `codes`, decimal `commas` or not, and that `mark`.
    """

    def __init__(
        self,
        key: str,
        path: Path | Cells,
        settings: Data,
        rules: Rules,
        notes: list[str],
        inputs: Collection[str] = (),
        codes: Collection[str] = (),
        commas: bool = False,
        mark: str | None = None,
    ) -> None:
        if isinstance(read := path, Path):
            file, where = table_file(key, read, settings, inputs), str(read)
            where = "" if read.name == FRAME_FILE else where
            with error_context(f"{key}: {where}" if where else key):
                read = file.cells(file.whole(), where)
        self._where = f"{key}: {read.where}" if read.where else key
        self.settings, self.notes, self.rules = settings, notes, rules
        expected = list(map(column_name, settings.targets))
        inputs = [*inputs, *map(column_name, settings.text)]
        roles = {role: column_name(name) for role, name in settings.roles.items()}
        unused = set(map(column_name, settings.ignore))
        unused |= {roles[role] for role in roles.keys() & {"group", "split_column"}}
        self._categorical = set(map(column_name, settings.categorical))
        codes = {*codes, *unused, *self._categorical, *map(column_name, settings.text)}
        with self.error_context():
            self._cells = _renamed(read.frame, {*expected, *inputs, *codes, *roles.values()})
            commas = commas or read.commas_likely
            mark = mark if rules.remember_spellings else None
            self.numbers = Numbers(settings.decimal, commas, "data.decimal", codes, mark)
            names = list(map(str, self._cells))
            # Classes keep their spelling, so the target stays text.
            last = [name for name in names if name not in {*unused, *roles.values()}][-1:]
            as_text = {*codes, *(expected or last)}
            plain = [name for name in names if name not in as_text]
            self.frame = self.numbers.typed(self._cells, plain)
            if settings.missing:
                spared = {name for role, name in roles.items() if role != "time"}
                self._clear(MissingCodes(settings.missing), spared, {*unused, *self._categorical})
            if read.may_have_totals and (
                summary := labelled_summary(self._cells) or self._summed_row(codes)
            ):
                raise InputError(f"{summary}; remove it")
            if key != "data.source" and (absent := [one for one in expected if one not in names]):
                raise InputError(f"it lacks the target '{absent[0]}'")
            for role, name in roles.items() if key == "data.test_source" else ():
                if name not in names:
                    raise InputError(f"it lacks '{name}', the column of data.{role}")
        # Rows that `labelled` leaves out, whatever they hold.
        self.skipped = np.zeros(len(self.frame), bool)
        # Whether classes are known to be words, even if these rows have mostly numbers.
        self.has_named_classes = False
        self.chosen_sheet = read.chosen_sheet
        # The time zone of each typed column that has one, by its name in lower case.
        self.zones = {name.casefold(): zone for name, zone in read.zones.items()}
        notes += read.notes

    def _clear(
        self, missing: MissingCodes, spared: Collection[str], codes: Collection[str]
    ) -> None:
        """Empty the cells that hold a missing code, except in the `spared` columns."""
        columns = {str(name): cells for name, cells in self.frame.items()}
        for name, cells in columns.items():
            # A numbering of the rows passes through 999 too.
            if name in spared or (IDENTIFYING.fullmatch(name) and cells.is_unique):
                continue
            columns[name] = cells = blanked(cells, missing.among(cells))
            if name not in codes and not is_numeric_dtype(cells) and is_mostly_numbers(cells):
                with suppress(InputError):  # It is raised again if the column is used.
                    values = parsed(self.values(cells.to_frame(), name))[0]
                    columns[name] = blanked(cells, np.isin(values, missing.numbers))
        self.frame = pd.DataFrame(columns)

    def _summed_row(self, codes: Collection[str]) -> str | None:
        numbers = {n: one for n, one in float_columns(self.frame).items() if n not in codes}
        others = (
            name for name in map(str, self.frame) if name not in codes and name not in numbers
        )
        formatted = (name for name in others if is_mostly_numbers(self.frame[name]))
        for name in list(islice(formatted, FORMATTED_COLUMNS_SUMMED)):
            with suppress(InputError):  # It is raised again if the column is used.
                numbers[name] = parsed(self.values(self.frame, name))[0]
        return summed_row(self.frame, numbers)

    def error_context(self) -> AbstractContextManager[None]:
        return error_context(self._where)

    def column(self, key: str, name: str) -> str:
        names = list(map(str, self.frame))
        if (name := column_name(name)) not in names:
            raise InputError(f"data.{key}: the table has no column '{name}'{offer(name, names)}")
        return name

    def with_floats(self, rows: pd.DataFrame, names: list[str]) -> pd.DataFrame:
        """Return some of the table's rows with the input columns `names` parsed as floats."""
        return with_floats(self.numbers.plain(rows, names, self._cells), names, ADVICE)

    def values(self, rows: pd.DataFrame, name: str) -> pd.Series:
        """Return one column of `rows`, with its numbers in plain notation."""
        return self.numbers.plain(rows[[name]], [name], self._cells)[name]

    def with_spellings(self, form: TableFormat) -> TableFormat:
        """Add what a fitted format needs to read other rows as this table's were read."""

        def spelt(column: Column) -> Column:
            if isinstance(column, Numeric):
                return replace(column, sign=next(iter(signs_of(self.frame[column.name])), ""))
            return replace(column, lenient=True) if isinstance(column, Text) else column

        columns = list(map(spelt, form.columns)) if self.rules.remember_spellings else form.columns
        missing = self.settings.missing or ()
        return replace(form, columns=columns, decimal=self.numbers.mark, missing=missing)

    def unify_classes(self, target: str) -> None:
        """Give each numeric class one spelling, unless `data.categorical` lists the target."""
        if target in self._categorical:
            return
        cells = self.frame[target]
        empty = (*UNKNOWN, *FORMULA_ERRORS) if self.rules.examine_targets else UNKNOWN
        unified = numbered_classes(cells, parsed(self.values(self.frame, target))[0], empty)
        changed = ((unified != texts(cells)) & (unified != "")).to_numpy(bool)
        if changed.any():
            self.notes.append(
                f"In '{target}', {changed.sum():,} cell(s) spell a class in another way, as 01 "
                f"does 1; the first is in {place(cells, int(changed.argmax()))}. To keep them "
                "apart, list the target in data.categorical"
            )
        self.frame = self.frame.assign(**{target: unified})

    def labelled(
        self, target: Target, inputs: Collection[str], is_regression: bool
    ) -> pd.DataFrame:
        """Return the rows that have a target, without footnotes in the target's column."""
        frame, unlabelled = self.frame, np.ones(len(self.frame), bool)
        for cells in (frame[name] for name in names_of(target)):
            empty = is_empty(cells)
            if is_regression:
                words = cells.astype("string").str.strip()
                empty |= words.isin([*NO_NUMBER, *FORMULA_ERRORS]).to_numpy(bool)
            elif isinstance(target, str) and empty.any():
                empty &= ~self._named_like_empty(cells)
            unlabelled &= empty
        if unlabelled.all():
            raise NoRows(f"the target {quoted(target)} is empty in every row")
        lacking = quoted(target) if isinstance(target, str) else "any target"
        inputs = [name for name in inputs if name in frame]
        # A row without any input is a footnote, unless its target is a number or a known class.
        bare = ~(unlabelled | self.skipped) & (len(inputs) > 1)
        for name in inputs:
            if not bare.any():
                break
            bare[bare] = is_empty(frame[name][bare])
        for name in names_of(target) if bare.any() and self.rules.examine_targets else ():
            names = texts(frame[name], literal=True)
            is_known = names[bare].isin(names[~bare]) | names[bare].map(looks_like_number).eq(True)
            bare[bare] = ~(is_known & (names[bare] != "")).to_numpy(bool)
        self.note_skipped(frame, unlabelled, f"without {lacking}")
        self.note_skipped(frame, bare, "without any input")
        if (left_out := unlabelled | bare | self.skipped).all():
            raise NoRows("no row has both a target and an input")
        return frame[~left_out] if left_out.any() else frame

    def note_skipped(self, rows: pd.DataFrame, skipped: NDArray[np.bool_], why: str) -> None:
        if skipped.any():
            first = place(rows, int(skipped.argmax()))
            self.notes.append(f"Skipping {skipped.sum():,} row(s) {why}; the first is {first}")

    def _named_like_empty(self, cells: pd.Series) -> NDArray[np.bool_]:
        """Mask the cells whose class is a word such as NA. Raise unless `data.missing` is set."""
        if not self.rules.examine_targets or (
            is_mostly_numbers(cells) and not self.has_named_classes
        ):
            return np.zeros(len(cells), bool)
        named = cells.str.strip().isin(POSSIBLE_CLASSES).to_numpy(bool)
        if named.any() and self.settings.missing is None:
            words = cells[named].str.strip().unique().tolist()
            raise InputError(
                f"{place(cells, int(named.argmax()))}: the target '{cells.name}' is "
                f"'{words[0]}', which may be a class or an empty cell (in {named.sum():,} row(s)); "
                f"set data.missing = [] for a class, or data.missing = {json.dumps(words)} to skip "
                "those rows"
            )
        return named


def _renamed(frame: pd.DataFrame, names: Collection[str]) -> pd.DataFrame:
    """Rename the first column that matches a missing one of `names` in all but case."""
    absent = {name.casefold(): name for name in sorted(names) if name not in frame}
    others = (name for name in map(str, frame) if name not in names)
    renamed = {name: absent.pop(name.casefold()) for name in others if name.casefold() in absent}
    return frame.rename(columns=renamed) if renamed else frame

"""Draw a random sample of a table's unparsed rows, to which its split and encoding are fitted."""

import math
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from members.data.preprocessing.cells import column_name, is_empty
from members.data.preprocessing.numbers import is_mostly_numbers
from members.errors import InputError, error_context
from orchestrator.data.rules import USUAL_RULES
from orchestrator.data.tables.files import Cells
from orchestrator.data.tables.parquet import check_same_columns
from orchestrator.data.tables.source import SourceTable
from orchestrator.data.tables.splitting import choose_columns
from orchestrator.data.tables.targets import MOST_NUMBERED_CLASSES, names_of
from orchestrator.settings.sections import Data
from orchestrator.store.storage import Storage
from orchestrator.streaming.preparation import Preparation
from orchestrator.streaming.tables.pieces import LUCK, POSITION, Piece, TableFiles

# A sample has the most rows, unless that is too many cells. Then it has no fewer than the least.
MOST_ROWS, MOST_CELLS, LEAST_ROWS = 100_000, 2**22, 5000
MOST_CLASSES = 20_000
# Beside a table's columns, which are named by text, rows carry these: numbers cannot clash.
_CARRIED: list[Any] = [0, 1, 2, 3]
_LUCK, _POSITION, _FILE, _LINE = _CARRIED


class Sample(NamedTuple):
    """The rows whose luck is at most `share`, and their `draws`, in the order of the files.

    It also has two rows of each class and each given split, whatever their luck.
    """

    cells: Cells
    draws: pd.DataFrame
    share: float


class _Drawn(NamedTuple):
    """The rows whose luck is at most `share`, and `examples` for each set of `columns`."""

    rows: pd.DataFrame
    share: float
    examples: pd.DataFrame
    columns: frozenset[tuple[str, ...]] = frozenset()

    def plus(self, other: "_Drawn", most: float) -> "_Drawn":
        rows, share = pd.concat([self.rows, other.rows]), min(self.share, other.share)
        if (luck := rows[_LUCK].to_numpy()).size > most:
            share = min(share, np.partition(luck, int(most) - 1)[int(most) - 1])
        columns = self.columns | other.columns
        examples = _examples(pd.concat([self.examples, other.examples]), columns)
        return _Drawn(rows[luck <= share], share, examples, columns)


def sample_of(table: TableFiles, job: Preparation, whole: bool = False) -> Sample:
    """Read every row. With `whole`, the sample is the table."""
    relay = job.workers.relay_to(table.files.root)
    work = partial(_sample_piece, job.settings, job.seed, relay, whole)
    drawn, first, notes = None, None, list(table.notes)
    for piece, found in zip(table.pieces, job.each("sampling", work, table.pieces), strict=True):
        if found is None:
            continue
        cells, more = found
        first = first or (piece.name, cells)
        with error_context(f"{table.key}: {table.address}"):
            check_same_columns({first[0]: first[1].frame.columns, piece.name: cells.frame.columns})
        drawn = (drawn or _none_of(more)).plus(more, _most_rows(cells, whole))
        notes += cells.notes
    if not drawn or not first:
        raise InputError(f"{table.key}: {table.address}: it has no rows of data")
    rows = pd.concat([drawn.rows, drawn.examples])
    rows = rows[~rows.index.duplicated()].sort_values([_FILE, _LINE])
    frame = rows.drop(columns=_CARRIED).rename_axis(str(first[1].frame.index.name))
    draws = pd.DataFrame({LUCK: rows[_LUCK], POSITION: rows[_POSITION]})
    cells = first[1]._replace(
        frame=frame, where=table.address, notes=notes, may_have_totals=drawn.share == 1
    )
    return Sample(cells, draws, float(drawn.share))


def _sample_piece(
    settings: Data, seed: int, relay: Storage, whole: bool, piece: Piece
) -> tuple[Cells, _Drawn] | None:
    """Return the piece's columns without rows, and more than its share of the sample."""
    drawn, first, notes = None, None, list[str]()
    targets, given = list[str](), list[str]()
    for cells in piece.chunks(settings, relay):
        frame, draws = cells.frame, piece.draws(cells.frame.index, seed)
        notes += cells.notes
        if first is None:
            first = cells._replace(frame=frame.iloc[:0].copy())
            # A wrong setting is refused here, before all the rest is read.
            if not whole and piece.key == "data.source":
                targets, given = _naming_columns(cells, settings)
        carried = [draws[LUCK], draws[POSITION], piece.number, frame.index]
        rows = pd.concat([frame, pd.DataFrame(dict(enumerate(carried)), frame.index)], axis=1)
        # A class must be known from the rows that are not given to the test split.
        of_classes = [(one, *given) for one in targets if _may_be_classes(frame[one], settings)]
        columns = frozenset(filter(None, [*of_classes, tuple(given)]))
        is_empty_row = np.all([is_empty(frame[name]) for name in targets], axis=0)
        labelled = rows[~is_empty_row] if columns else rows.iloc[:0]
        more = _Drawn(rows, 1.0, _examples(labelled, columns), columns)
        most = _most_rows(cells, whole)
        drawn = (drawn or _none_of(more)).plus(more, min(most, 2 * most * piece.share + 1000))
    if not drawn or not first:
        return None

    def placed(rows: pd.DataFrame) -> pd.DataFrame:
        return rows.set_axis(piece.places(rows.index))

    drawn = drawn._replace(rows=placed(drawn.rows), examples=placed(drawn.examples))
    return first._replace(notes=notes), drawn


def _naming_columns(cells: Cells, settings: Data) -> tuple[list[str], list[str]]:
    """Return the targets, and any column that names the split, as the file spells them."""
    table = SourceTable("data.source", cells, settings, USUAL_RULES, [])
    spelt = dict(zip(table.frame, map(str, cells.frame), strict=True))
    targets = [spelt[name] for name in names_of(choose_columns(table)[0])]
    return targets, [spelt[column_name(one)] for one in [settings.split_column] if one]


def _may_be_classes(cells: pd.Series, settings: Data) -> bool:
    if settings.task or not is_mostly_numbers(cells):
        return settings.task != "regression"
    return cells.nunique() <= 2 * MOST_NUMBERED_CLASSES


def _examples(rows: pd.DataFrame, columns: Collection[tuple[str, ...]]) -> pd.DataFrame:
    """Keep the first two rows of each combination of values, in each set of columns."""
    is_kept = np.zeros(len(rows), bool)
    for names in columns:
        is_kept |= (rows.groupby(list(names), dropna=False).cumcount() < 2).to_numpy()
    return rows[is_kept].head(2 * MOST_CLASSES)


def _none_of(drawn: _Drawn) -> _Drawn:
    return _Drawn(drawn.rows.iloc[:0], 1.0, drawn.rows.iloc[:0])


def _most_rows(cells: Cells, whole: bool) -> float:
    rows = min(max(MOST_CELLS // len(cells.frame.columns), LEAST_ROWS), MOST_ROWS)
    return math.inf if whole else rows

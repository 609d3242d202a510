"""Divide a table's files into pieces, each of which one worker reads a chunk at a time."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from members.errors import InputError, error_context
from members.seeds import derive_seed
from orchestrator.data.file_kinds import EXCEL, TEXT
from orchestrator.data.tables.files import Cells, NoRows
from orchestrator.data.tables.parquet import ParquetTable, RowGroups, in_natural_order, partition_of
from orchestrator.data.tables.source import table_file
from orchestrator.locations import Location
from orchestrator.settings.sections import Data
from orchestrator.store.storage import Storage
from orchestrator.streaming.files import Files, tables_in

# A table is large beyond this many cells. In a text file, a cell is taken to have this many bytes.
LARGE_CELLS, CELL_BYTES, PACKED_CELL_BYTES = 2**25, 8, 2
PIECE_CELLS, CHUNK_ROWS = 2**24, 2**17
LEAST_SUMMED = 20
# Each row gets two random numbers from 0 to 1: one for drawing samples, and one for its split.
LUCK, POSITION = "luck", "position"


class Piece(NamedTuple):
    """Some row groups of a Parquet file, or all of another file. It has that `share` of the table.

    `number` is the file's place among those of the setting `key`.
    """

    key: str
    number: int
    file: Files
    parquet: tuple[ParquetTable, RowGroups] | None
    share: float
    has_siblings: bool

    @property
    def name(self) -> str:
        return next(iter(self.file.stamps))

    def chunks(self, settings: Data, relay: Storage) -> Iterator[Cells]:
        """Yield the rows, unparsed."""
        where = str(self.file.root / self.name)
        with tempfile.TemporaryDirectory(prefix="multiswag-") as scratch:
            path: Path | ParquetTable = Path(scratch, PurePosixPath(self.name).name)
            if self.parquet:
                path = self.parquet[0].only(self.parquet[1], self.file.reach(self.name, relay))
            elif isinstance(path, Path):
                self.file.bring(self.name, path, relay)
            with error_context(f"{self.key}: {where}"), suppress(NoRows):
                file = table_file(self.key, path, settings)
                for frame, following in pairwise(chain(file.chunks(CHUNK_ROWS), [None])):
                    assert frame is not None
                    for key, value in reversed(partition_of(self.name).items()):
                        if key not in frame:
                            frame.insert(0, key, pd.Series(value or "", frame.index, "string"))
                    # A few rows may add up by chance, and any may be labelled as an average.
                    is_end = following is None and len(frame) >= LEAST_SUMMED
                    yield file.cells(frame, where)._replace(may_have_totals=is_end)

    def draws(self, rows: pd.Index, seed: int) -> pd.DataFrame:
        """Return the random numbers of a chunk's rows, which are the same each time it is read."""
        generator = np.random.default_rng(derive_seed(seed, self.key, self.number, rows[0]))
        return pd.DataFrame(generator.random((len(rows), 2)), rows, [LUCK, POSITION])

    def places(self, rows: pd.Index) -> pd.Index:
        """Add the file's name to its rows' numbers, if the table has several files."""
        return rows.astype(str) + f" of {self.name}" if self.has_siblings else rows


@dataclass(frozen=True)
class TableFiles:
    """The files of the table that the setting `key` names as `address`, and remarks on them."""

    key: str
    address: str
    files: Files
    notes: list[str]

    @classmethod
    def at(cls, key: str, source: Location) -> Self:
        notes: list[str] = []
        with error_context(key):
            files = tables_in(source, notes)
        with error_context(f"{key}: {source}"):
            names = in_natural_order(files.stamps) if source.is_dir() else files.stamps
        return cls(key, str(source), files.only(names), notes)

    @property
    def is_text(self) -> bool:
        return next(iter(self.files.stamps)).lower().endswith((*TEXT, *EXCEL))

    @property
    def is_large(self) -> bool:
        files = self.files
        if self.is_text or files.size > LARGE_CELLS * CELL_BYTES:
            each = {n: PACKED_CELL_BYTES if n.endswith(".gz") else CELL_BYTES for n in files.stamps}
            return sum(files.size_of(name) / each[name] for name in each) > LARGE_CELLS
        return self._parquet.rows * len(self._parquet.names) > LARGE_CELLS

    @cached_property
    def pieces(self) -> list[Piece]:
        numbers = {name: number for number, name in enumerate(self.files.stamps)}

        def piece(name: str, parquet: tuple[ParquetTable, RowGroups] | None, share: float) -> Piece:
            file = self.files.only([name])
            return Piece(self.key, numbers[name], file, parquet, share, len(numbers) > 1)

        if self.is_text:
            size = self.files.size or 1
            return [piece(name, None, self.files.size_of(name) / size) for name in numbers]
        table, root = self._parquet, self.files.root
        if not (rows := table.rows):
            raise InputError(f"{self.key}: {self.address}: it has no rows of data")
        return [
            piece(one.name, (table.only(one, root / one.name), one), one.rows / rows)
            for one in table.pieces(PIECE_CELLS)
        ]

    @cached_property
    def _parquet(self) -> ParquetTable:
        root, names = self.files.root, self.files.stamps
        with error_context(f"{self.key}: {self.address}"):
            return ParquetTable({name: root / name for name in names})

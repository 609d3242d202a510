"""What a worker does with each piece of a large table, once the sample has been fitted."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from members.data.preprocessing.cells import place, texts
from members.data.preprocessing.tables import TableFormat
from members.data.shards import WEIGHT
from members.errors import InputError, is_caused_by
from members.seeds import derive_seed
from orchestrator.data.dataset import Caution
from orchestrator.data.tables.files import NoRows
from orchestrator.data.tables.leaks import repeated_identifier
from orchestrator.data.tables.loading import cross_fit, features_of
from orchestrator.data.tables.outliers import Floats
from orchestrator.data.tables.rows import Clock, TableRows
from orchestrator.data.tables.splitting import Reading, TableSplits, assigned_splits, pools_of
from orchestrator.data.tables.target_encoding import CrossFitted, Tally, folds_of, signals_like
from orchestrator.data.tables.targets import names_of
from orchestrator.store.storage import Storage
from orchestrator.streaming.cache import Arrays, Shard, ShardWriter, rows_per_shard
from orchestrator.streaming.tables.pieces import LUCK, Piece
from orchestrator.streaming.tables.splitting import Splitter, group_numbers

# A chunk is searched for a repeated identifier if it has this many test rows.
LEAST_TESTED = 20


@dataclass(frozen=True)
class PoolReader:
    """Reads pieces as the sample was read. `relays` has one for the files of each setting."""

    reading: Reading
    seed: int
    relays: Mapping[str, Storage]

    def pools(
        self, piece: Piece, notes: list[str]
    ) -> Iterator[tuple[dict[str, TableRows], pd.DataFrame]]:
        """Yield each chunk's usable rows, by the split that they were given, and their draws."""
        for cells in piece.chunks(self.reading.settings, self.relays[piece.key]):
            remarks: list[str] = []
            try:
                rows = self.reading.rows(piece.key, cells, remarks)
            except InputError as error:
                if not is_caused_by(error, NoRows):
                    raise
                skipped = f"{len(cells.frame):,} row(s) without a target, an input or a weight"
                notes.append(f"Skipping {skipped}; the first is {place(cells.frame, 0)}")
                continue
            notes += remarks
            pools = {"test": rows}
            if piece.key == "data.source":
                with rows.table.error_context():
                    pools = pools_of(rows, assigned_splits(rows.table))
            yield pools, piece.draws(cells.frame.index, self.seed)

    def first_rows(self, clock: Clock, piece: Piece) -> pd.DataFrame | None:
        """Return the earliest row of each group in each pool."""
        found = [
            pd.DataFrame({"group": part.groups(), "pool": pool, "time": part.times(clock)})
            for pools, _ in self.pools(piece, [])
            for pool, part in pools.items()
        ]
        rows = earliest(*found) if found else None
        return None if rows is None else rows.set_axis(piece.places(rows.index))


def earliest(*first_rows: pd.DataFrame) -> pd.DataFrame:
    rows = pd.concat(first_rows).sort_values("time", kind="stable")
    return rows.drop_duplicates(["pool", "group"])


@dataclass(frozen=True)
class SplitReader:
    """Reads pieces and splits them. `classes` is as in `TableSplits`."""

    reader: PoolReader
    splitter: Splitter
    classes: list[str]

    def chunks(self, piece: Piece, notes: list[str]) -> Iterator[tuple[TableSplits, pd.DataFrame]]:
        reading, seed = self.reader.reading, self.reader.seed
        for pools, draws in self.reader.pools(piece, notes):
            picked = self.splitter.picked(pools, dict.fromkeys(pools, draws)).items()
            parts = {split: pools[name].subset(rows) for split, (name, rows) in picked if len(rows)}
            noise = derive_seed(seed, piece.key, piece.number, draws.index[0])
            yield TableSplits(reading.target, reading.task, self.classes, parts, (), noise), draws

    def folds(self, part: TableRows) -> NDArray[np.int64]:
        return folds_of(len(part.rows), group_numbers(part.groups(), self.reader.seed))

    def tallies(
        self, names: list[str], sampled: NDArray[Any], signals: Floats, piece: Piece
    ) -> dict[str, Tally]:
        """Tally those columns. The `sampled` targets had those `signals`."""
        total: dict[str, Tally] = {}
        for divided, _ in self.chunks(piece, []):
            if part := divided.parts.get("train"):
                own = signals_like(divided.targets("train"), sampled, signals), self.folds(part)
                total = added(total, {n: Tally.of(texts(part.rows[n]), *own) for n in names})
        return total


def added(ours: dict[str, Tally], theirs: dict[str, Tally]) -> dict[str, Tally]:
    """Add the tallies of two parts. A part without training rows has none."""
    return {n: ours[n].plus(theirs[n]) for n in ours} if ours and theirs else ours or theirs


class Encoded(NamedTuple):
    """A piece's shards of training rows, its held-out rows by split, and what was noticed."""

    shards: list[Shard]
    held: list[tuple[str, Arrays]]
    notes: list[str]
    repeats: list[Caution]


@dataclass(frozen=True)
class Encoder:
    """Weights are stored in units of `usual_weight`, since they are float32."""

    reader: SplitReader
    form: TableFormat
    cross_fitted: Mapping[str, CrossFitted]
    record: np.dtype[Any]
    usual_weight: float
    write: ShardWriter

    def encode(self, piece: Piece) -> Encoded:
        found = Encoded([], [], [], [])
        for divided, draws in self.reader.chunks(piece, found.notes):
            parts = divided.parts
            for split, part in parts.items():
                with part.table.error_context():
                    self.form.check_signs(self.form.matched(part.rows))
                inputs, targets = part.inputs(self.form), divided.targets(split)
                if split == "train":
                    records = self._records(part, inputs, targets)
                    found.shards.extend(map(self.write.unmixed, records))
                    continue
                held = {"inputs": features_of(self.form, inputs), "targets": targets}
                found.held.append((split, held | self._of_rows(piece, part, draws)))
            if "train" in parts and "test" in parts and len(parts["test"].rows) >= LEAST_TESTED:
                rows = parts["train"].rows, parts["test"].rows
                repeats = repeated_identifier(*rows, "test", names_of(divided.target))
                found.repeats.extend([repeats] if repeats else [])
        return found

    def _records(
        self, part: TableRows, inputs: pd.DataFrame, targets: NDArray[Any]
    ) -> Iterator[NDArray[Any]]:
        weights, size = part.weights(), rows_per_shard(self.record)
        folds = self.reader.folds(part) if self.cross_fitted else np.zeros(len(inputs), np.int64)
        for start in range(0, len(inputs), size):
            rows = slice(start, start + size)
            features = features_of(self.form, some := inputs.iloc[rows])
            cross_fit(features, self.form, some, self.cross_fitted, folds[rows])
            records = np.empty(len(features), self.record)
            records["inputs"], records["targets"] = features, targets[rows]
            if weights is not None:
                records[WEIGHT] = (weights[rows] / self.usual_weight).clip(1e-30, 1e30)
            yield records

    def _of_rows(self, piece: Piece, part: TableRows, draws: pd.DataFrame) -> Arrays:
        index = part.rows.index
        found = {
            "luck": draws.loc[index, LUCK].to_numpy(),
            "positions": self.reader.splitter.positions(part, draws),
            "files": np.full(len(index), piece.number),
            "lines": index.to_numpy(),
            "weights": part.weights(),
            "groups": group_numbers(part.groups(), self.reader.reader.seed),
        }
        return {name: values for name, values in found.items() if values is not None}

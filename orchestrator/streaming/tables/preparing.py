"""The driver's part in preparing a large table: fit to the sample, and have all rows encoded."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from members.data.shards import WEIGHT
from members.errors import InputError
from members.usercode import held
from orchestrator.data import Dataset
from orchestrator.data.dataset import check_fits, digest_of
from orchestrator.data.file_kinds import EXCEL
from orchestrator.data.tables.leaks import check_groups_apart
from orchestrator.data.tables.loading import TableData, fit_table, format_bytes, load_table
from orchestrator.data.tables.outliers import Floats
from orchestrator.data.tables.rows import Clock, RowSample, TableRows
from orchestrator.data.tables.source import SourceTable
from orchestrator.data.tables.splitting import (
    Picked,
    Reading,
    check_test_rows,
    choose_columns,
    split_table,
)
from orchestrator.data.tables.target_encoding import CrossFitted, Tally
from orchestrator.locations import Location, check_whole, locate
from orchestrator.settings import Experiment
from orchestrator.streaming import cache
from orchestrator.streaming.cache import Arrays, Json, Prepared, Shard, ShardWriter, Stored
from orchestrator.streaming.files import Files, can_list
from orchestrator.streaming.preparation import HELD_ROWS, Preparation, held_fractions
from orchestrator.streaming.site import Site
from orchestrator.streaming.tables.dataset import StreamedTable
from orchestrator.streaming.tables.encoding import Encoder, PoolReader, SplitReader, added, earliest
from orchestrator.streaming.tables.pieces import LUCK, TableFiles
from orchestrator.streaming.tables.sampling import sample_of
from orchestrator.streaming.tables.splitting import Splitter, group_numbers

_SKIPPING = re.compile(r"Skipping ([\d,]+) (.*?); the first is (.*)", re.DOTALL)
# Rows are thinned by an estimate, so this many times more are read, and the rest cut off.
SURPLUS = 2
# The arrays that say where a held-out row is.
PLACE = ("files", "lines")


@dataclass(frozen=True)
class TableSource:
    """A table as data that can be streamed. `tables` has its files, by their key in `[data]`.

    `many_files` says that `load_dataset` cannot read them, however small they are.
    """

    tables: dict[str, TableFiles]
    many_files: bool

    @classmethod
    def of(cls, experiment: Experiment, site: Site) -> Self | None:
        """Return None for a table that can only be loaded into memory."""
        settings, is_copy = experiment.data, held.is_ray_dataset(experiment.data.source)
        keys = ["source"] * (not is_copy) + ["test_source"] * bool(settings.test_source)
        found = {key: _place(f"data.{key}", getattr(settings, key)) for key in keys}
        places = {key: place for key, place in found.items() if place}
        if settings.test_rows or len(places) < len(keys):
            if is_copy:
                raise InputError(
                    "data.source: a ray.data.Dataset goes without data.test_rows, and with a "
                    "data.test_source only if that is files which exist"
                )
            return None
        tables = {key: TableFiles.at(f"data.{key}", place) for key, place in places.items()}
        many_files = any(places[key].is_dir() and one.is_text for key, one in tables.items())
        if is_copy:
            copy = site.copy_of_dataset(experiment)
            tables = {"source": TableFiles("data.source", "its rows", copy, [])} | tables
            places["source"] = copy.root
        if not all(one.files.stamps for one in tables.values()):
            return None
        check_test_rows(settings, places["source"], places.get("test_source"))
        is_workbook = next(iter(tables["source"].files.stamps)).lower().endswith(EXCEL)
        return None if is_workbook else cls(tables, many_files or is_copy)

    @property
    def digest(self) -> str:
        return Files(Path(), {key: one.files.digest for key, one in self.tables.items()}).digest

    @property
    def is_large(self) -> bool:
        return self.tables["source"].is_large

    def small(self, job: Preparation, test: bool) -> Dataset | None:
        if not self.many_files:
            return None
        cells = {key: sample_of(one, job, whole=True).cells for key, one in self.tables.items()}
        return load_table(cells, job.settings, job.seed, test, job.rules)

    def prepare(self, job: Preparation, write: ShardWriter) -> Prepared:
        return TablePreparation(self.tables, job, write).prepared()

    def dataset(self, stored: Stored, job: Preparation, test: bool) -> Dataset:
        return StreamedTable.of(stored, test)


def _place(key: str, address: str) -> Location | None:
    check_whole(key, address)
    return place if not held.is_held(address) and can_list(place := locate(address)) else None


class TablePreparation:
    """`tables` has `data.source`, and any `data.test_source`."""

    def __init__(
        self, tables: Mapping[str, TableFiles], job: Preparation, write: ShardWriter
    ) -> None:
        self._tables, self._job, self._settings = tables, job, job.settings
        self._write = write
        self._samples = {key: sample_of(table, job) for key, table in tables.items()}
        self._unit = str(self._samples["source"].cells.frame.index.name)
        self._pieces = [piece for table in tables.values() for piece in table.pieces]
        # The `[data]` settings that were chosen, and the most rows of each held-out split.
        self._chosen: Json = {}
        self._most: dict[str, int] = {}
        self._held_rows = 0.0

    def prepared(self) -> Prepared:
        job, paths = self._job, {key: one.cells for key, one in self._samples.items()}
        table = SourceTable("data.source", paths["source"], job.settings, job.rules, [])
        target, names = choose_columns(table)
        divided = split_table(table, target, names, paths, job.seed, True, self._pick)
        reader = SplitReader(self._reader, self._splitter, divided.classes)
        sampled, cross_fitted = fit_table(divided, names, partial(self._tallies, reader))
        weights = divided.parts["train"].weights()
        usual = None if weights is None else float(weights.mean())
        found = self._encoded(reader, sampled, cross_fitted, usual)
        found.facts["classes"] = divided.classes
        return found

    def _pick(self, pools: dict[str, TableRows], reading: Reading) -> Picked:
        """Fit the split to the sample's pools, and return the sample's rows of each split."""
        job, settings, clock = self._job, self._settings, pools["train"].clock()
        relays = {one.key: job.workers.relay_to(one.files.root) for one in self._tables.values()}
        self._reader = PoolReader(reading.with_classes_of(pools["train"]), job.seed, relays)
        given = pools.keys() - {"train"}
        samples = {name: self._samples[self._origin(name)] for name in pools}
        draws = {name: samples[name].draws for name in pools}
        luck = {name: draws[name].loc[pools[name].rows.index, LUCK].to_numpy() for name in pools}
        # The rows that only stand for a class or a split are not random ones.
        is_random = {name: luck[name] <= samples[name].share for name in pools}
        train, share = pools["train"].subset(is_random["train"]), samples["train"].share
        if train.rows.empty:
            raise InputError("data.stream: too few of the table's rows can be trained on; unset it")
        self._choose_sizes(len(train.rows) / share, given)

        splitter = Splitter(job.seed, clock, self._ranks(clock, given))
        effective = settings.model_copy(update=self._chosen)
        splitter = splitter.fitted(train, draws["train"], share, given, effective)
        picked: Picked = {"train": ("train", np.arange(0)), "validation": ("train", np.arange(0))}
        for split, (name, rows) in splitter.picked(pools, draws).items():
            every, rows, own_share = rows, rows[is_random[name][rows]], samples[name].share
            most = settings.train_examples if split == "train" else self._most.get(split)
            if most and most < len(rows) / own_share:
                wanted = most if split == "train" else SURPLUS * most
                splitter = splitter.keeping(split, wanted, luck[name][rows], own_share)
            if split != "train":
                self._held_rows += min(len(rows) / own_share, most or np.inf)
            # The encoding is fitted to every class, but to the usual values of a quantity.
            rows = every if split == "train" and reading.task != "regression" else rows
            picked[split] = name, rows[:most]
        self._splitter = splitter
        return picked

    def _origin(self, split: str) -> str:
        return "test_source" if split == "test" and "test_source" in self._tables else "source"

    def _choose_sizes(self, rows: float, given: set[str]) -> None:
        """Hold out fewer rows. Groups and times keep their share, and some of it is scored."""
        settings = self._settings
        if not (in_blocks := settings.group or settings.time):
            self._chosen = held_fractions(settings, rows, given)
        if in_blocks or "validation" in given:
            self._most["validation"] = HELD_ROWS
        is_drawn = "test" not in given and not settings.folds
        if in_blocks and is_drawn and rows * settings.test_fraction > HELD_ROWS:
            self._chosen["test_examples"] = settings.test_examples or HELD_ROWS
        if most := settings.test_examples or self._chosen.get("test_examples"):
            self._most["test"] = most

    def _ranks(self, clock: Clock, given: set[str]) -> pd.Series | None:
        """Check that no group is in two given splits, and with times, order the groups by them."""
        if not self._settings.group or not (given or self._settings.time):
            return None
        each = self._job.each("grouping", partial(self._reader.first_rows, clock), self._pieces)
        firsts = reduce(earliest, (one for one in each if one is not None))
        firsts = firsts.rename_axis(self._unit)
        by_pool = {str(pool): rows["group"] for pool, rows in firsts.groupby("pool", sort=False)}
        check_groups_apart(by_pool)
        if not self._settings.time:
            return None
        firsts = firsts.assign(tie=group_numbers(firsts["group"], self._job.seed))
        return pd.Series(range(len(firsts)), firsts.sort_values(["time", "tie"])["group"])

    def _tallies(
        self, reader: SplitReader, names: list[str], targets: NDArray[Any], signals: Floats
    ) -> dict[str, Tally]:
        work = partial(reader.tallies, names, targets, signals)
        return reduce(added, self._job.each("counting", work, self._tables["source"].pieces))

    def _encoded(
        self,
        reader: SplitReader,
        sampled: TableData,
        cross_fitted: dict[str, CrossFitted],
        usual_weight: float | None,
    ) -> Prepared:
        form, (features, truth) = sampled.preprocessing, sampled.splits["train"]
        held_out = f"data: {self._held_rows:,.0f} held-out rows of {form.width:,} inputs"
        remedy = "lower data.test_examples and data.validation_fraction"
        check_fits(int(4 * self._held_rows * form.width), held_out, remedy)
        fields = [("inputs", "<f4", (form.width,)), ("targets", truth.dtype.str, truth.shape[1:])]
        record = np.dtype(fields + [(WEIGHT, "<f4", ())] * bool(usual_weight))
        encoder = Encoder(reader, form, cross_fitted, record, usual_weight or 1, self._write)
        shards: list[Shard] = []
        by_split: dict[str, list[Arrays]] = {"validation": [], "test": []}
        notes, leaks = list[str](), dict(sampled.leaks)
        each = self._job.each("encoding", encoder.encode, self._pieces)
        for piece, found in zip(self._pieces, each, strict=True):
            shards += found.shards
            for split, rows in found.held:
                by_split[split].append(rows)
            notes = merged_notes(notes, found.notes, piece.name * piece.has_siblings)
            if found.repeats and "repeated_identifier" not in leaks:
                leaks["repeated_identifier"] = found.repeats[0]
                notes.append(f"In a part of {piece.name}, {' '.join(found.repeats[0])}")
        if not by_split["test"]:
            raise InputError("data: no row was drawn for the test split; raise data.test_fraction")

        digests = {"train": cache.digest_of_shards(shards, encoding := format_bytes(form))}
        splits = {"train": {"inputs": features, "targets": truth} | sampled.samples["train"].arrays}
        for split, parts in by_split.items():
            splits[split] = rows = _joined(parts, splits["train"], self._most.get(split))
            hashed = (rows[name] for name in rows if name not in PLACE)
            digests[split] = digest_of(*hashed, encoding)
        fitted = (
            f"The split and the encoding are fitted to a random sample, with {len(truth):,} "
            "training rows. Except for skipped rows, these counts are that sample's:"
        )
        own = [one for one in sampled.notes if not _SKIPPING.fullmatch(one)]
        own = [fitted] * (self._samples["source"].share < 1) + own
        facts = {
            "format": sampled.with_constants.to_json(),
            "chosen": sampled.chosen | self._chosen,
            "notes": list(dict.fromkeys([*own, *notes])),
            "cautions": sampled.cautions,
            "leaks": leaks,
            "digests": digests,
            "drawn": sampled.drawn,
            "unit": self._unit,
            "files": {one: list(self._tables[self._origin(one)].files.stamps) for one in by_split},
        }
        arrays = {
            f"{split} {name}": splits[split][name] for split in splits for name in splits[split]
        }
        return Prepared(facts, arrays, {"train": (record, shards)})


def merged_notes(notes: list[str], more: Iterable[str], file: str) -> list[str]:
    """Add the notes on one file. Rows that were skipped for one reason share a note."""
    by_reason = {found[2] if (found := _SKIPPING.fullmatch(one)) else one: one for one in notes}
    for note in more:
        if not (found := _SKIPPING.fullmatch(note)):
            by_reason.setdefault(note, note)
            continue
        rows, first = int(found[1].replace(",", "")), found[3] + f" of {file}" * bool(file)
        if earlier := _SKIPPING.fullmatch(by_reason.get(found[2], "")):
            rows, first = rows + int(earlier[1].replace(",", "")), earlier[3]
        by_reason[found[2]] = f"Skipping {rows:,} {found[2]}; the first is {first}"
    return list(by_reason.values())


def _joined(parts: list[Arrays], like: Arrays, most: int | None) -> Arrays:
    """Join a held-out split's rows, keep `most` random ones, and put each group's together."""
    if not parts:
        empty = {name: like[name][:0] for name in ("inputs", "targets")}
        return empty | dict.fromkeys(PLACE, np.arange(0))
    rows = {name: np.concatenate([one.pop(name) for one in parts]) for name in list(parts[0])}
    luck, positions = rows.pop("luck"), rows.pop("positions")
    kept = luck.argsort(kind="stable")[:most]
    kept = kept[np.lexsort([rows.get("groups", positions)[kept], positions[kept]])]
    rows = {name: values[kept] for name, values in rows.items()}
    return rows | RowSample.of(rows.pop("weights", None), rows.pop("groups", None)).arrays

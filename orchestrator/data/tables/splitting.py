"""Open a table, choose its target and its task, and divide its rows into splits."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_numeric_dtype

from members.data.preprocessing.cells import column_name, place, texts
from members.data.preprocessing.numbers import is_mostly_numbers
from members.errors import InputError, error_context
from members.likelihoods import TaskKind
from orchestrator.data.label_noise import check_has_labels, with_noise
from orchestrator.data.rules import Rules
from orchestrator.data.splits import (
    SPLIT_NAMES,
    SPLIT_OF_WORD,
    Keys,
    RowNumbers,
    choose_rows,
    drawn_splits,
    fold_of,
)
from orchestrator.data.tables import targets
from orchestrator.data.tables.files import Cells
from orchestrator.data.tables.leaks import check_groups_apart, split_notes
from orchestrator.data.tables.rows import TableRows
from orchestrator.data.tables.source import SourceTable
from orchestrator.data.tables.targets import Target
from orchestrator.locations import Location
from orchestrator.settings.sections import Data

# The file that each `[data]` setting names, by its key: a local path, or a table's rows.
Paths = Mapping[str, Path | Cells]
# For each split, the name of the pool that it comes from, and its rows there.
Picked = dict[str, tuple[str, RowNumbers]]


class TableSplits(NamedTuple):
    """A table's rows by split. `drawn` names the splits that were held out, and not given."""

    target: Target
    task: TaskKind
    classes: list[str]
    parts: dict[str, TableRows]
    drawn: tuple[str, ...]
    seed: int

    def targets(self, split: str) -> NDArray[Any]:
        """Return a split's targets, with `data.label_noise`."""
        part, count = self.parts[split], 2 if self.task == "multilabel" else len(self.classes)
        clean = part.targets(self.target, self.classes)
        return with_noise(clean, count, part.table.settings.label_noise, self.seed, split)


def check_test_rows(settings: Data, source: Location, tested: Location | None) -> None:
    """Raise if the settings for the test rows contradict each other, or name training's files."""
    given = [k for k in ("test_source", "test_rows", "split_column") if getattr(settings, k)]
    if len(given) > 1:
        raise InputError(f"data.{given[1]}: give this or data.{given[0]}, not both")
    if tested is None:
        return
    first, second = (f"{one.resolve()}".rstrip("/") + "/" for one in (source, tested))
    are_local = isinstance(source, Path) and isinstance(tested, Path)
    if first == second or (are_local and Path(first).samefile(Path(second))):
        raise InputError("data.test_source: it is data.source, which is trained on")
    if first.startswith(second) or second.startswith(first):
        raise InputError(
            "data.test_source: it and data.source lie one within the other, so the same rows "
            "would train and test"
        )


def open_table(paths: Paths, settings: Data, rules: Rules) -> SourceTable:
    source, tested = paths["source"], paths.get("test_source")
    if isinstance(source, Path):
        check_test_rows(settings, source, tested if isinstance(tested, Path) else None)
    return SourceTable("data.source", source, settings, rules, [])


def choose_columns(table: SourceTable) -> tuple[Target, list[str]]:
    """Return the target column or columns, and the columns that may be inputs."""
    settings = table.settings
    unused = [table.column("ignore", name) for name in settings.ignore]
    roles = {key: table.column(key, name) for key, name in settings.roles.items()}
    unused += [name for key, name in roles.items() if key != "time"]
    names = [str(name) for name in table.frame if name not in unused]
    candidates = [name for name in names if name != roles.get("time")]
    if len(table.frame.columns) < 2 or not candidates:
        raise InputError(
            f"data.source: the table has only '{table.frame.columns[0]:.60}' to work with; columns "
            "are separated by commas, semicolons, tabs or bars"
        )
    found = [*dict.fromkeys(table.column("target", name) for name in settings.targets)]
    if not found and settings.task == "multilabel":
        found = targets.last_labels(table.frame, candidates[1:])
        table.notes.append(
            f"data.target is absent, so the last {len(found)} columns are the labels"
        )
    elif not found:
        found = candidates[-1:]
        table.notes.append(f"data.target is absent, so the last column is taken: '{found[0]}'")
    if settings.task == "multilabel" and len(found) < 2:
        raise InputError(f"data.target: multilabel needs a list of {targets.LABEL_FORM}")
    for key in (key for key in ("group", "time", "weight") if roles.get(key) in found):
        raise InputError(f"data.{key}: '{roles[key]}' is the target; name another column")
    return found if found[1:] else found[0], [name for name in names if name not in found]


def split_table(
    table: SourceTable,
    target: Target,
    inputs: list[str],
    paths: Paths,
    seed: int,
    test: bool,
    pick: Callable[[dict[str, TableRows], "Reading"], Picked] | None = None,
) -> TableSplits:
    """Find the task and the classes, and split the rows. Test rows influence neither.

    `pick` replaces the usual choice of rows. It is given the pools, and how they were read.
    """
    test_rows = paths.get("test_rows")
    assigned = assigned_splits(table, test_rows if isinstance(test_rows, Path) else None)
    known = table.frame[targets.names_of(target)][assigned != "test"]
    with table.error_context():
        if isinstance(target, str):
            task = _task_of(table, known, target)
        else:
            task = targets.task_of_several(known, table.settings.task, table.notes)
    check_has_labels(table.settings.label_noise, task)
    pools = pools_of(TableRows.labelled(table, target, inputs, task), assigned)
    for split in (split for split, pool in pools.items() if pool.rows.empty):
        raise InputError(f"data: no row that has a target is given to the {split} split")
    classes: list[str] = []
    if task == "classification" and isinstance(target, str):
        with table.error_context():
            cells = [pool.rows[target] for name, pool in pools.items() if name != "test"]
            classes = targets.classes_of(pd.concat(cells), table.notes)
    # Labels are read as classes are, but a row may have any number of them.
    read_as = targets.names_of(target) if task == "multilabel" else classes
    if "test_source" in paths and test:
        reading = Reading.of(table, target, inputs, task)
        pools["test"] = reading.rows("data.test_source", paths["test_source"], table.notes)
    check_groups_apart({n: one for n, pool in pools.items() if (one := pool.groups()) is not None})
    keys = {n: _keys(pool, target, read_as) for n, pool in pools.items() if test or n != "test"}
    has_test, settings = "test" in pools or "test_source" in paths, table.settings
    if pick:
        picked = pick(pools, Reading.of(table, target, inputs, task))
    else:
        picked = choose_rows(keys, settings, seed, test, has_test, len(classes))
    trained = set(keys["train"].labels[picked["train"][1]].tolist())
    absent = [name for label, name in enumerate(classes) if label not in trained]
    if absent and (settings.group or settings.time):
        table.notes.append(
            f"No training row has the class(es) {', '.join(absent):.80}: they occur only in the "
            "groups or times that are held out, and cannot be learned"
        )
    parts = {split: pools[name].subset(rows) for split, (name, rows) in picked.items()}
    table.notes += split_notes(parts)
    return TableSplits(target, task, read_as, parts, drawn_splits(picked), seed)


def _task_of(table: SourceTable, known: pd.DataFrame, target: str) -> TaskKind:
    is_number = is_mostly_numbers(known[target])
    task = table.settings.task or "classification"
    if not table.settings.task and is_number:
        task = targets.infer_task(table.values(known, target), table.notes)
    elif not table.settings.task:
        targets.refuse_units(known[target])
    if task == "classification" and is_number:
        table.unify_classes(target)
    return task


def assigned_splits(table: SourceTable, test_rows: Path | None = None) -> NDArray[np.object_]:
    """Return each row's given split: "train" by default, and NaN for an unknown name."""
    if name := table.settings.split_column:
        return texts(table.frame[column_name(name)]).str.lower().map(SPLIT_OF_WORD).to_numpy(object)
    assigned: NDArray[np.object_] = np.full(len(table.frame), "train", object)
    if test_rows:
        with error_context(f"data.test_rows: {test_rows}"):
            folds = _folds(test_rows, len(assigned))
        assigned[folds[fold_of(table.settings, len(folds))]] = "test"
    return assigned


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


def pools_of(usable: TableRows, assigned: NDArray[Any]) -> dict[str, TableRows]:
    """Group the usable rows by their split. `assigned` has that of every row of the table."""
    table, rows = usable
    splits = assigned[table.frame.index.isin(rows.index)]
    if (wrong := pd.isna(splits)).any():
        cells = texts(rows[column_name(table.settings.split_column)])
        raise InputError(
            f"data.split_column: {place(cells, int(wrong.argmax()))} has "
            f"'{cells[wrong].iloc[0]:.40}', which is not train, validation or test"
        )
    given = [split for split in SPLIT_NAMES if split == "train" or (assigned == split).any()]
    return {split: usable.subset(splits == split) if given[1:] else usable for split in given}


class Reading(NamedTuple):
    """How the training table was read, so that other rows with its columns are read alike."""

    settings: Data
    rules: Rules
    target: Target
    inputs: list[str]
    task: TaskKind
    codes: list[str]
    mark: str | None
    # Whether the classes are numbers. If None, each table's own cells decide.
    is_numbered: bool | None = None

    @classmethod
    def of(cls, source: SourceTable, target: Target, inputs: list[str], task: TaskKind) -> Self:
        settings = source.settings.model_copy(update={"target": target})
        codes = [name for name in inputs if not is_numeric_dtype(source.frame[name])]
        return cls(settings, source.rules, target, inputs, task, codes, source.numbers.mark)

    def with_classes_of(self, sample: TableRows) -> Self:
        """Decide once whether classes are numbers, since a part of a table may not show it."""
        cells = sample.rows[targets.names_of(self.target)[0]]
        return self._replace(is_numbered=is_mostly_numbers(cells))

    def rows(self, key: str, path: Path | Cells, notes: list[str]) -> TableRows:
        """Return the usable rows of what the setting `key` names."""
        common, target = (key, path, self.settings, self.rules, notes), self.target
        table = SourceTable(*common, codes=self.codes, mark=self.mark)
        table.has_named_classes = self.is_numbered is False
        if self.task == "classification" and isinstance(target, str):
            is_own = self.is_numbered is None and is_mostly_numbers(table.frame[target])
            if self.is_numbered or is_own:
                with table.error_context():
                    table.unify_classes(target)
        return TableRows.labelled(table, target, self.inputs, self.task)


def _keys(pool: TableRows, target: Target, classes: list[str]) -> Keys:
    labels = pool.targets(target, classes) if classes else np.zeros(len(pool.rows), np.int64)
    strata = labels if labels.ndim == 1 else targets.rarest_labels(labels)
    return Keys(strata, pool.sample().groups, pool.times())

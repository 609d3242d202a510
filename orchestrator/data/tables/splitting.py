"""Open a table, and divide its rows into splits."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from members.errors import InputError
from members.likelihoods import Task
from orchestrator.data.blocked_splits import Keys, choose_blocks
from orchestrator.data.rules import Rules
from orchestrator.data.splits import Rows, choose_rows, drawn_splits
from orchestrator.data.tables import targets
from orchestrator.data.tables.leaks import check_groups_apart, split_notes
from orchestrator.data.tables.pools import TableRows, read_pools, read_test_pool
from orchestrator.data.tables.roles import times_of
from orchestrator.data.tables.several_targets import rarest_labels
from orchestrator.data.tables.source import SourceTable
from orchestrator.data.tables.targets import Target
from orchestrator.settings.sections import Data


class TableSplits(NamedTuple):
    """A table's rows by split. `drawn` names the splits that were held out, and not given."""

    task: Task
    classes: list[str]
    parts: dict[str, TableRows]
    drawn: tuple[str, ...]


def open_table(paths: dict[str, Path], settings: Data, rules: Rules) -> SourceTable:
    _check_sources(paths, settings)
    return SourceTable("data.source", paths["source"], settings, rules, [])


def split_table(
    table: SourceTable,
    target: Target,
    names: list[str],
    paths: dict[str, Path],
    seed: int,
    test: bool,
) -> TableSplits:
    """Find the task and the classes, and split the rows. `names` are the input columns."""
    task, pools = read_pools(table, target, names, paths.get("test_rows"))
    classes: list[str] = []
    if task == "classification" and isinstance(target, str):
        with table.error_context():
            known = [pool.rows[target] for name, pool in pools.items() if name != "test"]
            classes = targets.classes_of(pd.concat(known), table.notes)
    # Labels are read as classes are, but a row may have any number of them.
    read_as = targets.names_of(target) if task == "multilabel" else classes
    if "test_source" in paths and test:
        pools["test"] = read_test_pool(paths["test_source"], table, target, names, task)
    check_groups_apart(pools)
    strata = {
        name: _strata(one, target, read_as) for name, one in pools.items() if test or name != "test"
    }
    has_test, settings = "test" in pools or "test_source" in paths, table.settings
    if settings.group or settings.time:
        keys = {n: Keys(strata[n], pools[n].sample().groups, times_of(*pools[n])) for n in strata}
        picked = choose_blocks(keys, settings, seed, test, has_test, len(classes))
        table.notes += _untrained_note(strata["train"][picked["train"][1]], classes)
    else:
        picked = choose_rows(strata, settings, seed, test, has_test, classes)
    parts = {split: pools[name].subset(rows) for split, (name, rows) in picked.items()}
    table.notes += split_notes(parts)
    return TableSplits(task, read_as, parts, drawn_splits(picked))


def _strata(pool: TableRows, target: Target, classes: list[str]) -> Rows:
    if not classes:
        return np.zeros(len(pool.rows), np.int64)
    labels = pool.targets(target, classes)
    return labels if labels.ndim == 1 else rarest_labels(labels)


def _untrained_note(labels: Rows, classes: list[str]) -> list[str]:
    if not (
        absent := [classes[at] for at in np.setdiff1d(range(len(classes)), labels).astype(int)]
    ):
        return []
    return [
        f"No training row has the class(es) {', '.join(absent):.80}: they occur only in the groups "
        "or times that are held out, and cannot be learned"
    ]


def _check_sources(paths: dict[str, Path], settings: Data) -> None:
    given = [k for k in ("test_source", "test_rows", "split_column") if getattr(settings, k)]
    if len(given) > 1:
        raise InputError(f"data.{given[1]}: give this or data.{given[0]}, not both")
    if "test_source" in paths:
        source, tested = paths["source"].resolve(), paths["test_source"].resolve()
        if tested.samefile(source):
            raise InputError("data.test_source: it is data.source, which is trained on")
        if tested.is_relative_to(source) or source.is_relative_to(tested):
            raise InputError(
                "data.test_source: it and data.source lie one within the other, so the same rows "
                "would train and test"
            )

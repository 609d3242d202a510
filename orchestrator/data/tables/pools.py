"""Choose a table's target, inputs and task, and group its rows by the split that the user gave."""

from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_numeric_dtype

from members.data.preprocessing.cells import numbers
from members.data.preprocessing.columns import Date, Numeric
from members.data.preprocessing.numbers import is_mostly_numbers
from members.data.preprocessing.tables import TableFormat
from members.errors import InputError
from members.likelihoods import Task
from orchestrator.data.tables import several_targets, targets
from orchestrator.data.tables.roles import RowSample, sample_of, without_weightless
from orchestrator.data.tables.source import SourceTable
from orchestrator.data.tables.targets import Target


class TableRows(NamedTuple):
    """Some rows of a table, together with the table, which parses their numbers."""

    table: SourceTable
    rows: pd.DataFrame

    def subset(self, positions: NDArray[Any]) -> Self:
        return self._replace(rows=self.rows.iloc[positions])

    def sample(self) -> RowSample:
        return sample_of(self.table, self.rows)

    def inputs(self, form: TableFormat) -> pd.DataFrame:
        with self.table.error_context():
            inputs = self.table.with_floats(form.matched(self.rows), form.names_of(Numeric))
            for date in (column for column in form.columns if isinstance(column, Date)):
                inputs[date.name] = date.moments(inputs[date.name])
            return inputs

    def targets(self, target: Target, classes: list[str]) -> NDArray[Any]:
        """Return labels, or floats if there are no classes. Several targets get a column each."""
        with self.table.error_context():
            if isinstance(target, str) and classes:
                return targets.labels_of(self.rows[target], classes)
            if isinstance(target, str):
                return numbers(self.table.values(self.rows, target), targets.ADVICE)
            if classes:
                return np.column_stack([several_targets.presence_of(self.rows[n]) for n in target])
            advice = "; correct or empty the cell"
            return np.column_stack(
                [numbers(self.table.values(self.rows, n), advice) for n in target]
            )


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
        found = several_targets.last_labels(table.frame, candidates[1:])
        table.notes.append(
            f"data.target is absent, so the last {len(found)} columns are the labels"
        )
    elif not found:
        found = candidates[-1:]
        table.notes.append(f"data.target is absent, so the last column is taken: '{found[0]}'")
    if settings.task == "multilabel" and len(found) < 2:
        raise InputError(f"data.target: multilabel needs a list of {several_targets.LABEL_FORM}")
    for key in (key for key in ("group", "time", "weight") if roles.get(key) in found):
        raise InputError(f"data.{key}: '{roles[key]}' is the target; name another column")
    return found if found[1:] else found[0], [name for name in names if name not in found]


def read_pools(
    table: SourceTable, target: Target, inputs: list[str], test_rows: Path | None
) -> tuple[Task, dict[str, TableRows]]:
    """Return the task, and the rows of each given split. Test rows do not influence the task."""
    assigned = table.assigned_splits(test_rows)
    known = table.frame[targets.names_of(target)][assigned != "test"]
    with table.error_context():
        if isinstance(target, str):
            task = _task_of(table, known, target)
        else:
            task = several_targets.task_of(known, table.settings.task, table.notes)
        labelled = table.labelled(target, inputs, task == "regression")
    by_split = table.rows_by_split(without_weightless(table, labelled), assigned)
    return task, {split: TableRows(table, rows) for split, rows in by_split.items()}


def _task_of(table: SourceTable, known: pd.DataFrame, target: str) -> Task:
    is_number = is_mostly_numbers(known[target])
    task = table.settings.task or "classification"
    if not table.settings.task and is_number:
        task = targets.infer_task(table.values(known, target), table.notes)
    elif not table.settings.task:
        targets.refuse_units(known[target])
    if task == "classification" and is_number:
        table.unify_classes(target)
    return task


def read_test_pool(
    path: Path, source: SourceTable, target: Target, inputs: list[str], task: Task
) -> TableRows:
    """Read `data.test_source`, which has the same columns as the training table `source`."""
    settings = source.settings.model_copy(update={"target": target})
    codes = [name for name in inputs if not is_numeric_dtype(source.frame[name])]
    mark = source.numbers.mark
    table = SourceTable(
        "data.test_source", path, settings, source.rules, source.notes, codes=codes, mark=mark
    )
    with table.error_context():
        is_class = task == "classification"
        if is_class and isinstance(target, str) and is_mostly_numbers(table.frame[target]):
            table.unify_classes(target)
        labelled = table.labelled(target, inputs, task == "regression")
    return TableRows(table, without_weightless(table, labelled))

"""Split a table and encode it as floats. The encoding is fitted on training rows only."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from members.data.batches import Vectors
from members.data.preprocessing.cells import column_name, float_columns, parsed
from members.data.preprocessing.columns import Date, Numeric, Text
from members.data.preprocessing.numbers import is_mostly_numbers
from members.data.preprocessing.tables import TableFormat
from members.likelihoods import Likelihood
from orchestrator.data.dataset import Device, as_tensor, check_fits, digest_of
from orchestrator.data.tables import columns, targets
from orchestrator.data.tables import dates as dated
from orchestrator.data.tables.dataset import RowData
from orchestrator.data.tables.leaks import leaks_of
from orchestrator.data.tables.outliers import Caution, Outliers
from orchestrator.data.tables.pools import TableRows, choose_columns
from orchestrator.data.tables.splitting import open_table, split_table
from orchestrator.data.tables.target_encoding import signals_of
from orchestrator.settings.sections import Data

# Warn if at least this share of the test rows duplicate a training row.
MANY_DUPLICATES = 0.01


@dataclass(frozen=True)
class TableData(RowData):
    """An encoded table. Each split is its features, and its labels or unscaled float64 targets."""

    KIND = "table"
    preprocessing: TableFormat
    splits: dict[str, tuple[NDArray[np.float32], NDArray[Any]]]
    outliers: Outliers

    @property
    def cautions(self) -> list[Caution]:
        return self.outliers.cautions

    def batches(self, split: str, batch_size: int, device: Device = "cpu") -> Vectors:
        features, values = self.splits[split]
        inputs = self._inputs_on(device, split, features)
        return Vectors(inputs, as_tensor(values, device), batch_size, *self._of_rows(split))

    def describe(self) -> dict[str, Any]:
        """Of a target-encoded column's many categories, only the commonest are listed."""
        described = asdict(self.preprocessing)
        for column in described["columns"]:
            if column.pop("statistics", None):
                column["categories"] = column["categories"][: column["one_hot"]]
        return super().describe() | described


def load_table(paths: dict[str, Path], settings: Data, seed: int, test: bool) -> TableData:
    """Load a table. `paths` maps each `[data]` setting that names a file to its local path."""
    table = open_table(paths, settings)
    (target, names), notes = choose_columns(table), table.notes
    categorical = [table.column("categorical", name) for name in settings.categorical]
    task, classes, parts, drawn = split_table(table, target, names, paths, seed, test)
    leaks = leaks_of(parts, targets.names_of(target))

    outliers, train = Outliers(keep=bool(settings.keep_outliers)), parts.pop("train")
    truth = train.targets(target, classes)
    if not classes:
        values = pd.DataFrame(truth, train.rows.index, targets.names_of(target))
        filled = (values[name] for name in values if values[name].notna().any())
        usable = np.logical_and.reduce([outliers.usable_targets(one) for one in filled])
        if not usable.all():
            train, truth = train.subset(usable), truth[usable]
    form, fitted, cross_fitted = _fit_format(train, truth, names, categorical, outliers)
    with table.error_context():
        likelihood = targets.likelihood_for(target, classes, truth)
    _check_size(form, likelihood, len(truth), sum(len(part.rows) for part in parts.values()))
    splits, samples = {"train": (form.encode(fitted), truth)}, {"train": train.sample()}
    places = {}
    for split, part in parts.items():
        inputs, truth = part.inputs(form), part.targets(target, classes)
        inputs, truth = outliers.rows_to_score(inputs, truth, f"the {split} split")
        splits[split], samples[split] = (
            (np.nan_to_num(form.encode(inputs)), truth),
            part.sample(inputs),
        )
        places[split] = inputs.index
        if split == "test":
            notes += duplicates_note(_hashes(*splits["train"]), _hashes(*splits["test"]))
            notes += [f"In the test split, {one.note}" for one in form.unseen(inputs)]
    for column, span in zip(form.columns, form.spans, strict=True):
        if column.name in cross_fitted:
            splits["train"][0][:, span][:, : column.quantities] = cross_fitted[column.name]

    sizes = {split: len(values) for split, (_, values) in splits.items()}
    encoding = _format_bytes(form)
    digests = {
        split: digest_of(*splits[split], encoding, *samples[split].arrays) for split in splits
    }
    form = replace(form, decimal_commas=table.numbers.has_decimal_commas)
    notes[:0] = [
        f"Predicting {targets.quoted(target)} from {_listed(form)}",
        *map(" ".join, outliers.cautions),
    ]
    notes += map(" ".join, leaks.values())
    chosen = {"target": target, "task": task, "keep_outliers": bool(settings.keep_outliers)}
    chosen |= {"features": "full"} if settings.features == "full" else {}
    chosen |= {"sheet": table.chosen_sheet} if table.chosen_sheet else {}
    common = likelihood, (form.width,), form, sizes, digests, chosen, notes, splits, outliers
    return TableData(*common, drawn=drawn, samples=samples, places=places, leaks=leaks)


def _fit_format(
    train: TableRows,
    truth: NDArray[Any],
    names: list[str],
    categorical: list[str],
    outliers: Outliers,
) -> tuple[TableFormat, pd.DataFrame, dict[str, NDArray[np.float64]]]:
    """Return the format, the inputs with their numbers parsed, and `fit_columns`' encodings."""
    table, rows = train
    with table.error_context():
        is_full, typed = table.settings.features == "full", set(rows.select_dtypes("number"))
        inputs = [name for name in names if name not in categorical]
        dates = [name for name in inputs if dated.holds_dates(rows[name])]
        if dates and not is_full:
            table.notes.append(
                f"The dates in {', '.join(dates)} are not read as dates: for that, set "
                'data.features = "full"'
            )
        orders = table.date_hints(dates if is_full else [])
        inputs = [name for name in inputs if name not in orders]
        numeric = [name for name in inputs if name in typed or is_mostly_numbers(rows[name])]
        rows = table.with_floats(rows[names], numeric)
        signals = signals_of(truth) if is_full else None
        time = table.settings.time and column_name(table.settings.time)
        encoding = columns.Encoding(
            set(numeric), categorical, orders, signals, train.sample().groups, time
        )
        form, cross_fitted = columns.fit_columns(rows, encoding, outliers, table.notes)
    floats = float_columns(table.frame)
    table.notes += [
        f"'{name}' counts the rows; if it is no real input, list it in data.ignore"
        for name in form.names_of(Numeric)
        if columns.counts_rows(floats[name] if name in floats else parsed(table.frame[name])[0])
    ]
    return table.with_spellings(form), rows, cross_fitted


def _check_size(form: TableFormat, likelihood: Likelihood, trained: int, held_out: int) -> None:
    check_fits(
        4 * (trained + held_out) * form.width,
        f"data: {trained + held_out:,} rows of {form.width:,} inputs",
        "lower data.train_examples, or list columns in data.ignore",
    )
    check_predictions_fit(likelihood, held_out)


def check_predictions_fit(likelihood: Likelihood, held_out: int) -> None:
    check_fits(
        8 * held_out * likelihood.outputs,
        f"data: predictions for {held_out:,} rows of {likelihood.outputs:,} classes",
        "lower data.test_examples and data.validation_fraction",
    )


def _hashes(features: NDArray[np.float32], values: NDArray[Any]) -> NDArray[np.uint64]:
    factors = np.random.default_rng(0).integers(2**63, size=features.shape[1], dtype=np.uint64)
    of_targets = pd.util.hash_pandas_object(pd.DataFrame(values), index=False).to_numpy(np.uint64)
    return np.einsum("ij,j->i", features.view(np.uint32), factors) + of_targets


def duplicates_note(train: NDArray[np.uint64], test: NDArray[np.uint64]) -> list[str]:
    """Return a note if many test rows are also training rows, given each row's hash."""
    repeated = pd.Series(test).isin(train)
    if repeated.mean() < MANY_DUPLICATES:
        return []
    return [
        f"{repeated.sum():,} of {len(repeated):,} test rows have the same inputs and target as a "
        "training row; if they are copies, remove them, since they flatter the scores"
    ]


def _format_bytes(form: TableFormat) -> NDArray[np.uint8]:
    """Serialise what features omit, for digests: names, categories, and scales to nine digits."""
    # Runs stored before ranges were recorded must keep their digests.
    described = [dict(asdict(column), low=None, high=None, clamped=None) for column in form.columns]
    exact = json.dumps([{k: v for k, v in one.items() if v is not None} for one in described])
    rounded = json.loads(exact, parse_float=lambda number: f"{float(number):.9g}")
    return np.frombuffer(json.dumps(rounded).encode(), np.uint8)


def _listed(form: TableFormat) -> str:
    return " and ".join(
        f"{len(names)} {kind} column(s) ({', '.join([*names[:6], '...'] if names[6:] else names)})"
        for kind, column in (("numeric", Numeric), ("text", Text), ("date", Date))
        if (names := form.names_of(column))
    )

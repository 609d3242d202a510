"""Split a table and encode it as floats. The encoding is fitted on training rows only."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from members.data.batches import Vectors
from members.data.preprocessing.cells import column_name, float_columns, parsed
from members.data.preprocessing.columns import Date, Numeric, Text
from members.data.preprocessing.numbers import is_mostly_numbers
from members.data.preprocessing.tables import TableFormat
from members.data.preprocessing.training_range import TrainingRange
from members.likelihoods import Likelihood
from orchestrator.data.dataset import Device, as_tensor, check_fits, digest_of
from orchestrator.data.rules import Rules
from orchestrator.data.splits import Rows
from orchestrator.data.tables import columns, targets
from orchestrator.data.tables import dates as dated
from orchestrator.data.tables.codes import refuse_codes
from orchestrator.data.tables.dataset import RowData
from orchestrator.data.tables.leaks import leaks_of
from orchestrator.data.tables.outliers import (
    Caution,
    are_few,
    are_outliers,
    caution_of,
)
from orchestrator.data.tables.pools import TableRows, choose_columns
from orchestrator.data.tables.rare_values import anonymous
from orchestrator.data.tables.roles import RowSample
from orchestrator.data.tables.splitting import open_table, split_table
from orchestrator.data.tables.target_encoding import signals_of
from orchestrator.settings.sections import Data

# Warn if at least this share of the test rows duplicate a training row.
MANY_DUPLICATES = 0.01
# The report shows this many of a row's inputs.
INPUTS_SHOWN = 8


@dataclass(frozen=True)
class TableData(RowData):
    """An encoded table. Each split is its features, and its labels or unscaled float64 targets.

    `hides_categories` says that rare categories have features, which only training rows get: see
    `Rules.drop_rare_values`. `with_constants` is `preprocessing` and the constant columns.
    """

    KIND, HAS_COLUMNS = "table", True
    splits: dict[str, tuple[NDArray[np.float32], NDArray[Any]]]
    extremes: list[Caution]
    hides_categories: bool
    with_constants: TableFormat

    @property
    def exported_preprocessing(self) -> TableFormat:
        return self.with_constants

    @property
    def cautions(self) -> list[Caution]:
        return self.extremes

    def batches(self, split: str, batch_size: int, device: Device = "cpu") -> Vectors:
        features, values = self.splits[split]
        inputs = self._inputs_on(device, split, features)
        return Vectors(inputs, as_tensor(values, device), batch_size, *self._of_rows(split))

    def shown(self, split: str, row: int) -> dict[str, Any]:
        cells = self.preprocessing.decode(self.splits[split][0][row])
        return {"cells": list(cells.items())[:INPUTS_SHOWN]}

    def only_input(self, split: str) -> tuple[str, Tensor] | None:
        column = self.preprocessing.columns[0]
        if self.preprocessing.width > 1 or not isinstance(column, Numeric):
            return None
        return column.name, as_tensor(column.restored(self.splits[split][0][:, 0]))

    def _with_rows(
        self, split: str, inputs: pd.DataFrame, targets: NDArray[Any], sample: RowSample, where: str
    ) -> Self:
        rows = encoded(self.preprocessing, inputs), targets
        self.notes.extend(f"In {where}, {one.note}" for one in self.preprocessing.unseen(inputs))
        digest = digest_of(*rows, *sample.arrays)
        return self._with_split(
            split,
            splits=rows,
            sizes=len(targets),
            extras=digest,
            samples=sample,
            places=inputs.index,
        )

    def resplit(self, **parts: Mapping[str, Rows]) -> Self:
        """Return data with other splits. Each is made of some rows of today's, by their split."""
        splits, samples, places = {}, {}, {}
        for name, sources in parts.items():
            each = [[one[rows] for one in self.splits[split]] for split, rows in sources.items()]
            features, values = map(np.concatenate, zip(*each, strict=True))
            splits[name] = features, values
            chosen = [
                (self.samples[split].subset(rows), len(rows)) for split, rows in sources.items()
            ]
            samples[name] = RowSample.joined(chosen)
            first, *others = (self.places[split][rows] for split, rows in sources.items())
            places[name] = first.append(others)
        sizes = {name: len(values) for name, (_, values) in splits.items()}
        return replace(self, splits=splits, samples=samples, places=places, sizes=sizes)

    def describe(self) -> dict[str, Any]:
        """Of a target-encoded column's many categories, only the commonest are listed."""
        described = asdict(self.preprocessing)
        del described["constants"]
        for column in described["columns"]:
            if column.pop("statistics", None):
                column["categories"] = column["categories"][: column["one_hot"]]
        hidden = {"hides_categories": True} if self.hides_categories else {}
        return super().describe() | described | hidden


def encoded(form: TableFormat, inputs: pd.DataFrame) -> NDArray[np.float32]:
    """Return the network's inputs for held-out rows."""
    return TrainingRange(form).filled(as_tensor(form.encode(inputs))).numpy()


def load_table(
    paths: dict[str, Path], settings: Data, seed: int, test: bool, rules: Rules
) -> TableData:
    """Load a table. `paths` maps each `[data]` setting that names a file to its local path."""
    table = open_table(paths, settings, rules)
    (target, names), notes = choose_columns(table), table.notes
    categorical = [table.column("categorical", name) for name in settings.categorical]
    task, classes, parts, drawn = split_table(table, target, names, paths, seed, test)
    leaks = leaks_of(parts, targets.names_of(target))

    if settings.missing is None and rules.examine_targets and target not in categorical:
        with table.error_context():
            for values in _numbers_in(list(parts.values()), target, classes):
                refuse_codes(values, bool(classes))
    train = parts.pop("train")
    if not classes and not rules.robust_targets and not settings.keep_outliers:
        train = _without_extremes(train, _by_target([train], target))
    truth, samples = train.targets(target, classes), {"train": train.sample()}
    whole, fitted, cross_fitted = _fit_format(train, truth, names, categorical)
    exact = whole.required
    form = anonymous(exact, fitted, samples["train"].groups)
    with table.error_context():
        likelihood = targets.likelihood_for(target, classes, truth, rules.robust_targets)
    _check_size(form, likelihood, len(truth), sum(len(part.rows) for part in parts.values()))
    numeric = [fitted[name] for name in form.names_of(Numeric)]
    numeric += [] if classes else _by_target([train], target)
    extremes = [one for values in numeric for one in caution_of(values)]
    splits, places = {"train": (exact.encode(fitted), truth)}, {"train": fitted.index}
    for split, part in parts.items():
        features = encoded(form, inputs := part.inputs(form))
        splits[split], samples[split] = (features, part.targets(target, classes)), part.sample()
        places[split] = inputs.index
        if split == "test":
            notes += duplicates_note(_hashes(*splits["train"]), _hashes(*splits["test"]))
            notes += [f"In the test split, {one.note}" for one in form.unseen(inputs)]
    for column, span in zip(form.columns, form.spans, strict=True):
        if column.name in cross_fitted:
            splits["train"][0][:, span][:, : column.quantities] = cross_fitted[column.name]

    sizes = {split: len(values) for split, (_, values) in splits.items()}
    encoding = _format_bytes(exact)
    digests = {
        split: digest_of(*splits[split], encoding, *samples[split].arrays) for split in splits
    }
    form = replace(form, decimal_commas=table.numbers.has_decimal_commas)
    notes[:0] = [
        f"Predicting {targets.quoted(target)} from {_listed(form)}",
        *map(" ".join, extremes),
    ]
    notes += map(" ".join, leaks.values())
    chosen = {"target": target, "task": task, "keep_outliers": bool(settings.keep_outliers)}
    chosen |= {"features": "full"} if settings.features == "full" else {}
    chosen |= {"sheet": table.chosen_sheet} if table.chosen_sheet else {}
    hides = any(
        isinstance(one, Text) and one != other
        for one, other in zip(form.columns, exact.columns, strict=True)
    )
    common = likelihood, (form.width,), form, sizes, digests, chosen, notes, splits
    rows: dict[str, Any] = {"drawn": drawn, "samples": samples, "places": places, "leaks": leaks}
    every = [*form.columns, *whole.columns[len(form.columns) :]]
    whole = replace(form, columns=every, constants=whole.constants)
    return TableData(*common, extremes, hides, whole, **rows)


def _by_target(parts: list[TableRows], target: targets.Target) -> list[pd.Series]:
    """Return the values of each numeric target that has any, indexed by line."""
    names = targets.names_of(target)
    values = pd.concat(
        pd.DataFrame(one.targets(target, []), one.rows.index, names) for one in parts
    )
    return [values[name] for name in names if values[name].notna().any()]


def _numbers_in(
    parts: list[TableRows], target: targets.Target, classes: list[str]
) -> list[pd.Series]:
    """Return the values of each numeric target, or those of classes that are all numbers."""
    if not classes:
        return _by_target(parts, target)
    numbers = parsed(pd.Series(classes))[0]
    if not isinstance(target, str) or np.isnan(numbers).any():
        return []
    labels = np.concatenate([part.targets(target, classes) for part in parts])
    return [pd.Series(numbers[labels], name=target)]


def _without_extremes(train: TableRows, by_target: list[pd.Series]) -> TableRows:
    """Leave out the rows whose target is extreme, if they are few."""
    each = (are_outliers(values.to_numpy()) for values in by_target)
    return train.subset(np.all([~extreme | (not are_few(extreme)) for extreme in each], axis=0))


def _fit_format(
    train: TableRows,
    truth: NDArray[Any],
    names: list[str],
    categorical: list[str],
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
        form, cross_fitted = columns.fit_columns(
            rows, encoding, table.settings, table.rules, table.notes
        )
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
    # These say only how later rows are read, so training that lacked them can still be reused.
    ranges = "low", "high", "intervals", "clamped", "other_rows"
    unhashed = dict.fromkeys([*ranges, "lenient", "zone", "last_year", "sign"])
    described = [asdict(column) | unhashed for column in form.columns]
    exact = json.dumps([{k: v for k, v in one.items() if v is not None} for one in described])
    rounded = json.loads(exact, parse_float=lambda number: f"{float(number):.9g}")
    return np.frombuffer(json.dumps(rounded).encode(), np.uint8)


def _listed(form: TableFormat) -> str:
    return " and ".join(
        f"{len(names)} {kind} column(s) ({', '.join([*names[:6], '...'] if names[6:] else names)})"
        for kind, column in (("numeric", Numeric), ("text", Text), ("date", Date))
        if (names := form.names_of(column))
    )

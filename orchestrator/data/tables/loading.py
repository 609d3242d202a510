"""Split a table and encode it as floats. The encoding is fitted on training rows only."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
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
from members.deploy.fingerprint import keys_of
from members.errors import InputError
from orchestrator.data.dataset import Device, as_tensor, check_fits
from orchestrator.data.origin import EARLIER, Origin
from orchestrator.data.rules import Rules
from orchestrator.data.splits import RowNumbers, gathered
from orchestrator.data.tables import continuing, dates, outliers, targets
from orchestrator.data.tables.columns import ColumnFitter, counts_rows, has_many_categories
from orchestrator.data.tables.dataset import RowData
from orchestrator.data.tables.outliers import Floats
from orchestrator.data.tables.rare_values import anonymous
from orchestrator.data.tables.rows import RowSample, TableRows
from orchestrator.data.tables.splitting import (
    Paths,
    TableSplits,
    choose_columns,
    open_table,
    split_table,
)
from orchestrator.data.tables.target_encoding import CrossFitted, Tally, folds_of, signals_of
from orchestrator.settings.sections import Data

# The report shows this many of a row's inputs.
INPUTS_SHOWN = 8

# Takes the names of columns, and a sample's targets with their signals.
TallyRows = Callable[[list[str], NDArray[Any], Floats], dict[str, Tally]]


@dataclass(frozen=True, kw_only=True)
class TableData(RowData):
    """An encoded table, whose inputs are float32 features."""

    KIND, HAS_COLUMNS = "table", True
    # `preprocessing`, and after it the columns that were constant in training.
    with_constants: TableFormat
    # Whether rare categories have features, which only training rows get: `Rules.drop_rare_values`.
    hides_categories: bool

    @property
    def exported_preprocessing(self) -> TableFormat:
        return self.with_constants

    def batches(self, split: str, batch_size: int, device: Device = "cpu") -> Vectors:
        features, values = self.splits[split]
        inputs = self._inputs_on(device, split, features)
        return Vectors(inputs, as_tensor(values, device), batch_size, *self._of_rows(split))

    @property
    def old_features(self) -> list[int] | None:
        if not (self.origin and isinstance(old := self.origin.preprocessing, TableFormat)):
            return None
        positions = continuing.old_positions(self.preprocessing, old)
        return None if positions == list(range(old.width)) else positions

    def shown(self, split: str, row: int) -> dict[str, Any]:
        cells = self.preprocessing.decode(self.splits[split][0][row])
        return {"cells": list(cells.items())[:INPUTS_SHOWN]}

    def only_input(self, split: str) -> tuple[str, Tensor] | None:
        column = self.preprocessing.columns[0]
        if self.preprocessing.width > 1 or not isinstance(column, Numeric):
            return None
        return column.name, as_tensor(column.restored(self.splits[split][0][:, 0]))

    def with_rows(
        self, split: str, inputs: pd.DataFrame, targets: NDArray[Any], sample: RowSample, where: str
    ) -> Self:
        form = self.preprocessing
        rows = features_of(form, inputs), targets
        if split != "validation":
            self.notes.extend(f"In {where}, {one.note}" for one in form.unseen(inputs))
        return self._with_split(
            split, splits=rows, sizes=len(targets), samples=sample, places=inputs.index
        )

    def resplit(self, **parts: Mapping[str, RowNumbers]) -> Self:
        """Return data with only the named splits, each made of rows of the present ones.

        `resplit(test={"train": rows})` has those training rows as its test split.
        """
        splits, samples, places = {}, {}, {}
        for name, sources in parts.items():
            splits[name] = gathered(self.splits, sources)
            samples[name] = RowSample.joined(self.samples, sources)
            first, *others = (self.places[split][rows] for split, rows in sources.items())
            places[name] = first.append(others)
        sizes = {name: len(values) for name, (_, values) in splits.items()}
        return replace(self, splits=splits, samples=samples, places=places, sizes=sizes)

    def describe(self) -> dict[str, Any]:
        """Add the format. A target-encoded column lists only its commonest categories."""
        described = asdict(self.preprocessing)
        del described["constants"]
        for column in described["columns"]:
            if column.pop("statistics", None):
                column["categories"] = column["categories"][: column["one_hot"]]
        hidden = {"hides_categories": True} if self.hides_categories else {}
        return super().describe() | described | hidden


def load_table(
    paths: Paths, settings: Data, seed: int, test: bool, rules: Rules, origin: Origin | None = None
) -> TableData:
    table = open_table(paths, settings, rules)
    target, names = choose_columns(table)
    divided = split_table(table, target, names, paths, seed, test)
    if not origin:
        return fit_table(divided, names)[0]
    assert isinstance(origin.preprocessing, TableFormat)
    if unused := [name for name in origin.preprocessing.names if name not in names]:
        raise InputError(f"model.start_from: its members need the input(s) {', '.join(unused)}")
    divided, earlier = continuing.in_old_splits(divided, origin, origin.preprocessing)
    data = fit_table(divided, names, old=origin.preprocessing)[0]
    return replace(data, origin=origin, keys=data.keys | {EARLIER: earlier})


def fit_table(
    divided: TableSplits,
    names: list[str],
    tally: TallyRows | None = None,
    old: TableFormat | None = None,
) -> tuple[TableData, dict[str, CrossFitted]]:
    """Fit the encoding of the columns `names`, and encode the splits.

    If those are a sample of a table, `tally` counts the categories in all its training rows, and
    no row is hashed. `old` is the encoding of a run that is being continued.
    """
    target, train, classes = divided.target, divided.parts["train"], divided.classes
    table = train.table
    settings, rules = table.settings, table.rules
    categorical = [table.column("categorical", name) for name in settings.categorical]
    if settings.missing is None and rules.examine_targets and target not in categorical:
        with table.error_context():
            for values in _numbers_in(list(divided.parts.values()), target, classes):
                outliers.refuse_codes(values, bool(classes))
    if not classes and not rules.robust_targets and not settings.keep_outliers:
        train = _without_extremes(train, target)

    truth = divided.targets("train") if classes else train.targets(target, [])
    sample = train.sample()
    exact, inputs, cross_fitted = _fit_format(train, truth, names, categorical, tally)
    whole = anonymous(exact, inputs, sample.groups, not rules.drop_rare_values)
    if old:
        exact = whole = continuing.with_old_encoding(whole, old, inputs, table.notes)
    exact, form = exact.required, whole.required
    rows = sum(len(part.rows) for part in divided.parts.values())
    remedy = "lower data.train_examples, or list columns in data.ignore"
    check_fits(4 * rows * form.width, f"data: {rows:,} rows of {form.width:,} inputs", remedy)
    numeric = [inputs[name] for name in form.names_of(Numeric)]
    numeric += [] if classes else _by_target([train], target)
    pairs = zip(form.columns, exact.columns, strict=True)
    features = features_of(exact, inputs) if old else exact.encode(inputs)
    data = TableData.begun(
        divided,
        truth,
        shape=(form.width,),
        preprocessing=form,
        with_constants=whole,
        hides_categories=any(isinstance(one, Text) and one != other for one, other in pairs),
        chosen={"keep_outliers": bool(settings.keep_outliers)}
        | ({"features": "full"} if settings.features == "full" else {}),
        cautions=[one for values in numeric for one in outliers.caution_of(values)],
        splits={"train": (features, truth)},
        keys={} if tally else {"train": keys_of(form.identities(inputs), truth)},
        sizes={"train": len(truth)},
        samples={"train": sample},
        places={"train": inputs.index},
    ).with_held_out(divided, _listed(form))

    # Only now, since cross-fitting makes a training row differ from its copy in the test split.
    cross_fit(features, form, inputs, cross_fitted, folds_of(len(truth), sample.groups))
    encoding = format_bytes(exact)
    digests = {split: data.digest(split, encoding) for split in data.splits}
    whole = replace(whole, decimal_commas=table.numbers.has_decimal_commas)
    data = replace(data, preprocessing=whole.required, with_constants=whole, digests=digests)
    return data, cross_fitted


def cross_fit(
    features: NDArray[np.float32],
    form: TableFormat,
    inputs: pd.DataFrame,
    cross_fitted: Mapping[str, CrossFitted],
    folds: RowNumbers,
) -> None:
    """Give encoded training rows the target encodings that leave out their own folds."""
    for column, span in zip(form.columns, form.spans, strict=True):
        if column.quantities and (own := cross_fitted.get(column.name)):
            features[:, span][:, : column.quantities] = own.of(inputs[column.name], folds)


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


def _without_extremes(train: TableRows, target: targets.Target) -> TableRows:
    """Leave out the rows whose target is extreme, if they are few."""
    each = (outliers.are_outliers(values.to_numpy()) for values in _by_target([train], target))
    kept = [~extreme | (not outliers.are_few(extreme)) for extreme in each]
    return train.subset(np.all(kept, axis=0))


def _fit_format(
    train: TableRows,
    truth: NDArray[Any],
    names: list[str],
    categorical: list[str],
    tally: TallyRows | None,
) -> tuple[TableFormat, pd.DataFrame, dict[str, CrossFitted]]:
    """Return the format, the inputs with their numbers parsed, and their cross-fitted encodings."""
    table, rows = train
    settings, is_full = table.settings, table.settings.features == "full"
    with table.error_context():
        inputs = [name for name in names if name not in categorical]
        dated = [name for name in inputs if dates.holds_dates(rows[name])]
        if dated and not is_full:
            table.notes.append(
                f"The dates in {', '.join(dated)} are not read as dates: for that, set "
                'data.features = "full"'
            )
        orders = dates.date_orders(table.frame, dated if is_full else [], settings.date_order)
        inputs, typed = [n for n in inputs if n not in orders], set(rows.select_dtypes("number"))
        numeric = [name for name in inputs if name in typed or is_mostly_numbers(rows[name])]
        rows, is_numeric = table.with_floats(rows[names], numeric), set(numeric)
        signals, groups = signals_of(truth) if is_full else None, train.sample().groups
    tallies = {}
    if tally and signals is not None:
        others = (name for name in names if name not in orders and name not in is_numeric)
        many = [name for name in others if has_many_categories(rows[name], name in categorical)]
        tallies = tally(many, truth, signals) if many else {}
    keep_outliers, interpret = bool(settings.keep_outliers), table.rules.interpret_dates
    fitter = ColumnFitter(table.rules, keep_outliers, groups, signals, table.notes, tallies)
    with table.error_context():
        for name in names:
            if name in orders:
                zone = table.zones.get(name.casefold())
                forecasts = name == column_name(settings.time or "")
                date = dates.fit_date(rows[name], orders[name], zone, forecasts, interpret)
                fitter.add_dates(rows[name], date)
            elif name in is_numeric:
                fitter.add_numbers(rows[name])
            else:
                fitter.add_text(rows[name], is_listed=name in categorical)
        form = fitter.format()
    floats = float_columns(table.frame)
    table.notes += [
        f"'{name}' counts the rows; if it is no real input, list it in data.ignore"
        for name in form.names_of(Numeric)
        if counts_rows(floats[name] if name in floats else parsed(table.frame[name])[0])
    ]
    return table.with_spellings(form), rows, fitter.cross_fitted


def format_bytes(form: TableFormat) -> NDArray[np.uint8]:
    """Serialise the columns' names, categories and scales, which the features do not show."""
    # These say only how later rows are read, so training that lacked them can still be reused.
    ranges = "low", "high", "intervals", "clamped", "other_rows"
    unhashed = dict.fromkeys([*ranges, "lenient", "zone", "last_year", "sign"])
    described = [asdict(column) | unhashed for column in form.columns]
    exact = json.dumps([{k: v for k, v in one.items() if v is not None} for one in described])
    # Nine digits agree between machines.
    rounded = json.loads(exact, parse_float=lambda number: f"{float(number):.9g}")
    return np.frombuffer(json.dumps(rounded).encode(), np.uint8)


def _listed(form: TableFormat) -> str:
    return " and ".join(
        f"{len(names)} {kind} column(s) ({', '.join([*names[:6], '...'] if names[6:] else names)})"
        for kind, column in (("numeric", Numeric), ("text", Text), ("date", Date))
        if (names := form.names_of(column))
    )


def features_of(form: TableFormat, inputs: pd.DataFrame) -> NDArray[np.float32]:
    """Encode rows, which may have empty cells or later dates that the fitted rows lacked."""
    return TrainingRange(form).filled(as_tensor(form.encode(inputs))).numpy()

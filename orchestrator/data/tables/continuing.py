"""Split and encode a table as the run that `model.start_from` names did, with room for more."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from members.data.preprocessing.columns import Column, Date, Numeric, TargetEncoded, Text
from members.data.preprocessing.tables import TableFormat
from members.deploy.fingerprint import RowKeys, keys_of
from members.errors import InputError
from orchestrator.data.origin import SPLITS, Origin
from orchestrator.data.tables.splitting import TableSplits


def in_old_splits(
    divided: TableSplits, origin: Origin, form: TableFormat
) -> tuple[TableSplits, RowKeys]:
    """Return the splits, and `Dealt.earlier`. `form` reads the first run's inputs."""
    table, old = divided.parts["train"].table, origin.likelihood
    for key, value in (("target", divided.target), ("task", divided.task)):
        if value != (before := origin.settings[f"data.{key}"]):
            raise InputError(f"data.{key}: is {value!r}, and in model.start_from it is {before!r}")
    if old.task == "classification":
        divided = divided._replace(classes=origin.classes_with(divided.classes, table.notes))
    parts = {name: divided.parts[name] for name in SPLITS if name in divided.parts}
    keys = {
        name: keys_of(form.identities(one.inputs(form)), divided.targets(name))
        for name, one in parts.items()
    }
    each = [groups for one in parts.values() if (groups := one.groups()) is not None]
    numbers = pd.factorize(pd.concat(each))[0] if each else None
    dealt = origin.dealt(keys, divided.drawn, table.notes, numbers, bool(table.settings.time))
    for name, sources in dealt.parts.items():
        frames = [divided.parts[one].rows.iloc[rows] for one, rows in sources.items() if len(rows)]
        parts[name] = parts[name]._replace(rows=pd.concat(frames or [parts[name].rows[:0]]))
    return divided._replace(parts=parts), dealt.earlier


def with_old_encoding(
    fresh: TableFormat, old: TableFormat, train: pd.DataFrame, notes: list[str]
) -> TableFormat:
    """Keep the old inputs and their scales. Ranges and new categories come from the new rows."""
    fitted, old = {one.name: one for one in fresh.required.columns}, old.required
    columns = [_merged(one, fitted.get(one.name), train[one.name]) for one in old.columns]
    if unused := [name for name in fitted if name not in old.names]:
        notes.append(f"The first run had no input {', '.join(unused):.200}, so it stays unused")
    constants = {name: one for name, one in fresh.defaults.items() if name not in old.names}
    columns += [one for one in fresh.columns if one.name in constants]
    merged = replace(fresh, columns=columns, constants=list(constants.values()))
    pairs = zip(_features(merged), old_positions(merged, old), strict=True)
    if new := [f"{column} = {value!r}" for (column, value), at in pairs if at < 0]:
        notes.append(f"Taking in {len(new):,} new feature(s): {', '.join(new):.200}")
    return merged


def old_positions(form: TableFormat, old: TableFormat) -> list[int]:
    """Return each feature's position in the old format, or −1 if it is new."""
    positions = {name: at for at, name in enumerate(_features(old))}
    return [positions.get(name, -1) for name in _features(form)]


def _features(form: TableFormat) -> Iterator[tuple[str, int | str]]:
    """Name each feature by its column, and by its number there or its category. "" is empty."""
    for column in form.required.columns:
        flags = column.categories if isinstance(column, Text) else [""]
        own = [*range(column.quantities), *flags][: column.width]
        yield from ((column.name, one) for one in own)


def _with_features(column: Text) -> Sequence[str]:
    return column.categories[: column.width - column.quantities]


def _merged(old: Column, fresh: Column | None, cells: pd.Series) -> Column:
    if isinstance(old, Numeric) and isinstance(fresh, Numeric):
        scales: dict[str, Any] = {key: vars(old)[key] for key in ("mean", "std", "median", "scale")}
        return replace(fresh, **scales, flagged=old.flagged or fresh.flagged)
    if isinstance(old, Date) and isinstance(fresh, Date):
        flagged = old.flagged or fresh.flagged
        return replace(fresh, parts=old.parts, clamped=old.clamped, flagged=flagged)
    if isinstance(old, Text) and isinstance(fresh, Text):
        # A category that is now rare or gone must not be stored any longer.
        spelt = (fresh.code_of_cell(name) for name in _with_features(old))
        codes = [*(code for code in spelt if code >= 0), *range(len(_with_features(fresh)))]
        codes = list(dict.fromkeys(codes))
        if not isinstance(old, TargetEncoded):
            names = [fresh.categories[code] for code in codes]
            others = int((replace(old, categories=names).codes(cells) < 0).sum())
            return replace(old, categories=names, complete=not others, other_rows=others)
        if isinstance(fresh, TargetEncoded) and fresh.quantities == old.quantities:
            order = list(dict.fromkeys([*codes, *range(len(fresh.categories))]))
            return replace(
                fresh,
                categories=[fresh.categories[code] for code in order],
                one_hot=len(codes),
                statistics=[fresh.statistics[code] for code in (*order, -1)],
            )
    elif fresh is None and not isinstance(old, Text):
        return old
    raise InputError(
        f"model.start_from: '{old.name}' cannot be encoded as in the first run, since the kind of "
        "its values or the number of classes has changed; train anew"
    )

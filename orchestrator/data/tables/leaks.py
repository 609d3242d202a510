"""Check a table's splits for what would flatter its scores: shared groups, and rows out of time."""

import re
from collections.abc import Iterator, Mapping
from itertools import combinations

import pandas as pd

from members.data.preprocessing.cells import column_name, is_empty, place, texts
from members.errors import InputError
from orchestrator.data.dataset import Caution
from orchestrator.data.tables.columns import IDENTIFYING
from orchestrator.data.tables.rows import TableRows

_OF_A_PERSON = re.compile(
    r"(?i)(patient|subject|participant|respondent|customer|client|user|person|household|session)"
    r"[\W_]?(id|number|code|name)?"
)
# An identifier has at least this many values, and is reported from this share of held-out rows.
LEAST_VALUES, LEAST_SHARED = 10, 0.05
# With fewer held-out groups than this, a note says that intervals are rough.
FEW_GROUPS = 10

Parts = Mapping[str, TableRows]


def check_groups_apart(groups: Mapping[str, pd.Series]) -> None:
    """Raise if splits that the user gave share a group. `groups` has those of each one's rows."""
    for (first, ours), (second, theirs) in combinations(groups.items(), 2):
        if (shared := theirs.isin(ours.unique())).any():
            name = theirs[shared].iloc[0]
            raise InputError(
                f"data.group: {theirs[shared].nunique():,} group(s) lie in both the {first} and "
                f"the {second} split, such as '{name:.40}' ({place(ours[ours == name], 0)} of the "
                f"one, and {place(theirs[shared], 0)} of the other); give each group to one split, "
                "or leave out data.group"
            )


def split_notes(parts: Parts) -> Iterator[str]:
    """Say how `data.group` and `data.time` divided the rows."""
    settings = parts["train"].table.settings
    groups = {split: part.groups() for split, part in parts.items() if len(part.rows)}
    if counts := {split: one.nunique() for split, one in groups.items() if one is not None}:
        listed = ", ".join(f"{count:,} {split}" for split, count in counts.items())
        yield f"Groups of '{settings.group}', each in one split: {listed}" + (
            ". So few make scores and choices rough; `multiswag repeat --folds 5` tests on all"
            if min(counts.values()) < FEW_GROUPS
            else ""
        )
    spans = []
    for split, part in parts.items():
        if (times := part.times()) is not None and len(times):
            ends = part.rows[column_name(settings.time)].iloc[times.argsort()[[0, -1]]]
            spans.append(f"{split} {' to '.join(texts(ends))}")
    if spans:
        yield f"By '{settings.time}': {', '.join(spans)}"


def leaks_of(parts: Parts, skipped: list[str]) -> dict[str, Caution]:
    """Return warnings by the name of their health check. `skipped` columns are not examined."""
    split = "test" if "test" in parts else "validation"
    train, held = parts["train"], parts[split]
    found = {
        "repeated_identifier": repeated_identifier(train.rows, held.rows, split, skipped),
        "time_overlap": _time_overlap(train, held, split),
    }
    return {check: one for check, one in found.items() if one}


def repeated_identifier(
    train: pd.DataFrame, held: pd.DataFrame, split: str, skipped: list[str]
) -> Caution | None:
    shared = {}
    for name in map(str, train):
        is_named_so = IDENTIFYING.fullmatch(name) or _OF_A_PERSON.fullmatch(name)
        if is_named_so and name in held and name not in skipped:
            known, values = train[name], held[name]
            if values.dtype != known.dtype:  # Two files may be typed differently.
                known, values = texts(known), texts(values)
            distinct = known[~is_empty(known)].drop_duplicates()
            count = len(distinct) >= LEAST_VALUES and int(
                (pd.Index(distinct).get_indexer(pd.Index(values)) >= 0).sum()
            )
            if count and count >= LEAST_SHARED * len(held):
                shared[len(distinct), name] = count
    if not shared:
        return None
    (_, name), count = max(shared.items())
    return Caution(
        f"'{name}' looks like an identifier that repeats: {count:,} of {len(held):,} {split} rows "
        f"share theirs with a training row, so the scores may not hold for a new {name}.",
        f'To keep each in one split, set data.group = "{name}".',
    )


def _time_overlap(train: TableRows, held: TableRows, split: str) -> Caution | None:
    trained, tested = train.times(), held.times()
    if trained is None or tested is None or not len(tested) or trained.max() < tested.min():
        return None
    settings = train.table.settings
    finding = (
        f"By '{settings.time}', {(trained >= tested.min()).sum():,} of {len(trained):,} training "
        f"rows are no earlier than the first {split} row, so this is no test of a forecast."
    )
    if settings.split_column or settings.test_source or settings.test_rows:
        return Caution(finding, "Give later rows to that split, or let data.time draw it.")
    return Caution(
        f"{finding} Groups stay whole, and those that begin last are held out.",
        "To test on the later rows of known groups, leave out data.group.",
    )

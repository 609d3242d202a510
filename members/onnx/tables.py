"""A table's preprocessing as ONNX operations, with one input for each raw column."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx.numpy_helper import from_array

from members.data.preprocessing.cells import EMPTY, FORMULA_ERRORS, literal_name
from members.data.preprocessing.columns import Date, Numeric, Text
from members.data.preprocessing.dates import NO_DATE, PLACEHOLDER_DAYS
from members.data.preprocessing.missing import MissingCodes
from members.data.preprocessing.names import free_names
from members.data.preprocessing.tables import TableFormat
from members.onnx.graph import ML, Graph, Value, zeros_if

SPACE = r"[\s\v\x1c-\x1f\x85\pZ]"
# A regular expression has a limit on its size, so each holds at most this many names.
NAMES_PER_PATTERN = 200
# Extra spaces are ignored in categories of up to this many words. Longer ones must match exactly.
MOST_WORDS = 8
_NO_WORD = "\x01"
_NUMBER = r" *[-+]?(?:\d{1,40}\.?\d{0,40}|\.\d{1,40})(?:[eE][-+]?\d\d?)? *"
_ANY_NUMBER = rf"{SPACE}*[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?{SPACE}*"
# ONNX Runtime turns Python's empty values into these texts, before the graph sees them.
_EMPTY_OBJECTS = ("None", "<NA>", "NaT")
DATE_SPELLING = "2021-03-04 or 2021-03-04 05:06:07"
_DATE = r"\d{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12]\d|3[01])"
_CLOCK = r"(?:[01]?\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?"
_EMPTY_DATE = "|".join(map(re.escape, (*EMPTY, *NO_DATE, *FORMULA_ERRORS)))
# The days from 1 March of the year 0 to 1 January 1970, which was a Thursday.
_EPOCH, _THURSDAY = 719_468, 3


def input_names(form: TableFormat, outputs: Collection[str]) -> list[str]:
    """Name each input after its column, with the prefix "input_" if an output has that name."""
    return list(free_names(form.names, {"", *outputs}, "input_").values())


def made_up(form: TableFormat, rows: int) -> tuple[Any, list[NDArray[Any]]]:
    """Return random rows like training's: as a predictor takes them, and as the graph does."""
    generator = np.random.default_rng(0)
    columns: dict[str, NDArray[Any]] = {}
    for one in form.required.columns:
        if isinstance(one, Numeric):
            columns[one.name] = one.restored(generator.uniform(-1, 1, rows).astype("f4"))
        elif isinstance(one, Date):
            seconds = 86_400 * generator.uniform(one.low, one.high, rows)
            columns[one.name] = seconds.astype("datetime64[s]").astype(str).astype(object)
        else:
            columns[one.name] = generator.choice([*one.categories, ""], rows).astype(object)
    return columns, list(columns.values())


def features(graph: Graph, form: TableFormat, outputs: Collection[str]) -> Value:
    """Add the inputs, and return what `TableFormat.encode` makes of them."""
    parts, names = [], input_names(form, outputs)
    for column, name in zip(form.columns, names, strict=True):
        kind = np.float64 if isinstance(column, Numeric) else object
        if column.name in form.defaults:
            rows = Value(graph, names[0]).op("Shape")
            default = graph.op("Expand", form.defaults[column.name], rows)
            cells = graph.optional_input(name, kind, default)
        else:
            cells = graph.input(name, kind, ["rows"])
        if form.missing_codes:
            cells = _without_codes(cells, form.missing_codes, isinstance(column, Numeric))
        if isinstance(column, Text):
            parts.append(_categories(column, cells, form.missing))
        else:
            each = _dates(column, cells) if isinstance(column, Date) else _numbers(column, cells)
            parts += [one.cast(np.float32).with_axis(1) for one in each]
    return graph.op("Concat", *parts, axis=1)


def _without_codes(cells: Value, codes: MissingCodes, are_numbers: bool) -> Value:
    if not are_numbers:
        pattern = codes.pattern.replace(r"\s*", f"{SPACE}*").replace(r"\s+", f"{SPACE}+")
        return cells.op("RegexFullMatch", pattern=pattern).where("", cells)
    for code in codes.numbers:
        cells = cells.op("Equal", code).where(np.nan, cells)
    return cells


def _numbers(column: Numeric, values: Value) -> list[Value]:
    empty, is_finite = values.op("IsNaN"), values.op("IsInf").op("Not")
    values = values + zeros_if(is_finite, f"'{column.name}' takes finite numbers, or NaN if empty")
    if column.scale:
        values = _asinh((values - (column.median or 0)) / column.scale)
    standard = ((values - column.mean) / column.std).op("Clip", -1e30, 1e30)
    return [empty.where(0 if column.flagged else np.nan, standard), empty][: column.width]


def _asinh(values: Value) -> Value:
    """Compute asinh in float64. ONNX Runtime has it only in float32."""
    size = values.op("Abs").op("Min", 1e150)  # Its square must be finite.
    beyond = (values.op("Abs") / 1e150).op("Max", 1).op("Log")
    return values.op("Sign") * ((size + (size * size + 1).op("Sqrt")).op("Log") + beyond)


def _dates(column: Date, cells: Value) -> list[Value]:
    parts, empty = _date_parts(cells, column.name)
    filler = 0 if column.flagged else np.nan
    found = [
        empty.where(filler, (parts[n] - mean) / std) for n, (mean, std) in column.parts.items()
    ]
    return [*found, empty][: column.width]


def _date_parts(cells: Value, column: str) -> tuple[dict[str, Value], Value]:
    """Parse dates in ISO 8601. Return the features of `PARTS` by name, and the empty cells.

    A time without a date falls on 1970-01-01. Any other spelling makes the graph fail.
    """
    empty, is_clock, is_dated = (
        cells.op("RegexFullMatch", pattern=pattern)
        for pattern in (_EMPTY_DATE, _CLOCK, f"{_DATE}(?:[T ]{_CLOCK})?")
    )
    undated = cells.graph.op("StringConcat", "1970-01-01 ", is_clock.where(cells, ""))
    year, month, day, hour, minute, second = _date_fields(is_dated.where(cells, undated))
    days = _days(year, month, day)
    exists = days < _days(year, month + 1, 1)
    is_valid = is_dated.op("And", exists).op("Or", is_clock).op("Or", empty)
    days = days + zeros_if(is_valid, f"'{column}' takes dates such as {DATE_SPELLING}")
    for low, high in PLACEHOLDER_DAYS:
        empty = empty.op("Or", (days < high).op("And", (days < low).op("Not")))
    of_day = (hour * 3600 + minute * 60 + second.floor()) / 86_400
    of_year = (days - _days(year, cells.graph.constant(1), 1)) / 365.25
    parts = {"time": days + of_day, "day": day, "weekday": (days + _THURSDAY) % 7}
    for name, share in (("year", of_year), ("day", of_day)):
        # Older versions of ONNX Runtime have no `Cos` in float64.
        for wave, turns in (("sine", share), ("cosine", share + 0.25)):
            parts[f"{name}_{wave}"] = (turns * (2 * math.pi)).op("Sin")
    return parts, empty


def _date_fields(moments: Value) -> list[Value]:
    """Split into six numbers."""
    before, after = moments.words(2, "T", delimiter="T")
    date, clock = before.op("StringConcat", " ").op("StringConcat", after).words(2, " 0:0")
    fields = [*date.words(3, "-", delimiter="-"), *clock.words(3, ":0", delimiter=":")]
    return [one.cast(np.float64) for one in fields]


def _days(year: Value, month: Value, day: Value | int) -> Value:
    """Count days since 1970, in years that start in March, so that a leap day comes last."""
    year, month = year + (month - 3) // 12, (month - 3) % 12
    leap_days = year // 4 - year // 100 + year // 400
    return year * 365 + leap_days + (month * 153 + 2) // 5 + day - (1 + _EPOCH)


def _categories(column: Text, cells: Value, missing: Sequence[float | str]) -> Value:
    spellings = {one: column.code_of_cell(one) for one in sorted(set(_spellings(column)))}
    found = [_looked_up(cells, spellings), _by_words(cells, spellings)]
    is_doubtful = _is_any_of(cells, _doubtful(column, missing))
    if column.by_number:
        is_number = cells.op("RegexFullMatch", pattern=_NUMBER)
        found.append(_looked_up(is_number.where(cells, "nan").cast(np.float64), column.by_number))
        is_odd_number = is_number.op("Xor", cells.op("RegexFullMatch", pattern=_ANY_NUMBER))
        is_doubtful = is_doubtful.op("Or", is_odd_number)
    # The last row, which −1 picks, is for an unknown value.
    table = np.empty((len(column.categories) + 1, column.width), np.float32)
    column.encode(np.append(np.arange(len(column.categories)), -1), table)
    codes = cells.graph.op("Max", *found)
    is_missed = (codes < np.array(0)).op("And", is_doubtful)
    message = (
        f"'{column.name}' takes a category as training had it, or in upper or lower case; "
        'an empty one is "", not None'
    )
    return cells.graph.op(
        "Gather", table, codes + zeros_if(is_missed.op("Not"), message).cast(np.int64)
    )


def _doubtful(column: Text, missing: Sequence[float | str]) -> Iterator[str]:
    """Yield patterns for every text that a predictor may match to a category.

    ONNX cannot normalise text, but can fail on these.
    """
    for name in (*column.categories, *column.by_folded):
        folded = name.casefold()
        yield _pattern_of(name, folded in column.by_folded or folded in ("true", "false"))
    if "" in column.categories:
        yield from (_pattern_of(name, False) for name in (*EMPTY, *_EMPTY_OBJECTS))
        yield from (_pattern_of(literal_name(code), True) for code in missing)


def _by_words(cells: Value, codes: Mapping[str, int]) -> Value:
    """Look texts up whatever their spaces are, by giving them all the same number of words."""
    count = 1 + min(max(len(name.split()) for name in codes), MOST_WORDS)
    has_filler = cells.op("RegexFullMatch", pattern=f"(?s).*{_NO_WORD}.*")
    words = has_filler.where(f"{_NO_WORD}?", cells).words(count, f" {_NO_WORD}" * count)
    joined = reduce(lambda text, word: text.op("StringConcat", " ").op("StringConcat", word), words)
    short = (name for name in codes if len(name.split()) < count)
    padded = {" ".join([*name.split(), *_NO_WORD * count][:count]): codes[name] for name in short}
    return _looked_up(joined, padded)


def _looked_up(keys: Value, codes: Mapping[Any, int]) -> Value:
    """Return each key's code, or −1."""
    known = np.array(list(codes), object if isinstance(next(iter(codes)), str) else np.float64)
    arrays = {"keys": known, "values": np.array(list(codes.values())), "default": np.array([-1])}
    tensors: Any = {f"{name}_tensor": from_array(one) for name, one in arrays.items()}
    return keys.op("LabelEncoder", domain=ML, **tensors)


def _spellings(column: Text) -> Iterator[str]:
    """Yield the ways in which programs write the categories, such as TRUE for True."""
    yield from EMPTY
    for name in (*column.categories, *column.by_folded):
        for one in (name, name.lower(), name.upper(), name.title(), name.capitalize()):
            if one == name or column.code_of_cell(one) >= 0:
                yield from (one, unicodedata.normalize("NFD", one))


def _is_any_of(cells: Value, patterns: Iterable[str]) -> Value:
    """Mask the cells that match one of the patterns, with any spaces around them."""
    each = sorted(set(patterns))
    joined = (
        f"{SPACE}*(?:{'|'.join(each[at : at + NAMES_PER_PATTERN])}){SPACE}*"
        for at in range(0, max(len(each), 1), NAMES_PER_PATTERN)
    )
    matches = (cells.op("RegexFullMatch", pattern=pattern) for pattern in joined)
    return reduce(lambda first, second: first.op("Or", second), matches)


def _pattern_of(name: str, any_case: bool) -> str:
    """Match the name with any spaces and in any Unicode form, 7 as 7.0, and a day at midnight."""
    words = ("".join(map(_forms, _pieces().findall(word))) for word in name.split())
    ending = ""
    if re.fullmatch(r"-?\d+", name):
        ending = r"(?:\.0+)?"
    elif re.fullmatch(r"\d{4}-\d\d-\d\d", name):
        ending = f"(?:{SPACE}+00:00:00)?"
    return f"(?{'i' * any_case}:{f'{SPACE}+'.join(words)}{ending})"


def _forms(piece: str) -> str:
    forms = {piece, unicodedata.normalize("NFD", piece), *_other_characters().get(piece, ())}
    return f"(?:{'|'.join(map(re.escape, sorted(forms)))})" if len(forms) > 1 else re.escape(piece)


@cache
def _other_characters() -> dict[str, list[str]]:
    """Map a text to the characters that become it when normalised or folded, as ß becomes ss."""
    found = defaultdict(list)
    for character in map(chr, range(0x30000)):
        if (normal := unicodedata.normalize("NFC", character)) != character:
            found[normal].append(character)
        if len(folded := character.casefold()) > 1:
            found[folded].append(character)
    return dict(found)


@cache
def _pieces() -> re.Pattern[str]:
    longer = sorted((one for one in _other_characters() if len(one) > 1), key=len, reverse=True)
    return re.compile("|".join([*map(re.escape, longer), "."]))

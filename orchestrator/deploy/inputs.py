"""A table or a folder of images, encoded a chunk at a time for a predictor."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from numpy.typing import NDArray

from members.data.preprocessing.cells import column_name
from members.data.preprocessing.columns import Numeric, Text, Unseen
from members.data.preprocessing.images import ImageFormat, pixel_identities
from members.data.preprocessing.names import escaped
from members.data.preprocessing.numbers import Numbers, with_floats
from members.data.preprocessing.tables import TableFormat
from members.deploy.bundle import Bundle
from members.deploy.predictor import chunk_rows
from members.errors import InputError, error_context
from orchestrator.data.file_kinds import PARQUET, is_image, is_table, visible_files
from orchestrator.data.images.listing import images_under, left_out
from orchestrator.data.tables.files import ReadOptions, TableFile
from orchestrator.data.tables.summaries import labelled_summary
from orchestrator.settings.checking import offer


class Chunk(NamedTuple):
    """Encoded inputs, and the identifying columns (`kept`) that are copied to the output.

    `targets` has any target columns that were asked for. For a table, its index has the lines.
    With such columns, `values` has the inputs' `identities`.
    """

    encoded: NDArray[Any]
    kept: pd.DataFrame
    targets: pd.DataFrame
    values: pd.DataFrame


class TableOptions(NamedTuple):
    """The options of `multiswag predict` that go with a table."""

    keep: Sequence[str] = ()
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None

    def check(self, bundle: Bundle) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f'--decimal is "." or ","; got "{self.decimal}"')
        given = [name for name, value in self._asdict().items() if value]
        if given and isinstance(bundle.input_format, ImageFormat):
            raise InputError(f"--{given[0]} goes with a table, and this predictor takes images")


def read_chunks(
    bundle: Bundle,
    path: Path,
    options: TableOptions,
    notes: list[str],
    targets: Sequence[str] = (),
    skips_blank: bool = False,
) -> Iterator[Chunk]:
    """Read and encode the inputs lazily. `notes` is complete once all chunks have been read.

    `targets` names columns to read too. An image's target is the name of its outermost folder.
    `skips_blank` leaves out a table's rows that have no input, such as a row of units.
    """
    form = bundle.input_format
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if isinstance(form, ImageFormat):
        return _images(form, path, chunk_rows(bundle), notes, targets)
    assert isinstance(form, TableFormat)
    is_numeric = bundle.likelihood.task == "regression"
    return _table(form, path, chunk_rows(bundle), options, notes, targets, is_numeric, skips_blank)


def _table(
    form: TableFormat,
    path: Path,
    rows: int,
    options: TableOptions,
    notes: list[str],
    targets: Sequence[str],
    is_numeric: bool,
    skips_blank: bool,
) -> Iterator[Chunk]:
    is_parquet = any(one.suffix.lower() in PARQUET for one in chain([path], visible_files(path)))
    if not (is_parquet if path.is_dir() else is_table(path)):
        many = ". For a folder of such files, give --out a folder" * path.is_dir()
        raise InputError(f"{path}: this predictor takes a table: CSV, TSV, Parquet or xlsx{many}")
    keep, numbers = list(map(column_name, options.keep)), None
    unseen: dict[tuple[str, str], Unseen] = {}
    # The last rows, which may lie in two chunks.
    ending: deque[pd.DataFrame] = deque(maxlen=2)

    def count(findings: list[Unseen]) -> None:
        for one in findings:
            key = one.column, one.kind
            unseen[key] = unseen[key].joined(one) if key in unseen else one

    with error_context(path):
        reading = ReadOptions(options.encoding, options.sheet, "--", keep_empty=True)
        file, numeric = TableFile(path, form.required.names, reading), form.names_of(Numeric)
        for frame, kept in file.chunks_with_copies(rows, [*form.identifiers, *keep]):
            present = {str(name).casefold() for name in kept}
            if absent := [name for name in keep if name.casefold() not in present]:
                close = offer(absent[0], list(map(str, frame)))
                raise InputError(f"it has no column '{absent[0]}' to keep{close}")
            commas = file.commas_likely or form.decimal_commas
            numbers = numbers or Numbers(
                options.decimal, commas, "--decimal", form.names_of(Text), form.decimal
            )
            form.check_signs(inputs := form.matched(frame))
            inputs = numbers.plain(_without_codes(form, inputs), numeric, frame)
            inputs = _without_codes(form, with_floats(inputs, numeric, ""))
            if skips_blank and (blank := form.blank(inputs)).any():
                count(Unseen.among(frame.index, blank, "", "blank", "no input, and are left out"))
                frame, kept, inputs = frame[~blank], kept[~blank], inputs[~blank]
                if blank.all():
                    continue
            (encoded,), found = form.chunks(inputs, len(inputs))
            count(found)
            ending.append(frame)
            truth = {name: form.cells(frame, _heading(frame, name)) for name in targets}
            cells = numbers.plain(pd.DataFrame(truth, frame.index), [*targets] * is_numeric, frame)
            values = form.identities(inputs) if targets else pd.DataFrame()
            yield Chunk(encoded, kept, cells, values)
        if not ending:
            raise InputError("no row has an input")
    if lacking := [name for name in form.identifiers if name.casefold() not in present]:
        notes.append(
            f"The table lacks the identifier(s) {', '.join(lacking)}; --keep copies other columns"
        )
    if summary := labelled_summary(pd.concat(ending)):
        if targets:  # Its target would pass for a real one.
            raise InputError(f"{path}: {summary}; remove it")
        notes.append(f"Every row was predicted, though {summary}")
    notes += [*file.notes, *(one.note for one in unseen.values())]


def _without_codes(form: TableFormat, frame: pd.DataFrame) -> pd.DataFrame:
    """Empty the cells with a missing code. One such as "-9,999" shows only once it is parsed."""
    if not form.missing:
        return frame
    return pd.DataFrame({name: form.cells(frame, name) for name in map(str, frame)}, frame.index)


def _heading(frame: pd.DataFrame, target: str) -> str:
    headings = list(map(str, frame))
    if not (found := [one for one in headings if one.casefold() == target.casefold()]):
        raise InputError(f"it lacks the target '{target}'{offer(target, headings)}")
    return target if target in found else found[0]


def _images(
    form: ImageFormat, path: Path, rows: int, notes: list[str], targets: Sequence[str]
) -> Iterator[Chunk]:
    if not path.is_dir() and not is_image(path):
        raise InputError(f"{path}: this predictor takes an image, or a folder of them")
    notes += left_out(path) if path.is_dir() else []
    paths, root = (images_under(path), path) if path.is_dir() else (iter([str(path)]), path.parent)
    if not (chunk := list(islice(paths, rows))):
        raise InputError(f"{path} holds no images")
    while chunk:
        names = [escaped(Path(one).relative_to(root).as_posix()) for one in chunk]
        folders = {target: [name.partition("/")[0] for name in names] for target in targets}
        cells = pd.DataFrame(folders, pd.Index(names, name="file"))
        pixels, kept = form.pixels(chunk), pd.DataFrame({"file": names})
        yield Chunk(pixels, kept, cells, pixel_identities(pixels) if targets else pd.DataFrame())
        chunk = list(islice(paths, rows))

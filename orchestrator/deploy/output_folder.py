"""Predict into a folder, with a Parquet file for each part of the input. The same command resumes.

Each file is written whole or not at all, and its footer records what it was made from.
"""

import hashlib
import secrets
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa
from pyarrow import parquet
from pydantic import BaseModel

from members import Predictor
from members.data.preprocessing.cells import column_name
from members.data.preprocessing.images import ImageFormat
from members.deploy.bundle import MANIFEST, Bundle
from members.errors import InputError, is_caused_by
from members.files import CHUNK_BYTES
from orchestrator import locations
from orchestrator.data.tables.files import NoRows
from orchestrator.deploy.inputs import Chunk, TableOptions, read_chunks
from orchestrator.deploy.parts import Part, parts_of
from orchestrator.deploy.totals import Totals
from orchestrator.deploy.work import Predictors, predict_chunk
from orchestrator.locations import Location
from orchestrator.output_tables import write_parquet
from orchestrator.progress import Display
from orchestrator.store.locks import holding
from orchestrator.store.storage import Storage

FORMAT, FOOTER_KEY = 1, "multiswag"
# Spark, Hadoop and their schedulers take this file to mean that a folder is complete.
SUCCESS = "_SUCCESS"
UPLOAD = ".multiswag-upload-"
MOST_NOTES, FOOTERS_AT_ONCE = 20, 16


class Footer(BaseModel):
    """`basis` is a digest of the predictor and the options, and `input` that of the part."""

    format: int = FORMAT
    basis: str
    input: str
    totals: Totals

    @classmethod
    def read(cls, path: Location) -> "Footer":
        with suppress(pa.ArrowException, KeyError, ValueError), path.open("rb") as file:
            footer = cls.model_validate_json(
                parquet.read_metadata(file).metadata[FOOTER_KEY.encode()]
            )
            if footer.format <= FORMAT:
                return footer
        raise InputError(f"{path} is not a prediction of this multiswag's: give another --out")


def predict_to_folder(
    model: Path,
    bundle: Bundle,
    source: Location,
    out: Location,
    options: TableOptions,
    started: Callable[[], AbstractContextManager[Predictors]],
    notes: list[str],
) -> Totals:
    """Return the totals of all parts. `started` is called only if any part is missing."""
    parts = parts_of(source, isinstance(bundle.input_format, ImageFormat), notes)
    made_by = ascii([tuple(options), bundle.threshold]).encode() + (model / MANIFEST).read_bytes()
    basis, totals, display = hashlib.sha256(made_by).hexdigest()[:32], Totals(), Display()
    locations.check_folder(out)
    _predicted(out, parts)  # A folder of other files must not even get a lock.
    with holding(out) as lock, ExitStack() as stack:
        stack.callback(display.drop_bars)
        done = _finished(out, parts, basis)
        for footer in done.values():
            totals.add(footer.totals)
        if missing := [part for part in parts if part.name not in done]:
            if done:
                display.note(f"{len(done):,} of {len(parts):,} parts are predicted already")
            locations.remove(out / SUCCESS)
            stack.callback(_remove_uploads, out)
            predictors = stack.enter_context(started())
            workers = predictors.workers
            locations.write(marker := out / f"{UPLOAD}here", b"here")  # Workers look for it.
            ways = workers.relay_to(parts[0].root), workers.way_to(marker, display.note)
            work, said = partial(_predict_part, basis, options, *ways), 0
            for at, result in enumerate(predictors.map(work, missing, in_order=False), 1):
                lock.check()
                if result.totals.rows:
                    locations.move(out / result.upload, out / result.name)
                else:
                    locations.remove(out / result.name)
                totals.add(result.totals)
                for note in result.notes:  # At once, since a finished part is not read again.
                    if (said := said + 1) <= MOST_NOTES:
                        display.note(note)
                display.count("predicting", at, len(missing), "parts")
            if said > MOST_NOTES:
                notes.append(f"{said - MOST_NOTES:,} more notes on single files are left out")
        if not totals.rows:
            raise InputError(f"{source} has no rows of data")
        locations.write(out / SUCCESS, b"")
    return totals


def _predicted(out: Location, parts: list[Part]) -> list[str]:
    """List the folder's outputs. Refuse any other file, which readers would mix in."""
    names = [name for name in locations.files_in(out) if name != SUCCESS]
    if others := sorted(set(names) - {part.name for part in parts}):
        raise InputError(
            f"{out} has {len(others):,} file(s) that are no predictions of this input, such as "
            f"{others[0]}: remove those, or give another --out"
        )
    return names


def _finished(out: Location, parts: list[Part], basis: str) -> dict[str, Footer]:
    """Return the footer of each output whose input has not changed since."""
    names, digests = _predicted(out, parts), {part.name: part.digest for part in parts}
    with ThreadPoolExecutor(FOOTERS_AT_ONCE) as threads:
        footers = dict(zip(names, threads.map(Footer.read, map(out.joinpath, names)), strict=True))
    if any(footer.basis != basis for footer in footers.values()):
        raise InputError(
            f"{out} was written by another predictor, or with other options: give another --out"
        )
    return {name: footer for name, footer in footers.items() if footer.input == digests[name]}


def _remove_uploads(out: Location) -> None:
    """Delete what the workers of this command, or of a killed one, left unfinished."""
    for path in out.iterdir():
        if path.name.startswith((UPLOAD, f".{UPLOAD}")):
            locations.remove(path)


class _Result(NamedTuple):
    """A worker wrote the output `name` under the hidden name `upload`, unless it has no rows."""

    name: str
    upload: str
    totals: Totals
    notes: list[str]


def _predict_part(
    basis: str,
    options: TableOptions,
    inputs: Storage,
    outputs: Callable[[], Storage],
    predictor: Predictor,
    part: Part,
) -> _Result:
    upload, totals, notes = UPLOAD + secrets.token_hex(8), Totals(), list[str]()

    def tables(path: Path) -> Iterator[pd.DataFrame]:
        for chunk in _alike_chunks(predictor.bundle, path, options, notes):
            table, counted = predict_chunk(predictor, chunk)
            totals.add(counted)
            yield table

    def footer() -> dict[str, str]:
        return {FOOTER_KEY: Footer(basis=basis, input=part.digest, totals=totals).model_dump_json()}

    with part.on_this_machine(inputs) as path, tempfile.TemporaryFile() as file:
        write_parquet(tables(path), file, footer)
        if totals.rows:
            file.seek(0)
            outputs().create(upload, iter(partial(file.read, CHUNK_BYTES), b""))
    first = next(iter(part.stamps))
    return _Result(part.name, upload, totals, [f"{first}: {note}" for note in notes])


def _alike_chunks(
    bundle: Bundle, path: Path, options: TableOptions, notes: list[str]
) -> Iterator[Chunk]:
    """Give every part the same copied columns, as text, so that the folder reads as one table."""
    form: Any = bundle.input_format
    if isinstance(form, ImageFormat):  # Listing the images gave the notes.
        yield from read_chunks(bundle, path, options, [])
        return
    names = list(dict.fromkeys([*form.identifiers, *map(column_name, options.keep)]))
    try:
        for encoded, kept, *others in read_chunks(bundle, path, options, notes):
            folded = {str(name).casefold(): kept[name] for name in kept}
            copies = {name: kept.get(name, folded.get(name.casefold())) for name in names}
            yield Chunk(encoded, pd.DataFrame(copies, kept.index).astype("string"), *others)
    except InputError as error:
        if not is_caused_by(error, NoRows):
            raise
        notes.append("it has no rows of data, so it gets no file")

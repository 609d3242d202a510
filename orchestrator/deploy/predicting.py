"""The steps of `multiswag predict`: read a chunk, score it here or on Ray, write its rows."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path

import pandas as pd
from rich.console import Console

from members import Predictor
from members.deploy.drift import note_of
from orchestrator.deploy.inputs import Chunk, TableOptions, read_chunks
from orchestrator.deploy.output import (
    OutsideCount,
    check_out,
    join_kept,
    rows_of,
    uncalibrated,
    write_rows,
)
from orchestrator.devices import driver_device, to_stderr
from orchestrator.distributed.cluster import joining, runtime


def predict(
    model: Path,
    source: Path,
    out: Path,
    keep: Sequence[str] = (),
    decimal: str | None = None,
    trust_code: bool = False,
    workers: int | None = None,
    address: str | None = None,
    *,
    encoding: str | None = None,
    sheet: str | None = None,
    device: str | None = None,
    abstain: float | None = None,
) -> tuple[int, list[str]]:
    """Return the number of rows written, and notes on the input. Ray is used only if asked for."""
    check_out(out, source)
    sharded = bool(workers or address)
    here = driver_device(device, on_ray=sharded)
    predictor = Predictor.load(model, trust_code=trust_code, device=here, abstain=abstain)
    notes: list[str] = []
    options = TableOptions(keep, decimal, encoding, sheet)
    chunks: Iterator[Chunk] = read_chunks(predictor.bundle, source, options, notes)
    chunks = chain([next(chunks)], chunks)  # Most bad inputs are refused before Ray starts.
    with ExitStack() as stack:
        if sharded:
            if address and not runtime.connected():
                stack.enter_context(joining.joined(address))
            stack.enter_context(runtime.ray_session())
            from orchestrator.deploy.on_ray import gpus_to_use, predict_chunks

            gpus = gpus_to_use(device, to_stderr)
            scored = predict_chunks(predictor.bundle, model.absolute(), chunks, workers, gpus)
            stack.enter_context(closing(scored))
        else:
            scored = ((chunk.kept, rows_of(predictor, chunk.encoded)) for chunk in chunks)
        status = stack.enter_context(Console(stderr=True).status("Predicting"))

        def tables() -> Iterator[pd.DataFrame]:
            done = lacking = marked = 0
            outside = OutsideCount()
            reference, tally = predictor.bundle.reference, None
            for kept, (rows, counted) in scored:
                status.update(f"Predicted {(done := done + len(rows)):,} rows")
                lacking += uncalibrated(rows)
                marked += int(rows["abstain"].sum()) if predictor.bundle.abstain else 0
                outside.add(rows)
                tally = counted and counted.plus(tally)
                yield join_kept(kept, rows)
            notes.extend(outside.notes(done))
            if threshold := predictor.bundle.threshold:
                notes.append(
                    f"abstain marks {marked:,} of {done:,} rows ({marked / done:.0%}) to pass to a "
                    f"person; it marked {1 - threshold.kept:.0%} of the validation rows"
                )
            if reference and tally and (drifts := reference.drifts(tally)):
                notes.append(note_of(drifts))
            if lacking:
                notes.append(
                    f"recalibrated_lower and recalibrated_upper are empty in {lacking:,} of "
                    f"{done:,} rows, since too few validation rows had a similar probability; the "
                    "other columns are not affected"
                )

        return write_rows(tables(), out, notes), notes

"""The steps of `multiswag predict`: read a chunk, score it here or on Ray, write its rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path

import pandas as pd
from rich.console import Console

from members import Predictor
from members.deploy.bundle import Bundle
from members.deploy.drift import Tally, note_of
from orchestrator.deploy.inputs import Chunk, TableOptions, read_chunks
from orchestrator.devices import driver_device, to_stderr
from orchestrator.distributed.cluster import joining, runtime
from orchestrator.output_tables import PredictedChunk, check_out, output_names, rows_of, write_rows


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
    """Predict `source` into `out`. Return the number of rows written, and notes for the user."""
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
        totals = _Totals(predictor.bundle)

        def tables() -> Iterator[pd.DataFrame]:
            for kept, predicted in scored:
                totals.add(predicted)
                status.update(f"Predicted {totals.rows:,} rows")
                names = output_names(list(kept.columns), list(predicted.table.columns))
                yield pd.concat([kept, predicted.table], axis=1).set_axis(names, axis=1)
            notes.extend(totals.notes())

        return write_rows(tables(), out, notes), notes


class _Totals:
    """Counts the predicted rows that the user should be told about."""

    def __init__(self, bundle: Bundle) -> None:
        self._threshold, self._reference = bundle.threshold, bundle.reference
        self.rows = self._abstained = self._unbounded = self._uncalibrated = 0
        self._outside: Counter[str] = Counter()
        self._tally: Tally | None = None

    def add(self, chunk: PredictedChunk) -> None:
        table = chunk.table
        self.rows += len(table)
        self._tally = chunk.tally and chunk.tally.plus(self._tally)
        if self._threshold:
            self._abstained += table["abstain"].sum()
        if "recalibrated_lower" in table:
            is_lacking = table["label_lower"].notna() & table["recalibrated_lower"].isna()
            self._uncalibrated += is_lacking.sum()
        if "outside_training" in table:
            marked = table[table["outside_training"] != ""]
            self._outside.update(marked["outside_training"])
            bounds = marked.filter(regex="(^|_)lower$").filter(regex="^(?!recalibrated_)")
            self._unbounded += bounds.isna().all(axis=1).sum() if bounds.shape[1] else 0

    def notes(self) -> Iterator[str]:
        rows, abstained, outside = self.rows, self._abstained, self._outside
        if outside:
            causes = "; ".join(f"{names} ({count:,})" for names, count in outside.most_common(3))
            empty = f", or in {self._unbounded:,} of them empty" if self._unbounded else ""
            yield (
                f"outside_training marks {outside.total():,} of {rows:,} rows as unlike any in "
                f"training, so their bounds are wider{empty}. The commonest causes: {causes}"
            )
        if self._threshold:
            yield (
                f"abstain marks {abstained:,} of {rows:,} rows ({abstained / rows:.0%}) to pass to "
                f"a person; it marked {1 - self._threshold.kept:.0%} of the validation rows"
            )
        if self._reference and self._tally and (drifts := self._reference.drifts(self._tally)):
            yield note_of(drifts)
        if self._uncalibrated:
            yield (
                f"recalibrated_lower and recalibrated_upper are empty in {self._uncalibrated:,} of "
                f"{rows:,} rows, since too few validation rows had a similar probability; the "
                "other columns are not affected"
            )

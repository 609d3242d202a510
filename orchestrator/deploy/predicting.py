"""`multiswag predict`: load the predictor, choose its workers, and write a file or a folder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path

import pandas as pd
from rich.console import Console

from members import Predictor
from members.deploy.bundle import Bundle
from orchestrator.deploy.inputs import Chunk, TableOptions, read_chunks
from orchestrator.deploy.output_folder import predict_to_folder
from orchestrator.deploy.totals import Totals
from orchestrator.deploy.work import Predictors, grouped, predict_chunk
from orchestrator.devices import driver_device
from orchestrator.distributed.cluster import joining, runtime
from orchestrator.locations import locate
from orchestrator.output_tables import check_out, is_folder_out, write_rows
from orchestrator.streaming.workers import ThisProcess


def predict(
    model: Path,
    source: str | Path,
    out: str | Path,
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
    """Predict `source` into `out`. Return the number of rows in it, and notes for the user."""
    check_out(str(out), str(source))
    here = driver_device(device, on_ray=bool(workers or address))
    predictor = Predictor.load(model, trust_code=trust_code, device=here, abstain=abstain)
    bundle, options = predictor.bundle, TableOptions(tuple(keep), decimal, encoding, sheet)
    options.check(bundle)
    started = partial(started_predictors, predictor, model, workers, address, device)
    notes: list[str] = []
    if is_folder_out(str(out)):
        places = locate(source), locate(out)
        totals = predict_to_folder(model, bundle, *places, options, started, notes)
    else:
        totals = _predict_to_file(bundle, Path(source), Path(out), options, started, notes)
    return totals.rows, [*notes, *totals.notes(bundle)]


@contextmanager
def started_predictors(
    predictor: Predictor, model: Path, count: int | None, address: str | None, device: str | None
) -> Iterator[Predictors]:
    if not (count or address):
        yield Predictors(ThisProcess(), lambda: predictor)
        return
    with ExitStack() as stack:
        if address and not runtime.connected():
            stack.enter_context(joining.joined(address))
        stack.enter_context(runtime.ray_session())
        from orchestrator.deploy.on_ray import ray_predictors

        yield ray_predictors(stack, predictor.bundle, model.absolute(), count, device)


def _predict_to_file(
    bundle: Bundle,
    source: Path,
    out: Path,
    options: TableOptions,
    started: Callable[[], AbstractContextManager[Predictors]],
    notes: list[str],
) -> Totals:
    groups, totals = grouped(bundle, read_chunks(bundle, source, options, notes)), Totals()
    with started() as predictors, Console(stderr=True).status("Predicting") as status:

        def tables() -> Iterator[pd.DataFrame]:
            results = predictors.map(_predict_group, groups)
            for table, counted in chain.from_iterable(results):
                totals.add(counted)
                status.update(f"Predicted {totals.rows:,} rows")
                yield table

        write_rows(tables(), out, notes)
    return totals


def _predict_group(predictor: Predictor, chunks: list[Chunk]) -> list[tuple[pd.DataFrame, Totals]]:
    return [predict_chunk(predictor, chunk) for chunk in chunks]

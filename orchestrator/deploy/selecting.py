"""`multiswag select`: stream a pool through a predictor, and write the rows to label next."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from members import Predictor
from members.deploy import selection
from members.deploy.bundle import Bundle
from members.deploy.selection import Candidates
from members.errors import InputError
from orchestrator.data.dataset import as_tensor
from orchestrator.deploy.inputs import Chunk, TableOptions, read_chunks
from orchestrator.deploy.work import Predictors, grouped
from orchestrator.output_tables import check_out, is_folder_out, output_names, write_rows

# Picks are compared with about this many labelled rows, which are drawn at random.
MOST_LABELLED = 20_000

# Some rows' identifying columns, and their scores and features.
Scored = tuple[pd.DataFrame, Candidates]


def select(
    bundle: Bundle,
    started: AbstractContextManager[Predictors],
    pool: Path,
    rows: int,
    out: Path,
    options: TableOptions,
    labelled: Path | None = None,
) -> tuple[int, list[str]]:
    """Write up to `rows` picks, best first. Return their number, and notes for the user."""
    if is_folder_out(str(out)):
        raise InputError(f"--out must end in .csv, .tsv or .parquet; got {out}")
    for source in filter(None, (pool, labelled)):
        check_out(str(out), str(source))
    options.check(bundle)
    notes: list[str] = []
    groups = grouped(bundle, read_chunks(bundle, pool, options, notes, skips_blank=True))
    known = None
    if labelled:
        known = grouped(bundle, read_chunks(bundle, labelled, options._replace(keep=()), []))
    with started as predictors:
        centres = known and _best(map(_shuffled, predictors.map(_scored, known)), MOST_LABELLED)
        names, candidates = _best(predictors.map(_scored, groups), selection.CANDIDATES * rows)
    picks = selection.pick(candidates, rows, centres[1].features if centres else None)
    table = names.iloc[picks]
    own: dict[Any, Any] = {table.index.name: table.index}
    own.pop("file", None)  # An image is named by its file already.
    own["uncertainty"] = candidates.scores[picks].numpy()
    headings = output_names(list(table.columns), list(map(str, own)))
    table = pd.concat([table.reset_index(drop=True), pd.DataFrame(own)], axis=1)
    write_rows([table.set_axis(headings, axis=1)], out, notes)
    if len(picks) < rows:
        notes.append(f"The pool has only {len(picks):,} row(s), so all of them are listed")
    return len(picks), notes


def _scored(predictor: Predictor, chunks: list[Chunk]) -> Scored:
    def scored(chunk: Chunk) -> Scored:
        prediction = predictor.predict_encoded(inputs := as_tensor(chunk.encoded))
        scores = selection.scores_of(prediction, predictor.bundle.likelihood)
        features = selection.projected(predictor.features(inputs))
        return chunk.kept.set_axis(chunk.targets.index), Candidates(scores, features)

    return _joined(map(scored, chunks))


def _shuffled(scored: Scored) -> Scored:
    """Give rows scores that follow no property of theirs, so that the best are a random sample."""
    hashes = pd.util.hash_pandas_object(scored[0].index).to_numpy(float)
    return scored[0], scored[1]._replace(scores=torch.from_numpy(hashes / 2**64))


def _best(parts: Iterator[Scored], count: int) -> Scored:
    """Keep the rows with the highest scores, while holding only one part beside them."""
    best: list[Scored] = []
    for part in parts:
        names, candidates = _joined(chain(best, [part]))
        kept = selection.most_uncertain(candidates, count)
        best = [(names.iloc[kept.numpy()], Candidates(*(one[kept] for one in candidates)))]
    return best[0]


def _joined(parts: Iterable[Scored]) -> Scored:
    names, candidates = zip(*parts, strict=True)
    return pd.concat(names), Candidates(*map(torch.cat, zip(*candidates, strict=True)))

"""Measure how much a search's winners are flattered by the validation rows that picked them."""

from collections.abc import Iterator
from functools import partial

from members.evaluation.calibration.cross_fitting import RowScores
from orchestrator.search.outcome import Row, winning_experiment
from orchestrator.search.selection import select
from orchestrator.search.space import Space
from orchestrator.store.choices import SearchGap, searchable_values
from orchestrator.store.searches import SearchFolder


def search_gaps(
    space: Space, folder: SearchFolder, ranked: dict[str, list[Row]]
) -> Iterator[SearchGap]:
    """Yield each method's gap at its own winner, and then at the first method's.

    The second kind is for `best.toml`, which runs every method at the settings that one picked.
    """
    first, *others = ranked
    sizes = space.data.item_sizes("validation", space.experiment.evaluate.batch_size)
    for picker, method in [*zip(ranked, ranked, strict=True), *((first, one) for one in others)]:
        winner = ranked[picker][0]
        if not winner.without_fold:
            continue
        eligible = [row for row in ranked[picker] if row.status == "scored" and row.without_fold]
        scores_of = partial(_row_scores, folder, method, ranked[method])
        if gaps := select(eligible, Row.places).optimism(scores_of, sizes):
            values = searchable_values(winning_experiment(space, winner, [picker]))
            yield SearchGap(
                method,
                {key: values[key] for key in space.searched if key in winner.settings},
                space.data_for(winner.spec.settings).digests["validation"],
                gaps,
            )


def _row_scores(folder: SearchFolder, method: str, rows: list[Row], pick: Row) -> RowScores | None:
    """Read the method's scores at the settings of `pick`, if the search scored it there."""
    settings = pick.settings.items()
    row = next((one for one in rows if one.without_fold and one.settings.items() <= settings), None)
    return folder.read_row_scores(row.spec.name, method, row.slice) if row else None

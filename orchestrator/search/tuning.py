"""The steps of a search: run the trials, and choose each method's best settings."""

from importlib.util import find_spec
from pathlib import Path

import pandas as pd

from members.ambient import default_state, in_turn
from members.errors import InputError
from orchestrator.actor.own.outcome import forget_incomplete, leak_warnings
from orchestrator.coordinator.session import Session
from orchestrator.locations import Address
from orchestrator.planning.checks import check_workers_have_code
from orchestrator.planning.continued_data import with_earlier_network
from orchestrator.planning.loading import data_of
from orchestrator.report import write_search_report
from orchestrator.search import outcome
from orchestrator.search.axes import with_checked_space
from orchestrator.search.optimism import search_gaps
from orchestrator.search.space import Space
from orchestrator.search.trials import Search
from orchestrator.settings import Experiment
from orchestrator.settings.tuning import SHORT_NAMES
from orchestrator.store.choices import add_gaps
from orchestrator.store.searches import SearchFolder


@in_turn("workflow")
@default_state()
def tune(
    experiment: Experiment | Address, out: Address, *, address: str | None = None
) -> pd.DataFrame:
    """Search the settings in `[tune]` on validation data, and return the rows of `trials.csv`.

    Those are MultiSWAG's. Its winner is the first row, and `out` gets it as `best.toml`. Each other
    method gets `trials-METHOD.csv` and `best-METHOD.toml`. Trials that `out` already holds are not
    repeated. The engine is chosen as in `run`.
    """
    if not isinstance(experiment, Experiment):
        experiment = Experiment.load(experiment)
    experiment = with_checked_space(experiment.anchored(Path.cwd()))
    check_workers_have_code(experiment)
    folder = SearchFolder(out)
    folder.check_free()
    resumed = folder if folder.exists() else None
    experiment = with_earlier_network(experiment, resumed)
    space = Space(experiment, data_of(experiment, False, resumed), resumed)
    if space.proposes and not find_spec("optuna"):
        raise InputError("tune.search: Optuna is not installed; run `pip install optuna`")

    first = resumed.first_validation if resumed else space.data.digests["validation"]
    session = Session(space.plan, space.data, folder, address)
    with session.locked(space.experiment, first_validation=first):
        folder.keep_multiswag_only(space.multiswag_only)
        if space.tune.space:
            folder.write_as_given(experiment)
        search = Search(space, folder, session.display)
        if search.count:
            if not space.varies_pretraining:
                if experiment.own_training:
                    forget_incomplete(space.plan, folder)
                session.train_members(search.rates())
            session.executor.run_trials(search)
        for warning in _conclude(search):
            session.display.note(warning)
        write_search_report(folder)
        return folder.read_table()[0]


def _conclude(search: Search) -> list[str]:
    """Write the tables and the winners, and return the warnings."""
    space, folder = search.space, search.folder
    ranked = outcome.ranked_rows(space, folder, search.tabulated) or {"multiswag": []}
    folder.write_tables({method: outcome.tabulate(space, rows) for method, rows in ranked.items()})
    first, failures = next(iter(ranked)), []
    for method, rows in list(ranked.items()):
        if error := outcome.why_no_winner(rows):
            if method == first:
                raise error
            failures.append(f"{method} has no winner: {error}")
            del ranked[method]
    warnings = [*failures, *outcome.range_warnings(space, ranked)]
    if not (space.open_ended or search.is_complete):
        warnings.append("Time ran out before every trial had ended: the same command goes on")
    spec = ranked[first][0].spec
    warnings += leak_warnings(spec.plan, space.data, folder.inner(spec.inner), 0)

    # best.toml compares all methods, as the experiment does. Any other file is for one method.
    compared = space.experiment.ensemble.methods
    if space.experiment.own_training:
        compared = [name for name in compared if name not in ranked[first][0].record.lacking]
    experiments, winners = {}, {}
    for method, (row, *_) in ranked.items():
        methods = compared if method == first else [method]
        experiments[method] = outcome.winning_experiment(space, row, methods)
        settings = {SHORT_NAMES.get(key, key): value for key, value in row.settings.items()}
        winners[method] = {"settings": settings, "objective": row.objective}
    entries = {"best": winners[first]["settings"], "winners": winners, "warnings": warnings}
    names = (name for row in ranked[first] for name in row.spec.variant.branches)
    add_gaps(folder, list(search_gaps(space, folder, ranked)))
    folder.write_winners(experiments, entries | {"branchouts": list(dict.fromkeys(names))})
    return warnings

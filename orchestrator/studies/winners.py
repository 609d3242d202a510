"""`run-best`: run each method at the settings that a search found best for it."""

from collections.abc import Mapping
from functools import partial

import pandas as pd

from members.ambient import default_state, in_turn
from members.errors import InputError
from orchestrator import locations
from orchestrator.coordinator.engines import scheduler_for
from orchestrator.coordinator.reuse import phase_keys
from orchestrator.locations import Address, Location
from orchestrator.methods import METHODS
from orchestrator.report.comparison import Comparison
from orchestrator.settings import Experiment
from orchestrator.settings.experiment import Overrides
from orchestrator.settings.tuning import described
from orchestrator.store.folder import Folder
from orchestrator.store.searches import SearchFolder
from orchestrator.studies.sharing import SharedWorkers


def run_best(
    search: Address, out: Address, *, overrides: Overrides = (), address: str | None = None
) -> pd.DataFrame:
    """Run each method's winner into `out/METHOD`, and return the rows of `out/comparison.csv`.

    `overrides` apply to every run, as in `Experiment.load`. Training that the search or another
    winner has done is reused. The engine is chosen as in `run`, and the same call resumes.
    """
    found = run_winners(search, out, overrides, address)
    found.write(out)
    return found.table


@in_turn("workflow")
@default_state()
def run_winners(
    search: Address, out: Address, overrides: Overrides, address: str | None
) -> Comparison:
    folder, root = SearchFolder(search), locations.locate(out).absolute()
    if folder.record["kind"] != folder.KIND:
        raise InputError(f"{search} holds a run, not a search: give the --out of `multiswag tune`")
    if len(folder.winners()) < 2:
        raise InputError(
            f"{search} has a winner for one method only, so there is nothing to compare: run its "
            "best.toml, or search again into a new --out, with more ensemble.methods"
        )
    if Folder(out).exists():
        raise InputError(f"{out} holds a single run or a search: give another --out")
    winners = winners_of(
        folder, overrides if isinstance(overrides, str | Mapping) else [*overrides]
    )
    with scheduler_for(next(iter(winners.values())).resources, address, out) as scheduler:
        shared = SharedWorkers(scheduler)
        works = {
            method: partial(shared.run, one, root / method, method, earlier(winners, method, root))
            for method, one in winners.items()
        }
        scheduler.complete(shared.each(works))
    if error := shared.error():
        raise error
    found = folder.record["outcome"]["winners"]
    chosen = {str(root / one): described(found[one]["settings"], folder.space) for one in winners}
    return Comparison(chosen, chosen)


def winners_of(search: SearchFolder, overrides: Overrides) -> dict[str, Experiment]:
    """Return the experiment of each method's winner, with that method alone.

    In this order, a phase is stored whole before another method needs only a slice of it.
    """
    files = search.winners()
    return {
        method: Experiment.load(files[method], overrides).override({"ensemble.methods": [method]})
        for method in METHODS
        if method in files
    }


def earlier(winners: dict[str, Experiment], name: str, root: Location) -> list[Location]:
    """Return the folders of the winners before the named one which have its pretraining."""
    before = list(winners)[: list(winners).index(name)]
    key = phase_keys(winners[name])[0]
    return [root / other for other in before if phase_keys(winners[other])[0] == key]

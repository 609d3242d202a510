"""Several runs that share one set of workers: `repeat` and `run-best`."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import product, takewhile
from pathlib import Path

import pandas as pd

from members.ambient import default_state, in_turn
from members.errors import InputError, MultiswagError
from orchestrator import locations
from orchestrator.coordinator.engines import scheduler_for
from orchestrator.coordinator.flows import together
from orchestrator.coordinator.reuse import phase_keys
from orchestrator.data.dataset import memory_limit
from orchestrator.locations import Address, Location
from orchestrator.methods import METHODS
from orchestrator.pipeline import Run
from orchestrator.planning.loading import data_of
from orchestrator.report.comparison import Comparison
from orchestrator.settings import Experiment
from orchestrator.settings.experiment import Overrides
from orchestrator.settings.sections import Resources
from orchestrator.settings.tuning import described
from orchestrator.store.folder import Folder
from orchestrator.store.searches import SearchFolder


@in_turn("workflow")
@default_state()
def run_together(
    runs: Iterable[tuple[Experiment, Location]], resources: Resources, address: str | None
) -> list[Location]:
    """Finish each experiment in its folder, and return the folders.

    A run starts whenever workers would otherwise stand idle, if the driver has room for its data.
    Once one has failed, none starts, and its error is raised when those under way have ended.
    """
    under_way: dict[Run, Experiment] = {}
    errors: list[Exception] = []

    async def finish(experiment: Experiment, out: Location) -> Location:
        sources = [
            other.arrivals
            for other, theirs in under_way.items()
            if str(other.folder.path) in experiment.reuse
            and phase_keys(theirs)[0] == phase_keys(experiment)[0]
        ]
        under_way[run := Run(scheduler, experiment, out, out.name, (), sources)] = experiment
        try:
            with run:
                await run.open()
                await run.finish()
            print(f"Finished {out}", file=sys.stderr)
        except Exception as error:
            if isinstance(error, MultiswagError):
                error.args = (f"{out.name}: {error}",)
            errors.append(error)
            print(f"Failed: {out}", file=sys.stderr)
        del under_way[run]
        return out

    def may_start(count: int) -> bool:
        largest = max((run.context.data.nbytes for run in under_way), default=0)
        return (count + 1) * largest <= memory_limit() and scheduler.wants_work(count)

    async def all_runs() -> list[Location]:
        begun = takewhile(lambda _: not errors, runs)
        return await together((finish(*one) for one in begun), may_start)

    with scheduler_for(resources, address) as scheduler:
        folders = scheduler.complete(all_runs())
    if errors:
        raise errors[0]
    return folders


def repeat(
    experiment: Experiment, out: Address, seeds: int, folds: int | None, address: str | None
) -> list[Location]:
    """Run each repeat into a folder of its own inside `out`, and return those folders.

    `folds` cuts the data into that many, unless the experiment has folds of its own.
    """
    if seeds * (folds or 1) < 2:
        raise InputError("give --seeds or --folds, with 2 or more")
    if Folder(out).exists():
        raise InputError(f"{out} holds a single run: give another --out")
    if folds:
        if not (experiment.data.folds or experiment.data.test_rows):
            experiment = experiment.override({"data.folds": folds})
        # A fold that does not exist is refused before the others are trained.
        data_of(experiment.override({"data.fold": folds - 1}).anchored(Path.cwd()))

    def runs() -> Iterator[tuple[Experiment, Location]]:
        first = experiment.seed
        for seed, fold in product(range(first, first + seeds), range(folds or 1)):
            name = f"seed-{seed}-fold-{fold}" if folds else f"seed-{seed}"
            changes = {"seed": seed} | ({"data.fold": fold} if folds else {})
            yield experiment.override(changes), locations.locate(out) / name

    return run_together(runs(), experiment.resources, address)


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


def run_winners(
    search: Address, out: Address, overrides: Overrides, address: str | None
) -> Comparison:
    folder = SearchFolder(search)
    if folder.record["kind"] != folder.KIND:
        raise InputError(f"{search} holds a run, not a search: give the --out of `multiswag tune`")
    if len(files := folder.winners()) < 2:
        raise InputError(
            f"{search} has a winner for one method only, so there is nothing to compare: run its "
            "best.toml, or search again into a new --out, with more ensemble.methods"
        )
    if Folder(out).exists():
        raise InputError(f"{out} holds a single run or a search: give another --out")
    overrides = overrides if isinstance(overrides, str | Mapping) else list(overrides)
    runs: list[tuple[Experiment, Location]] = []
    chosen: dict[str, str] = {}
    # In this order, a phase is stored whole before another method needs only a slice of it.
    for method in (name for name in METHODS if name in files):
        experiment = Experiment.load(files[method], overrides)
        alone = {"ensemble.methods": [method], "reuse": [*experiment.reuse, *chosen]}
        path = locations.locate(out).absolute() / method
        runs.append((experiment.override(alone), path))
        chosen[str(path)] = described(
            folder.record["outcome"]["winners"][method]["settings"], folder.space
        )
    run_together(runs, runs[0][0].resources, address)
    return Comparison(chosen, chosen)

"""Several runs that share one set of workers: `repeat` and `run-best`."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import product
from pathlib import Path

import pandas as pd

from members.ambient import default_state, in_turn
from members.errors import InputError
from orchestrator import locations
from orchestrator.coordinator.engines import scheduler_for
from orchestrator.coordinator.flows import together
from orchestrator.coordinator.reuse import shares_pretraining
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
    """Finish each experiment in its folder, and return the folders. A failure interrupts them all.

    A run starts whenever workers would otherwise stand idle, if the driver has room for its data.
    A member waits for its counterpart in each run that it may copy phases from.
    """
    under_way: dict[Run, Experiment] = {}
    data_bytes = 0

    async def finish(experiment: Experiment, out: Location) -> Location:
        nonlocal data_bytes
        sources = [
            other
            for other, theirs in under_way.items()
            if str(other.folder.path) in experiment.reuse and shares_pretraining(theirs, experiment)
        ]
        with Run(scheduler, experiment, out, out.name) as run:
            run.may_start = lambda member: all(other.has_arrived(member) for other in sources)
            under_way[run] = experiment
            await run.open()
            data_bytes = max(data_bytes, run.data.nbytes)
            await run.finish()
        del under_way[run]
        print(f"Finished {out}", file=sys.stderr)
        return out

    def may_start(count: int) -> bool:
        has_room = not count or (count + 1) * data_bytes <= memory_limit()
        return has_room and scheduler.wants_work(count)

    async def all_runs() -> list[Location]:
        return await together((finish(*one) for one in runs), may_start)

    with scheduler_for(resources, address) as scheduler:
        return scheduler.complete(all_runs())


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

"""Run each method at the settings that a search chose for it, and compare them."""

from collections.abc import Mapping

import pandas as pd

from members.errors import InputError
from orchestrator import locations, pipeline
from orchestrator.locations import Address
from orchestrator.methods import METHODS
from orchestrator.report.comparison import Comparison
from orchestrator.settings import Experiment
from orchestrator.settings.experiment import Overrides
from orchestrator.settings.tuning import described
from orchestrator.store.folder import Folder
from orchestrator.store.searches import SearchFolder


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
    # In this order, a phase is stored whole before another method needs only a slice of it.
    experiments = {
        name: Experiment.load(files[name], overrides) for name in METHODS if name in files
    }
    chosen: dict[str, str] = {}
    for method, experiment in experiments.items():
        reuse = [*experiment.reuse, *chosen]
        path = locations.locate(out).absolute() / method
        alone = experiment.override({"ensemble.methods": [method], "reuse": reuse})
        pipeline.run(alone, path, address=address)
        chosen[str(path)] = described(
            folder.record["outcome"]["winners"][method]["settings"], folder.space
        )
    return Comparison(chosen, chosen)

"""The steps of a run: prepare, train, evaluate, report."""

import os
from contextlib import AbstractContextManager
from pathlib import Path

import pandas as pd

from members.errors import InputError
from orchestrator.data import Dataset, load_dataset
from orchestrator.methods import SWAG
from orchestrator.plan import Plan, make_plan
from orchestrator.report import write_report
from orchestrator.results import tabulate
from orchestrator.run_store import RunFolder
from orchestrator.session import Session
from orchestrator.settings import Experiment


def run(
    experiment: Experiment | str | os.PathLike[str], out: str | os.PathLike[str]
) -> pd.DataFrame:
    """Train, evaluate and report into the folder `out`, and return the rows of `results.csv`.

    `experiment` is an `Experiment`, a TOML file or a preset's name. Work that `out` already holds
    is not done again. A Ray that the caller has initialised is used and left running; otherwise
    one is embedded for the call.
    """
    if not isinstance(experiment, Experiment):
        experiment = Experiment.load(experiment)
    with opened(experiment, Path(out)) as steps:
        steps.train()
        steps.evaluate()
        write_report(steps.folder)
        return steps.folder.read_results()[0]


def prepare(experiment: Experiment) -> tuple[Plan, Dataset]:
    experiment = experiment.anchored(Path.cwd())
    data = load_dataset(experiment.data, experiment.seed)
    return make_plan(experiment, data), data


def opened(
    experiment: Experiment, out: Path, trained: bool = False
) -> AbstractContextManager["Steps"]:
    """Check the experiment, and if asked that its members are `trained`; then hold its folder."""
    plan, data = prepare(experiment)
    steps = Steps(plan, data, RunFolder(out))
    if trained and (untrained := steps.untrained()):
        raise InputError(
            f"{out} has members that are not trained ({', '.join(map(str, untrained))}): run "
            "`multiswag train` first"
        )
    return steps.held(plan.experiment)


class Steps(Session):
    folder: RunFolder

    def train(self) -> None:
        lr = self.plan.experiment.swag.lr
        self.train_members({SWAG: lr} if lr and SWAG in self.plan.recipes else {})

    def evaluate(self) -> None:
        ensemble = self.plan.experiment.ensemble
        jobs = [
            (method, member)
            for member in range(ensemble.members)
            for method in ensemble.methods
            if not self.folder.has_prediction(method, member)
        ]
        if jobs:
            workplace = self.workplace
            from orchestrator.distributed.evaluator import Evaluator

            Evaluator(workplace, self.folder).evaluate(jobs, self.data.rows("test"))
        self.folder.write_results(tabulate(self.plan, self.data, self.folder))

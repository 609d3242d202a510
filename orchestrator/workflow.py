"""The steps of a run: prepare, train, evaluate, report. Ray starts only if there is work for it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
import psutil

from members.errors import InputError
from members.swag import check_memory
from orchestrator.data import Dataset, load_dataset
from orchestrator.display import Display
from orchestrator.distributed import runtime
from orchestrator.plan import Plan, blame, make_plan
from orchestrator.report import write_report
from orchestrator.results import tabulate
from orchestrator.settings import Experiment
from orchestrator.store import RunFolder

if TYPE_CHECKING:
    from orchestrator.distributed.workplace import Workplace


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


@contextmanager
def opened(experiment: Experiment, out: Path) -> Iterator["Steps"]:
    """Check the experiment, then hold its folder."""
    plan, data = prepare(experiment)
    if not runtime.connected():
        with blame("swag.rank"):
            check_memory(plan.member_bytes, psutil.virtual_memory().total, plan.rank)
    folder = RunFolder(out)
    with folder.claimed(plan.experiment, data.describe()), ExitStack() as cleanup:
        steps = Steps(plan, data, folder, cleanup)
        try:
            yield steps
        except KeyboardInterrupt:
            steps.display.note("Interrupted: the same command resumes")
            raise


class Steps:
    def __init__(self, plan: Plan, data: Dataset, folder: RunFolder, cleanup: ExitStack) -> None:
        self.plan = plan
        self.data = data
        self.folder = folder
        self.display = Display(folder.log)
        self._cleanup = cleanup
        sizes = ", ".join(f"{data.rows(split):,} {split}" for split in data.splits)
        self.display.note(f"{plan.experiment.model.name} on {len(data.classes)} classes: {sizes}")
        for note in plan.notes:
            self.display.note(note)

    def train(self) -> None:
        untrained = self._untrained()
        if not untrained:
            self.display.note("All members are already trained")
            return
        workplace = self._workplace
        from orchestrator.distributed.coordinator import Coordinator

        Coordinator(workplace).train(untrained)

    def evaluate(self) -> None:
        if untrained := self._untrained():
            raise InputError(
                f"{self.folder.path} has members that are not trained "
                f"({', '.join(map(str, untrained))}): run `multiswag train` first"
            )
        ensemble = self.plan.experiment.ensemble
        jobs = [
            (method, member)
            for member in range(ensemble.members)
            for method in ensemble.methods
            if not self.folder.has_prediction(method, member)
        ]
        if jobs:
            workplace = self._workplace
            from orchestrator.distributed.evaluator import Evaluator

            Evaluator(workplace).evaluate(jobs, self.data.rows("test"))
        self.folder.write_results(tabulate(self.plan, self.data, self.folder))

    def _untrained(self) -> list[int]:
        members = range(self.plan.experiment.ensemble.members)
        return [m for m in members if self.folder.missing_phases(m, self.plan.recipes)]

    @cached_property
    def _workplace(self) -> "Workplace":
        """Start Ray and hand it the data, once. Modules that import Ray are loaded after this."""
        self._cleanup.enter_context(runtime.ray_session())
        from orchestrator.distributed.workplace import Workplace

        return Workplace(self.plan, self.data, self.folder, self.display)

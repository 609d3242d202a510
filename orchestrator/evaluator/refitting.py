"""Train the members of a refit in a temporary folder, and predict its held-out rows."""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from members.errors import DivergedError
from members.likelihoods.averaging import Predictive, mean_of
from orchestrator.actor.loop import train_members
from orchestrator.actor.worker import Send, Task, Worker
from orchestrator.conditions import CLEAN
from orchestrator.data import Dataset
from orchestrator.data.tables.loading import TableData
from orchestrator.evaluator.scoring import Scorer
from orchestrator.evaluator.shards import Shard
from orchestrator.methods import METHODS, phases_for
from orchestrator.planning.plan import Plan
from orchestrator.planning.refits import Refit
from orchestrator.store.phases import Resume, open_result, result_name
from orchestrator.store.storage import DirectStorage

# In one process, stacking is the quickest way to train small members.
MOST_STACKED = 8


@dataclass(frozen=True)
class TrainRefit(Task[dict[str, Predictive | None]]):
    plan: Plan
    refit: Refit
    members: Sequence[int]
    methods: Sequence[str]

    @property
    def label(self) -> str:
        return f"the refit {self.refit.name}"

    def run(self, worker: Worker, send: Send) -> dict[str, Predictive | None]:
        worker.release()
        given = self.refit, self.members, self.methods
        return refitted(self.plan, worker.data, *given, worker.device)


def refitted(
    plan: Plan,
    data: Dataset,
    refit: Refit,
    members: Sequence[int],
    methods: Sequence[str],
    device: torch.device,
) -> dict[str, Predictive | None]:
    """Return the ensemble's prediction for each method, or None if its training diverged."""
    found: dict[str, Predictive | None] = dict.fromkeys(methods)
    with tempfile.TemporaryDirectory() as scratch, suppress(DivergedError):
        worker = Worker(refit.data_from(data), DirectStorage(Path(scratch)), device)
        _train(plan, worker, members, methods)
        scorer = Scorer(plan, worker, "test", [CLEAN])
        for name in methods:
            phase, batches = METHODS[name].phase.name, range(len(scorer.batches))
            each = (
                scorer.score(
                    plan,
                    Shard(name, member, range(plan.draws(name)), batches),
                    plan.distribution(name, open_result(worker.storage, member, phase)),
                ).prediction
                for member in members
            )
            found[name] = mean_of(each).compact()
    return found


def _train(plan: Plan, worker: Worker, members: Sequence[int], methods: Sequence[str]) -> None:
    data, folder = worker.data, worker.storage.path
    assert isinstance(data, TableData)
    # Nobody reads these curves, so no epoch is validated.
    nothing = data.resplit(validation={"train": torch.arange(0).numpy()})
    data = replace(
        data, splits=data.splits | nothing.splits, samples=data.samples | nothing.samples
    )
    phases = [phase.name for phase in phases_for(list(methods))]
    size = plan.stack if plan.network.code else MOST_STACKED
    for at in range(0, len(members), size):
        resumes = {member: Resume(phases) for member in members[at : at + size]}
        for updates in train_members(plan, replace(worker, data=data), resumes):
            for member, update in updates.items():
                if update.result:
                    (folder / update.result).rename(folder / result_name(member, update.phase))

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
from orchestrator.conditions import CLEAN
from orchestrator.data import Dataset
from orchestrator.data.tables.loading import TableData
from orchestrator.evaluator.scoring import Scorer, Shard
from orchestrator.methods import METHODS, phases_for
from orchestrator.planning.plan import Plan
from orchestrator.planning.refits import Refit
from orchestrator.store.phases import Resume, open_result, result_name
from orchestrator.store.storage import DirectStorage

# In one process, stacking is the quickest way to train small members.
MOST_STACKED = 8


@dataclass(frozen=True)
class RefitShard(Shard):
    refit: Refit
    members: tuple[int, ...]
    methods: tuple[str, ...]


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
    data = refit.data_from(data)
    with tempfile.TemporaryDirectory() as scratch, suppress(DivergedError):
        _train(plan, data, members, methods, Path(scratch), device)
        scorer, storage = Scorer(plan, data, "test", [CLEAN], device), DirectStorage(Path(scratch))
        for name in methods:
            each = (
                scorer.score(
                    Shard((name, member), range(plan.draws(name)), range(len(scorer.batches))),
                    plan.distribution(name, open_result(storage, member, METHODS[name].phase.name)),
                    plan.scale(name),
                ).prediction
                for member in members
            )
            found[name] = mean_of(each).compact()
    return found


def _train(
    plan: Plan,
    data: TableData,
    members: Sequence[int],
    methods: Sequence[str],
    folder: Path,
    device: torch.device,
) -> None:
    # Nobody reads these curves, so no epoch is validated.
    nothing = data.resplit(validation={"train": torch.arange(0).numpy()})
    data = replace(
        data, splits=data.splits | nothing.splits, samples=data.samples | nothing.samples
    )
    phases = [phase.name for phase in phases_for(list(methods))]
    size = plan.stack if plan.network.code else MOST_STACKED
    for at in range(0, len(members), size):
        resumes = {member: Resume(phases) for member in members[at : at + size]}
        for updates in train_members(plan, data, resumes, DirectStorage(folder), device):
            for member, update in updates.items():
                if update.result:
                    (folder / update.result).rename(folder / result_name(member, update.phase))

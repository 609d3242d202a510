"""Fit a member's distribution on the data, and store its draws for an export that has no data."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from torch import nn

from members.inference.draws import WeightDistribution
from members.nn.models import device_of
from members.nn.precision import without_tf32
from orchestrator.actor.worker import Send, Task, Worker
from orchestrator.coordinator.flows import together
from orchestrator.coordinator.retries import LostTooOften
from orchestrator.coordinator.session import Session
from orchestrator.data import Dataset
from orchestrator.methods import METHODS
from orchestrator.methods.interface import MemberContext
from orchestrator.planning.plan import Plan
from orchestrator.store.draws import draws_path, encoded_draws, has_draws
from orchestrator.store.phases import PhaseFiles, upload_name, with_retrain_advice
from orchestrator.store.runs import RunFolder


def fitted(
    plan: Plan, folder: PhaseFiles, name: str, member: int, data: Dataset, model: nn.Module
) -> tuple[WeightDistribution, Sequence[int]]:
    """Return what the method draws from for that member, and the keys of its draws."""
    method, device = METHODS[name], device_of(model)
    with with_retrain_advice():
        posterior = plan.distribution(name, folder.open_posterior(member, method.phase.name))
    with without_tf32(device):
        posterior = method.fit(posterior, MemberContext(plan, data, member, model, device))
    return posterior, posterior.draw_keys(plan.experiment.seed, member, range(plan.draws(name)))


async def store_draws(session: Session, folder: RunFolder, plan: Plan, members: list[int]) -> None:
    """Store the missing draws of the methods that are fitted on the data."""

    async def store(name: str, member: int) -> None:
        upload = await session.run(_WriteDraws(plan, name, member, folder.basis(name, member)))
        folder.commit_as(upload, draws_path(folder, name, member))

    names = [name for name in plan.experiment.ensemble.methods if METHODS[name].fits_on_data]
    pairs = product(names, members) if plan.portable else ()
    try:
        await together(store(*pair) for pair in pairs if not has_draws(folder, *pair))
    except LostTooOften as error:
        session.display.note(f"An export of {', '.join(names)} will need the data: {error}")


@dataclass(frozen=True)
class _WriteDraws(Task[str]):
    """Writes a member's draws under a new name, and returns that name."""

    plan: Plan
    method: str
    member: int
    basis: dict[str, Any]

    @property
    def label(self) -> str:
        return f"the draws of member {self.member}"

    def run(self, worker: Worker, send: Send) -> str:
        worker.release()
        plan, folder = self.plan, PhaseFiles(worker.storage.path)
        model = plan.predicting_network(0, worker.device, worker.base)
        posterior, keys = fitted(plan, folder, self.method, self.member, worker.data, model)
        content = encoded_draws(posterior, keys, plan.scale(self.method), self.basis)
        worker.storage.create(name := upload_name(self.member, self.method), content)
        return name

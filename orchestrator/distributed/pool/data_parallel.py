"""Workers that train one member together, through Ray Train's `TorchTrainer`."""

import asyncio
import os
import tempfile
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.exceptions import RayError
from torch import cuda, distributed

from members import MultiswagError
from members.training.parallel import Peers
from orchestrator.distributed.cluster.placement import WorkerResources
from orchestrator.distributed.pool.actors import claim_device, node_name
from orchestrator.distributed.pool.driver_proxy import beside_driver
from orchestrator.distributed.pool.failures import LostWorker, explained
from orchestrator.planning.plan import Plan
from orchestrator.store.phases import Resume
from orchestrator.training.member import TrainingUpdates, train_members

END_SECONDS = 20


def hire(plan: Plan, data: ray.ObjectRef, share: WorkerResources) -> Any:
    # In a list, the data is not copied to the actor.
    return Team.options(scheduling_strategy=beside_driver()).remote(plan, [data], share)  # type: ignore[attr-defined]


def end(teams: list[Any]) -> None:
    """A trainer that is merely killed can leave its resources reserved."""
    ray.wait([team.close.remote() for team in teams], num_returns=len(teams), timeout=END_SECONDS)
    for team in teams:
        ray.kill(team)


@ray.remote(num_cpus=0)
class Team:
    """Answers the coordinator as one `Worker` would. A trainer is slow to start, so it stays."""

    def __init__(self, plan: Plan, data: list[ray.ObjectRef], share: WorkerResources) -> None:
        size = plan.experiment.resources.workers_per_member
        self._orders: list[asyncio.Queue[dict[int, Resume]]] = [
            asyncio.Queue() for _ in range(size)
        ]
        self._news: asyncio.Queue[TrainingUpdates | MultiswagError | None] = asyncio.Queue(1)
        self._nodes: list[str] = []
        self._complete = asyncio.Event()
        self._ended: asyncio.Future[None] | None = None
        me = ray.get_runtime_context().current_actor
        self._trainer = _fit.options(scheduling_strategy=beside_driver()).remote(
            plan, data, share, me
        )

    async def ready(self) -> str:
        await self._unless_lost(self._complete.wait())
        return " + ".join(dict.fromkeys(self._nodes))

    async def begin(self, resumes: dict[int, Resume]) -> TrainingUpdates | None:
        for orders in self._orders:
            orders.put_nowait(resumes)
        return await self.advance()

    async def advance(self) -> TrainingUpdates | None:
        news = await self._unless_lost(self._news.get())
        if isinstance(news, MultiswagError):
            raise news
        return news

    async def close(self) -> None:
        ray.cancel(self._trainer, recursive=False)
        with suppress(RayError):
            await self._trainer

    async def join(self, node: str) -> None:
        self._nodes.append(node)
        if len(self._nodes) == len(self._orders):
            self._complete.set()

    async def order(self, rank: int) -> dict[int, Resume]:
        return await self._orders[rank].get()

    async def deliver(self, news: TrainingUpdates | MultiswagError | None) -> None:
        await self._news.put(news)

    async def _unless_lost(self, awaited: Awaitable[Any]) -> Any:
        self._ended = self._ended or asyncio.ensure_future(self._trainer)
        wanted = asyncio.ensure_future(awaited)
        await asyncio.wait([wanted, self._ended], return_when=asyncio.FIRST_COMPLETED)
        if self._ended.done():
            wanted.cancel()
            raise LostWorker(str(self._ended.exception()))
        return wanted.result()


@ray.remote(num_cpus=0, max_retries=0)
def _fit(plan: Plan, data: list[ray.ObjectRef], share: WorkerResources, team: Any) -> None:
    """Ends only by failing, or by being cancelled. Nothing of Ray Train's own is kept."""
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchConfig, TorchTrainer

    os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"
    each = {"CPU": share.cpus, "GPU": share.gpus}
    with tempfile.TemporaryDirectory(prefix="multiswag-") as scratch:
        TorchTrainer(
            lambda: _work(plan, data[0], share, team),
            torch_config=TorchConfig(backend="gloo"),
            scaling_config=ScalingConfig(
                num_workers=plan.experiment.resources.workers_per_member,
                use_gpu=bool(share.gpus),
                resources_per_worker={name: amount for name, amount in each.items() if amount},
            ),
            run_config=RunConfig(storage_path=scratch),
        ).fit()


def _work(plan: Plan, reference: ray.ObjectRef, share: WorkerResources, team: Any) -> None:
    from ray.train.torch import get_device

    if share.gpus and cuda.is_available():
        cuda.set_device(get_device())
    device, data = claim_device(share.cpus), ray.get(reference)
    # NCCL needs a whole GPU for each worker; gloo takes anything.
    whole = device.type == "cuda" and share.gpus == 1
    peers = Peers(distributed.new_group(backend="nccl") if whole else distributed.group.WORLD)
    ray.get(team.join.remote(node_name()))
    while True:
        (member,) = resumes = ray.get(team.order.remote(peers.rank))
        try:
            with explained(f"member {member}"), _noticing_lost_peers():
                for reports in train_members(plan, data, resumes, device, peers):
                    ray.get(team.deliver.remote(reports))
            if peers.leads:
                ray.get(team.deliver.remote(None))
        except MultiswagError as error:
            ray.get(team.deliver.remote(error))


@contextmanager
def _noticing_lost_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, distributed.DistError) or "/gloo/" in str(error):
            raise LostWorker(str(error)) from None
        raise

"""Workers that train one member together, through Ray Train's `TorchTrainer`."""

import asyncio
import os
import tempfile
import threading
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from torch import cuda, distributed

from members.errors import LostWorker
from members.training.parallel import DataParallelRank
from orchestrator.actor.on_ray.actors import MOST_WAITING, Host, Order
from orchestrator.distributed.cluster.devices import claim_device
from orchestrator.distributed.cluster.nodes import node_name
from orchestrator.distributed.cluster.placement import WorkerResources
from orchestrator.distributed.driver_proxy import beside_driver
from orchestrator.distributed.failures import UnusableGPU

STOP_SECONDS = 20


def start(
    size: int, cpus: float | None, request: WorkerResources, labels: dict[str, str], name: str
) -> Any:
    actor = DataParallelGroup.options(scheduling_strategy=beside_driver(), name=name)  # type: ignore[attr-defined]
    return actor.remote(size, cpus, request, labels)


def stop(groups: list[Any]) -> None:
    """Close the groups before killing them: a killed trainer can leave resources reserved."""
    closing = [group.close.remote() for group in groups]
    ray.wait(closing, num_returns=len(groups), timeout=STOP_SECONDS)
    for group in groups:
        ray.kill(group)


@ray.remote(num_cpus=0)
class DataParallelGroup:
    """Has the interface of a `WorkerActor`. Its trainer is slow to start, so it is reused."""

    def __init__(
        self, size: int, cpus: float | None, request: WorkerResources, labels: dict[str, str]
    ) -> None:
        self._orders: list[asyncio.Queue[Order]] = [asyncio.Queue() for _ in range(size)]
        self._messages: asyncio.Queue[Any] = asyncio.Queue(MOST_WAITING)
        self._nodes: list[str] = []
        self._complete, self._must_pause = asyncio.Event(), False
        self._unusable: UnusableGPU | None = None
        self._ended: asyncio.Future[None] | None = None
        me = ray.get_runtime_context().current_actor
        self._trainer = _fit.options(scheduling_strategy=beside_driver()).remote(
            size, cpus, request, labels, me
        )

    async def ready(self) -> str:
        await self._unless_lost(self._complete.wait())
        if self._unusable:
            raise self._unusable
        return " + ".join(dict.fromkeys(self._nodes))

    async def begin(self, order: Order) -> list[Any]:
        self._must_pause = False
        for orders in self._orders:
            orders.put_nowait(order)
        return await self.advance()

    async def advance(self) -> list[Any]:
        return [await self._unless_lost(self._messages.get())]

    async def pause(self) -> None:
        self._must_pause = True

    async def close(self) -> None:
        ray.cancel(self._trainer, recursive=False)
        with suppress(RayError):
            await self._trainer

    async def join(self, node: str) -> None:
        self._nodes.append(node)
        if len(self._nodes) == len(self._orders):
            self._complete.set()

    async def refuse(self, error: UnusableGPU) -> None:
        self._unusable = error
        self._complete.set()

    async def next_order(self, rank: int) -> Order:
        return await self._orders[rank].get()

    async def deliver(self, message: Any) -> bool:
        """Pass a message to the driver, and return whether its sender should pause."""
        await self._messages.put(message)
        return self._must_pause

    async def _unless_lost(self, awaited: Awaitable[Any]) -> Any:
        self._ended = self._ended or asyncio.ensure_future(self._trainer)
        wanted = asyncio.ensure_future(awaited)
        await asyncio.wait([wanted, self._ended], return_when=asyncio.FIRST_COMPLETED)
        if self._ended.done():
            wanted.cancel()
            raise LostWorker(str(self._ended.exception()))
        return wanted.result()


@ray.remote(num_cpus=0, max_retries=0)
def _fit(
    size: int, cpus: float | None, request: WorkerResources, labels: dict[str, str], group: Any
) -> None:
    """Run the trainer until it fails or is cancelled. Ray Train's own files are discarded."""
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    from orchestrator.actor.on_ray.rendezvous import PrivateRendezvous

    os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"
    with tempfile.TemporaryDirectory(prefix="multiswag-") as scratch:
        TorchTrainer(
            lambda: _work(cpus, request, group),
            torch_config=PrivateRendezvous(backend="gloo"),
            scaling_config=ScalingConfig(  # type: ignore[call-arg]
                num_workers=size,
                use_gpu=bool(request.gpus),
                resources_per_worker=request.bundle,
                label_selector=labels or None,
            ),
            run_config=RunConfig(storage_path=scratch),
        ).fit()


def _work(cpus: float | None, request: WorkerResources, group: Any) -> None:
    from ray.train.torch import get_device

    if request.gpus and cuda.is_available():
        cuda.set_device(get_device())
    try:
        device = claim_device(cpus)
    except UnusableGPU as error:
        ray.get(group.refuse.remote(error))
        threading.Event().wait()  # The driver closes the group, once it has heard why.
    # NCCL needs a whole GPU for each worker; gloo also works on CPUs and shared GPUs.
    whole = device.type == "cuda" and request.gpus == 1
    peers = distributed.new_group(backend="nccl") if whole else distributed.group.WORLD
    parallel = DataParallelRank(peers)
    host = Host(device, parallel)
    ray.get(group.join.remote(node_name()))

    def send(message: Any) -> None:
        if ray.get(group.deliver.remote(message)):
            host.pause.set()

    while True:
        host.pause.clear()
        done = host.execute(ray.get(group.next_order.remote(parallel.rank)), send)
        if parallel.leads or done.error:
            send(done)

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
from members.training.parallel import DataParallelRank
from orchestrator.actor.loop import TrainingUpdates, train_members
from orchestrator.actor.on_ray import node_name
from orchestrator.coordinator.worker_pool import WorkerInfo
from orchestrator.distributed.cluster.devices import claim_device
from orchestrator.distributed.cluster.placement import WorkerResources
from orchestrator.distributed.driver_proxy import beside_driver
from orchestrator.distributed.failures import LostWorker, as_multiswag_error
from orchestrator.planning.plan import Plan
from orchestrator.store.phases import Resume
from orchestrator.store.storage import Probe, ProbeResult, Storage

STOP_SECONDS = 20

Assignment = tuple[dict[int, Resume], Storage]


def start(plan: Plan, data: ray.ObjectRef, probe: Probe, request: WorkerResources) -> Any:
    # Ray does not fetch a reference that is inside a list, so the actor gets no copy of the data.
    actor = DataParallelGroup.options(scheduling_strategy=beside_driver())  # type: ignore[attr-defined]
    return actor.remote(plan, [data], probe, request)


def stop(groups: list[Any]) -> None:
    """Close the groups before killing them: a killed trainer can leave resources reserved."""
    ray.wait(
        [group.close.remote() for group in groups], num_returns=len(groups), timeout=STOP_SECONDS
    )
    for group in groups:
        ray.kill(group)


@ray.remote(num_cpus=0)
class DataParallelGroup:
    """Has the interface of a `WorkerActor`. Its trainer is slow to start, so it is reused."""

    def __init__(
        self, plan: Plan, data: list[ray.ObjectRef], probe: Probe, request: WorkerResources
    ) -> None:
        size = plan.experiment.resources.workers_per_member
        self._assignments: list[asyncio.Queue[Assignment]] = [asyncio.Queue() for _ in range(size)]
        self._outcomes: asyncio.Queue[TrainingUpdates | MultiswagError | None] = asyncio.Queue(1)
        self._nodes: list[str] = []
        self._probes: list[ProbeResult] = []
        self._complete = asyncio.Event()
        self._ended: asyncio.Future[None] | None = None
        me = ray.get_runtime_context().current_actor
        self._trainer = _fit.options(scheduling_strategy=beside_driver()).remote(
            plan, data, probe, request, me
        )

    async def ready(self) -> WorkerInfo:
        await self._unless_lost(self._complete.wait())
        return WorkerInfo(" + ".join(dict.fromkeys(self._nodes)), tuple(self._probes))

    async def begin(self, resumes: dict[int, Resume], storage: Storage) -> TrainingUpdates | None:
        for assignments in self._assignments:
            assignments.put_nowait((resumes, storage))
        return await self.advance()

    async def advance(self) -> TrainingUpdates | None:
        outcome = await self._unless_lost(self._outcomes.get())
        if isinstance(outcome, MultiswagError):
            raise outcome
        return outcome

    async def close(self) -> None:
        ray.cancel(self._trainer, recursive=False)
        with suppress(RayError):
            await self._trainer

    async def join(self, node: str, probed: ProbeResult) -> None:
        self._probes.append(probed)
        self._nodes.append(node)
        if len(self._nodes) == len(self._assignments):
            self._complete.set()

    async def next_assignment(self, rank: int) -> Assignment:
        return await self._assignments[rank].get()

    async def deliver(self, outcome: TrainingUpdates | MultiswagError | None) -> None:
        await self._outcomes.put(outcome)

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
    plan: Plan, data: list[ray.ObjectRef], probe: Probe, request: WorkerResources, group: Any
) -> None:
    """Run the trainer until it fails or is cancelled. Ray Train's own files are discarded."""
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    from orchestrator.actor.rendezvous import PrivateRendezvous

    os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"
    each = {"CPU": request.cpus, "GPU": request.gpus}
    with tempfile.TemporaryDirectory(prefix="multiswag-") as scratch:
        TorchTrainer(
            lambda: _work(plan, data[0], probe, request, group),
            torch_config=PrivateRendezvous(backend="gloo"),
            scaling_config=ScalingConfig(
                num_workers=plan.experiment.resources.workers_per_member,
                use_gpu=bool(request.gpus),
                resources_per_worker={name: amount for name, amount in each.items() if amount},
            ),
            run_config=RunConfig(storage_path=scratch),
        ).fit()


def _work(
    plan: Plan, reference: ray.ObjectRef, probe: Probe, request: WorkerResources, group: Any
) -> None:
    from ray.train.torch import get_device

    if request.gpus and cuda.is_available():
        cuda.set_device(get_device())
    device, data = claim_device(plan.experiment.resources.cpus_per_member), ray.get(reference)
    # NCCL needs a whole GPU for each worker; gloo also works on CPUs and shared GPUs.
    whole = device.type == "cuda" and request.gpus == 1
    parallel = DataParallelRank(
        distributed.new_group(backend="nccl") if whole else distributed.group.WORLD
    )
    ray.get(group.join.remote(node_name(), probe.run()))
    while True:
        resumes, storage = ray.get(group.next_assignment.remote(parallel.rank))
        (member,) = resumes
        try:
            with as_multiswag_error(f"member {member}"), _detecting_lost_peers():
                plan.check_installed()
                for updates in train_members(plan, data, resumes, storage, device, parallel):
                    ray.get(group.deliver.remote(updates))
            if parallel.leads:
                ray.get(group.deliver.remote(None))
        except MultiswagError as error:
            ray.get(group.deliver.remote(error))


@contextmanager
def _detecting_lost_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, distributed.DistError) or "/gloo/" in str(error):
            raise LostWorker(str(error)) from None
        raise

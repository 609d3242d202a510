"""Batch prediction on Ray Data. Workers read the predictor's files, or ask the driver for them."""

import logging
import os
import pickle
import secrets
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from members import MultiswagError, Predictor
from members.deploy.bundle import Bundle
from members.deploy.predictor import WORKER_BYTES
from members.errors import LostWorker, error_context
from orchestrator.coordinator.retries import ATTEMPTS
from orchestrator.deploy.work import R, T, Work
from orchestrator.devices import Notify, can_use_gpu, to_stderr
from orchestrator.distributed.cluster.devices import claim_device, cluster_gpu_problem
from orchestrator.distributed.cluster.nodes import node_name
from orchestrator.distributed.driver_proxy import driver_proxies
from orchestrator.distributed.failures import as_multiswag_error, short_cause
from orchestrator.distributed.feed import Feed, taken_from
from orchestrator.locations import Location
from orchestrator.store.storage import FileServer, RelayedStorage, Storage, storage_on

# Unless it is told how many, even a small cluster gets work for this many, in case it can grow.
WORKERS_ASKED_FOR = 16
# What this worker process has made for the last command that used it, by that command's token.
_made: dict[str, dict[str, Any]] = {}


def gpus_to_use(device: str | None, note: Notify) -> int:
    """Return how many of the cluster's GPUs predict, if `device` is "cuda" or not given."""
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if device == "cpu" or not (gpus or device):
        return 0
    problem = cluster_gpu_problem(1) if gpus else "Ray counts no GPU on any node"
    with error_context("--device"):
        return gpus if can_use_gpu(problem, device is not None, note) else 0


class RayWorkers:
    """At most `most` workers of the connected cluster. What they need ends with `stack`."""

    def __init__(
        self, stack: ExitStack, bundle: Bundle, model: Path, most: int | None, device: str | None
    ) -> None:
        self._stack, self._token, self._most = stack, secrets.token_hex(8), most
        self._gpus = gpus_to_use(device, to_stderr)
        self._proxy_for = stack.enter_context(driver_proxies())
        load = partial(_load, bundle, model, self.relay_to(model))
        self._predictor = partial(_once, self._token, "predictor", load)

    def relay_to(self, folder: Location) -> Storage:
        return RelayedStorage(self._proxy_for(FileServer(folder)), str(folder))

    def way_to(self, file: Location, note: Notify) -> Callable[[], Storage]:
        folder = (file.absolute() if isinstance(file, Path) else file).parent
        server = self._stack.enter_context(closing(FileServer(folder, note)))
        probe, proxy = replace(server.probe, known_file=file.name), self._proxy_for(server)
        return partial(_once, self._token, "out", lambda: storage_on(node_name(), probe, proxy))

    def map(self, work: Work[T, R], items: Iterable[T], in_order: bool = True) -> Iterator[R]:
        from ray import data

        logger = logging.getLogger("ray.data")
        self._stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        self._stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"ray\.data\.")  # Its advice is not for our users.
        most = self._most or max(int(ray.cluster_resources().get("CPU", 0)), WORKERS_ASKED_FOR)
        feed = self._stack.enter_context(closing(Feed(iter(items), ahead=2 * most + 2)))
        proxy, here = self._proxy_for(feed), ray.get_runtime_context().get_node_id()
        rows: data.Dataset = data.from_items([0])
        rows.context.enable_progress_bars = False
        rows.context.execution_options.preserve_order = in_order
        rows.context.target_max_block_size = 1  # Each item becomes a task of its own.
        rows = rows.map_batches(
            partial(taken_from, proxy), num_cpus=0, label_selector={"ray.io/node-id": here}
        )
        rows = rows.map(
            partial(_worked, proxy, self._predictor, work),
            compute=data.TaskPoolStrategy(self._most),
            num_cpus=1,
            num_gpus=min(self._gpus, 1),
            max_calls=0,  # By default, a task that had a GPU ends its process.
        )
        batches: Any = iter(rows.iter_batches(batch_size=None))
        self._stack.callback(batches.close)
        try:
            for outcome in (pickle.loads(one) for batch in batches for one in batch["outcome"]):
                if isinstance(outcome, Exception):
                    raise outcome
                feed.finish()
                yield outcome
        except RayError as error:
            raise MultiswagError(f"a worker failed with {short_cause(error)}") from error
        if feed.error:
            raise feed.error


def _worked(
    feed: Any, predictor: Callable[[], Predictor], work: Callable[..., Any], row: dict[str, Any]
) -> dict[str, bytes]:
    """An error is a result too, so that it reaches the driver as it was raised."""
    outcome = MultiswagError(
        f"a part of the input lost its worker {ATTEMPTS} times; if memory ran out, lower --workers"
    )
    # Ray Data repeats a lost task without limit, so the driver counts the tries.
    while feed.begin(int(row["number"])) <= ATTEMPTS:
        try:
            with as_multiswag_error("a prediction"):
                outcome = work(predictor(), pickle.loads(row["item"]))
        except LostWorker as error:  # As when a store was away while the worker tried it.
            outcome = MultiswagError(f"a prediction failed with {error}")
            continue
        except MultiswagError as error:
            outcome = error
        break
    return {"outcome": pickle.dumps(outcome)}


def _once(token: str, name: str, make: Callable[[], T]) -> T:
    if token not in _made:
        _made.clear()
    if name not in (made := _made.setdefault(token, {})):
        made[name] = make()
    return made[name]


def _load(bundle: Bundle, folder: Path, relay: Storage) -> Predictor:
    # Weight files are named by their content, so any that are there are the right ones.
    is_here = all(os.access(folder / name, os.R_OK) for name in bundle.weight_files)
    opener = folder.joinpath if is_here else relay.file
    # The driver has loaded it already, so any code in it was trusted.
    return Predictor(opener, True, None, claim_device(1), bundle, WORKER_BYTES)

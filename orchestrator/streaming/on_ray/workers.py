"""Do work on many files as the tasks of Ray Data."""

import logging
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

from members.errors import LostWorker, MultiswagError
from orchestrator.devices import Notify
from orchestrator.distributed.cluster import runtime
from orchestrator.distributed.cluster.nodes import node_name
from orchestrator.distributed.driver_proxy import driver_proxies
from orchestrator.distributed.failures import as_multiswag_error, short_cause
from orchestrator.distributed.feed import Feed, taken_from
from orchestrator.locations import Location
from orchestrator.store.storage import FileServer, RelayedStorage, Storage, storage_on
from orchestrator.streaming.workers import R, T

# Unless it is told how many, even a small cluster gets work for this many, in case it can grow.
WORKERS_ASKED_FOR = 16
ATTEMPTS = 3
# What this worker process has made for the last command that used it, by that command's token.
_made: dict[str, dict[str, Any]] = {}


class RayWorkers:
    """At most `most` workers of the connected cluster. What they need ends with `stack`.

    Messages call their work `what`.
    """

    def __init__(self, stack: ExitStack, what: str, most: int | None, gpus: int = 0) -> None:
        self._stack, self._token = stack, secrets.token_hex(8)
        self._what, self._most, self._gpus = what, most, gpus
        self._proxy_for = stack.enter_context(driver_proxies())
        logger = logging.getLogger("ray.data")
        from ray import data  # noqa: F401  # Importing it sets that logger's level.

        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"ray\.data\.")  # Its advice is not for our users.

    def once(self, make: Callable[[], T]) -> Callable[[], T]:
        """Return a function that calls `make` only once in each worker."""
        return partial(_once, self._token, secrets.token_hex(8), make)

    def relay_to(self, folder: Location) -> Storage:
        return RelayedStorage(self._proxy_for(FileServer(folder)), str(folder))

    def way_to(self, file: Location, note: Notify) -> Callable[[], Storage]:
        folder = (file.absolute() if isinstance(file, Path) else file).parent
        server = self._stack.enter_context(closing(FileServer(folder, note)))
        probe, proxy = replace(server.probe, known_file=file.name), self._proxy_for(server)
        return self.once(lambda: storage_on(node_name(), probe, proxy))

    def map(self, work: Callable[[T], R], items: Iterable[T], in_order: bool = True) -> Iterator[R]:
        from ray import data

        cpus, most = int(ray.cluster_resources().get("CPU", 0)), self._most
        # This command's own workers may hold every CPU, and they wait for this work.
        if borrows := bool(runtime.engines):
            most = most or cpus or 1
        ahead = 2 * (most or max(cpus, WORKERS_ASKED_FOR)) + 2
        feed = self._stack.enter_context(closing(Feed(iter(items), ahead)))
        proxy, here = self._proxy_for(feed), ray.get_runtime_context().get_node_id()
        rows: data.Dataset = data.from_items([0])
        rows.context.enable_progress_bars = False
        rows.context.execution_options.preserve_order = in_order
        rows.context.target_max_block_size = 1  # Each item becomes a task of its own.
        rows = rows.map_batches(
            partial(taken_from, proxy), num_cpus=0, label_selector={"ray.io/node-id": here}
        )
        rows = rows.map(
            partial(_worked, proxy, self._what, work),
            compute=data.TaskPoolStrategy(most),
            num_cpus=0 if borrows else 1,
            num_gpus=self._gpus,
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
    feed: Any, what: str, work: Callable[[Any], Any], row: dict[str, Any]
) -> dict[str, bytes]:
    """An error is a result too, so that it reaches the driver as it was raised."""
    outcome = MultiswagError(
        f"a part of the input lost its worker {ATTEMPTS} times; if memory ran out, use fewer"
    )
    # Ray Data repeats a lost task without limit, so the driver counts the tries.
    while feed.begin(int(row["number"])) <= ATTEMPTS:
        try:
            with as_multiswag_error(what):
                outcome = work(pickle.loads(row["item"]))
        except LostWorker as error:  # As when a store was away while the worker tried it.
            outcome = MultiswagError(f"{what} failed with {error}")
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

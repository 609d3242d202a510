"""The Ray actor, which runs the tasks of any run, one at a time."""

import os
import queue
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
import torch
from torch import distributed

from members.errors import LostWorker, MultiswagError
from members.training.parallel import DataParallelRank
from orchestrator.actor.watchdog import Patience, Watchdog
from orchestrator.actor.worker import Send, Task, Worker
from orchestrator.distributed.cluster.devices import claim_device
from orchestrator.distributed.cluster.nodes import node_name
from orchestrator.distributed.failures import as_multiswag_error
from orchestrator.distributed.output import Labelled
from orchestrator.planning.plan import Plan
from orchestrator.store.storage import Probe, ProbeResult

# A task goes on while the driver is busy, until this many of its updates wait.
MOST_WAITING = 100


class Order(NamedTuple):
    """A task, with its run's number, data and folder. `CheckWorker` is given no folder."""

    task: Task[Any]
    run: int
    data: ray.ObjectRef
    storage: Any
    patience: Patience


class Done(NamedTuple):
    """A task's last message. It has the result or the error, and the bytes that it printed."""

    result: Any = None
    error: Exception | None = None
    printed: int = 0


@dataclass
class Host:
    """Runs orders in this process, and keeps the `Worker` of the last one's run."""

    device: torch.device
    parallel: DataParallelRank | None = None
    pause: threading.Event = field(default_factory=threading.Event)
    _loaded: tuple[int, Worker] | None = None

    def execute(self, order: Order, send: Send) -> Done:
        """A task that hangs never returns, so its `Done` is sent."""
        with Labelled(order.task.label, order.run) as output:
            if self.parallel and not self.parallel.leads:  # It idles while the leader validates.
                done = self._execute(order, send)
            else:
                with Watchdog(order.patience, lambda hung: send(Done(error=hung))) as watchdog:
                    done = self._execute(order, watchdog.excusing(send))
        return done._replace(printed=output.size)

    def _execute(self, order: Order, send: Send) -> Done:
        try:
            with as_multiswag_error(order.task.label):
                if not self._loaded or self._loaded[0] != order.run:
                    self._loaded = None  # Free the last run's memory first.
                    data, shared = ray.get(order.data), (self.device, self.parallel, self.pause)
                    self._loaded = order.run, Worker(data, order.storage, *shared)
                self._loaded[1].storage = order.storage
                return Done(order.task.run(self._loaded[1], send))
        except (MultiswagError, LostWorker) as error:
            if not hasattr(error, "__notes__"):  # A pickled error loses its traceback.
                error.add_note(traceback.format_exc())
            return Done(error=error)
        except BaseException as error:  # The driver would otherwise wait for ever.
            return Done(error=LostWorker(repr(error)))


@dataclass(frozen=True)
class CheckWorker(Task[list[ProbeResult]]):
    """A worker's first task in a run: compare its modules with the driver's, and try the folder."""

    plan: Plan
    probe: Probe

    label = "a worker"

    def run(self, worker: Worker, send: Send) -> list[ProbeResult]:
        results = [self.probe.run()]
        if worker.parallel:
            results *= worker.parallel.size
            distributed.all_gather_object(results, results[0])
        self.plan.check_installed()
        return results


@ray.remote(concurrency_groups={"pausing": 1})  # type: ignore[call-overload]
class WorkerActor:
    """Lives for many tasks, because starting PyTorch takes seconds.

    Ray never restarts it, since it would come back without its task. The driver retries that.
    """

    def __init__(self, cpus: float | None) -> None:
        # Tasks have a thread of their own, so that the actor can pass on their updates meanwhile.
        self._thread = ThreadPoolExecutor(1)
        # When Ray ends the worker, Python would wait for that thread, which would keep its GPU.
        threading._register_atexit(os._exit, 1)  # type: ignore[attr-defined]
        self._cpus = cpus
        self._messages: queue.Queue[Any] = queue.Queue(MOST_WAITING)

    def ready(self) -> str:
        self._host = Host(self._thread.submit(claim_device, self._cpus).result())
        return node_name()

    def begin(self, order: Order) -> list[Any]:
        send = self._messages.put
        self._host.pause.clear()
        self._thread.submit(lambda: send(self._host.execute(order, send)))
        return self.advance()

    @ray.method(concurrency_group="pausing")
    def pause(self) -> None:
        self._host.pause.set()

    def advance(self) -> list[Any]:
        """Wait for the task's next messages. They are its updates, and at last a `Done`."""
        messages = [self._messages.get()]
        # A task that was given up as hung may wake, and send more after its `Done`.
        while self._messages.qsize() and not isinstance(messages[-1], Done):
            messages.append(self._messages.get())
        return messages

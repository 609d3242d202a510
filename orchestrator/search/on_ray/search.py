"""Run trials on Ray Tune. Their state is kept in the search's folder, not in Tune's."""

import io
import logging
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from functools import partial
from typing import Any

import ray
from ray import cloudpickle, tune

from members import MultiswagError
from members.ambient import variables
from orchestrator.actor.watchdog import Patience, Watchdog
from orchestrator.actor.worker import Hung, Paused, TaskStopped, Worker
from orchestrator.coordinator.on_ray.engine import OWED, RayEngine
from orchestrator.coordinator.tasks import Context
from orchestrator.data import Dataset
from orchestrator.distributed.cluster.devices import claim_device
from orchestrator.distributed.cluster.nodes import node_name
from orchestrator.distributed.cluster.runtime import temporary_root
from orchestrator.distributed.driver_proxy import driver_proxies
from orchestrator.distributed.failures import GPUFailed, UnusableGPU, as_multiswag_error
from orchestrator.distributed.output import Labelled
from orchestrator.outages import hearing_caught_ctrl_c
from orchestrator.search.on_ray import hooks
from orchestrator.search.trial import TrialUpdate, run_trial
from orchestrator.search.trial_folder import AttemptFolder, Attempts
from orchestrator.search.trials import Search
from orchestrator.store.storage import Probe, Storage, storage_on

# Tune's own limit on the trials that wait for resources, when it is given a grid.
MOST_PENDING = 200
# Tune reuses a worker process for the next trial. These keep its storage for each folder, and its
# latest dataset, which may already be on its GPU.
_storages: dict[str, Storage] = {}
_held: dict[ray.ObjectRef, Dataset] = {}


class _Assignments:
    """Runs in the driver, and answers the workers of trials. Each dataset is stored once."""

    def __init__(
        self, search: Search, engine: RayEngine, context: Context, progress: hooks.Progress
    ) -> None:
        self._search, self._engine, self._progress = search, engine, progress
        self._run, self._lock = context.number, threading.Lock()
        self._stored = {id(search.space.data): engine.shared[context].data}

    def of(self, name: str) -> bytes:
        data = self._search.data_for(name)
        with self._lock:
            if id(data) not in self._stored:
                self._stored[id(data)] = self._engine.put(data)
        patience = Patience.after(self._progress.retries(name).hangs)
        assignment = self._search.specs[name], self._stored[id(data)], self._run, patience
        return bytes(cloudpickle.dumps(assignment))

    def reason_to_leave(self, name: str, node: str) -> str:
        """The trials that began last make way for other drivers."""
        capacity = self._engine.capacity
        is_owed = name in list(self._search.running)[capacity.share() :]
        return capacity.nodes.reason_to_leave(node) or (OWED if is_owed else "")

    def record(self, name: str, error: Exception, node: str) -> None:
        self._progress.incidents[name] = error, node

    def printed(self, size: int) -> None:
        self._engine.output.expect(self._run, size)


def run_trials(search: Search, engine: RayEngine, context: Context) -> None:
    """`context` is that of the search's own folder."""
    engine.stop_workers()  # Tune starts its own workers, which need these resources.
    space, capacity, shared = search.space, engine.capacity, engine.shared[context]
    capacity.watch(1, search.unended)
    # Known trials are all queued, so that a node that joins takes one. But Optuna needs earlier
    # results, and under a time limit, queued pretrainings would crowd out all scoring.
    hurried = search.budget_seconds and space.varies_pretraining
    if space.proposes or hurried or capacity.short_of_memory:
        at_once = capacity.slots() or 1
    else:
        at_once = space.experiment.resources.workers or search.count * len(space.methods)
    progress = hooks.Progress(search, engine)
    config = tune.TuneConfig(
        scheduler=hooks.TrialScheduler(search, capacity),
        search_alg=hooks.NextTrial(search, at_once, progress),
        num_samples=-1,
        time_budget_s=search.budget_seconds,
        reuse_actors=True,
    )
    assignments = _Assignments(search, engine, context, progress)
    targets = assignments, Attempts(search.running), shared.server
    with (
        search.started(capacity.slots(), engine.where()),
        driver_proxies() as proxy_for,
        variables({"TUNE_MAX_PENDING_TRIALS_PG": str(min(at_once, MOST_PENDING))}),
        _quiet_tune() as scratch,
    ):
        proxies = list(map(proxy_for, targets))
        trainable = tune.with_parameters(_trial, probe=shared.server.probe, proxies=proxies)
        trainable = tune.with_resources(trainable, partial(_request, capacity.request.bundle))
        run = tune.RunConfig(
            storage_path=scratch,
            verbose=0,
            stop=progress.stopper,
            callbacks=[progress],
            failure_config=tune.FailureConfig(max_failures=-1),
        )
        results = tune.Tuner(trainable, tune_config=config, run_config=run).fit()
    if progress.error:
        raise progress.error
    for last in (results[index].metrics for index in range(len(results))):
        if last and "failure" in last:
            search.display.log(last["trace"])
            raise MultiswagError(last["failure"])
    if results.errors:
        raise MultiswagError("a trial failed (run.log has the details)") from results.errors[0]


@contextmanager
def _quiet_tune() -> Iterator[str]:
    """Keep Tune quiet, give it a scratch folder, and raise Ctrl-C once Tune has cleaned up."""
    logger = logging.getLogger("ray.tune")
    main = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGINT)
    logged = logger.propagate, logger.handlers
    logger.propagate, logger.handlers = False, [logging.NullHandler()]
    try:
        with (
            tempfile.TemporaryDirectory(prefix="multiswag-", dir=temporary_root()) as scratch,
            variables(
                {"TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1", "TUNE_DISABLE_SIGINT_HANDLER": "0"}
            ),
            redirect_stdout(io.StringIO()),
            hearing_caught_ctrl_c(),
        ):
            yield scratch
        # Tune returns from Ctrl-C as if it had finished, but only then puts the old handler back.
        if main and signal.getsignal(signal.SIGINT) is handler:
            raise KeyboardInterrupt
    finally:
        logger.propagate, logger.handlers = logged
        if main:
            signal.signal(signal.SIGINT, handler)


def _request(bundle: dict[str, float], config: dict[str, Any]) -> tune.PlacementGroupFactory:
    return tune.PlacementGroupFactory([bundle], bundle_label_selector=[config["labels"]])


def _trial(config: dict[str, Any], probe: Probe, proxies: list[Any]) -> None:
    name, (assignments, attempts, server) = config["name"], proxies
    spec, data, run, patience = cloudpickle.loads(assignments.of(name))
    node, is_stopped, pause, reason = node_name(), threading.Event(), threading.Event(), ""

    def on_hang(error: Hung) -> None:
        assignments.record(name, error, node)
        os._exit(1)

    def report(update: TrialUpdate) -> None:
        """Tune stops a trial by an exit, and only in the thread that happens to report."""
        nonlocal reason
        if reason := reason or assignments.reason_to_leave(name, node):
            pause.set()
        try:
            if not is_stopped.is_set():
                return tune.report(asdict(update))
        except SystemExit:
            is_stopped.set()
        raise TaskStopped

    if data not in _held:
        _held.clear()
        _held[data] = ray.get(data)
    try:
        with (
            Labelled(spec.title, run) as output,
            Watchdog(patience, on_hang) as watchdog,
            as_multiswag_error(spec.title),
        ):
            device = claim_device(spec.plan.experiment.resources.cpus_per_member)
            spec.plan.check_installed()
            if probe.address not in _storages:
                _storages[probe.address] = storage_on(node, probe, server)
            storage = spec.storage_in(_storages[probe.address])
            worker = Worker(_held[data], storage, device, pause=pause)
            folder: Any = AttemptFolder(attempts, name)
            run_trial(spec, folder, worker, watchdog.excusing(report))
    except (Paused, GPUFailed, UnusableGPU) as error:
        assignments.record(name, Paused(reason) if isinstance(error, Paused) else error, node)
        tune.report(asdict(TrialUpdate(hooks.LEFT, 0)))
    except MultiswagError as error:
        # If it were raised, Tune would retry this trial, and then run all the others.
        failure = {"failure": str(error), "trace": traceback.format_exc()}
        tune.report(asdict(TrialUpdate("failed", 1)) | failure)
    finally:
        assignments.printed(output.size)
    if is_stopped.is_set():
        sys.exit(0)

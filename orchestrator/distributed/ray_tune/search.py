"""Trials on Ray Tune: a trial is one rate. The search's own folder, not Tune's, holds its state."""

import io
import logging
import signal
import tempfile
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from typing import Any, cast

from ray import tune

from members import MultiswagError
from members.seeds import derive_seed
from orchestrator.data import Dataset
from orchestrator.distributed.cluster.environment import temporary_root, variables
from orchestrator.distributed.pool.actors import claim_device
from orchestrator.distributed.pool.driver_proxy import relayed
from orchestrator.distributed.pool.executor import RayExecutor
from orchestrator.distributed.pool.failures import explained
from orchestrator.distributed.ray_tune.hooks import ASHAWithMargin, FirstFailure, Progress
from orchestrator.settings.tuning import Range, rounded
from orchestrator.store.searches import SearchFolder, TrialRecord
from orchestrator.tuning.space import Space
from orchestrator.tuning.trial import Trial, TrialUpdate
from orchestrator.tuning.trial_state import is_due, rates_left, trial_loss, trials_of


def run_trials(space: Space, folder: SearchFolder, executor: RayExecutor) -> None:
    records = trials_of(space, folder.trials())
    display, capacity, share = executor.display, executor.capacity, executor.capacity.share
    executor.pool.shut_down()
    count = rates_left(space, records)
    capacity.watch(working=True)
    slots = min(count, capacity.slots())
    display.note(
        f"Trying up to {count} rate(s) at {len(space.slices)} setting(s) each"
        f"{f', {slots} at a time,' if slots else ''} on {share} each"
    )
    # Rates that are known all queue, so a node that joins takes one. Optuna proposes each from
    # the results before it, so it is asked only for as many as fit now.
    queued = space.rates() and not capacity.short_of_memory
    at_once = (space.experiment.resources.workers or count) if queued else slots or 1
    param_space, search = _proposals(space, records, count)
    config = tune.TuneConfig(
        scheduler=ASHAWithMargin(space, folder, records) if space.rungs else None,
        max_concurrent_trials=at_once,
        time_budget_s=space.tune.minutes and 60 * space.tune.minutes,
        reuse_actors=True,
        **search,
    )
    stopper = FirstFailure()
    progress = Progress(display, capacity, stopper)
    with relayed(folder) as stand_in, display.bars(), _tamed_tune() as scratch:
        trainable = tune.with_resources(
            tune.with_parameters(_trial, space=space, data=executor.data, folder=stand_in),
            {"cpu": share.cpus, "gpu": share.gpus},
        )
        run = tune.RunConfig(
            storage_path=scratch,
            verbose=0,
            stop=stopper,
            callbacks=[progress],
            failure_config=tune.FailureConfig(max_failures=-1),
        )
        tuner = tune.Tuner(trainable, param_space=param_space, tune_config=config, run_config=run)
        results = tuner.fit()
    if progress.error:
        raise progress.error
    for last in (results[index].metrics for index in range(len(results))):
        if last and "failure" in last:
            display.run_log.log(last["trace"])
            raise MultiswagError(last["failure"])
    if results.errors:
        raise MultiswagError("a trial failed (run.log has the details)") from results.errors[0]


@contextmanager
def _tamed_tune() -> Iterator[str]:
    """Keep Tune quiet, give it a scratch folder, and let Ctrl-C out once Tune has tidied up."""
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
        ):
            yield scratch
        # Tune returns from Ctrl-C as if it had finished, but only then puts the old handler back.
        if main and signal.getsignal(signal.SIGINT) is handler:
            raise KeyboardInterrupt
    finally:
        logger.propagate, logger.handlers = logged
        if main:
            signal.signal(signal.SIGINT, handler)


def _proposals(
    space: Space, records: list[TrialRecord], count: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Tune's parameter space and searcher settings, leaving out the trials that have ended."""
    due = [record.lr for record in records if is_due(space, record)]
    if space.rates() is not None:
        return {"lr": tune.grid_search(due)}, {}
    import optuna
    from ray.tune.search.optuna import OptunaSearch

    span = cast(Range[float], space.lr)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seed = derive_seed(space.experiment.seed, "optuna", len(records)) % 2**32
    searcher = OptunaSearch(
        {"lr": optuna.distributions.FloatDistribution(span.min, span.max, log=True)},
        metric="loss",
        mode="min",
        points_to_evaluate=[{"lr": lr} for lr in due],
        # Optuna's usual 10 random trials would use up a whole budget.
        sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=3),
    )
    for record in records:
        if record.lr not in due:
            searcher.add_evaluated_point({"lr": record.lr}, trial_loss(space, record))
    return {}, {"search_alg": searcher, "num_samples": count}


def _trial(config: dict[str, Any], space: Space, data: Dataset, folder: SearchFolder) -> None:
    lr = float(config["lr"])
    if isinstance(space.lr, Range):
        lr = min(max(rounded(lr), space.lr.min), space.lr.max)

    def report(news: TrialUpdate, **more: str) -> None:
        tune.report({"lr": lr, **more} | {k: v for k, v in asdict(news).items() if v is not None})

    def work() -> Iterator[TrialUpdate]:
        with explained(f"the trial of lr {lr:g}"):
            device = claim_device(space.experiment.resources.cpus_per_member)
            yield from Trial(space, data, folder, lr, device).run()

    try:
        for news in work():
            report(news)
    except MultiswagError as error:
        # Reported, not raised: Tune would try this rate again, and then every other.
        report(TrialUpdate("failed", 1), failure=str(error), trace=traceback.format_exc())

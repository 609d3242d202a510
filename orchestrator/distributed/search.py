"""Trials on Ray Tune: a trial is one rate. The search's own folder, not Tune's, holds its state."""

import io
import logging
import math
import os
import signal
import tempfile
import threading
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from types import SimpleNamespace
from typing import Any, cast
from unittest.mock import patch

from ray import tune
from ray.tune.schedulers import ASHAScheduler

from members import MultiswagError
from members.seeds import derive_seed
from orchestrator.data import Dataset
from orchestrator.display import Display
from orchestrator.distributed.actors import claim_device
from orchestrator.distributed.backlog import ATTEMPTS
from orchestrator.distributed.capacity import Capacity
from orchestrator.distributed.failures import explained
from orchestrator.distributed.relay import relayed
from orchestrator.distributed.workplace import Workplace
from orchestrator.settings.tuning import Range, rounded
from orchestrator.store.searches import SearchFolder, TrialRecord
from orchestrator.tuning.ledger import is_due, rates_left, trial_loss, trials_of
from orchestrator.tuning.space import Space
from orchestrator.tuning.trial import News, Trial

# A rate whose NLL is within this share of a rung's best, plus this many nats, is never hopeless.
MARGIN_SHARE, MARGIN_NATS = 0.05, 0.01


def run_trials(space: Space, folder: SearchFolder, workplace: Workplace) -> None:
    records = trials_of(space, folder.trials())
    display, capacity, share = workplace.display, workplace.capacity, workplace.capacity.share
    workplace.crew.disband()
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
        scheduler=_Hopeless(space, folder, records) if space.rungs else None,
        max_concurrent_trials=at_once,
        time_budget_s=space.tune.minutes and 60 * space.tune.minutes,
        reuse_actors=True,
        **search,
    )
    stopper = _FirstFailure()
    progress = _Progress(display, capacity, stopper)
    with relayed(folder) as stand_in, display.bars(), _tamed_tune() as scratch:
        trainable = tune.with_resources(
            tune.with_parameters(_trial, space=space, data=workplace.data, folder=stand_in),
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
            display.journal.log(last["trace"])
            raise MultiswagError(last["failure"])
    if results.errors:
        raise MultiswagError("a trial failed (run.log has the details)") from results.errors[0]


@contextmanager
def _tamed_tune() -> Iterator[str]:
    """Keep Tune quiet, give it a scratch folder, and let Ctrl-C out once Tune has tidied up."""
    logger = logging.getLogger("ray.tune")
    main = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGINT)
    try:
        with (
            tempfile.TemporaryDirectory(prefix="multiswag-") as scratch,
            patch.dict(
                os.environ, TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1", TUNE_DISABLE_SIGINT_HANDLER="0"
            ),
            patch.multiple(logger, propagate=False, handlers=[logging.NullHandler()]),
            redirect_stdout(io.StringIO()),
        ):
            yield scratch
        # Tune returns from Ctrl-C as if it had finished, but only then puts the old handler back.
        if main and signal.getsignal(signal.SIGINT) is handler:
            raise KeyboardInterrupt
    finally:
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

    def report(news: News, **more: str) -> None:
        tune.report({"lr": lr, **more} | {k: v for k, v in asdict(news).items() if v is not None})

    def work() -> Iterator[News]:
        with explained(f"the trial of lr {lr:g}"):
            device = claim_device(space.experiment.resources.cpus_per_member)
            yield from Trial(space, data, folder, lr, device).run()

    try:
        for news in work():
            report(news)
    except MultiswagError as error:
        # Reported, not raised: Tune would try this rate again, and then every other.
        report(News("failed", 1), failure=str(error), trace=traceback.format_exc())


class _FirstFailure(tune.Stopper):
    failed = False

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        self.failed |= "failure" in result
        return self.failed

    def stop_all(self) -> bool:
        return self.failed


class _Hopeless(ASHAScheduler):
    """ASHA, but for close calls: it would stop half of the rates however small their handicap."""

    def __init__(self, space: Space, folder: SearchFolder, records: list[TrialRecord]) -> None:
        super().__init__(
            time_attr="rung",
            metric="nll",
            mode="min",
            max_t=space.experiment.swag.epochs,
            grace_period=space.rungs[0],
            reduction_factor=2,
        )
        self._folder = folder
        self._best: dict[int, float] = {}
        for record in (record for record in records if record.status != "diverged"):
            earlier = SimpleNamespace(trial_id=f"earlier {record.lr}")
            self.on_trial_add(None, earlier)  # type: ignore[arg-type]
            for rung, nll in record.rungs.items():
                self._hopeless(earlier, {"rung": rung, "nll": nll})

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles it for a restore that is never asked for, and the folder holds a lock."""
        return {}

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if "rung" not in result or not self._hopeless(trial, result):
            return self.CONTINUE
        record = self._folder.read_trial(result["lr"])
        record.status = "stopped"
        self._folder.write_trial(record)
        return self.STOP

    def _hopeless(self, trial: Any, result: dict[str, Any]) -> bool:
        rung, nll = result["rung"], result["nll"]
        best = self._best[rung] = min(self._best.get(rung, math.inf), nll)
        behind = super().on_trial_result(None, trial, result) == self.STOP  # type: ignore[arg-type]
        return behind and nll > best + MARGIN_SHARE * abs(best) + MARGIN_NATS


class _Progress(tune.Callback):
    """Shows the trials, and stops them if nodes do not come or a trial keeps losing its worker."""

    def __init__(self, display: Display, capacity: Capacity, stopper: _FirstFailure) -> None:
        self.error: MultiswagError | None = None
        self._display, self._capacity, self._stopper = display, capacity, stopper
        self._shown: dict[float, str] = {}
        self._furthest: dict[str, float] = {}
        self._losses: Counter[str] = Counter()

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its callbacks for a restore that is never asked of it."""
        return {}

    def on_step_begin(self, iteration: int, trials: Any, **info: Any) -> None:
        try:
            self._capacity.watch(working=any(trial.status == trial.RUNNING for trial in trials))
        except MultiswagError as error:
            self.error, self._stopper.failed = error, True

    def on_trial_recover(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        journal, name = self._display.journal, f"lr {trial.config['lr']:g}"
        journal.activity.lost_workers += 1
        journal.log(f"A worker was lost: {trial.get_error()}")
        self._losses[trial.trial_id] += 1
        if self._losses[trial.trial_id] < ATTEMPTS:
            self._display.note(f"{name}: lost its worker, and resumes from its checkpoint")
            return
        self._stopper.failed = True
        self.error = MultiswagError(
            f"the trial of {name} lost its worker {ATTEMPTS} times without progress; if memory ran "
            "out, lower resources.workers (run.log has the details)"
        )

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        lr, status = result["lr"], result["status"]
        if result["share"] > self._furthest.get(trial.trial_id, 0):
            self._furthest[trial.trial_id], self._losses[trial.trial_id] = result["share"], 0
        self._display.bar(f"lr {lr:g}", result["share"], 1, status)
        if self._shown.get(lr) != status and result["share"] < 1:
            self._shown[lr] = status
            self._display.detail(f"lr {lr:g}: {status}")

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        if "lr" in (last := trial.last_result):
            self._display.drop_bar(f"lr {last['lr']:g}")
            ending = "stopped early, with " if "rung" in last else ""
            self._display.note(f"lr {last['lr']:g}: {ending}{last['status']}")

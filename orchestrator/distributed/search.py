"""Trials on Ray Tune: a trial is one rate. The search's own folder, not Tune's, holds its state."""

import io
import logging
import math
import os
import signal
import tempfile
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from functools import partial
from types import SimpleNamespace
from typing import Any, cast
from unittest.mock import patch

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from members import MultiswagError
from members.seeds import derive_seed
from orchestrator.data import Dataset
from orchestrator.display import Display
from orchestrator.distributed.actors import claim_device, fetch, plain_error
from orchestrator.distributed.workplace import Workplace
from orchestrator.search_store import SearchFolder, TrialRecord
from orchestrator.settings.tuning import Range, rounded
from orchestrator.tuning.ledger import is_due, rates_left, trial_loss, trials_of
from orchestrator.tuning.space import Space
from orchestrator.tuning.trial import News, Trial

# A rate whose NLL is within this share of a rung's best, plus this many nats, is never hopeless.
MARGIN_SHARE, MARGIN_NATS = 0.05, 0.01


def run_trials(space: Space, folder: SearchFolder, workplace: Workplace) -> None:
    records = trials_of(space, folder.trials())
    display, placement = workplace.display, workplace.placement
    count = rates_left(space, records)
    at_once = min(count, placement.slots)
    display.note(
        f"Trying up to {count} rate(s) at {len(space.slices)} setting(s) each, {at_once} at a "
        f"time, on {placement} each"
    )
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    keeper = _Keeper.options(scheduling_strategy=here).remote(folder)  # type: ignore[attr-defined]
    trainable = tune.with_resources(
        tune.with_parameters(_trial, space=space, data=workplace.data, keeper=keeper),
        {"cpu": placement.cpus, "gpu": placement.gpus},
    )
    param_space, search = _proposals(space, records, count)
    config = tune.TuneConfig(
        scheduler=_Hopeless(space, folder, records) if space.rungs else None,
        max_concurrent_trials=at_once,
        time_budget_s=space.tune.minutes and 60 * space.tune.minutes,
        reuse_actors=True,
        **search,
    )
    try:
        with display.bars(), _tamed_tune() as scratch:
            run = tune.RunConfig(
                storage_path=scratch,
                verbose=0,
                stop=_FirstFailure(),
                callbacks=[_Progress(display)],
                failure_config=tune.FailureConfig(max_failures=2),
            )
            tuner = tune.Tuner(
                trainable, param_space=param_space, tune_config=config, run_config=run
            )
            results = tuner.fit()
    finally:
        ray.kill(keeper)
    for last in (results[index].metrics for index in range(len(results))):
        if last and "failure" in last:
            display.log(last["trace"])
            raise MultiswagError(last["failure"])
    if results.errors:
        raise MultiswagError(
            "a trial lost its worker 3 times; if memory ran out, lower resources.workers. The same "
            "command resumes (run.log has the details)"
        ) from results.errors[0]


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


def _trial(config: dict[str, Any], space: Space, data: Dataset, keeper: Any) -> None:
    lr = float(config["lr"])
    if isinstance(space.lr, Range):
        lr = min(max(rounded(lr), space.lr.min), space.lr.max)

    def report(news: News, **more: str) -> None:
        tune.report({"lr": lr, **more} | {k: v for k, v in asdict(news).items() if v is not None})

    try:
        device = claim_device(space.experiment.resources.cpus_per_member)
        for news in Trial(space, data, cast(SearchFolder, _RemoteFolder(keeper)), lr, device).run():
            report(news)
    except Exception as error:
        # Reported, not raised: Tune would try this rate again, and then every other.
        failure = str(plain_error(error, f"the trial of lr {lr:g}"))
        report(News("failed", 1), failure=failure, trace=traceback.format_exc())


class _FirstFailure(tune.Stopper):
    failed = False

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        self.failed |= "failure" in result
        return self.failed

    def stop_all(self) -> bool:
        return self.failed


@ray.remote(num_cpus=0)
class _Keeper:
    """Reads and writes the folder on the driver's node, for trials that may not see its disk."""

    def __init__(self, folder: SearchFolder) -> None:
        self._folder = folder

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._folder, method)(*arguments)


class _RemoteFolder:
    def __init__(self, keeper: Any) -> None:
        self._keeper = keeper

    def __getattr__(self, method: str) -> Any:
        return partial(self._call, method)

    def _call(self, method: str, *arguments: Any) -> Any:
        return fetch(self._keeper.call.remote(method, *arguments), "the folder's keeper")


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

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if "rung" not in result or not self._hopeless(trial, result):
            return self.CONTINUE
        record = self._folder.read_trial(result["lr"])
        record.status = "stopped"
        self._folder.write_trial(record)
        return self.STOP

    def _hopeless(self, trial: Any, result: dict[str, Any]) -> bool:
        rung, nll = result["rung"], result["nll"]
        self._best[rung] = min(self._best.get(rung, math.inf), nll)
        behind = super().on_trial_result(None, trial, result) == self.STOP  # type: ignore[arg-type]
        return behind and nll > (1 + MARGIN_SHARE) * self._best[rung] + MARGIN_NATS


class _Progress(tune.Callback):
    def __init__(self, display: Display) -> None:
        self._display = display
        self._shown: dict[float, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its callbacks for a restore that is never asked of it."""
        return {}

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        lr, status = result["lr"], result["status"]
        self._display.bar(f"lr {lr:g}", result["share"], 1, status)
        if self._shown.get(lr) != status and result["share"] < 1:
            self._shown[lr] = status
            self._display.detail(f"lr {lr:g}: {status}")

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        if "lr" in (last := trial.last_result):
            self._display.drop_bar(f"lr {last['lr']:g}")
            ending = "stopped early, with " if "rung" in last else ""
            self._display.note(f"lr {last['lr']:g}: {ending}{last['status']}")

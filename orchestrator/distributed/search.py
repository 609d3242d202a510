"""Trials on Ray Tune: a trial is one rate. The search's own folder, not Tune's, holds its state."""

import io
import logging
import math
import os
import tempfile
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import partial
from types import SimpleNamespace
from typing import Any, cast
from unittest.mock import patch

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from members.seeds import derive_seed
from orchestrator.data import Dataset
from orchestrator.display import Display
from orchestrator.distributed.actors import claim_device, fetch, plain_error
from orchestrator.distributed.workplace import Workplace
from orchestrator.search_store import SearchFolder, TrialRecord
from orchestrator.settings.tuning import Range, rounded
from orchestrator.tuning.space import Space
from orchestrator.tuning.trial import Trial, rates_left, trial_loss

# A rate within this factor of the best loss at a rung is never hopeless.
HOPEFUL = 1.05

TUNE_SWITCHES = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    # Tune would answer Ctrl-C by returning as if it had finished.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
}


def run_trials(space: Space, folder: SearchFolder, workplace: Workplace) -> None:
    records, display, placement = folder.trials(), workplace.display, workplace.placement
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
        with (
            tempfile.TemporaryDirectory(prefix="multiswag-") as scratch,
            patch.dict(os.environ, TUNE_SWITCHES),
            patch.object(logging.getLogger("ray.tune"), "propagate", False),
            patch.object(logging.getLogger("ray.tune"), "handlers", [logging.NullHandler()]),
            display.bars(),
            redirect_stdout(io.StringIO()),
        ):
            run = tune.RunConfig(
                storage_path=scratch,
                verbose=0,
                callbacks=[_Progress(display)],
                failure_config=tune.FailureConfig(max_failures=2),
            )
            tuner = tune.Tuner(
                trainable, param_space=param_space, tune_config=config, run_config=run
            )
            errors = tuner.fit().errors
    finally:
        ray.kill(keeper)
    if errors:
        raise plain_error(errors[0], "a trial") from errors[0]


def _proposals(
    space: Space, records: list[TrialRecord], count: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Tune's parameter space and searcher settings, leaving out the trials that have ended."""
    ended = {record.lr: record for record in records if record.status != "unfinished"}
    if (rates := space.rates()) is not None:
        return {"lr": tune.grid_search([lr for lr in rates if lr not in ended])}, {}
    import optuna
    from ray.tune.search.optuna import OptunaSearch

    span = cast(Range[float], space.lr)
    within = [record for record in records if span.min <= record.lr <= span.max]
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seed = derive_seed(space.experiment.seed, "optuna", len(records)) % 2**32
    searcher = OptunaSearch(
        {"lr": optuna.distributions.FloatDistribution(span.min, span.max, log=True)},
        metric="loss",
        mode="min",
        points_to_evaluate=[{"lr": record.lr} for record in within if record.lr not in ended],
        # Optuna's usual 10 random trials would use up a whole budget.
        sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=3),
    )
    for record in within:
        if record.lr in ended:
            searcher.add_evaluated_point({"lr": record.lr}, trial_loss(record, space))
    return {}, {"search_alg": searcher, "num_samples": count}


def _rate(space: Space, config: dict[str, Any]) -> float:
    return float(config["lr"]) if isinstance(space.lr, list) else rounded(config["lr"])


def _trial(config: dict[str, Any], space: Space, data: Dataset, keeper: Any) -> None:
    device = claim_device(space.experiment.resources.cpus_per_member)
    folder, lr = cast(SearchFolder, _RemoteFolder(keeper)), _rate(space, config)
    for news in Trial(space, data, folder, lr, device).run():
        tune.report({"lr": lr} | {key: v for key, v in asdict(news).items() if v is not None})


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
            metric="loss",
            mode="min",
            max_t=space.experiment.swag.epochs,
            grace_period=space.rungs[0],
            reduction_factor=2,
        )
        self._folder = folder
        self._best: dict[int, float] = {}
        for record in records:
            earlier = SimpleNamespace(trial_id=f"earlier {record.lr}")
            self.on_trial_add(None, earlier)  # type: ignore[arg-type]
            for rung, loss in record.rungs.items():
                self._hopeless(earlier, {"rung": rung, "loss": loss})

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if "rung" not in result or not self._hopeless(trial, result):
            return self.CONTINUE
        record = self._folder.read_trial(result["lr"])
        record.status = "stopped"
        self._folder.write_trial(record)
        return self.STOP

    def _hopeless(self, trial: Any, result: dict[str, Any]) -> bool:
        rung, loss = result["rung"], result["loss"]
        self._best[rung] = min(self._best.get(rung, math.inf), loss)
        behind = super().on_trial_result(None, trial, result) == self.STOP  # type: ignore[arg-type]
        return behind and loss > HOPEFUL * self._best[rung]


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

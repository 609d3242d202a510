"""What Tune calls in the driver as trials report: who is stopped, and what is shown."""

import math
from collections import Counter
from types import SimpleNamespace
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler

from members import MultiswagError
from orchestrator.distributed.cluster.capacity import Capacity
from orchestrator.distributed.pool.retry_queue import ATTEMPTS, lost_too_often
from orchestrator.progress import Display
from orchestrator.store.searches import SearchFolder, TrialRecord
from orchestrator.tuning.space import Space

# A rate whose NLL is within this share of a rung's best, plus this many nats, is never hopeless.
MARGIN_SHARE, MARGIN_NATS = 0.05, 0.01


class FirstFailure(tune.Stopper):
    failed = False

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        self.failed |= "failure" in result
        return self.failed

    def stop_all(self) -> bool:
        return self.failed


class ASHAWithMargin(ASHAScheduler):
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


class Progress(tune.Callback):
    """Shows the trials, and stops them if nodes do not come or a trial keeps losing its worker."""

    def __init__(self, display: Display, capacity: Capacity, stopper: FirstFailure) -> None:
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
        run_log, name = self._display.run_log, f"lr {trial.config['lr']:g}"
        run_log.activity.lost_workers += 1
        run_log.log(f"A worker was lost: {trial.get_error()}")
        self._losses[trial.trial_id] += 1
        if self._losses[trial.trial_id] < ATTEMPTS:
            self._display.note(f"{name}: lost its worker, and resumes from its checkpoint")
            return
        self._stopper.failed = True
        self.error = lost_too_often(f"the trial of {name} lost its worker")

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

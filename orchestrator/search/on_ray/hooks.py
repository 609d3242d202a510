"""Adapters through which Ray Tune calls a `Search`. They all run in the driver."""

import sys
from dataclasses import fields
from typing import Any

from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from members import MultiswagError
from orchestrator.actor.worker import Paused
from orchestrator.coordinator.on_ray.capacity import Capacity
from orchestrator.coordinator.on_ray.engine import RayEngine
from orchestrator.coordinator.retries import Retries
from orchestrator.distributed.failures import UnusableGPU
from orchestrator.search.trial import ScheduledTrial, TrialUpdate
from orchestrator.search.trials import Search

# The status of a trial that has left its worker, and will go on.
LEFT = "waiting for another worker"


class _PickledEmpty:
    """Tune pickles its hooks for a restore that is never used, but they hold the folder's lock."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class FirstFailure(tune.Stopper):
    """Stops every trial once one has reported an error."""

    failed = False

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        self.failed |= "failure" in result
        return self.failed

    def stop_all(self) -> bool:
        return self.failed


class TrialScheduler(_PickledEmpty, FIFOScheduler):
    """Stops trials early, and frees the workers that other drivers are owed."""

    def __init__(self, search: Search, capacity: Capacity) -> None:
        super().__init__()
        self._search, self._capacity = search, capacity

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        running = sum(trial.status == trial.RUNNING for trial in tune_controller.get_live_trials())
        if running >= self._capacity.share():
            # Tune keeps a worker for a trial that may come, and has no public way to free it.
            tune_controller._cleanup_cached_actors(force_all=True)
        return super().choose_trial_to_run(tune_controller)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        stops = self._search.stops_early(trial.config["name"], _update(result))
        return self.STOP if stops else self.CONTINUE


class NextTrial(_PickledEmpty, Searcher):
    """Gives Tune the search's trials as they become ready, at most `at_once` at a time.

    Tune retries a trial with the same request. So one that must leave its node ends, and is given
    again as a new one.
    """

    def __init__(self, search: Search, at_once: int, progress: "Progress") -> None:
        super().__init__(metric="share", mode="max")
        self._search, self._at_once, self._progress = search, at_once, progress
        self._names: dict[str, str] = {}

    def suggest(self, trial_id: str) -> Any:
        if not (self._search.has_more or self._names) or self._progress.stopper.failed:
            return self.FINISHED
        if len(self._names) >= min(self._at_once, self._progress.most_trials):
            return None
        try:
            spec = self._search.next_trial(self._at_once)
        except MultiswagError as error:
            self._progress.fail(error)
            return self.FINISHED
        if spec:
            self._names[trial_id] = spec.name
        return spec and {"name": spec.name, "labels": self._progress.engine.capacity.nodes.selector}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self._search.end(name := self._names.pop(trial_id, ""))
        if name in self._progress.incidents:
            self._progress.recover(name)
            self._search.put_back(name)


class Progress(_PickledEmpty, tune.Callback):
    """Shows the trials, and stops them if nodes do not come or a trial keeps losing its worker."""

    def __init__(self, search: Search, engine: RayEngine) -> None:
        self.error: MultiswagError | None = None
        # Why a trial has left its worker, and that worker's node, by the trial's name.
        self.incidents: dict[str, tuple[Exception, str]] = {}
        self._search, self.engine, self.stopper = search, engine, FirstFailure()
        self._retries: dict[str, Retries] = {}

    @property
    def most_trials(self) -> int:
        """One trial waits beyond those that fit, so that Tune keeps a finished one's worker."""
        capacity = self.engine.capacity
        if capacity.is_autoscaling and capacity.slots() <= capacity.share():
            return sys.maxsize
        return min(capacity.slots() + 1, capacity.share())

    def retries(self, name: str) -> Retries:
        title = self._search.specs[name].title
        return self._retries.setdefault(name, Retries(title, ScheduledTrial, self._search.display))

    def recover(self, name: str, error: Exception | None = None) -> None:
        """Account for a trial that has left its worker, or stop the search if it may not go on."""
        error, node = self.incidents.pop(name, (error, ""))
        capacity = self.engine.capacity
        try:
            capacity.nodes.blame(error, node, capacity.request)
            if isinstance(error, Paused):
                self.retries(name).paused(str(error))
            elif not isinstance(error, UnusableGPU):
                self._search.display.lost_worker(error)
                self.engine.metrics.lost()
                self.retries(name).lost(error, node)
        except MultiswagError as last:
            self.fail(last)

    def fail(self, error: MultiswagError) -> None:
        self.error, self.stopper.failed = error, True

    def on_step_begin(self, iteration: int, trials: Any, **info: Any) -> None:
        running = sum(trial.status == trial.RUNNING for trial in trials)
        self.engine.output.deliver()
        self.engine.metrics.busy(running)
        try:
            self.engine.capacity.watch(1, self._search.unended, running)
        except MultiswagError as error:
            self.fail(error)

    def on_trial_recover(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self.recover(trial.config["name"], trial.get_error())

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        name = trial.config["name"]
        if result["status"] != LEFT and self._search.show(name, _update(result)):
            self.retries(name).lost_on.clear()

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        if trial.last_result.get("status", LEFT) != LEFT:
            self._search.show_end(trial.config["name"], _update(trial.last_result))


def _update(result: dict[str, Any]) -> TrialUpdate:
    return TrialUpdate(**{field.name: result[field.name] for field in fields(TrialUpdate)})

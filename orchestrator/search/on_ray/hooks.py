"""Adapters through which Ray Tune calls a `Search`. They all run in the driver."""

from collections import Counter
from dataclasses import fields
from typing import Any

from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from members import MultiswagError
from orchestrator.coordinator.on_ray.capacity import Capacity
from orchestrator.coordinator.scheduler import ATTEMPTS, LostTooOften
from orchestrator.search.trial import TrialUpdate
from orchestrator.search.trials import Search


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


class EarlyStopping(_PickledEmpty, FIFOScheduler):
    def __init__(self, search: Search) -> None:
        super().__init__()
        self._search = search

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        stops = self._search.stops_early(trial.config["name"], _update(result))
        return self.STOP if stops else self.CONTINUE


class NextTrial(_PickledEmpty, Searcher):
    """Gives Tune the search's trials as they become ready, at most `at_once` at a time."""

    def __init__(self, search: Search, at_once: int, progress: "Progress") -> None:
        super().__init__(metric="share", mode="max")
        self._search, self._at_once, self._progress = search, at_once, progress
        self._names: dict[str, str] = {}

    def suggest(self, trial_id: str) -> Any:
        if not self._search.has_more or self._progress.failed:
            return self.FINISHED
        if len(self._names) >= self._at_once:
            return None
        try:
            spec = self._search.next_trial(self._at_once)
        except MultiswagError as error:
            self._progress.fail(error)
            return self.FINISHED
        if spec:
            self._names[trial_id] = spec.name
        return spec and {"name": spec.name}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self._search.end(self._names.pop(trial_id, ""))


class Progress(_PickledEmpty, tune.Callback):
    """Shows the trials, and stops them if nodes do not come or a trial keeps losing its worker."""

    def __init__(self, search: Search, capacity: Capacity, stopper: FirstFailure) -> None:
        self.error: MultiswagError | None = None
        self._search, self._capacity, self._stopper = search, capacity, stopper
        self._furthest: dict[str, float] = {}
        self._lost_workers: Counter[str] = Counter()

    @property
    def failed(self) -> bool:
        return self._stopper.failed

    def fail(self, error: MultiswagError) -> None:
        self.error, self._stopper.failed = error, True

    def on_step_begin(self, iteration: int, trials: Any, **info: Any) -> None:
        try:
            self._capacity.watch(working=any(trial.status == trial.RUNNING for trial in trials))
        except MultiswagError as error:
            self.fail(error)

    def on_trial_recover(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        display, name = self._search.display, self._search.specs[trial.config["name"]].label
        display.lost_worker(trial.get_error())
        self._lost_workers[trial.trial_id] += 1
        if self._lost_workers[trial.trial_id] < ATTEMPTS:
            display.note(f"{name}: lost its worker, and resumes from its checkpoint")
            return
        self.fail(LostTooOften.of(f"the trial of {name}", "resources.workers"))

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        if result["share"] > self._furthest.get(trial.trial_id, 0):
            self._furthest[trial.trial_id], self._lost_workers[trial.trial_id] = result["share"], 0
        self._search.show(trial.config["name"], _update(result))

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        if "status" in trial.last_result:
            self._search.show_end(trial.config["name"], _update(trial.last_result))


def _update(result: dict[str, Any]) -> TrialUpdate:
    return TrialUpdate(**{field.name: result[field.name] for field in fields(TrialUpdate)})

"""Log to one MLflow run, which is found again by a tag.

Only a client is used, so a run that the user's own code has started is left alone.
"""

import re
import time
from collections import defaultdict
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from orchestrator.settings.tracking import SQLITE
from orchestrator.store.run_log import Ending
from orchestrator.tracking.interface import Reading, TrackedRun, Tracker

ID_TAG = "multiswag.id"
LONGEST_VALUE = 5000
STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}


class MLflow(Tracker):
    NAME = "MLflow"

    def __init__(self, uri: str, experiment: str) -> None:
        self._uri, self._experiment = uri, experiment
        self._last: dict[int | None, list[Reading]] = defaultdict(list)

    def create_store(self) -> None:
        if self._uri.startswith(SQLITE):
            file = Path(self._uri.removeprefix(SQLITE).partition("?")[0])
            file.parent.mkdir(parents=True, exist_ok=True)
            # MLflow takes seconds to create its tables, and two runs at once would break them.
            with FileLock(file.with_name(f".{file.name}.lock")):
                MlflowClient(self._uri)

    def open(self, run: TrackedRun) -> None:
        self._client = client = MlflowClient(self._uri)
        experiment = self._experiment_id()
        if found := client.search_runs([experiment], f"tags.`{ID_TAG}` = '{run.id}'"):
            stored = found[0]
            client.update_run(stored.info.run_id, status="RUNNING")
        else:
            stored = client.create_run(experiment, tags={ID_TAG: run.id}, run_name=run.name)
        self._run_id = stored.info.run_id
        self._log_settings(run, stored)
        for metric in stored.data.to_proto().metrics:  # `data.metrics` lacks the steps.
            match = re.fullmatch(r"(.*)/member_(\d+)", metric.key)
            name, member = (match[1], int(match[2])) if match else (metric.key, None)
            self._last[member].append(Reading(name, metric.step, metric.value))

    def last_points(self, member: int | None) -> list[Reading]:
        return self._last[member]

    def write(self, member: int | None, points: list[Reading]) -> None:
        suffix, now = "" if member is None else f"/member_{member:03d}", time.time_ns() // 10**6
        metrics = [Metric(one.name + suffix, one.value, now, one.step) for one in points]
        self._client.log_batch(self._run_id, metrics, synchronous=True)

    def close(self, ending: Ending) -> None:
        self._client.set_terminated(self._run_id, STATUSES[ending])

    def _experiment_id(self) -> str:
        if found := self._client.get_experiment_by_name(self._experiment):
            return found.experiment_id
        try:
            return self._client.create_experiment(self._experiment)
        except MlflowException:  # Another run may just have created it.
            if found := self._client.get_experiment_by_name(self._experiment):
                return found.experiment_id
            raise

    def _log_settings(self, run: TrackedRun, stored: Run) -> None:
        """MLflow never changes a parameter, so a setting's later value becomes a tag."""
        now = {key: str(value)[:LONGEST_VALUE] for key, value in run.settings.items()}
        first, tags = stored.data.params, stored.data.tags
        params = [Param(key, value) for key, value in now.items() if key not in first]
        changed = [
            RunTag(f"changed.{key}", now.get(key, "absent"))
            for key in first
            if now.get(key, "absent") != tags.get(f"changed.{key}", first[key])
        ]
        self._client.log_batch(self._run_id, params=params, tags=changed, synchronous=True)

"""The trackers that an experiment asks for, and what a run tells them."""

import math
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from numbers import Real
from typing import Any

import pandas as pd

from members.errors import InputError
from members.redaction import redacted_settings
from orchestrator.conditions import CLEAN
from orchestrator.settings import Experiment
from orchestrator.settings.tracking import FROM_ENVIRONMENT, Tracking
from orchestrator.store.folder import Folder
from orchestrator.store.phases import Epoch, TrainingUpdate
from orchestrator.store.run_log import Ending
from orchestrator.store.runs import RunFolder
from orchestrator.tracking.feed import Feed
from orchestrator.tracking.interface import Reading, TrackedRun, Tracker

# MLflow's names have at most 250 characters, and a phase and a member are added to these.
LONGEST_NAME = 150
# Above this, a float does not hold every whole number.
LARGEST_EXACT = 2**53


class RunTracking:
    """Tracks one run. A missing package is refused at once, but a later fault only gives a note."""

    def __init__(self, experiment: Experiment, folder: Folder, phases: Iterable[str]) -> None:
        self._experiment, self._folder, self._phases = experiment, folder, list(phases)
        self._trackers = trackers_for(experiment, folder)
        self._feeds: list[Feed] = []
        self._is_choosing = False

    @contextmanager
    def started(self, note: Callable[[str], None]) -> Iterator[None]:
        """Track while the folder is held, starting with the curves that it already has."""
        folder, settings = self._folder, self._experiment.tracking
        if not self._trackers:
            if settings.tensorboard or settings.mlflow:
                note("A search is not tracked: [tracking] goes into best.toml, for the run")
            yield
            return
        run = self._run(folder.record["to_choose"])
        self._is_choosing = run.is_choosing
        self._feeds = [Feed(tracker, run, note) for tracker in self._trackers]
        ending: Ending = "failed"
        try:
            self.send_stored_curves()
            yield
            ending = "finished"
        except (KeyboardInterrupt, SystemExit):
            ending = "interrupted"
            raise
        finally:
            feeds, self._feeds = self._feeds, []
            # A note that cannot be logged must not hide why the run ended.
            for feed in feeds:
                with suppress(OSError):
                    feed.end(ending)
            for feed in feeds:
                with suppress(OSError):
                    feed.wait()

    def send_choice(self, experiment: Experiment) -> None:
        """Send the settings that were held back, and the chosen rate's curves as SWAG's."""
        if self._is_choosing:
            self._experiment, self._is_choosing = experiment, False
            for feed in self._feeds:
                feed.open(self._run([]))
            self.send_stored_curves()

    def send_stored_curves(self) -> None:
        for feed in self._feeds:
            for member in range(self._experiment.ensemble.members):
                feed.curves(member, "every phase", partial(self._stored_points, member))

    def send_update(self, member: int, update: TrainingUpdate) -> None:
        for feed in self._feeds:
            points = partial(curve_points, update.phase, list(update.history))
            feed.curves(member, update.phase, points)

    def send_scores(self, results: pd.DataFrame) -> None:
        for feed in self._feeds:
            feed.scores(partial(final_scores, results))

    def _run(self, to_choose: list[str]) -> TrackedRun:
        known = {k: v for k, v in parameters(self._experiment).items() if k not in to_choose}
        return TrackedRun(self._folder.record["id"], self._folder.path.name, known, bool(to_choose))

    def _stored_points(self, member: int) -> Iterator[Reading]:
        for phase in self._phases:
            yield from curve_points(phase, self._folder.history(member, phase))


def trackers_for(experiment: Experiment, folder: Folder) -> list[Tracker]:
    """Create the trackers, and import their libraries: on a feed's thread that could race."""
    trackers: list[Tracker] = []
    settings = experiment.tracking if isinstance(folder, RunFolder) else Tracking()
    if settings.tensorboard:
        _require("tracking.tensorboard", "tensorboard", "tensorboard")
        from orchestrator.tracking.to_tensorboard import TensorBoard

        trackers.append(TensorBoard(settings.tensorboard))
    if uri := settings.mlflow:
        if uri == FROM_ENVIRONMENT and not (uri := os.environ.get("MLFLOW_TRACKING_URI")):
            raise InputError(f'tracking.mlflow: is "{FROM_ENVIRONMENT}": set MLFLOW_TRACKING_URI')
        # MLflow starts its telemetry on import, and prints links where our results go.
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
        in_database = uri.startswith(("sqlite", "postgresql", "mysql", "mssql"))
        for module in ("mlflow", "sqlalchemy", "alembic") if in_database else ("mlflow",):
            _require("tracking.mlflow", module, "mlflow-skinny sqlalchemy alembic")
        from orchestrator.tracking.to_mlflow import MLflow

        trackers.append(MLflow(uri, settings.mlflow_experiment or "multiswag"))
    return trackers


def _require(key: str, module: str, packages: str) -> None:
    try:
        import_module(module)
    except ImportError as error:
        problem = "is not installed" if error.name == module else f"cannot be imported ({error})"
        raise InputError(
            f'{key}: {module} {problem}; run `pip install {packages}`, or set {key} = ""'
        ) from None


def curve_points(phase: str, history: list[Epoch]) -> Iterator[Reading]:
    """Yield the finite numbers. A line's step is its epoch, or else one more than the last."""
    step = -1
    for line in history:
        numbers = {key: _number(value) for key, value in line.items()}
        epoch = numbers.pop("epoch", math.nan)
        step = int(epoch) if epoch.is_integer() and step < epoch < LARGEST_EXACT else step + 1
        for key, value in numbers.items():
            if math.isfinite(value):
                yield Reading(f"{phase}/{safe_name(str(key))}", step, value)


def _number(value: object) -> float:
    return float(value) if isinstance(value, Real) else math.nan


def final_scores(results: pd.DataFrame) -> dict[str, float]:
    """Return each method's scores with all its members, from the rows of `results.csv`."""
    whole = results[results["members"] == results.groupby("method")["members"].transform("max")]
    scores = {}
    for row in whole.dropna(subset="value").to_dict("records"):
        condition = f"{row['shift']}_{row['severity']}" if row["severity"] else row["shift"]
        condition = "clean" if condition == CLEAN.shift else condition
        if math.isfinite(row["value"]):
            name = safe_name(f"{row['method']}/{condition}/{row['metric']}")
            scores[f"scores/{name}"] = float(row["value"])
    return scores


def parameters(experiment: Experiment) -> dict[str, Any]:
    """Return the settings that have a value and concern a run, as numbers, booleans and text."""
    found = {}
    for key, value in redacted_settings(experiment.flat()).items():
        if value not in (None, [], {}) and not key.startswith(("tracking.", "tune.")):
            is_number = isinstance(value, int | float) and abs(value) < LARGEST_EXACT
            found[key] = value if is_number else str(value)
    return found


def safe_name(name: str) -> str:
    """Replace what MLflow refuses in a name. A checksum keeps changed names apart."""
    parts = (re.sub(r"[^\w.\- ]", "_", part).strip(". ") or "_" for part in name.split("/"))
    safe = "/".join(parts)[:LONGEST_NAME].rstrip("/")
    return name if safe == name else f"{safe}-{zlib.crc32(name.encode(errors='replace')):08x}"

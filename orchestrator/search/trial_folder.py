"""The driver's side of a trial's files, which only the trial's latest attempt may use."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from members.errors import StorageError
from members.evaluation.calibration.cross_fitting import RowScores
from orchestrator.actor.initial_weights import InitialWeights
from orchestrator.actor.sources import source_of
from orchestrator.coordinator.reuse import ReuseNote, reuse_phases
from orchestrator.methods import SWAG
from orchestrator.search.candidates import Candidate
from orchestrator.search.spec import TrialSpec
from orchestrator.store.phases import Resume, TrainingUpdate
from orchestrator.store.searches import SearchFolder, TrialRecord


class TrialFolder:
    """All that a trial asks of the driver. `folder` is the search's, or its inner one."""

    # Decides, from an update, whether the trial stops there. Ray Tune asks the search instead.
    must_stop: Callable[[Any], bool]

    def __init__(self, spec: TrialSpec, search: SearchFolder, folder: SearchFolder) -> None:
        self._spec, self._search, self._folder = spec, search, folder
        self._initial = InitialWeights(spec.plan, folder)

    def prepare(self, sources: list[str]) -> Iterator[ReuseNote]:
        """Fetch what training starts from, and copy what `sources` have. Yield messages."""
        spec, plan = self._spec, self._spec.plan
        source_of(plan).forget_incomplete(self._folder)
        if not self.untrained():
            return
        self._initial.store_base()
        if sources:
            plan = replace(plan, experiment=plan.experiment.override({"reuse": sources}))
            rates = {spec.stored_as: spec.lr} if spec.phase == SWAG and spec.lr else {}
            yield from reuse_phases(plan, self._folder, rates)
        self._initial.fetch(self.untrained())

    def read_record(self) -> TrialRecord:
        return self._spec.record_in(self._search)

    def write_record(self, record: TrialRecord) -> None:
        self._search.write_trial(record)

    def write_row_scores(self, method: str, one: Candidate, scores: RowScores) -> None:
        self._search.write_row_scores(self._spec.name, method, one, scores)

    def pretraining_failure(self) -> str:
        """Say why the trial's pretraining diverged, if it did."""
        record = self._spec.after and self._spec.after.record_in(self._search)
        return f"in pretraining, {record.reason}" if record and record.status == "diverged" else ""

    def untrained(self) -> list[int]:
        members = range(self._spec.tune.members)
        return [m for m in members if self._folder.missing_phases(m, [self._spec.stored_as])]

    def resume(self, member: int) -> Resume:
        return self._initial.resume(member)

    def commit(self, member: int, update: TrainingUpdate) -> None:
        self._folder.commit(member, update.phase, update)


class Attempts:
    """Numbers the attempts at each `running` trial, since one that seemed lost may go on."""

    def __init__(self, running: dict[str, TrialFolder]) -> None:
        self._running = running
        self._latest: Counter[str] = Counter()
        self._locks: dict[str, threading.Lock] = {}

    def begin(self, name: str) -> int:
        with self._locks.setdefault(name, threading.Lock()):
            self._latest[name] += 1
            return self._latest[name]

    def call(self, name: str, attempt: int, method: str, *arguments: Any) -> Any:
        with self._locks[name]:
            folder = self._running.get(name)
            if attempt != self._latest[name] or folder is None:
                raise StorageError(f"another worker has taken over the trial {name}")
            return getattr(folder, method)(*arguments)


class AttemptFolder:
    """Stands for the `TrialFolder` in one attempt. `attempts` may be a proxy."""

    def __init__(self, attempts: Attempts, name: str) -> None:
        self._call = partial(attempts.call, name, attempts.begin(name))

    def __getattr__(self, method: str) -> Any:
        return partial(self._call, method)

"""A trial: train one phase at one set of settings, then score its methods on validation data."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from members.errors import DivergedError
from members.likelihoods.averaging import Average
from members.posteriors.posterior import relative_to
from orchestrator.actor.loop import PhaseTrainer, TrainingUpdates, train_until
from orchestrator.actor.sources import source_of
from orchestrator.actor.worker import Send, Task, TaskStopped, Worker
from orchestrator.methods import METHODS, OWN
from orchestrator.search.candidates import Candidate, key_of
from orchestrator.search.scoring import TrialScorer
from orchestrator.search.spec import TrialSpec
from orchestrator.search.trial_folder import AttemptFolder, Attempts, TrialFolder
from orchestrator.store.searches import TrialRecord


@dataclass(frozen=True)
class TrialUpdate:
    """A trial's progress, with `share` from 0 to 1.

    `rung` is set at an epoch where ASHA may stop the trial, and `nll` is then the SWA weights'.
    """

    status: str
    share: float
    rung: int | None = None
    nll: float = math.inf


def run_trial(spec: TrialSpec, folder: TrialFolder, worker: Worker, send: Send) -> None:
    """Send `TrialUpdate`s until the trial ends, or `send` stops it. All state is in `folder`."""
    with suppress(TaskStopped):
        _Trial(spec, folder, worker, send).run()


@dataclass(frozen=True)
class ScheduledTrial(Task[None]):
    """A trial that the scheduler runs, and not Ray Tune. `attempts` may be a proxy."""

    spec: TrialSpec
    attempts: Attempts

    ON_RETRY = "resumes from its checkpoint"
    MEMORY_SETTINGS = "resources.workers"

    @property
    def label(self) -> str:
        return self.spec.title

    def run(self, worker: Worker, send: Send) -> None:
        folder: Any = AttemptFolder(self.attempts, self.spec.name)

        def report(update: TrialUpdate) -> None:
            send(update)
            if folder.must_stop(update):
                raise TaskStopped

        run_trial(self.spec, folder, worker, report)


class _Trial:
    """Trains its members in turn, so that one is in memory."""

    def __init__(self, spec: TrialSpec, folder: TrialFolder, worker: Worker, send: Send) -> None:
        self.spec, self.folder, self.worker, self.send = spec, folder, worker, send
        self.plan = spec.plan
        self._trained = dict.fromkeys(range(spec.tune.members), 0.0)

    @cached_property
    def scorer(self) -> TrialScorer:
        return TrialScorer(self.spec, self.worker)

    def run(self) -> None:
        record = self.folder.read_record()
        record.status = "unfinished"
        self.folder.write_record(record)
        try:
            if failure := self.folder.pretraining_failure():
                raise DivergedError(failure)
            self._train(record)
            if self.spec.methods:
                self._score(record)
            record.status = "finished"
        except DivergedError as error:
            record.status, record.reason = "diverged", str(error)
        self.folder.write_record(record)
        self.send(TrialUpdate(record.status, 1))

    def _train(self, record: TrialRecord) -> None:
        untrained = self.folder.untrained()
        # Once a member has finished, its weights at the rungs are gone.
        if len(untrained) == len(self._trained):
            for rung in self.spec.rungs:
                if rung not in record.rungs and self._epochs_saved() <= rung:
                    self._train_to_rung(record, rung)
        for member in untrained:
            resumes = {member: self.folder.resume(member)}
            source_of(self.plan).train(self.worker, resumes, self._accept)

    def _epochs_saved(self) -> int:
        checkpoint = self.folder.resume(0).checkpoint
        return len(checkpoint.metadata["history"]) if checkpoint else 0

    def _train_to_rung(self, record: TrialRecord, rung: int) -> None:
        """Train all members to the rung, and report their NLL: other metrics are too coarse."""
        average = Average()
        for member in self._trained:
            phase = PhaseTrainer(self.plan, self.worker, self.spec.stored_as, member)
            phase.start_from(self.folder.resume(member).checkpoint)
            for updates in train_until([phase], rung):
                self._accept(updates)
            assert phase.swag
            # `last_posterior` consumes the moments, which is safe: a checkpoint was just written.
            mean = phase.swag.last_posterior().at_mean()
            mean = relative_to(self.worker.base, mean, phase.trainer.model)
            del phase
            average.add(self.scorer.predict_mean(member, mean))
        metrics = self.scorer.metrics(average.result(), only=["nll"])
        nll = record.rungs[rung] = self.spec.objective(metrics, "nll")
        self.folder.write_record(record)
        self.send(TrialUpdate(f"SWA NLL {nll:.4f} at epoch {rung}", self._done(), rung, nll))

    def _accept(self, updates: TrainingUpdates) -> None:
        ((member, update),) = updates.items()
        if update.has_files:
            self.folder.commit(member, update)
        if epochs := self.plan.recipes[self.spec.stored_as].epochs:
            self._trained[member] = update.epochs / epochs
            status = f"epoch {int(update.epochs)}/{epochs}"
        else:  # How far the user's function has to go is not known, but a file shows progress.
            if update.has_files:
                self._trained[member] = 1 if update.result else update.epochs / (update.epochs + 20)
            status = "training"
        self.send(TrialUpdate(f"member {member}: {status}", self._done()))

    def _score(self, record: TrialRecord) -> None:
        if self.spec.phase == OWN:
            record.lacking, record.scale = self.scorer.lacking(), self.scorer.default_scale()
        # A tempered method has the predictions of the one that it tempers.
        work: dict[tuple[str, str], tuple[Candidate, list[str]]] = {}
        for method in self.spec.methods:
            for one, metrics in self.spec.scores(record, method):
                if metrics is None:
                    key = METHODS[method].stored_as, key_of(one)
                    work.setdefault(key, (one, []))[1].append(method)
        for count, (one, methods) in enumerate(work.values()):
            self.send(TrialUpdate(f"scoring {len(work)} settings", (1 + count / len(work)) / 2))
            try:
                found = self.scorer.score(methods, one)
            except DivergedError as error:
                found, record.reason = {}, str(error)
            for method in methods:
                entry: dict[str, Any] = {"method": method, "slice": one, "metrics": {}}
                if scores := found.get(method):
                    self.folder.write_row_scores(method, one, scores.rows)
                    entry |= {"metrics": scores.metrics, "without_fold": scores.without_fold}
                record.scores.append(entry)
            self.folder.write_record(record)

    def _done(self) -> float:
        return fmean(self._trained.values()) / 2

"""A trial: train one phase at one set of settings, then score its methods on validation data."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import fmean
from typing import Any

import torch

from members.errors import DivergedError
from members.likelihoods.averaging import Average
from members.posteriors.posterior import relative_to
from orchestrator.actor.loop import PhaseTrainer, TrainingUpdates
from orchestrator.actor.own.function import call_function, in_thread
from orchestrator.data import Dataset
from orchestrator.methods import METHODS, OWN
from orchestrator.search.candidates import key_of
from orchestrator.search.scoring import TrialScorer
from orchestrator.search.spec import TrialSpec
from orchestrator.search.trial_folder import TrialFolder, storage_of
from orchestrator.search.variant import Slice
from orchestrator.store.base_copies import fetch_base
from orchestrator.store.searches import TrialRecord
from orchestrator.store.storage import Storage


@dataclass(frozen=True)
class TrialUpdate:
    """A trial's progress, with `share` from 0 to 1.

    `rung` is set at an epoch where ASHA may stop the trial, and `nll` is then the SWA weights'.
    """

    status: str
    share: float
    rung: int | None = None
    nll: float = math.inf


class Trial:
    """Trains its members in turn, so that one is in memory. The folder holds all its state.

    If `watch` is given, the user's function runs in this thread, and its updates go there.
    """

    def __init__(
        self,
        spec: TrialSpec,
        data: Dataset,
        folder: TrialFolder,
        storage: Storage,
        device: torch.device,
        watch: Callable[[TrialUpdate], None] | None = None,
    ) -> None:
        self.spec, self.data, self.folder = spec, data, folder
        self.storage = storage_of(spec, storage)
        self.device, self._watch = device, watch
        self.plan = spec.plan
        self.members = range(spec.tune.members)
        self.epochs = self.plan.recipes[spec.phase].epochs
        self.base = fetch_base(self.storage)
        self._trained = dict.fromkeys(self.members, 0.0)

    @cached_property
    def scorer(self) -> TrialScorer:
        return TrialScorer(self.spec, self.data, self.storage, self.base, self.device)

    def run(self) -> Iterator[TrialUpdate]:
        record = self.folder.read_record()
        record.status = "unfinished"
        self.folder.write_record(record)
        try:
            if failure := self.folder.pretraining_failure():
                raise DivergedError(failure)
            yield from self._call_function() if self.spec.phase == OWN else self._train(record)
            if self.spec.methods:
                yield from self._score(record)
            record.status = "finished"
        except DivergedError as error:
            record.status, record.reason = "diverged", str(error)
        self.folder.write_record(record)
        yield TrialUpdate(record.status, 1)

    def _train(self, record: TrialRecord) -> Iterator[TrialUpdate]:
        untrained = self.folder.untrained()
        # Once a member has finished, its weights at the rungs are gone.
        if len(untrained) == len(self.members):
            for rung in self.spec.rungs:
                if rung not in record.rungs and self._epochs_saved() <= rung:
                    yield from self._train_to_rung(record, rung)
        for member in untrained:
            yield from self._advance(member, self._resumed(member), until=self.epochs)

    def _epochs_saved(self) -> int:
        checkpoint = self.folder.resume(0).checkpoint
        return len(checkpoint.metadata["history"]) if checkpoint else 0

    def _train_to_rung(self, record: TrialRecord, rung: int) -> Iterator[TrialUpdate]:
        """Train all members to the rung, and report their NLL: other metrics are too coarse."""
        average = Average()
        for member in self.members:
            phase = self._resumed(member)
            yield from self._advance(member, phase, until=rung)
            assert phase.swag
            # `last_posterior` consumes the moments, which is safe: a checkpoint was just written.
            mean = relative_to(
                self.base, phase.swag.last_posterior().at_mean(), phase.trainer.model
            )
            del phase
            average.add(self.scorer.predict("multiswag", member, mean, draws=1))
        nll = record.rungs[rung] = self.spec.objective(self.scorer.metrics(average.result()), "nll")
        self.folder.write_record(record)
        yield TrialUpdate(f"SWA NLL {nll:.4f} at epoch {rung}", self._done(), rung=rung, nll=nll)

    def _resumed(self, member: int) -> PhaseTrainer:
        resume, spec = self.folder.resume(member), self.spec
        phase = PhaseTrainer(
            *(self.plan, self.data, spec.phase, member, self.device, self.base),
            start=resume.start,
            stored_as=spec.stored_as,
        )
        phase.start_from(self.storage, resume.checkpoint)
        return phase

    def _advance(self, member: int, phase: PhaseTrainer, until: int) -> Iterator[TrialUpdate]:
        for update in phase.run(self.storage, until):
            if update.has_files:
                self.folder.commit(member, update)
            self._trained[member] = update.epochs / max(self.epochs, 1)
            yield TrialUpdate(
                f"member {member}: epoch {int(update.epochs)}/{self.epochs}", self._done()
            )

    def _call_function(self) -> Iterator[TrialUpdate]:
        for member in self.folder.untrained():
            resume = self.folder.resume(member)
            work = partial(
                call_function, self.plan, self.data, member, resume, self.storage, self.device
            )
            if watch := self._watch:
                work(lambda updates: watch(self._accept(updates)))
            else:
                yield from map(self._accept, in_thread(work, self.device))
            self._trained[member] = 1
            yield TrialUpdate(f"member {member} is trained", self._done())

    def _accept(self, updates: TrainingUpdates) -> TrialUpdate:
        ((member, update),) = updates.items()
        if update.has_files:
            self.folder.commit(member, update)
        if update.checkpoint:  # How far the function has to go is not known, but it has moved on.
            self._trained[member] = update.epochs / (update.epochs + 20)
        return TrialUpdate(f"member {member}: training", self._done())

    def _score(self, record: TrialRecord) -> Iterator[TrialUpdate]:
        if self.spec.phase == OWN:
            record.lacking, record.scale = self.scorer.lacking(), self.scorer.default_scale()
        # A tempered method has the predictions of the one that it tempers.
        work: dict[tuple[str, str], tuple[Slice, list[str]]] = {}
        for method in self.spec.methods:
            for one, metrics in self.spec.scores(record, method):
                if metrics is None:
                    key = METHODS[method].stored_as, key_of(one)
                    work.setdefault(key, (one, []))[1].append(method)
        for count, (one, methods) in enumerate(work.values()):
            yield TrialUpdate(f"scoring {len(work)} settings", (1 + count / len(work)) / 2)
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

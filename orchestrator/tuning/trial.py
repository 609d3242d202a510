"""A trial: train the SWAG phase at one learning rate, then score it on validation data."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean

import torch

from members import Posterior
from members.errors import DivergedError
from members.evaluation.metrics import METRICS, SCORES
from members.likelihoods.averaging import Average, Predictive
from orchestrator.data import Dataset
from orchestrator.evaluation.scoring import Scorer, Shard
from orchestrator.methods import SWAG
from orchestrator.planning.plan import SUMMARY_COPIES
from orchestrator.store.searches import SearchFolder, TrialRecord, trial_phase
from orchestrator.training.member import PhaseTrainer
from orchestrator.tuning.space import Space, column
from orchestrator.tuning.trial_state import is_due, scores_of, trial_loss


@dataclass(frozen=True)
class TrialUpdate:
    """A trial's progress, with `share` from 0 to 1.

    The last update has the `loss`. One at an early-stopping `rung` has the SWA weights' `nll`.
    """

    status: str
    share: float
    loss: float = math.inf
    rung: int | None = None
    nll: float = math.inf


class Trial:
    """Trains its members in turn, so that one is in memory. The folder holds all its state."""

    def __init__(
        self, space: Space, data: Dataset, folder: SearchFolder, lr: float, device: torch.device
    ) -> None:
        self.space = space
        self.data = data
        self.folder = folder
        self.device = device
        self.lr = lr
        self.plan = space.plan_at(lr)
        self.phase_name = trial_phase(lr)
        self.members = range(space.tune.members)
        self.epochs = space.experiment.swag.epochs
        self.scorer = Scorer(self.plan, data, "validation", space.conditions, device)
        self.targets = data.targets("validation", space.experiment.evaluate.batch_size)
        self._trained = dict.fromkeys(self.members, 0.0)

    def run(self) -> Iterator[TrialUpdate]:
        record = self.folder.read_trial(self.lr)
        if is_due(self.space, record):
            record.status = "unfinished"
            self.folder.write_trial(record)
            try:
                yield from self._train(record)
                yield from self._score(record)
                record.status = "finished"
            except DivergedError as error:
                record.status, record.reason = "diverged", str(error)
            self.folder.write_trial(record)
        yield TrialUpdate(record.status, 1, trial_loss(self.space, record))

    def _train(self, record: TrialRecord) -> Iterator[TrialUpdate]:
        untrained = [m for m in self.members if self.folder.missing_phases(m, [self.phase_name])]
        # Once a member has finished, its weights at the rungs are gone.
        if len(untrained) == len(self.members):
            for rung in self.space.rungs:
                if rung not in record.rungs and len(self._resumed(0).history) <= rung:
                    yield from self._train_to_rung(record, rung)
        for member in untrained:
            yield from self._advance(member, self._resumed(member), until=self.epochs)

    def _train_to_rung(self, record: TrialRecord, rung: int) -> Iterator[TrialUpdate]:
        """Train all members to the rung, and report their NLL: other metrics are too coarse."""
        average = Average()
        for member in self.members:
            phase = self._resumed(member)
            yield from self._advance(member, phase, until=rung)
            assert phase.swag
            average.add(self._predict(member, phase.swag.posterior().at_mean(), draws=1))
        nll = record.rungs[rung] = self.space.objective(self._metrics(average.result()), "nll")
        self.folder.write_trial(record)
        yield TrialUpdate(f"SWA NLL {nll:.4f} at epoch {rung}", self._done(), rung=rung, nll=nll)

    def _resumed(self, member: int) -> PhaseTrainer:
        resume = self.folder.resume(member, [self.phase_name])
        phase = PhaseTrainer(self.plan, self.data, SWAG, member, self.device)
        phase.start_from(resume.pretrained, resume.checkpoint)
        return phase

    def _advance(self, member: int, phase: PhaseTrainer, until: int) -> Iterator[TrialUpdate]:
        for update in phase.run(until):
            if update.content:
                self.folder.keep(member, self.phase_name, update)
            self._trained[member] = update.epochs
            yield TrialUpdate(
                f"member {member}: epoch {len(update.history)}/{self.epochs}", self._done()
            )

    def _score(self, record: TrialRecord) -> Iterator[TrialUpdate]:
        """Score each slice, all with the same random numbers and the same batch norm rows."""
        slices = [one for one in self.space.slices if one not in scores_of(record)]
        samples = self.space.experiment.evaluate.samples
        # The memory that training used is free now, and has room for this many posteriors.
        posterior_of = lru_cache(SUMMARY_COPIES)(
            lambda m: self.folder.read_posterior(m, self.phase_name)
        )
        for count, one in enumerate(slices):
            yield TrialUpdate(f"scoring {len(slices)} settings", (1 + count / len(slices)) / 2)
            average = Average()
            try:
                for member in self.members:
                    sliced = posterior_of(member).sliced(
                        one.rank, self.space.branches[one.branchout]
                    )
                    average.add(self._predict(member, sliced, samples, one.scale))
                metrics = self._metrics(average.result())
            except DivergedError as error:
                metrics, record.reason = {}, str(error)
            record.scores.append({"slice": one._asdict(), "metrics": metrics})
            self.folder.write_trial(record)

    def _predict(
        self, member: int, posterior: Posterior, draws: int, scale: float | None = None
    ) -> Predictive:
        shard = Shard(("multiswag", member), range(draws), range(len(self.scorer.batches)))
        return self.scorer.score(shard, posterior, scale).prediction

    def _metrics(self, prediction: Predictive) -> dict[str, float]:
        task, rows = self.data.likelihood.task, len(self.targets)
        values = {}
        for index, condition in enumerate(self.space.conditions):
            part = prediction[index * rows : (index + 1) * rows]
            for metric in SCORES[task]:
                values[column(metric, condition)] = METRICS[task][metric](part, self.targets).value
        return {name: value for name, value in values.items() if value is not None}

    def _done(self) -> float:
        return fmean(self._trained.values()) / self.epochs / 2

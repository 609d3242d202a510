"""Train a member: pretraining, then each later phase from its result."""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from itertools import zip_longest
from typing import Any

from members import Posterior, files
from members.errors import DivergedError, attributed_to_member
from members.files import Groups, Tensors
from members.nn.models import buffers_of, cpu_copy, parameters_of
from members.posteriors.posterior import relative_to
from members.seeds import derive_seed
from members.training.stacking import share_frozen, stack_of
from members.training.trainer import Step, Trainer
from members.training.validation import ValidationScores, validation_scores
from orchestrator.actor.checkpointing import Checkpointer, MemberState
from orchestrator.actor.initial_weights import starting_network
from orchestrator.actor.worker import Paused, Worker
from orchestrator.methods import PRETRAIN, phase_named
from orchestrator.planning.plan import Plan
from orchestrator.store.phases import (
    Checkpoint,
    Epoch,
    Resume,
    TrainingUpdate,
    result_name,
    upload_name,
    with_retrain_advice,
)

REPORT_SECONDS = 1.0

# By member.
TrainingUpdates = dict[int, TrainingUpdate]


def train_members(
    plan: Plan, worker: Worker, resumes: dict[int, Resume]
) -> Iterator[TrainingUpdates]:
    """Train the members' missing phases. Several are stacked, and must be at the same step."""
    names = next(iter(resumes.values())).phases
    # The driver may still be moving a result of pretraining into place, so a copy is kept here.
    pretrained: dict[int, Groups] = {}
    for name in names:
        phases: list[PhaseTrainer] = []
        for index, resume in resumes.items():
            phases.append(PhaseTrainer(plan, worker, name, index, resume.start))
            phases[-1].start_from(resume.checkpoint, pretrained.get(index))
            resume.checkpoint = resume.start = None
            if len(phases) > 1:  # Before the next network is built.
                share_frozen(phases[0].trainer.model, phases[-1].trainer.model)
        if name == names[-1]:
            pretrained.clear()
        try:
            yield from train_until(phases, plan.recipes[name].epochs)
        except DivergedError as error:
            error.member = phases[error.member].index  # It was the position in the stack.
            raise
        if name == PRETRAIN and len(names) > 1:
            pretrained = {
                phase.index: {group: cpu_copy(one) for group, one in phase.own_state().items()}
                for phase in phases
            }


def train_until(phases: list["PhaseTrainer"], until: int) -> Iterator[TrainingUpdates]:
    """Train to the end of epoch `until`. The last updates name results, or else checkpoints.

    Progress updates come about every second, and for a lone member also after each epoch.
    """
    lead, stacked = phases[0], len(phases) > 1
    stack = stack_of([phase.trainer for phase in phases]) if stacked else None
    trainer, stop = stack or lead.trainer, until * len(lead.trainer.data)
    steps = trainer.steps()
    if trainer.step >= stop:
        steps.close()
    if not lead.leads:
        deque(steps, maxlen=0)
        return

    seconds, rank = lead.plan.experiment.train.checkpoint_seconds, lead.plan.ranks.get(lead.name, 0)
    checkpointer = Checkpointer([phase.state for phase in phases], lead.storage, seconds)

    def begin_checkpoint() -> None:
        if stack:
            stack.unstack_optimizer()
        checkpointer.begin()

    def reports(checkpoints: dict[int, Checkpoint]) -> TrainingUpdates:
        return {one.index: one.report(checkpoint=checkpoints.get(one.index)) for one in phases}

    if not stop:  # Score untrained checkpoints, to show whether they suit the data.
        _record_epoch(trainer, phases, None)
    yield reports({})
    reported = time.monotonic()
    with checkpointer, closing(steps):
        for step in steps:
            snapshots = lead.swag.snapshots if lead.swag else 0
            if lead.scores_snapshots and snapshots > len(lead.log_likelihoods):
                for phase, sums in zip(phases, _scores(trainer, lead, "training"), strict=True):
                    phase.log_likelihoods.append(sums.log_likelihood)
            if step.loss is not None:
                _record_epoch(trainer, phases, step)
            if trainer.step == stop or lead.pause.is_set():
                break
            if checkpointer.is_due():
                begin_checkpoint()
            if lead.swag and trainer.recipe.snapshot_follows(trainer.step, len(trainer.data)):
                checkpointer.before_snapshot(rank)
            written, now = checkpointer.finished(), time.monotonic()
            ends_lone_epoch = step.loss is not None and not stacked
            if written or ends_lone_epoch or now - reported >= REPORT_SECONDS:
                yield reports(written)
                reported = now
        if trainer.step < stop or stop < trainer.total_steps:
            if written := checkpointer.finished(block=True):
                yield reports(written)
            begin_checkpoint()
            yield reports(checkpointer.finished(block=True))
            if trainer.step < stop:
                raise Paused
            return
    if stack:
        stack.unstack_optimizer()
    results = {}
    for at, phase in enumerate(phases):
        with attributed_to_member(at):
            results[phase.index] = phase.report(result=phase.write_result())
    yield results


def _record_epoch(trainer: Trainer, phases: list["PhaseTrainer"], step: Step | None) -> None:
    lead = phases[0]
    found = _scores(trainer, lead, "validation") if len(lead.rows["validation"]) else []
    for phase, sums in zip_longest(phases, found):
        epoch: Epoch = {"epoch": 0}
        if step:
            epoch = {"epoch": step.epoch, "lr": step.lr, "loss": phase.trainer.last_loss}
        scores = sums.scores(lead.likelihood) if sums else {}
        phase.history.append(epoch | {f"validation_{name}": scores[name] for name in scores})


def _scores(trainer: Trainer, lead: "PhaseTrainer", split: str) -> list[ValidationScores]:
    found = validation_scores(trainer, lead.rows[split], lead.likelihood, lead.weights[split])
    for at, sums in enumerate(found):
        if not math.isfinite(sums.log_likelihood):
            with attributed_to_member(at):
                raise DivergedError(f"training diverged (outputs on {split} data are not finite)")
    return found


class PhaseTrainer:
    """Trains one phase of one member. If data-parallel, only rank 0 validates and reports."""

    def __init__(
        self, plan: Plan, worker: Worker, name: str, index: int, start: Tensors | None = None
    ) -> None:
        experiment, data, device = plan.experiment, worker.data, worker.device
        base, parallel = worker.base, worker.parallel
        train = data.batches("train", plan.batch_size, device)
        model = starting_network(plan, index, device, base, start)
        self.plan, self.spec = plan, phase_named(name)
        self.base, self.storage = base, worker.storage
        self.spec.prepare(plan, model)
        validation = data.batches("validation", experiment.evaluate.batch_size, device)
        self.rows = {"training": train, "validation": validation}
        self.scores_snapshots = self.spec.scores_snapshots(experiment)
        self.weights = {
            "training": data.sample("train").weights if self.scores_snapshots else None,
            "validation": data.sample("validation").weights,
        }
        self.likelihood = data.likelihood
        self.name, self.index = name, index
        self.history: list[Epoch] = []
        self.device, self.pause = device, worker.pause
        self.leads = not parallel or parallel.leads
        self.swag = None
        # The training rows' log likelihood under each snapshot, if the phase needs it.
        self.log_likelihoods: list[float] = []
        if name in plan.ranks and self.leads:
            self.swag = self.spec.collector(plan, model, train.batch(slice(2))[0])
        self.trainer = Trainer(
            model,
            train,
            plan.recipes[name],
            derive_seed(experiment.seed, "batches", index),
            swag=self.swag,
            loss=data.loss_at(self.spec.beta_nll(experiment)),
            autocast=plan.autocasts_on(device),
            parallel=parallel,
            replays=plan.replays_on(device),
        )
        records: dict[str, list[Any]] = {"history": self.history}
        records |= {"log_likelihoods": self.log_likelihoods} if self.scores_snapshots else {}
        self.state = MemberState(self.trainer, self.swag, index, name, records, base)

    def start_from(self, checkpoint: Checkpoint | None, pretrained: Groups | None = None) -> None:
        """Resume from the checkpoint. Without one, a later phase starts where pretraining ended."""
        if checkpoint:
            self.state.restore(checkpoint, self.storage)
        elif self.name != PRETRAIN:
            with with_retrain_advice():
                file = self.storage.file(result_name(self.index, PRETRAIN))
                state = pretrained or files.read(file, "checkpoint")[0]
                shared = self.base.load_into(self.trainer.model)
                self.trainer.fork(state | {"model": shared | state["model"]})
        if self.swag:
            self.swag.shared = self.base.matching(parameters_of(self.trainer.model))

    def own_state(self) -> Groups:
        """Return the trainer's live tensors, without those that the base has."""
        state = self.trainer.live_state()
        return state | {"model": self.base.removed_from(state["model"])}

    def report(self, **file: Any) -> TrainingUpdate:
        epochs = self.trainer.step / len(self.trainer.data)
        return TrainingUpdate(self.name, epochs, self.device.type, list(self.history), **file)

    def write_result(self) -> str:
        """Write the result from the live tensors, and return the name of the new file."""
        if self.name == PRETRAIN:
            metadata = {"history": self.history}
            chunks = files.encode_in_chunks("checkpoint", self.own_state(), metadata)
        else:
            chunks = relative_to(self.base, self._result(), self.trainer.model).in_chunks()
        self.storage.create(name := upload_name(self.index, self.name), chunks)
        return name

    def _result(self) -> Posterior:
        if self.swag:
            found = self.plan.with_kind(self.name, self.swag.last_posterior())
        else:
            found = Posterior(parameters_of(self.trainer.model), buffers_of(self.trainer.model))
        return self.spec.finish(self.plan, self.index, self.trainer, found, self.log_likelihoods)

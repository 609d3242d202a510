"""A member's training: pretraining, then each tail from the same weights. Touches no disk."""

import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from members import Posterior, files
from members.averaging import Predictive, concatenate
from members.batches import Batches
from members.diffusions import cycle_shares
from members.dropout import add_dropout
from members.errors import DivergedError, blame_member
from members.files import Groups, Tensors
from members.likelihoods import Likelihood
from members.metrics import METRICS, SCORES
from members.models import assign, buffers_of, evaluating, forward, parameters_of, state_of
from members.parallel import Peers
from members.schedules import Cycles
from members.seeds import derive_seed
from members.stacking import Stack
from members.swag import Collector
from members.training import Step, Trainer
from orchestrator.data import Dataset
from orchestrator.methods import DROPOUT, DROPOUT_SWA, PHASES, PRETRAIN, SAMPLERS, SWAG
from orchestrator.plan import Plan
from orchestrator.store.folder import Checkpoint, Epoch, Report, Resume

REPORT_SECONDS = 1.0

# By member.
Reports = dict[int, Report]


def train_members(
    plan: Plan,
    data: Dataset,
    resumes: dict[int, Resume],
    device: torch.device,
    peers: Peers | None = None,
) -> Iterator[Reports]:
    """Train the phases that the members need. Several must stand alike, and are stacked.

    `resumes` are emptied as they are used, to free their memory.
    """
    names = next(iter(resumes.values())).phases
    for name in names:
        phases = []
        for index, resume in resumes.items():
            start = resume.start if name == PRETRAIN else None
            phases.append(Phase(plan, data, name, index, device, peers, start))
            phases[-1].start_from(resume.pretrained, resume.checkpoint)
            resume.checkpoint = resume.start = None
            if name == names[-1]:
                resume.pretrained = None
        try:
            yield from together(phases, plan.recipes[name].epochs)
        except DivergedError as error:
            index = phases[error.member].index
            advised = DivergedError(
                f"member {index}, {name} phase: {error}; lower {PHASES[name].rate} or set "
                "train.clip_norm, and give another --out"
                + ", with this one in `reuse`"
                * bool(PHASES[name].section)
            )
            advised.member = index
            raise advised from None
        for at, resume in enumerate(resumes.values() if name == PRETRAIN else ()):
            resume.pretrained = phases[at].trainer.state()


def together(phases: list["Phase"], until: int) -> Iterator[Reports]:
    """Train to that epoch's end. The last reports hold the results, or else checkpoints.

    Others come every second or so, and for a lone member at each epoch.
    """
    lead, stacked = phases[0], len(phases) > 1
    stack = Stack([phase.trainer for phase in phases]) if stacked else None
    trainer, stop = stack or lead.trainer, until * len(lead.trainer.data)
    steps = trainer.steps() if trainer.step < stop else ()
    if not lead.leads:
        deque(steps, maxlen=0)
        return

    def stored(result: bool) -> Iterator[Reports]:
        if stack:
            stack.hand_back()
        ends = {}
        for at, phase in enumerate(phases):
            with blame_member(at):
                for report in phase.file(result):
                    if report.piece:
                        yield {phase.index: report}
            ends[phase.index] = report
        yield ends

    for at, phase in enumerate(() if stop else phases):
        with blame_member(at):
            # The user's checkpoint as it is: its scores show if it gets what it expects.
            phase.record({"epoch": 0})
    yield {phase.index: phase.report() for phase in phases}
    reported = saved = time.monotonic()
    for step in steps:
        for at, phase in enumerate(phases if step.loss is not None or lead.cycles else ()):
            with blame_member(at):
                phase.follow(step)
        if trainer.step == stop:
            break
        now = time.monotonic()
        if now - saved >= lead.checkpoint_seconds:
            yield from stored(result=False)
            reported = saved = time.monotonic()
        elif (step.loss is not None and not stacked) or now - reported >= REPORT_SECONDS:
            yield {phase.index: phase.report() for phase in phases}
            reported = now
    yield from stored(result=stop == trainer.total_steps)


class Phase:
    """One phase of one member. Among `peers`, only the leader validates, collects and reports."""

    def __init__(
        self,
        plan: Plan,
        data: Dataset,
        name: str,
        index: int,
        device: torch.device,
        peers: Peers | None = None,
        start: Tensors | None = None,
    ) -> None:
        experiment = plan.experiment
        train = data.batches("train", plan.batch_size, device)
        model = plan.new_network(index, device)
        assign(state_of(model), start or {})
        if name in (DROPOUT, DROPOUT_SWA) and plan.dropout.added:
            add_dropout(model, plan.dropout.rates)
        self.validation = data.batches("validation", experiment.evaluate.batch_size, device)
        self.likelihood = data.likelihood
        self.name, self.index = name, index
        self.history: list[Epoch] = []
        self.checkpoint_seconds = experiment.train.checkpoint_seconds
        self.device = device
        self.leads = not peers or peers.leads
        self.swag = None
        # One member's last weights are enough for a loss surface.
        self.keeps_last = name == SWAG and index == 0
        weighed = name in SAMPLERS and SAMPLERS[name].cyclical and experiment.sampler.cycle_weights
        self.cycles = experiment.sampler.cycles if weighed else 0
        # Of all training rows under each sample so far, if cycles are weighed.
        self.log_likelihoods: list[float] = []
        self.train = train
        if name in plan.ranks and self.leads:
            self.swag = Collector(
                model,
                plan.ranks[name],
                experiment.swag.branchout if name == SWAG else None,
                centre=experiment.swag.centre if name == SWAG else "final",
                example_inputs=train.batch(slice(2))[0],
            )
        self.trainer = Trainer(
            model,
            train,
            plan.recipes[name],
            derive_seed(experiment.seed, "batches", index),
            swag=self.swag,
            loss=data.loss,
            autocast=experiment.train.autocast
            and self.device.type == "cuda"
            and torch.cuda.is_bf16_supported(including_emulation=False),
            peers=peers,
        )

    def start_from(self, pretrained: Groups | None, checkpoint: Checkpoint | None) -> None:
        if checkpoint:
            self.trainer.restore(checkpoint[0])
            self.history = checkpoint[1]["history"]
            self.log_likelihoods = checkpoint[1].get("log_likelihoods", [])
        elif pretrained:
            self.trainer.fork(pretrained)

    def run(self, until: int) -> Iterator[Report]:
        return (reports[self.index] for reports in together([self], until))

    def follow(self, step: Step) -> None:
        if self.cycles and self.swag and self.swag.snapshots > len(self.log_likelihoods):
            each = _predictions(self.trainer.model, self.train, self.likelihood)
            self.log_likelihoods.append(sum(float(p.log_prob(y).sum()) for p, y in each))
            if not math.isfinite(self.log_likelihoods[-1]):
                raise DivergedError("training diverged (a sample's outputs are not finite)")
        if step.loss is not None:
            self.record({"epoch": step.epoch, "lr": step.lr, "loss": self.trainer.last_loss})

    def record(self, epoch: Epoch) -> None:
        self.history.append(epoch | _validate(self.trainer.model, self.validation, self.likelihood))

    def report(self, **file: Any) -> Report:
        epochs = self.trainer.step / len(self.trainer.data)
        return Report(self.name, epochs, self.device.type, list(self.history), **file)

    def file(self, result: bool) -> Iterator[Report]:
        """A checkpoint, or the phase's result. Its pieces are read from the tensors themselves."""
        if result and self.name != PRETRAIN:
            pieces = self._result().in_pieces()
        else:
            facts: dict[str, Any] = {"history": self.history}
            facts |= {"log_likelihoods": self.log_likelihoods} if self.cycles else {}
            pieces = files.encode_in_pieces("checkpoint", self.trainer.held(), facts)
        offset, piece = 0, next(pieces)
        for following in pieces:
            yield self.report(piece=piece, offset=offset)
            offset, piece = offset + len(piece), following
        yield self.report(**{"result" if result else "checkpoint": piece}, offset=offset)

    def _result(self) -> Posterior:
        if not self.swag:
            return Posterior(parameters_of(self.trainer.model), buffers_of(self.trainer.model))
        posterior, trainer = self.swag.last_posterior(), self.trainer
        if self.keeps_last:
            return replace(posterior, last=parameters_of(trainer.model))
        if self.cycles:
            cycles = map(
                Cycles(trainer.total_steps, self.cycles).index, trainer.recipe.snapshot_steps
            )
            shares = cycle_shares(self.log_likelihoods, list(cycles))
            return replace(posterior, shares=tuple(reversed(shares)))
        return posterior


def _predictions(
    model: nn.Module, rows: Batches, likelihood: Likelihood
) -> Iterator[tuple[Predictive, Tensor]]:
    for inputs, targets in rows:
        labelled = likelihood.labelled(targets)
        with evaluating(model):
            prediction = likelihood.predict(forward(model, inputs)[labelled])
        yield prediction, targets[labelled].cpu()


def _validate(model: nn.Module, validation: Batches, likelihood: Likelihood) -> Epoch:
    if not len(validation):
        return {}
    parts, truths = zip(*_predictions(model, validation, likelihood), strict=True)
    prediction, truth, task = concatenate(parts), torch.cat(truths), likelihood.task
    scores = {name: METRICS[task][name](prediction, truth).value for name in SCORES[task][:2]}
    if not math.isfinite(scores["nll"] or 0):
        raise DivergedError("training diverged (outputs on validation data are not finite)")
    return {f"validation_{name}": value for name, value in scores.items()}

"""One member's training: pretraining, then each tail from the same weights. Touches no disk."""

import math
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

import members
from members import Posterior, files
from members.averaging import Predictive, concatenate
from members.batches import Batches
from members.diffusions import cycle_shares
from members.dropout import add_dropout
from members.errors import DivergedError
from members.files import Groups, Tensors
from members.likelihoods import Likelihood
from members.metrics import METRICS, SCORES
from members.models import assign, cpu_copy, evaluating, forward, parameters_of, state_of
from members.parallel import Peers
from members.schedules import Cycles
from members.seeds import derive_seed
from members.training import Trainer
from orchestrator.data import Dataset
from orchestrator.methods import DROPOUT, DROPOUT_SWA, PHASES, PRETRAIN, SAMPLERS, SWAG
from orchestrator.plan import Plan
from orchestrator.store.folder import Checkpoint, Epoch, Report, Resume

REPORT_SECONDS = 1.0


def train_member(
    plan: Plan,
    data: Dataset,
    index: int,
    resume: Resume,
    device: torch.device,
    peers: Peers | None = None,
) -> Iterator[Report]:
    """Train the phases that `resume` lists. Reports come at each epoch, and every second or so."""
    pretrained, checkpoint = resume.pretrained, resume.checkpoint
    for name in resume.phases:
        phase = Phase(
            plan, data, name, index, device, peers, resume.start if name == PRETRAIN else None
        )
        phase.start_from(pretrained, checkpoint)
        checkpoint = None
        try:
            yield from phase.run(plan.recipes[name].epochs)
        except DivergedError as error:
            key = PHASES[name].rate
            raise DivergedError(
                f"member {index}, {name} phase: {error}; lower {key} or set train.clip_norm, and "
                "give another --out" + ", with this one in `reuse`" * bool(PHASES[name].section)
            ) from None
        if name == PRETRAIN:
            pretrained = phase.trainer.state()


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
        self.name = name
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
            self.swag = members.SWAG(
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
        """Train to that epoch's end. The last report holds the result, or else a checkpoint."""
        reported = saved = time.monotonic()
        stop = until * len(self.trainer.data)
        steps = self.trainer.steps() if self.trainer.step < stop else ()
        if not self.leads:
            deque(steps, maxlen=0)
            return
        if not stop:  # The user's checkpoint as it is: its scores show if it gets what it expects.
            self._record({"epoch": 0})
        yield self._report()
        for step in steps:
            if self.cycles and self.swag and self.swag.snapshots > len(self.log_likelihoods):
                each = _predictions(self.trainer.model, self.train, self.likelihood)
                self.log_likelihoods.append(sum(float(p.log_prob(y).sum()) for p, y in each))
                if not math.isfinite(self.log_likelihoods[-1]):
                    raise DivergedError("training diverged (a sample's outputs are not finite)")
            if step.loss is not None:
                self._record({"epoch": step.epoch, "lr": step.lr, "loss": step.loss})
            if self.trainer.step == stop:
                break
            now = time.monotonic()
            if now - saved >= self.checkpoint_seconds:
                yield self._report(checkpoint=self._checkpoint())
                reported = saved = time.monotonic()
            elif step.loss is not None or now - reported >= REPORT_SECONDS:
                yield self._report()
                reported = now
        if stop < self.trainer.total_steps:
            yield self._report(checkpoint=self._checkpoint())
        else:
            result = self._checkpoint() if self.name == PRETRAIN else self.posterior().to_bytes()
            yield self._report(result=result)

    def posterior(self) -> Posterior:
        if not self.swag:
            return Posterior.from_model(self.trainer.model)
        posterior, trainer = self.swag.posterior(), self.trainer
        if self.keeps_last:
            return replace(posterior, last=cpu_copy(parameters_of(trainer.model)))
        if self.cycles:
            cycles = map(
                Cycles(trainer.total_steps, self.cycles).index, trainer.recipe.snapshot_steps
            )
            shares = cycle_shares(self.log_likelihoods, list(cycles))
            return replace(posterior, shares=tuple(reversed(shares)))
        return posterior

    def _record(self, epoch: Epoch) -> None:
        self.history.append(epoch | _validate(self.trainer.model, self.validation, self.likelihood))

    def _report(self, checkpoint: bytes | None = None, result: bytes | None = None) -> Report:
        epochs = self.trainer.step / len(self.trainer.data)
        return Report(self.name, epochs, self.device.type, list(self.history), checkpoint, result)

    def _checkpoint(self) -> bytes:
        facts: dict[str, Any] = {"history": self.history}
        facts |= {"log_likelihoods": self.log_likelihoods} if self.cycles else {}
        return files.encode("checkpoint", self.trainer.state(), facts)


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

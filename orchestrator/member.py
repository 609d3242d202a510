"""One member's training: pretraining, then each tail from the same weights. Touches no disk."""

import math
import time
from collections import deque
from collections.abc import Iterator

import torch
from torch import nn

import members
from members import Posterior, files
from members.averaging import concatenate
from members.batches import Batches
from members.errors import DivergedError
from members.files import Groups, Tensors
from members.likelihoods import Likelihood
from members.metrics import METRICS, SCORES
from members.models import assign, evaluating, forward, state_of
from members.parallel import Peers
from members.seeds import derive_seed
from members.training import Trainer
from orchestrator.data import Dataset
from orchestrator.methods import PRETRAIN, SWAG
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
            key = "swag.lr" if name == SWAG else "train.lr"
            raise DivergedError(
                f"member {index}, {name} phase: {error}; lower {key} or set train.clip_norm, and "
                "give another --out"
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
        self.validation = data.batches("validation", experiment.evaluate.batch_size, device)
        self.likelihood = data.likelihood
        self.name = name
        self.history: list[Epoch] = []
        self.checkpoint_seconds = experiment.train.checkpoint_seconds
        self.device = device
        self.leads = not peers or peers.leads
        self.swag = None
        if name == SWAG and self.leads:
            self.swag = members.SWAG(
                model,
                plan.rank,
                experiment.swag.branchout,
                centre=experiment.swag.centre,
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
        return self.swag.posterior() if self.swag else Posterior.from_model(self.trainer.model)

    def _record(self, epoch: Epoch) -> None:
        self.history.append(epoch | _validate(self.trainer.model, self.validation, self.likelihood))

    def _report(self, checkpoint: bytes | None = None, result: bytes | None = None) -> Report:
        epochs = self.trainer.step / len(self.trainer.data)
        return Report(self.name, epochs, self.device.type, list(self.history), checkpoint, result)

    def _checkpoint(self) -> bytes:
        return files.encode("checkpoint", self.trainer.state(), {"history": self.history})


def _validate(model: nn.Module, validation: Batches, likelihood: Likelihood) -> Epoch:
    if not len(validation):
        return {}
    parts, truths = [], []
    with evaluating(model):
        for inputs, targets in validation:
            labelled = likelihood.labelled(targets)
            parts.append(likelihood.predict(forward(model, inputs)[labelled]))
            truths.append(targets[labelled].cpu())
    prediction, truth, task = concatenate(parts), torch.cat(truths), likelihood.task
    scores = {name: METRICS[task][name](prediction, truth).value for name in SCORES[task][:2]}
    if not math.isfinite(scores["nll"] or 0):
        raise DivergedError("training diverged (outputs on validation data are not finite)")
    return {f"validation_{name}": value for name, value in scores.items()}

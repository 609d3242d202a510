"""One member's training: pretraining, then each tail from the same weights. Touches no disk."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

import members
from members import files, metrics
from members.errors import DivergedError
from members.files import Groups
from members.images import Images
from members.models import evaluating, forward
from members.prediction import from_logits
from members.seeds import derive_seed
from members.training import Trainer
from orchestrator.data import Dataset
from orchestrator.methods import PRETRAIN, SWAG
from orchestrator.plan import Plan, new_network
from orchestrator.store import Epoch, Resume

REPORT_SECONDS = 1.0


@dataclass(frozen=True)
class Report:
    """News from a member. `epochs` is how far the phase has come; files travel as bytes."""

    phase: str
    epochs: float
    device: str
    history: list[Epoch] = field(default_factory=list)
    checkpoint: bytes | None = None
    result: bytes | None = None


def train_member(
    plan: Plan, data: Dataset, index: int, resume: Resume, device: torch.device
) -> Iterator[Report]:
    """Train the phases that `resume` lists. Reports come at each epoch, and every second or so."""
    images = data.images("train", plan.batch_size, device)
    validation = data.images("validation", plan.experiment.evaluate.batch_size, device)
    pretrained = resume.pretrained
    for name in resume.phases:
        phase = _Phase(plan, name, new_network(plan.experiment, data, index, device), images, index)
        if resume.checkpoint and resume.checkpoint[1]["phase"] == name:
            phase.restore(*resume.checkpoint)
        elif pretrained:
            phase.trainer.fork(pretrained)
        try:
            yield from phase.run(validation)
        except DivergedError as error:
            key = "swag.lr" if name == SWAG else "train.lr"
            raise DivergedError(
                f"member {index}, {name} phase: {error}; lower {key} or set train.clip_norm, and "
                "give a new --out"
            ) from None
        if name == PRETRAIN:
            pretrained = phase.trainer.state()


class _Phase:
    def __init__(self, plan: Plan, name: str, model: nn.Module, images: Images, index: int) -> None:
        experiment = plan.experiment
        self.name = name
        self.history: list[Epoch] = []
        self.checkpoint_seconds = experiment.train.checkpoint_seconds
        self.device = images.pixels.device
        self.swag = None
        if name == SWAG:
            self.swag = members.SWAG(
                model,
                plan.rank,
                experiment.swag.branchout,
                centre=experiment.swag.centre,
                example_inputs=images.inputs(slice(2)),
            )
        self.trainer = Trainer(
            model,
            images,
            plan.recipes[name],
            derive_seed(experiment.seed, "batches", index),
            swag=self.swag,
            autocast=experiment.train.autocast
            and self.device.type == "cuda"
            and torch.cuda.is_bf16_supported(including_emulation=False),
        )

    def restore(self, state: Groups, facts: dict[str, Any]) -> None:
        self.trainer.restore(state)
        self.history = facts["history"]

    def run(self, validation: Images) -> Iterator[Report]:
        reported = saved = time.monotonic()
        yield self._report()
        for step in self.trainer.steps():
            if step.loss is not None:
                scores = _validate(self.trainer.model, validation)
                self.history.append(
                    {"epoch": step.epoch, "lr": step.lr, "loss": step.loss} | scores
                )
            if self.trainer.step == self.trainer.total_steps:
                break
            now = time.monotonic()
            if now - saved >= self.checkpoint_seconds:
                yield self._report(checkpoint=self._checkpoint())
                reported = saved = time.monotonic()
            elif step.loss is not None or now - reported >= REPORT_SECONDS:
                yield self._report()
                reported = now
        yield self._report(result=self._result())

    def _report(self, checkpoint: bytes | None = None, result: bytes | None = None) -> Report:
        epochs = self.trainer.step / len(self.trainer.data)
        return Report(self.name, epochs, self.device.type, list(self.history), checkpoint, result)

    def _checkpoint(self) -> bytes:
        facts = {"phase": self.name, "history": self.history}
        return files.encode("checkpoint", self.trainer.state(), facts)

    def _result(self) -> bytes:
        if self.name == PRETRAIN:
            return self._checkpoint()
        if self.swag:
            return self.swag.posterior().to_bytes()
        return members.Posterior.from_model(self.trainer.model).to_bytes()


def _validate(model: nn.Module, validation: Images) -> Epoch:
    if not len(validation):
        return {}
    with evaluating(model):
        logits = torch.cat([forward(model, inputs) for inputs, _ in validation])
    if not logits.isfinite().all():
        raise DivergedError("training diverged (outputs on validation data are not finite)")
    prediction, labels = from_logits(logits), validation.labels.cpu()
    return {
        "validation_nll": metrics.nll(prediction, labels).value,
        "validation_accuracy": metrics.accuracy(prediction, labels).value,
    }

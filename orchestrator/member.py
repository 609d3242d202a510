"""One member's training: pretraining, then each tail from the same weights. Touches no disk."""

import time
from collections import deque
from collections.abc import Iterator

import torch
from torch import nn

import members
from members import Posterior, files, metrics
from members.errors import DivergedError
from members.files import Groups
from members.images import Images
from members.models import evaluating, forward
from members.parallel import Peers
from members.prediction import from_logits
from members.seeds import derive_seed
from members.training import Trainer
from orchestrator.data import Dataset
from orchestrator.methods import PRETRAIN, SWAG
from orchestrator.plan import Plan, new_network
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
        phase = Phase(plan, data, name, index, device, peers)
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
    ) -> None:
        experiment = plan.experiment
        model = new_network(experiment, data, index, device, plan.code)
        images = data.images("train", plan.batch_size, device)
        self.validation = data.images("validation", experiment.evaluate.batch_size, device)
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
        yield self._report()
        for step in steps:
            if step.loss is not None:
                scores = _validate(self.trainer.model, self.validation)
                self.history.append(
                    {"epoch": step.epoch, "lr": step.lr, "loss": step.loss} | scores
                )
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

    def _report(self, checkpoint: bytes | None = None, result: bytes | None = None) -> Report:
        epochs = self.trainer.step / len(self.trainer.data)
        return Report(self.name, epochs, self.device.type, list(self.history), checkpoint, result)

    def _checkpoint(self) -> bytes:
        return files.encode("checkpoint", self.trainer.state(), {"history": self.history})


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

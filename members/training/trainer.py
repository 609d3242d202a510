"""The training loop. Stopping after any step and resuming gives the same weights."""

import math
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from members import heartbeat
from members.data.batches import TrainingRows
from members.errors import DivergedError, InputError
from members.files import Groups, Tensors
from members.nn.batchnorm import batch_norms
from members.nn.devices import is_gpu
from members.nn.models import (
    Batch,
    Inputs,
    cpu_copy,
    device_of,
    forward,
    load_weights,
    parameters_of,
    state_of,
    to_device,
)
from members.nn.precision import autocast_except
from members.posteriors.swag import SWAG
from members.seeds import derive_seed, global_seed
from members.training.optimizers import Optimizer, OptimizerName, TorchOptimizer
from members.training.parallel import DataParallelRank
from members.training.recording import CudaGraph, Recording
from members.training.schedules import Schedule
from members.training.sgmcmc import SGMCMC, Langevin

# The `Recipe.slack` of phases whose loss is noisy: from dropout, sampling or a mixture likelihood.
NOISY_SLACK = 10.0

Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Recipe:
    """The settings of one phase of training. `first_epoch` counts the epochs of earlier phases.

    `factors` multiplies the learning rate of the parameters that it names. If given, `langevin`
    overrides `optimizer`, and `snapshot_steps` (from 0) overrides `snapshot_every`. `slack` is how
    many nats higher the loss may end before training counts as diverged; None never stops it.
    `fused` uses PyTorch's fused optimiser on a CPU too, which is quicker but rounds differently.
    `make_optimizer` builds a method's own optimiser, from the arguments of `build_optimizer`.
    """

    epochs: int
    schedule: Schedule
    optimizer: OptimizerName = "sgd"
    momentum: float = 0.9
    weight_decay: float = 0.0
    clip_norm: float | None = None
    first_epoch: int = 0
    snapshot_every: int | None = None
    factors: Mapping[str, float] = field(default_factory=dict)
    langevin: Langevin | None = None
    snapshot_steps: tuple[int, ...] = ()
    slack: float | None = 0.0
    fused: bool = False
    make_optimizer: "Callable[[Recipe, Tensors, int, bool], Optimizer] | None" = None

    def build_optimizer(self, weights: Tensors, seed: int, fused: bool) -> Optimizer:
        if self.make_optimizer:
            return self.make_optimizer(self, weights, seed, fused)
        if self.langevin:
            return SGMCMC(weights, self.langevin, self.weight_decay, seed)
        return TorchOptimizer(
            weights, self.optimizer, self.momentum, self.weight_decay, self.factors, fused
        )

    def snapshot_follows(self, step: int, batches: int) -> bool:
        if self.snapshot_steps:
            return step in self.snapshot_steps
        return (step + 1) % (self.snapshot_every or batches) == 0

    def snapshots(self, batches: int) -> int:
        """Count the snapshots, for epochs of that many batches. Raise if there are under two."""
        if self.snapshot_steps:
            return len(self.snapshot_steps)
        count = self.epochs * batches // (self.snapshot_every or batches)
        if count < 2:
            raise InputError(
                f"SWAG needs at least 2 snapshots, and {self.epochs} epoch(s) of {batches} batches "
                f"with a snapshot every {self.snapshot_every or batches} batches give {count}: "
                "train longer or take snapshots more often"
            )
        return count


class Step(NamedTuple):
    """A finished step. `epoch` counts from 1; `loss` is the epoch's mean, at its last step only."""

    epoch: int
    lr: float
    loss: float | None


class Trainer:
    """Trains a model by a recipe, and takes snapshots for `swag` if it is given.

    Batches and dropout are seeded from the step's number, so a checkpoint needs no generator state.
    `optimizer` overrides the recipe's own. `replays` promises that every batch of one size runs the
    same operations, so that a step can be recorded once and replayed. That is not done for
    data-parallel members, under autocast on a CPU, or if a GPU lacks the room.
    """

    # Under autocast, cuDNN would run recurrent layers in float16, whose gradients underflow.
    NOT_AUTOCAST: ClassVar[tuple[type[nn.Module], ...]] = (nn.RNNBase,)

    def __init__(
        self,
        model: nn.Module,
        data: TrainingRows,
        recipe: Recipe,
        seed: int,
        *,
        swag: SWAG | None = None,
        loss: Loss = nn.functional.cross_entropy,
        autocast: bool = False,
        parallel: DataParallelRank | None = None,
        optimizer: Optimizer | None = None,
        replays: bool = False,
    ) -> None:
        if swag:
            recipe.snapshots(len(data))
        self.model = model
        self.data = data
        self.recipe = recipe
        self.seed = seed
        self.swag = swag
        self.loss = loss
        self.autocast = autocast
        self.parallel = parallel
        self.step = 0
        self.last_loss = math.nan
        self.total_steps = recipe.epochs * len(data)
        self._device = device_of(model)
        self.replays = replays and not parallel and (is_gpu(self._device) or not autocast)
        self._recordings: dict[torch.Size, Recording | CudaGraph] = {}
        self._network = parallel.wrap(model) if parallel else model
        weights = {name: one for name, one in parameters_of(model).items() if one.requires_grad}
        fused = recipe.fused or is_gpu(self._device)
        self._not_autocast = [one for one in model.modules() if isinstance(one, self.NOT_AUTOCAST)]
        self.optimizer = optimizer or recipe.build_optimizer(weights, seed, fused)
        self._weights = self.optimizer.weights
        model.zero_grad()
        self._epoch_loss = torch.zeros((), device=self._device)
        # The untrained network's loss, and the lowest of any epoch. Later phases inherit both.
        self._first_and_best = torch.full((2,), math.inf, device=self._device)

    def steps(self) -> Generator[Step, None, None]:
        """Train to the end, yielding after each step. Only an epoch's end waits for the device.

        To stop earlier, close the generator: a CUDA graph must not be freed while another is made.
        """
        rank = [self.parallel.rank] if self.parallel else []
        recurrent = (one for one in self.model.modules() if isinstance(one, nn.RNNBase))
        if is_gpu(self._device) and any(one.dropout for one in recurrent):
            # After each seeding of a GPU, cuDNN waits for it and rebuilds such a layer's dropout.
            path = self.seed, self.recipe.first_epoch, self.step, *rank
            with global_seed(*path, device=self._device, alone=False):
                yield from self._steps(rank, None)
            return
        try:
            yield from self._steps(rank, self._device)
        finally:
            self._recordings.clear()

    def _steps(self, rank: list[int], seeded_gpu: torch.device | None) -> Iterator[Step]:
        batches = len(self.data)
        self._train_mode()
        self._recordings.clear()  # The weights may have moved to other memory since.
        while self.step < self.total_steps:
            epoch, start = divmod(self.step, batches)
            seed = self._epoch_seed(epoch)
            for batch in self._batches(epoch, start):
                if not self.model.training:
                    self._train_mode()
                lr = self.recipe.schedule(self.step / self.total_steps)
                with global_seed(seed, self.step % batches, *rank, device=seeded_gpu):
                    self._descend(batch, lr)
                if self.recipe.snapshot_follows(self.step, batches):
                    self._collect()
                self.step += 1
                loss = None if self.step % batches else self._end_epoch(self._finite())
                yield Step(epoch + 1, lr, loss)

    def outputs(self, inputs: Inputs) -> Tensor:
        """Return the outputs, with a leading dimension for the member, as a `Stack` does."""
        return forward(self.model, inputs)[None]

    def state(self) -> Groups:
        """Return a CPU copy of everything that `restore` or `fork` needs."""
        return {group: cpu_copy(tensors) for group, tensors in self.live_state().items()}

    def live_state(self) -> Groups:
        """Return the tensors of `state` without copying. The next step changes them."""
        loop = {
            "step": torch.tensor(self.step),
            "epoch_loss": self._epoch_loss,
            "first_and_best": self._first_and_best,
        }
        return {
            "model": state_of(self.model),
            self.optimizer.name: self.optimizer.state,
            "loop": loop,
            "swag": self.swag.state_dict() if self.swag else {},
        }

    def fork(self, state: Groups) -> None:
        """Start where another phase ended. An optimiser of the same kind keeps its state."""
        load_weights(self.model, state["model"], "the checkpoint")
        self._first_and_best.copy_(state["loop"]["first_and_best"])
        self.optimizer.load(state.get(self.optimizer.name, {}))

    def restore(self, state: Groups) -> None:
        """Resume from a `state()` of this same phase."""
        self.fork(state)
        self.step = int(state["loop"]["step"])
        self._epoch_loss.copy_(state["loop"]["epoch_loss"])
        if self.swag:
            self.swag.load_state_dict(state["swag"])

    def _epoch_seed(self, epoch: int) -> int:
        return derive_seed(self.seed, "epoch", self.recipe.first_epoch + epoch)

    def _batches(self, epoch: int, start: int) -> Iterator[Batch]:
        return self.data.epoch(self._epoch_seed(epoch), start)

    def _loss(self, inputs: Inputs, targets: Tensor) -> Tensor:
        return self.loss(forward(self._network, inputs), targets).squeeze()

    def _clip(self, limit: float) -> None:
        nn.utils.clip_grad_norm_(self._weights.values(), limit)

    def _collect(self) -> None:
        if self.swag:
            self.swag.collect()

    def _train_mode(self) -> None:
        self.model.train()
        for _, norm, is_frozen in batch_norms(self.model):
            if is_frozen:  # Training leaves its statistics alone too.
                norm.eval()

    def _gradient(self, *batch: Inputs) -> Tensor:
        """Give each weight its clipped gradient, and return the loss."""
        batch, weight = self.parallel.part(batch) if self.parallel else (batch, None)
        inputs, targets = (to_device(part, self._device) for part in batch)
        with autocast_except(self._not_autocast, self._device) if self.autocast else nullcontext():
            loss = self._loss(inputs, targets)
        if weight is not None:
            loss = loss * weight
        loss.sum().backward()
        for one in self._weights.values():
            # Weight decay, clipping and Adam take no sparse gradient, such as an embedding's.
            if one.grad is not None and one.grad.is_sparse:
                one.grad = one.grad.to_dense()
        if self.recipe.clip_norm is not None:
            self._clip(self.recipe.clip_norm)
        return loss.detach()

    def _replayed_gradient(self, *batch: Tensor) -> Tensor:
        def work(*copies: Tensor) -> tuple[Tensor, list[Tensor | None]]:
            for one in self._weights.values():
                one.grad = None
            return self._gradient(*copies), [one.grad for one in self._weights.values()]

        if recording := self._recordings.get(shape := batch[0].shape):
            heartbeat.beat()
            recording.replay(batch)
        else:
            record = CudaGraph if is_gpu(self._device) else Recording
            recording = self._recordings[shape] = record(work, batch)
            if not recording.can_replay:
                self.replays, self._recordings = False, {}
        loss, gradients = recording.result
        for weight, gradient in zip(self._weights.values(), gradients, strict=True):
            weight.grad = gradient
        return loss

    def _descend(self, batch: Batch, lr: float) -> None:
        self.optimizer.before_gradient(self.step)
        loss = self._replayed_gradient(*batch) if self.replays else self._gradient(*batch)
        self.optimizer.step(lr, self.step)
        # All workers use the same loss, so they agree on whether training has diverged.
        loss = self.parallel.mean(loss) if self.parallel else loss
        self._epoch_loss += loss
        if self.step < len(self.data):
            # Record the first loss. Skip a zero, from a batch whose targets are all masked.
            known = self._first_and_best.isfinite() | (loss == 0)
            self._first_and_best.copy_(self._first_and_best.where(known, loss))

    def _finite(self) -> Tensor:
        return torch.stack([weight.isfinite().all() for weight in self._weights.values()]).all()

    def _end_epoch(self, finite: Tensor) -> float:
        loss = self.last_loss = float(self._epoch_loss) / len(self.data)
        self._epoch_loss.zero_()
        if self.recipe.slack is None:
            return loss
        first, best = self._first_and_best.tolist()
        self._first_and_best[1] = min(best, loss)
        # A loss can blow up yet stay finite: far above its best, and about as bad as untrained. It
        # may also spike and recover, so this is checked only at the end of a phase.
        blew_up = self.step == self.total_steps and loss - self.recipe.slack > max(
            best + max(abs(best), 1), first - 0.1 * abs(first)
        )
        if blew_up or not math.isfinite(loss) or not finite:
            raise DivergedError(
                f"training diverged in epoch {self.step // len(self.data)} (the loss went from "
                f"{first:.3g} to {loss:.3g}{'' if finite else ', and weights are not finite'})"
            )
        return loss

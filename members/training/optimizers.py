"""The optimiser interface of the training loop, and its implementation for SGD and Adam."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from members.files import Tensors

OptimizerName = Literal["sgd", "adam", "adamw"]


@dataclass
class Optimizer(ABC):
    """Updates `weights` from their gradients. A checkpoint stores `state` in the group `name`."""

    weights: Tensors
    name: str = field(init=False)
    state: Tensors = field(default_factory=dict, kw_only=True)

    def before_gradient(self, step: int) -> None:
        """Move the weights to where this step's gradient is to be taken."""
        return

    @abstractmethod
    def step(self, lr: float, step: int) -> None:
        """Update the weights, and clear their gradients. `step` counts from 0 in each phase."""

    def load(self, state: Tensors) -> None:
        """Replace `state` with a copy of the given one."""
        self.state = {entry: self._empty(entry).copy_(value) for entry, value in state.items()}

    def _empty(self, entry: str) -> Tensor:
        """Allocate an entry in its weight's memory layout, so that a resumed run rounds alike."""
        return torch.empty_like(self.weights[entry])


@dataclass
class TorchOptimizer(Optimizer):
    """SGD, Adam or AdamW, through PyTorch's functions: its classes take seconds to import.

    `momentum` is also Adam's first beta. `factors` multiplies the learning rate of the weights that
    it names. `state` has entries such as "exp_avg/fc.weight".
    """

    name: OptimizerName
    momentum: float
    weight_decay: float
    factors: Mapping[str, float] = field(default_factory=dict)
    fused: bool = False

    @torch.no_grad()
    def step(self, lr: float, step: int) -> None:
        groups: dict[float, Tensors] = defaultdict(dict)
        for name, weight in self.weights.items():
            if weight.grad is not None:
                groups[self.factors.get(name, 1)][name] = weight.grad
                weight.grad = None
        for factor, gradients in groups.items():
            weights = [self.weights[name] for name in gradients]
            (self._sgd if self.name == "sgd" else self._adam)(weights, gradients, factor * lr)

    def _sgd(self, weights: list[Tensor], gradients: Tensors, lr: float) -> None:
        entries = [f"momentum_buffer/{name}" for name in gradients]
        buffers = [self.state.get(entry) for entry in entries]
        started = {buffer is not None for buffer in buffers}
        sgd(
            weights,
            list(gradients.values()),
            buffers,
            has_sparse_grad=any(gradient.is_sparse for gradient in gradients.values()),
            weight_decay=self.weight_decay,
            momentum=self.momentum,
            lr=lr,
            dampening=0,
            nesterov=False,
            fused=(len(started) == 1 and self._fuses(gradients)) or None,
            maximize=False,
        )
        self.state |= {e: b for e, b in zip(entries, buffers, strict=True) if b is not None}

    def _adam(self, weights: list[Tensor], gradients: Tensors, lr: float) -> None:
        steps, means, squares = (
            [self._entry(f"{key}/{name}") for name in gradients]
            for key in ("step", "exp_avg", "exp_avg_sq")
        )
        adam(
            weights,
            list(gradients.values()),
            means,
            squares,
            [],
            steps,
            decoupled_weight_decay=self.name == "adamw",
            amsgrad=False,
            fused=self._fuses(gradients) or None,
            beta1=self.momentum,
            beta2=0.999,
            lr=lr,
            weight_decay=self.weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def _fuses(self, gradients: Tensors) -> bool:
        return self.fused and all(
            one.is_floating_point() and not one.is_sparse for one in gradients.values()
        )

    def _entry(self, entry: str) -> Tensor:
        if entry not in self.state:
            self.state[entry] = self._empty(entry).zero_()
        return self.state[entry]

    def _empty(self, entry: str) -> Tensor:
        key, _, name = entry.partition("/")
        if key == "step":
            return torch.empty((), device=self.weights[name].device if self.fused else "cpu")
        return super()._empty(name)

"""PyTorch's update rules, with their state kept by parameter name.

The classes in `torch.optim` load the compiler, which takes seconds in every worker; their
functions do not.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from members.files import Tensors

Optimizer = Literal["sgd", "adam", "adamw"]


@dataclass
class TorchOptimizer:
    """`state` holds tensors as KEY/NAME, under PyTorch's keys. `momentum` is Adam's first beta.

    `fused` takes one kernel for all weights, where that is possible.
    """

    weights: Tensors
    rule: Optimizer
    momentum: float
    weight_decay: float
    state: Tensors = field(default_factory=dict)
    fused: bool = False

    @torch.no_grad()
    def step(self, lr: float, factors: Mapping[str, float] | None = None) -> None:
        """Follow the gradients, and clear them. `factors` multiplies the rate of some weights."""
        groups: dict[float, Tensors] = defaultdict(dict)
        for name, weight in self.weights.items():
            if weight.grad is not None:
                groups[factors.get(name, 1) if factors else 1][name] = weight.grad
                weight.grad = None
        for factor, gradients in groups.items():
            weights = [self.weights[name] for name in gradients]
            (self._sgd if self.rule == "sgd" else self._adam)(weights, gradients, factor * lr)

    def load(self, state: Tensors) -> None:
        self.state = {entry: self._empty(entry).copy_(value) for entry, value in state.items()}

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
            [self._started(f"{key}/{name}") for name in gradients]
            for key in ("step", "exp_avg", "exp_avg_sq")
        )
        adam(
            weights,
            list(gradients.values()),
            means,
            squares,
            [],
            steps,
            decoupled_weight_decay=self.rule == "adamw",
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

    def _started(self, entry: str) -> Tensor:
        if entry not in self.state:
            self.state[entry] = self._empty(entry).zero_()
        return self.state[entry]

    def _empty(self, entry: str) -> Tensor:
        """In the weight's own memory layout, or a resumed run would round differently."""
        key, _, name = entry.partition("/")
        weight = self.weights[name]
        if key == "step":
            return torch.empty((), device=weight.device if self.fused else "cpu")
        return torch.empty_like(weight)

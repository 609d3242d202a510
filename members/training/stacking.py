"""Small networks trained as one, with a leading dimension for the member.

Each has its own weights, batches, gradient, clipping and optimiser state. Only Python's overhead
for each operation is shared, and for a small network that is nearly all of a step.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._pytree import tree_map_only

from members.data.batches import Batches
from members.errors import attributed_to_member
from members.files import Tensors
from members.likelihoods import Likelihood
from members.nn.models import Batch, Inputs, forward, state_of, unwrap
from members.training.optimizers import TorchOptimizer
from members.training.trainer import Recipe, Step, Trainer
from members.training.validation import validation_scores
from members.usercode import one_line


class Stack(Trainer):
    """Steps `trainers` that have one recipe and one `Batches`, and stand at the same step.

    Their networks become views of the stack, so they collect and are scored as they would alone.
    """

    def __init__(self, trainers: Sequence[Trainer]) -> None:
        lead = trainers[0]
        options = {"loss": lead.loss, "autocast": lead.autocast}
        super().__init__(lead.model, lead.data, lead.recipe, lead.seed, **options)  # type: ignore[arg-type]
        self.trainers, self.step = trainers, lead.step
        self._tensors = _stacked([state_of(one.model) for one in trainers])
        self._weights = {name: self._tensors[name].requires_grad_() for name in lead._weights}
        self._optimizer = replace(lead._optimizer, weights=self._weights, state={})
        if isinstance(self._optimizer, TorchOptimizer):
            self._optimizer.fused = True
        states = [one._optimizer.state for one in trainers]
        self._optimizer.load(
            {
                e: value if _is_count(e) else _turned(torch.stack([one[e] for one in states]))
                for e, value in states[0].items()
            }
        )
        self._epoch_loss = torch.stack([one._epoch_loss for one in trainers])
        self._first_and_best = torch.stack([one._first_and_best for one in trainers], dim=1)
        for at, one in enumerate(trainers):
            one._epoch_loss, one._first_and_best = self._epoch_loss[at], self._first_and_best[:, at]
            one._train_mode()
        self._lead = unwrap(self.model)
        named = self._lead.named_parameters
        self._tied = len(list(named())) < len(list(named(remove_duplicate=False)))
        self._each_loss = vmap(self._own_loss, randomness="different")

    def steps(self) -> Iterator[Step]:
        for step in super().steps():
            for one in self.trainers:
                one.step = self.step
            yield step

    def outputs(self, inputs: Inputs) -> Tensor:
        # Laid out as in training: under vmap, cuDNN's batch norm cannot take channels last.
        count = len(self.trainers)
        copies = tree_map_only(Tensor, lambda x: x.expand(count, *x.shape).contiguous(), inputs)
        return vmap(self._own_outputs, randomness="different")(self._upright(), copies)

    def hand_back(self) -> None:
        """Give each trainer its part of the optimiser's state, for a checkpoint."""
        for at, one in enumerate(self.trainers):
            one._optimizer.state = {
                entry: value if _is_count(entry) else _turned(value)[at]
                for entry, value in self._optimizer.state.items()
            }

    def _batches(self, epoch: int, start: int) -> Iterator[Batch]:
        assert isinstance(self.data, Batches)
        return self.data.epochs([one._epoch_seed(epoch) for one in self.trainers], start)

    def _loss(self, inputs: Inputs, targets: Tensor) -> Tensor:
        return self._each_loss(self._upright(), inputs, targets)

    def _upright(self) -> Tensors:
        return {name: _turned(stack) for name, stack in self._tensors.items()}

    def _own_outputs(self, tensors: Tensors, inputs: Inputs) -> Tensor:
        def network(*args: Inputs, **kwargs: Inputs) -> Tensor:
            return functional_call(self._lead, tensors, args, kwargs, tie_weights=self._tied)

        return forward(network, inputs)

    def _own_loss(self, tensors: Tensors, inputs: Inputs, targets: Tensor) -> Tensor:
        return self.loss(self._own_outputs(tensors, inputs), targets).squeeze()

    def _clip(self, limit: float) -> None:
        rows = [_rows(one.grad) for one in self._weights.values() if one.grad is not None]
        norms = torch.stack([torch.linalg.vector_norm(one, dim=1) for one in rows]).norm(dim=0)
        factors = (limit / (norms[:, None] + 1e-6)).clamp(max=1)
        for one in rows:
            one.mul_(factors)

    def _finite(self) -> Tensor:
        each = [_rows(weight.detach()).isfinite().all(dim=1) for weight in self._weights.values()]
        return torch.stack(each).all(dim=0)

    def _collect(self) -> None:
        for one in self.trainers:
            one._collect()

    def _end_epoch(self, finite: Tensor) -> float:
        for at, one in enumerate(self.trainers):
            one.step = self.step
            with attributed_to_member(at):
                one._end_epoch(finite[at])
        return sum(one.last_loss for one in self.trainers) / len(self.trainers)


def obstacle(
    build: Callable[[int], nn.Module],
    rows: Batches,
    likelihood: Likelihood,
    loss: Callable[[Tensor, Tensor], Tensor],
) -> str:
    """Empty if two members take the same step in a stack as alone, and can then be scored.

    Hooks on weights, buffers that are replaced, and weights held in plain lists all escape vmap.
    """

    def trainer(member: int) -> Trainer:
        model = build(member)
        for layer in model.modules():  # A stack draws other masks.
            if isinstance(layer, _DropoutNd):
                layer.p = 0.0
            elif isinstance(layer, nn.MultiheadAttention):
                layer.dropout = 0.0
        return Trainer(model, rows, Recipe(2, lambda _: 0.01), member, loss=loss)

    alone, pair = trainer(1), [trainer(0), trainer(1)]
    before = alone.state()["model"]
    try:
        next(alone.steps())
        next((stack := Stack(pair)).steps())
        validation_scores(stack, rows, likelihood)
        found = [one.state()["model"] for one in pair][1]
    except Exception as error:  # vmap runs the user's code, which can raise anything.
        return one_line(error)
    for name, expected in alone.state()["model"].items():
        step, miss = ((expected.double() - one[name].double()).norm() for one in (before, found))
        if miss > 0.05 * step + 1e-6 * (1 + expected.double().norm()):
            return f"'{name}' takes another step than it does alone"
    return ""


def _is_count(entry: str) -> bool:
    return entry.startswith("step/")


def _rows(stack: Tensor) -> Tensor:
    """A view with a row for each member."""
    return stack.view(len(stack), -1)


def _turned(stack: Tensor) -> Tensor:
    """Matrices are held transposed, as a linear layer's gradient comes: no step copies them."""
    return stack.mT if stack.ndim == 3 else stack


def _stacked(members: list[Tensors]) -> Tensors:
    """Each member's tensors become views of the result."""
    stacks = {}
    for name in members[0]:
        stack = torch.stack([tensors[name].detach() for tensors in members])
        stacks[name] = _turned(stack).contiguous()
        for tensors, own in zip(members, _turned(stacks[name]), strict=True):
            tensors[name].data = own
    return stacks

"""Train several small networks at once, since one alone leaves its device waiting for Python.

Each keeps its own weights, batches, gradient clipping and optimiser state.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache
from itertools import cycle, filterfalse

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.modules.batchnorm import _NormBase
from torch.utils._pytree import tree_map_only

from members.data.batches import Batches
from members.errors import attributed_to_member
from members.files import Tensors
from members.nn.devices import is_gpu
from members.nn.models import Batch, Inputs, convolves, forward, state_of, unwrap
from members.posteriors.base import frozen_weights
from members.training.optimizers import Optimizer
from members.training.trainer import Step, Trainer

# Members that run at once on a GPU. Each stream holds the activations of one.
STREAMS = 10


class Lockstep(Trainer):
    """Advances several `trainers` that share a recipe and a `Batches`, and are at the same step."""

    def __init__(self, trainers: Sequence[Trainer], model: nn.Module, optimizer: Optimizer) -> None:
        lead = trainers[0]
        super().__init__(model, lead.data, lead.recipe, lead.seed, optimizer=optimizer)
        self.trainers, self.step = trainers, lead.step
        self.loss, self.autocast, self.replays = lead.loss, lead.autocast, lead.replays
        self._epoch_loss = torch.stack([one._epoch_loss for one in trainers])
        self._first_and_best = torch.stack([one._first_and_best for one in trainers], dim=1)
        for at, one in enumerate(trainers):
            one._epoch_loss, one._first_and_best = self._epoch_loss[at], self._first_and_best[:, at]
            one._train_mode()

    def steps(self) -> Generator[Step, None, None]:
        with closing(super().steps()) as steps:
            for step in steps:
                for one in self.trainers:
                    one.step = self.step
                yield step

    def unstack_optimizer(self) -> None:
        """Give each trainer its part of the optimiser's state, for a checkpoint."""

    def _batches(self, epoch: int, start: int) -> Iterator[Batch]:
        assert isinstance(self.data, Batches)
        return self.data.epochs([one._epoch_seed(epoch) for one in self.trainers], start)

    def _collect(self) -> None:
        for one in self.trainers:
            one._collect()

    def _end_epoch(self, finite: Tensor) -> float:
        for at, one in enumerate(self.trainers):
            one.step = self.step
            with attributed_to_member(at):
                one._end_epoch(finite[at])
        return sum(one.last_loss for one in self.trainers) / len(self.trainers)


def stack_of(trainers: Sequence[Trainer]) -> Lockstep:
    """Join the trainers in the way that is quickest for their network and device."""
    lead = trainers[0]
    # Under `vmap`, convolutions are grouped and lose their layout, and take three times as long.
    is_apart = lead.replays and is_gpu(lead._device) and convolves(lead.model)
    return SideBySide(trainers) if is_apart else Stack(trainers)


class SideBySide(Lockstep):
    """Runs the members' own kernels at once, on several streams of a GPU.

    Python could not launch them fast enough, so this gains only if steps are replayed.
    """

    def __init__(self, trainers: Sequence[Trainer]) -> None:
        parts = [one.optimizer for one in trainers]
        weights = {f"{at}/{n}": w for at, one in enumerate(parts) for n, w in one.weights.items()}
        models = nn.ModuleList(one.model for one in trainers)
        super().__init__(trainers, models, _EachOptimizer(weights, parts))

    def outputs(self, inputs: Inputs) -> Tensor:
        return torch.cat([one.outputs(inputs) for one in self.trainers])

    def _gradient(self, *batch: Inputs) -> Tensor:
        main, losses = torch.cuda.current_stream(self._device), []
        streams = _streams(self._device)[: len(self.trainers)]
        for stream in streams:
            stream.wait_stream(main)
        try:
            for one, stream, *own in zip(self.trainers, cycle(streams), *batch):
                with torch.cuda.stream(stream):
                    losses.append(one._gradient(*own))
        finally:  # A graph that ends with a stream still apart raises an error of its own.
            for stream in streams:
                main.wait_stream(stream)
        return torch.stack(losses)

    def _finite(self) -> Tensor:
        return torch.stack([one._finite() for one in self.trainers])


@cache
def _streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(STREAMS)]


@dataclass
class _EachOptimizer(Optimizer):
    parts: Sequence[Optimizer]

    def before_gradient(self, step: int) -> None:
        for one in self.parts:
            one.before_gradient(step)

    def step(self, lr: float, step: int) -> None:
        for one in self.parts:
            one.step(lr, step)


class Stack(Lockstep):
    """Runs each operation once for all members, with `vmap` over a leading dimension.

    Their weights become views of the stack, so snapshots and scoring work as for a lone member.
    Frozen weights that are equal in all of them are held once.
    """

    # vmap would give batch norm a bfloat16 weight beside its float32 statistics.
    NOT_AUTOCAST = (*Trainer.NOT_AUTOCAST, _NormBase)

    def __init__(self, trainers: Sequence[Trainer]) -> None:
        lead = trainers[0]
        shared = set.intersection(*(share_frozen(lead.model, one.model) for one in trainers))
        states = (state_of(one.model) for one in trainers)
        self._tensors = _stacked([{n: one[n] for n in one if n not in shared} for one in states])
        weights = {name: self._tensors[name].requires_grad_() for name in lead._weights}
        optimizer = lead.recipe.build_optimizer(weights, lead.seed, fused=True)
        super().__init__(trainers, lead.model, optimizer)
        state = dict(lead.optimizer.state)
        for entry in filterfalse(_is_step_count, state):
            state[entry] = _transposed(torch.stack([t.optimizer.state[entry] for t in trainers]))
        optimizer.load(state)
        self._lead = unwrap(self.model)
        self._norms = [one for one in self._lead.modules() if isinstance(one, _NormBase)]
        named = self._lead.named_parameters
        self._tied = len(list(named())) < len(list(named(remove_duplicate=False)))

    def outputs(self, inputs: Inputs) -> Tensor:
        # Laid out as in training.
        count = len(self.trainers)
        copies = tree_map_only(Tensor, lambda x: x.expand(count, *x.shape).contiguous(), inputs)
        return vmap(self._member_outputs, randomness="different")(self._untransposed(), copies)

    def unstack_optimizer(self) -> None:
        for at, one in enumerate(self.trainers):
            one.optimizer.state = {
                entry: value if _is_step_count(entry) else _transposed(value)[at]
                for entry, value in self.optimizer.state.items()
            }

    def _loss(self, inputs: Inputs, targets: Tensor) -> Tensor:
        # Keeping this function would make a cycle, and a finished stack would hold its memory.
        each_loss = vmap(self._member_loss, randomness="different")
        return each_loss(self._untransposed(), inputs, targets)

    def _untransposed(self) -> Tensors:
        return {name: _transposed(stack) for name, stack in self._tensors.items()}

    def _member_outputs(self, tensors: Tensors, inputs: Inputs) -> Tensor:
        def network(*args: Inputs, **kwargs: Inputs) -> Tensor:
            return functional_call(self._lead, tensors, args, kwargs, tie_weights=self._tied)

        with ExitStack() as hooks:
            for norm in self._norms:
                hooks.enter_context(norm.register_forward_pre_hook(_channels_first))
            return forward(network, inputs)

    def _member_loss(self, tensors: Tensors, inputs: Inputs, targets: Tensor) -> Tensor:
        outputs = self._member_outputs(tensors, inputs)
        if self.autocast:  # vmap hides the loss from autocast, which would give it float32.
            outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        return self.loss(outputs, targets).squeeze()

    def _clip(self, limit: float) -> None:
        rows = [_rows(one.grad) for one in self._weights.values() if one.grad is not None]
        norms = torch.stack([torch.linalg.vector_norm(one, dim=1) for one in rows]).norm(dim=0)
        factors = (limit / (norms[:, None] + 1e-6)).clamp(max=1)
        for one in rows:
            one.mul_(factors)

    def _finite(self) -> Tensor:
        each = [_rows(weight.detach()).isfinite().all(dim=1) for weight in self._weights.values()]
        return torch.stack(each).all(dim=0)


def share_frozen(lead: nn.Module, other: nn.Module) -> set[str]:
    """Let `other` use the lead's memory for each frozen weight that is equal. Return the names."""
    ours, theirs = frozen_weights(lead), frozen_weights(other)
    pairs = ((name, ours[name], theirs[name]) for name in ours if name in theirs)
    equal = {name for name, a, b in pairs if a.data_ptr() == b.data_ptr() or a.equal(b)}
    for name in equal:
        theirs[name].data = ours[name].data
    return equal


def _channels_first(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Under vmap, cuDNN's batch norm cannot take channels last, which a convolution may give."""
    return tuple(one.to(memory_format=torch.contiguous_format) for one in inputs)


def _is_step_count(entry: str) -> bool:
    return entry.startswith("step/")


def _rows(stack: Tensor) -> Tensor:
    """Return a view with one row for each member."""
    return stack.view(len(stack), -1)


def _transposed(stack: Tensor) -> Tensor:
    """Transpose stacked matrices to the layout of a linear layer's gradient, which saves copies."""
    return stack.mT if stack.ndim == 3 else stack


def _stacked(members: list[Tensors]) -> Tensors:
    """Stack the members' tensors, and make each of them a view of the result."""
    stacks = {}
    for name in members[0]:
        stack = torch.stack([tensors[name].detach() for tensors in members])
        stacks[name] = _transposed(stack).contiguous()
        for tensors, own in zip(members, _transposed(stacks[name]), strict=True):
            tensors[name].data = own
    return stacks

"""Split a network that cannot be traced, by recording its first modules' outputs.

The trunk runs the network until it reaches a sampled weight, and records what each module returned.
The branch runs the network again, with those modules replaced by their recorded outputs.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves, tree_map_only

from members.errors import InputError
from members.nn.models import Inputs, cloned, forward, modules_of


class Recording(NamedTuple):
    """The network's inputs, and the name and output of each module that ran, in order."""

    inputs: Inputs
    outputs: list[tuple[str, Any]]


@dataclass(frozen=True)
class _Unused:
    """Stands for an output that only other recorded modules read, and takes no memory."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def tensor(self) -> Tensor:
        empty = torch.empty((), dtype=self.dtype, device=self.device)
        return empty.expand(self.shape).as_subclass(_WithoutValues)


class _WithoutValues(Tensor):
    """A tensor that has a shape, a type and a device, and raises on any use of its values."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in ("__get__", "__len__", "size", "dim", "is_floating_point"):
            result = super().__torch_function__(func, types, args, kwargs)
            if not isinstance(result, Tensor):
                return result
        raise InputError(
            "for some inputs only, the network reads an early layer's output again in a later "
            "one, so it cannot be split there: sample from an earlier layer on"
        )


class _BranchReached(BaseException):
    """Ends the trunk. It is no `Exception`, which the network's own code might catch."""


@dataclass
class Replay:
    """A trunk and a branch for `model`. `sampled` has the `id` of each sampled weight.

    `recorded` has the trunk's modules, and `unused` names those whose outputs the branch ignores.
    """

    model: nn.Module
    sampled: Collection[int]
    recorded: dict[str, nn.Module] = field(default_factory=dict)
    unused: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._owners, self._containers = [], []
        for name, module in modules_of(self.model).items():
            weights = list(module.parameters())
            if any(id(weight) in self.sampled for weight in module.parameters(recurse=False)):
                self._owners.append(module)
            elif any(id(weight) in self.sampled for weight in weights):
                self._containers.append(module)
            elif weights or isinstance(module, _BatchNorm):
                self.recorded[name] = module

    def fit(self, example: Inputs) -> frozenset[nn.Module]:
        """Return the trunk's modules, and note which of their outputs the branch never reads.

        Raise `ValueError` if the network cannot be split in this way.
        """
        recording = self.trunk(cloned(example))
        self.recorded = {name: self.recorded[name] for name, _ in recording.outputs}
        leaves = tree_leaves([output for _, output in recording.outputs])
        plain = all(isinstance(leaf, Tensor | int | float | None) for leaf in leaves)
        # A refresh has hooks on batch norm, which would run again when it is replayed.
        if not (leaves and plain) or any(isinstance(m, _BatchNorm) for m in self.recorded.values()):
            raise ValueError("its first modules cannot be recorded")
        expected = self.branch(cloned(recording))
        for name in self.recorded:
            with suppress(Exception):  # The network's code can raise anything.
                outputs = [(n, self._kept(n, one, {name})) for n, one in recording.outputs]
                if self.branch(cloned(Recording(example, outputs))).equal(expected):
                    self.unused.add(name)
        return frozenset(one for outer in self.recorded.values() for one in outer.modules())

    def trunk(self, inputs: Inputs) -> Recording:
        recording, depth = Recording(cloned(inputs), []), 0

        def record(name: str, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            depth += 1
            output = run(*args, **kwargs)
            depth -= 1
            if not depth:
                recording.outputs.append((name, cloned(self._kept(name, output, ()))))
            return output

        with ExitStack() as stack, suppress(_BranchReached):
            for module in self._owners:
                stack.enter_context(module.register_forward_pre_hook(_stop, prepend=True))
            # A container may use a child's weight without calling the child.
            for module in self._containers:
                stack.enter_context(module.register_forward_hook(_stop))
            stack.enter_context(_wrapping(self.recorded, record))
            forward(self.model, inputs)
        return recording

    def branch(self, recording: Recording) -> Tensor:
        outputs: dict[str, deque[Any]] = defaultdict(deque)
        for name, output in recording.outputs:
            outputs[name].append(tree_map_only(_Unused, _Unused.tensor, output))

        def replay(name: str, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return outputs[name].popleft() if outputs[name] else run(*args, **kwargs)

        with _wrapping(self.recorded, replay):
            return forward(self.model, recording.inputs)

    def _kept(self, name: str, output: Any, also_unused: Collection[str]) -> Any:
        if name not in self.unused and name not in also_unused:
            return output
        return tree_map_only(
            Tensor,
            lambda x: _Unused(x.shape, x.dtype, x.device) if x.is_floating_point() else x,
            output,
        )


def _stop(*_: object) -> None:
    raise _BranchReached


@contextmanager
def _wrapping(modules: Mapping[str, nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Replace each module's `forward` by `wrapper(name, forward, ...)` for the block."""
    with ExitStack() as restore:
        for name, module in modules.items():
            own = vars(module)
            if "forward" in own:
                restore.callback(own.update, forward=own["forward"])
            else:
                restore.callback(own.pop, "forward")
            own["forward"] = partial(wrapper, name, module.forward)
        yield

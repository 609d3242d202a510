"""Record the kernels of a training step once, and then run only those.

Much of a small network's step goes to Python, autograd and allocating memory. A replay has none of
those, and rounds exactly as the recorded step did.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from members.nn.devices import has_room, peak_memory

# An epoch's last batch is smaller than the others, and gets a recording of its own.
GRAPHS = 2
aten = torch.ops.aten
# Their results need not be made again.
_CONSTANT = {aten.empty, aten.empty_like, aten.new_empty_strided, aten.scalar_tensor}
_ARITHMETIC = {aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor}
# The functions of these names in `torch` read their arguments sooner than the operations do.
_QUICK = {"add", "sub", "mul", "div", "neg", "pow", "exp", "where", "mm", "addmm", "bmm"}
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Recording(TorchDispatchMode):
    """Calls `work` on copies of `inputs`, and keeps its `result`.

    `replay` fills that result anew, from other inputs of the same shapes and from the present
    values of every other tensor that `work` read. So `work` must not decide anything by a value.
    """

    can_replay = True

    def __init__(self, work: Callable[..., Any], inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._inputs = [one.clone() for one in inputs]
        self._kernels: list[Callable[[], object]] = []
        with self:
            self.result = work(*self._inputs)

    @torch.no_grad()
    def replay(self, inputs: tuple[Tensor, ...]) -> None:
        torch._foreach_copy_(self._inputs, inputs)
        for kernel in self._kernels:
            kernel()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise PyTorch would import its compiler, which takes a second."""
        return False

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        assert _NEEDS_VALUES.isdisjoint(op.tags), f"{op} cannot be replayed"
        result = op(*args, **(kwargs := kwargs or {}))
        if op in _ARITHMETIC and not isinstance(args[1], Tensor):  # Convert the number only once.
            args = args[0], torch.tensor(args[1], dtype=result.dtype), *args[2:]
        if op._schema.is_mutable:
            self._kernels.append(partial(op._op, *args, **kwargs))
        elif _computes(op) and isinstance(result, Tensor | tuple | list):
            self._kernels.append(_into(result, op, args, kwargs))
        return result


class CudaGraph:
    """A `Recording` for a GPU. It holds all the memory of `work`, so it is made only if that fits.

    `work` is called twice. The second call changes no tensor, since its kernels are only noted.
    """

    def __init__(self, work: Callable[..., Any], inputs: Sequence[Tensor]) -> None:
        self._inputs, device = [one.clone() for one in inputs], inputs[0].device
        self.result, needed = peak_memory(partial(work, *self._inputs), device)
        self.can_replay = has_room(device, GRAPHS * needed)
        if self.can_replay:
            self._graph = torch.cuda.CUDAGraph()
            # Other threads may load batches and write checkpoints meanwhile.
            with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                self._replayed = work(*self._inputs)

    def replay(self, inputs: tuple[Tensor, ...]) -> None:
        torch._foreach_copy_(self._inputs, inputs)
        self._graph.replay()
        self.result = self._replayed


def _computes(op: OpOverload) -> bool:
    """A view follows the tensor that it looks at, so it needs no replay."""
    return not (op.is_view or op is aten._unsafe_view.default or op.overloadpacket in _CONSTANT)


def _into(result: Any, op: OpOverload, args: Any, kwargs: Any) -> Callable[[], object]:
    """Return a function that computes the operation again, into the tensors of `result`."""
    if op._opname in _QUICK:
        return partial(getattr(torch, op._opname), *args, **kwargs, out=result)
    if found := _with_out(op):
        writing, names = found
        outs = zip(names, result if len(names) > 1 else [result], strict=True)
        return partial(writing._op, *args, **kwargs, **dict(outs))
    return lambda: result.copy_(op(*args, **kwargs))


@cache
def _with_out(op: OpOverload) -> tuple[OpOverload, list[str]] | None:
    """Find the form of an operation that writes into given tensors, and their arguments' names."""

    def inputs(one: OpOverload) -> list[tuple[str, str]]:
        return [(arg.name, str(arg.type)) for arg in one._schema.arguments if not arg.is_out]

    for other in map(partial(getattr, op.overloadpacket), op.overloadpacket.overloads()):
        names = [arg.name for arg in other._schema.arguments if arg.is_out]
        if names and inputs(other) == inputs(op):
            return other, names
    return None

"""Branchout points: where a network's trunk ends, in order of execution.

A parameter belongs where it is first used, so one that is tied across the point is trunk.
"""

import difflib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, jit, nn
from torch.overrides import TorchFunctionMode

from members.errors import InputError
from members.nn import splitting
from members.nn.models import (
    Inputs,
    cloned,
    device_of,
    evaluating,
    forward,
    modules_of,
    parameters_of,
    plain_name,
    tensors_in,
    to_device,
    unwrap,
)
from members.seeds import global_seed


class Call(NamedTuple):
    """The recorded arguments of a forward pass."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class ExecutionOrder:
    """Parameters in order of first use. `points` says how many were used before each module."""

    def __init__(self, model: nn.Module) -> None:
        self.parameters: list[str] = []
        self.points: dict[str, int] = {}
        self._unused = {id(weight): name for name, weight in parameters_of(model).items()}
        self._weighted = set(weighted_modules(model))

    def branch(self, point: str) -> list[str]:
        """The parameters first used in module `point` or after it."""
        check_point(point, self.points)
        return self.parameters[self.points[point] :]

    def enter(self, module: str) -> None:
        """Note that a module starts, and with it the containers around it."""
        parts = module.split(".")
        for depth in range(1, len(parts) + 1):
            if (name := ".".join(parts[:depth])) in self._weighted:
                self.points.setdefault(name, len(self.parameters))

    def use(self, tensor: Tensor, within: str | None = None) -> None:
        """Note that a tensor is used by the module `within`, or else by the one that holds it."""
        if name := self._unused.pop(id(tensor), None):
            self.enter(within or name.rpartition(".")[0])
            self.parameters.append(name)


def weighted_modules(model: nn.Module) -> list[str]:
    return [
        name
        for name, module in modules_of(model).items()
        if name and next(module.parameters(), None) is not None
    ]


def check_point(point: str, points: Collection[str]) -> None:
    if point not in points:
        shallow = [name for name in points if name.count(".") < 2]
        close = difflib.get_close_matches(point, points, n=1)
        raise InputError(
            f"'{point}' is not a branchout point"
            + (f" (did you mean '{close[0]}'?)" if close else "")
            + f"; choose from {', '.join(shallow)}"
            + (", or a module inside them" if len(shallow) < len(points) else "")
        )


def traced_order(model: nn.Module) -> ExecutionOrder | None:
    """The order as `torch.fx` sees it without inputs; None where tracing cannot tell."""
    model = unwrap(model)
    try:
        with evaluating(model):
            stand_in, graph = splitting.traced(model)
    except Exception:  # Tracing runs the user's code on proxies, which can raise anything.
        return None
    order = ExecutionOrder(model)
    for node in graph.nodes:
        leaf = plain_name(node.target) if node.op == "call_module" else None
        order.enter(leaf or "")
        for weight in splitting.parameters_used(stand_in, node):
            order.use(weight, within=leaf)
    # A weight that the graph lacks may have been taken for a constant.
    return order if len(order.parameters) == len(parameters_of(model)) else None


def observed_order(model: nn.Module, inputs: Inputs) -> ExecutionOrder:
    """The order in one real forward pass, which leaves the model as it was."""
    model = unwrap(model)
    order = ExecutionOrder(model)
    with _on_entry(model, order.enter), _ParameterUses(order):
        _run(model, inputs)
    return order


@dataclass(frozen=True)
class BranchPoint:
    """A branchout point, with the branch's share of the weights and of the operations."""

    name: str
    weights: int
    weight_share: float
    operation_share: float


def describe_points(model: nn.Module, inputs: Inputs) -> list[BranchPoint]:
    """Every point in order. Operations are those of convolutions and matrix products."""
    from torch.utils.flop_counter import FlopCounterMode

    model = unwrap(model)
    order = observed_order(model, inputs)
    counter = FlopCounterMode(display=False)
    before: dict[str, int] = {}
    count = counter.get_total_flops
    with _on_entry(model, lambda name: before.setdefault(name, count())), counter:
        _run(model, inputs)
    operations = max(count(), 1)
    sizes = {name: weight.numel() for name, weight in parameters_of(model).items()}
    points = []
    for point in order.points:
        weights = sum(sizes[name] for name in order.branch(point))
        spent = _operations_before(point, before)
        points.append(
            BranchPoint(point, weights, weights / sum(sizes.values()), 1 - spent / operations)
        )
    return points


def _operations_before(point: str, before: dict[str, int]) -> int:
    # A container is never called itself, and attention uses its projection without calling it.
    inside = [spent for name, spent in before.items() if f"{name}.".startswith(f"{point}.")]
    if inside or not point:
        return min(inside, default=0)
    return _operations_before(point.rpartition(".")[0], before)


def _run(model: nn.Module, inputs: Inputs) -> None:
    device = device_of(model)
    with evaluating(model), global_seed(0, device=device):
        if isinstance(inputs, Call):
            model(*to_device(inputs.args, device), **to_device(inputs.kwargs, device))
        else:
            forward(model, cloned(to_device(inputs, device)))


@contextmanager
def _on_entry(model: nn.Module, callback: Callable[[str], object]) -> Iterator[None]:
    def hook(name: str, *_: object) -> None:
        callback(name)

    with ExitStack() as hooks:
        for name, module in modules_of(model).items():
            if not isinstance(module, jit.ScriptModule):
                entering = partial(hook, name)
                hooks.enter_context(module.register_forward_pre_hook(entering, prepend=True))
            elif any(weight.requires_grad for weight in module.parameters()):
                raise InputError(
                    f"TorchScript hides the order in which the layers of '{name}' run: leave that "
                    "part unscripted"
                )
        yield


class _ParameterUses(TorchFunctionMode):
    def __init__(self, order: ExecutionOrder) -> None:
        super().__init__()
        self.order = order

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if tensors_in(result):  # Asking for a parameter's shape or device is not a use.
            for tensor in tensors_in((args, kwargs)):
                self.order.use(tensor)
        return result

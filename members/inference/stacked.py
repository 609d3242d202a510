"""Run a small network for all draws, as functions that hold no state and so suit any thread.

The network is traced into three stages: what all draws share, what a member's draws share, and the
rest. Plain `vmap` over the whole network would repeat the first two for each draw.

A few rows pass through all draws at once, under `vmap`, since Python's overhead is then most of the
cost. Many rows pass through one draw at a time, which stays in the CPU's cache.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.proxy import GraphAppendingTracer
from torch.nn import functional
from torch.nn.modules.batchnorm import _NormBase

from members.files import Tensors
from members.nn.models import assign, forward, state_of

# A stage maps its weights, and the values that earlier stages left, to the values for later ones.
TracedStage = Callable[[Sequence[Tensor], Sequence[Any]], Any]
SHARED, MEMBER, DRAW = range(3)
# PyTorch's compiler calls this kernel. Builds without oneDNN lack it.
_FUSED, FUSED_ROWS = getattr(torch.ops.mkldnn, "_linear_pointwise", None), 512


class StackedDraws:
    """Computes a network's outputs for all draws of all members.

    `members` has each member's shared tensors, followed by those of each of its draws. `model`
    supplies any other tensor. Creating one raises if the network cannot be traced, or if the trace
    gives other outputs for `example`.
    """

    def __init__(
        self, model: nn.Module, members: Sequence[Sequence[Tensors]], example: Tensor
    ) -> None:
        own = chain(model.parameters(), model.buffers())
        model = copy.deepcopy(model, {id(one): one.detach().clone() for one in own})
        draws = [trunk | draw for trunk, *drawn in members for draw in drawn]
        assign(state_of(model), draws[-1])
        expected = forward(model, example.clone())
        levels = dict.fromkeys((name for one in members for name in one[0]), MEMBER)
        levels |= dict.fromkeys((name for one in members for name in one[1]), DRAW)
        graph, tensors = _traced(model)
        used = {node: name for node, (name, _) in tensors.items() if node.users}
        by_level = [[n for n in used if levels.get(used[n], SHARED) == at] for at in range(3)]
        self._stages = _stages(graph, by_level)
        self._shared = [tensors[node][1].detach() for node in by_level[SHARED]]
        self._stacks = [
            [_stacked([one[used[node]] for one in draws], tensors[node][1]) for node in nodes]
            for nodes in by_level[MEMBER:]
        ]
        self._members, first = [], 0
        for member in members:
            places = range(first, first := first + len(member) - 1)
            trunk = [stack[places[0]] for stack in self._stacks[0]]
            self._members.append(
                (trunk, [[stack[at] for stack in self._stacks[1]] for at in places])
            )
        self._vmapped = torch.vmap(partial(_one_draw, self._stages), in_dims=(0, 0, None))
        for found in (self.at_once(example), self.in_turn(example)):
            # `torch.testing` would take half a second to import what it needs.
            if found.shape[1:] != expected.shape or not found[-1].allclose(expected, 1e-3, 1e-4):
                raise ValueError("the traced network gives other outputs")

    def at_once(self, inputs: Tensor) -> Tensor:
        """Return the outputs, shaped (draws, rows, ...), from one batched pass."""
        shared = self._stages[SHARED](self._shared, (inputs,))
        return self._vmapped(*self._stacks, tuple(map(_for_vmap, shared)))

    def in_turn(self, inputs: Tensor) -> Tensor:
        """Return the same outputs, from one pass for each draw."""
        first, second, third = self._stages
        shared, outputs = first(self._shared, (inputs,)), []
        for trunk, draws in self._members:
            features = second(trunk, shared)
            outputs += [third(draw, features) for draw in draws]
        return torch.stack(outputs)


def _one_draw(
    stages: list[TracedStage], trunk: list[Tensor], draw: list[Tensor], shared: Any
) -> Tensor:
    return stages[DRAW](draw, stages[MEMBER](trunk, shared))


def _stacked(tensors: list[Tensor], like: Tensor) -> Tensor:
    stack: Tensor = _for_vmap(torch.stack(tensors).to(like))
    return stack


def _for_vmap(value: Any) -> Any:
    """Make a GPU's tensor contiguous. Under `vmap`, its batch norm refuses any other layout."""
    return value.contiguous() if isinstance(value, Tensor) and not value.is_cpu else value


def _traced(model: nn.Module) -> tuple[fx.Graph, dict[fx.Node, tuple[str, Tensor]]]:
    """Trace the model, leaving it unusable. Return the graph and its weights' nodes.

    `fx.Tracer` would patch `nn.Module` for the whole process, which other threads may be using.
    """
    graph = fx.Graph()
    tracer = GraphAppendingTracer(graph)
    inputs = fx.Proxy(graph.placeholder("inputs"), tracer)
    names = {id(tensor): name for name, tensor in state_of(model).items()}
    proxies: dict[int, fx.Proxy] = {}
    tensors = {}
    for module in list(model.modules()):
        if isinstance(module, _NormBase):
            vars(module)["_check_input_dim"] = lambda _: None
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None:
                if id(tensor) not in proxies:
                    proxies[id(tensor)] = fx.Proxy(graph.placeholder(f"w{len(proxies)}"), tracer)
                    tensors[proxies[id(tensor)].node] = names.get(id(tensor), ""), tensor
                vars(module)[name] = proxies[id(tensor)]
    outputs: Any = forward(model, inputs)
    graph.output(outputs.node)
    for node in graph.nodes:
        _settle_in_place(node)
    _fuse(graph)
    return graph, tensors


def _settle_in_place(node: fx.Node) -> None:
    """Let a ReLU overwrite a layer's output that nothing else reads. Refuse other overwriting."""
    name = str(getattr(node.target, "__name__", node.target))
    writes = name.endswith("_") or name == "setitem" or "out" in node.kwargs
    if not (writes or node.kwargs.get("inplace") or node.target is functional.relu):
        return
    source: Any = node.args[0]
    layers = (functional.linear, functional.batch_norm, functional.conv2d)
    is_spare = len(node.all_input_nodes) == len(source.users) == 1 and source.target in layers
    if not is_spare and (writes or node.kwargs.get("inplace")):
        raise ValueError(f"{name} overwrites a tensor that draws may share")
    if node.target is functional.relu and is_spare:
        node.target, node.args, node.kwargs = torch.relu_, (source,), {}


def _fuse(graph: fx.Graph) -> None:
    """Replace each linear layer, with any ReLU that overwrites its output, by `_linear`."""
    for node in list(graph.nodes):
        if node.target is functional.linear:
            node.target, after = _linear, next(iter(node.users), node)
            if after.target is torch.relu_ and len(node.users) == 1:
                node.update_kwarg("relu", True)
                after.replace_all_uses_with(node)
                graph.erase_node(after)


def _linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False
) -> Tensor:
    """Apply a linear layer, and a ReLU if asked. For many rows, oneDNN does both in one pass."""
    if _FUSED and input.ndim == 2 and len(input) >= FUSED_ROWS and input.is_cpu:
        return _FUSED(input.contiguous(), weight, bias, "relu" if relu else "none", [], "")
    outputs = functional.linear(input, weight, bias)
    return outputs.relu_() if relu else outputs


def _stages(graph: fx.Graph, weights: list[list[fx.Node]]) -> list[TracedStage]:
    """Cut a graph so that each operation runs in the stage of the latest weight that it needs."""
    inputs, *_, output = graph.nodes
    level = {node: at for at, nodes in enumerate(weights) for node in nodes} | {inputs: 0}
    for node in graph.nodes:
        if node.op != "placeholder":
            level[node] = max((level[one] for one in node.all_input_nodes), default=0)
    level[output] = len(weights) - 1
    stages: list[TracedStage] = []
    live = [inputs]
    for at, own in enumerate(weights):
        part = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        for name, nodes in (("weights", own), ("values", live)):
            given = part.placeholder(name)
            for place, node in enumerate(nodes):
                copies[node] = part.call_function(getitem, (given, place))
        for node in graph.nodes:
            if node.op != "placeholder" and level[node] == at:
                copies[node] = part.node_copy(node, copies.__getitem__)
        live = [node for node in copies if any(level[user] > at for user in node.users)]
        if output not in copies:
            part.output(tuple(copies[node] for node in live))
        stages.append(fx.GraphModule(nn.Module(), part).forward)
    return stages

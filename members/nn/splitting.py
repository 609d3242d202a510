"""Cut a network into a trunk and a branch that share its modules, by `torch.fx` tracing.

A network that cannot be traced is split by replaying the outputs of its first modules.
"""

import copy
import warnings
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_map_only

from members import heartbeat
from members.errors import first_line
from members.nn.models import Inputs, cloned, forward, is_one_row, parameters_of, with_rows
from members.nn.replay import Replay


class SlowSplitWarning(UserWarning):
    """Some or all of the trunk runs again for each draw."""


@dataclass(frozen=True)
class Split:
    """`branch(trunk(inputs))` gives the model's logits; the trunk uses no sampled weight."""

    trunk: Callable[[Inputs], Any]
    branch: Callable[[Any], Tensor]
    trunk_modules: frozenset[nn.Module] = frozenset()
    kind: Literal["whole", "traced", "replayed"] = "whole"


class _Tracer(fx.Tracer):
    """Keeps batch norm and its subclasses whole, so that a refresh can switch their mode."""

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, _BatchNorm) or super().is_leaf_module(m, module_qualified_name)


def traced(model: nn.Module) -> tuple[nn.Module, fx.Graph]:
    """Trace a copy that shares the model's parameters and leaf modules; return it and its graph.

    Tracing runs `forward` on proxies, which the original model might keep in a cache.
    """
    tracer = _Tracer()
    shared: list[object] = list(model.parameters())
    for name, module in model.named_modules():
        if name and tracer.is_leaf_module(module, name):
            shared.append(module)
        # Tensors computed from parameters cannot be copied.
        shared += [v for v in vars(module).values() if isinstance(v, Tensor) and v.requires_grad]
    copied = copy.deepcopy(model, {id(item): item for item in shared})
    return copied, tracer.trace(copied)


def parameters_used(root: nn.Module, node: fx.Node) -> list[Tensor]:
    if node.op == "call_module":
        return list(root.get_submodule(str(node.target)).parameters())
    if node.op == "get_attr":
        return [weight for name, weight in root.named_parameters() if name == node.target]
    return []


def split(model: nn.Module, sampled: Collection[str], examples: list[Inputs]) -> Split:
    """Split a model in evaluation mode before its first use of a `sampled` parameter.

    The halves are checked against the whole on `examples`. Where they cannot stand in for it,
    this warns and the branch is the whole network.
    """
    whole = Split(trunk=lambda inputs: inputs, branch=partial(forward, model))
    weights = parameters_of(model)
    if len(sampled) in (0, len(weights)):
        return whole
    examples = [_few(whole, inputs) for inputs in examples]
    moved, failures = [weights[name] for name in sampled], []
    for cut in (_traced_halves, _replayed_halves):
        try:
            halves = cut(model, set(map(id, moved)), examples[0])
            _verify(halves, whole, moved, examples)
        except Exception as error:  # The user's code can raise anything, above all on proxies.
            failures.append(first_line(error))
        else:
            return halves
    warnings.warn(
        f"{type(model).__name__} cannot be split at the branchout ({failures[0]}), so its trunk "
        "runs again for each draw: the results are the same, but slower",
        SlowSplitWarning,
        stacklevel=2,
    )
    return whole


def _few(whole: Split, inputs: Inputs) -> Inputs:
    """Shrink a batch of images or of texts to two, if the network accepts that."""
    is_text = isinstance(inputs, dict) and "input_ids" in inputs
    if is_text or (isinstance(inputs, Tensor) and inputs.ndim == 4):
        with suppress(Exception):
            whole.branch(cloned(two := with_rows(inputs, slice(2))))
            return two
    return inputs


def _replayed_halves(model: nn.Module, sampled: set[int], example: Inputs) -> Split:
    replay = Replay(model, sampled)
    return Split(replay.trunk, replay.branch, replay.fit(example), "replayed")


def _verify(halves: Split, whole: Split, sampled: list[Tensor], examples: list[Inputs]) -> None:
    """Compare the halves with the whole, after moving the sampled weights to expose constants."""
    features = [halves.trunk(cloned(inputs)) for inputs in examples]
    # Other inputs expose what a module of the trunk keeps on itself for the branch to read.
    if halves.kind == "replayed":
        with suppress(Exception):
            whole.branch(tree_map_only(Tensor, _changed, examples[0]))
    saved = cloned(sampled)
    try:
        for weight in sampled:
            steps = torch.arange(weight.numel(), device=weight.device).view(weight.shape)
            weight += 0.1 * (weight.abs().mean() + 0.01) * steps.cos()
        for inputs, cached in zip(examples, features, strict=True):
            found, expected = _branch_alone(halves, cached), whole.branch(cloned(inputs))
            if not torch.allclose(found, expected, atol=1e-5, equal_nan=True):
                raise ValueError("its traced graph gives other outputs")
    finally:
        for weight, value in zip(sampled, saved, strict=True):
            weight.copy_(value)


def _branch_alone(halves: Split, features: Any) -> Tensor:
    """Run the branch, and raise if it uses the trunk's batch norm, which is refreshed only once."""

    def refuse(*_: object) -> None:
        raise ValueError("one batch-norm layer runs on both sides")

    with ExitStack() as hooks:
        for module in halves.trunk_modules:
            if isinstance(module, _BatchNorm):
                hooks.enter_context(module.register_forward_pre_hook(refuse))
        return halves.branch(features)


def _changed(inputs: Tensor) -> Tensor:
    return inputs + 1 if inputs.is_floating_point() else inputs.roll(1)


class _Caller(nn.Module):
    """Wraps a model for tracing: one argument, structured like the example, and one result."""

    def __init__(self, model: nn.Module, example: Inputs) -> None:
        super().__init__()
        self.model = model
        self.example = [tree_map_only(Tensor, lambda _: True, example)]

    def forward(self, inputs: Any) -> Tensor:
        example = self.example[0]
        if isinstance(example, dict):
            inputs = {k: None if v is None else inputs[k] for k, v in example.items()}
        elif isinstance(example, tuple | list):
            inputs = [None if v is None else inputs[i] for i, v in enumerate(example)]
        return forward(self.model, inputs)


def _traced_halves(model: nn.Module, sampled: set[int], example: Inputs) -> Split:
    root, graph = traced(_Caller(model, example))
    nodes = list(graph.nodes)
    cut = next(
        (i for i, n in enumerate(nodes) if sampled & set(map(id, parameters_used(root, n)))),
        len(nodes) - 1,
    )
    before, after = nodes[:cut], nodes[cut:]
    earlier = {id(weight) for node in before for weight in parameters_used(root, node)} | sampled
    if any(w.requires_grad and id(w) not in earlier for w in parameters_used(root, after[0])):
        warnings.warn(
            f"the branchout lies inside '{str(after[0].target).removeprefix('model.')}', which "
            "tracing keeps whole, so all of that runs for each draw: the same results, but slower",
            SlowSplitWarning,
            stacklevel=3,
        )

    later = set(after)
    needed = [node for node in before if later.intersection(node.users)]
    crossing = [node for node in needed if node.op != "get_attr"]

    trunk = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in before:
        copies[node] = trunk.node_copy(node, copies.__getitem__)
    trunk.output(tuple(copies[node] for node in crossing))

    branch = fx.Graph()
    copies = {node: branch.placeholder(f"feature_{i}") for i, node in enumerate(crossing)}
    for node in [*(node for node in needed if node.op == "get_attr"), *after]:
        copies[node] = branch.node_copy(node, copies.__getitem__)
    called = [root.get_submodule(str(node.target)) for node in before if node.op == "call_module"]
    return Split(
        partial(_run_trunk, fx.GraphModule(root, trunk)),
        partial(_run_branch, fx.GraphModule(root, branch)),
        frozenset(module for leaf in called for module in leaf.modules()),
        "traced",
    )


class _OneRow(NamedTuple):
    """A lone row's features, whose outputs may need their dimension of rows back."""

    features: tuple[Any, ...]


def _run_trunk(trunk: nn.Module, inputs: Inputs) -> Any:
    heartbeat.beat()
    return _OneRow(trunk(inputs)) if is_one_row(inputs) else trunk(inputs)


def _run_branch(branch: nn.Module, found: Any) -> Tensor:
    heartbeat.beat()
    if isinstance(found, _OneRow):
        return torch.atleast_2d(branch(*found.features))
    return branch(*found)

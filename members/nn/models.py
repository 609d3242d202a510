"""How any `nn.Module` is called, and how its tensors are named, read and set."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from members import heartbeat
from members.errors import InputError
from members.files import Tensors, checksum
from members.seeds import seeded

# A tensor, a tuple of positional arguments or a dict of keyword arguments.
Inputs = Any
Batch = tuple[Inputs, Tensor]
# A frozen weight whose memory other networks share has its checksum in this attribute.
SHARED = "_multiswag_checksum"


def unwrap(model: nn.Module) -> nn.Module:
    """The network inside `torch.compile` and data-parallel wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError("TorchScript hides a model's layers: pass the model before scripting")
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else unwrap(compiled)


def plain_name(name: str) -> str:
    """A name as it is when no submodule is compiled."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def parameters_of(model: nn.Module) -> Tensors:
    """Parameters by name. A tied parameter appears once, under the name declared first."""
    return {plain_name(name): value for name, value in unwrap(model).named_parameters()}


def buffers_of(model: nn.Module) -> Tensors:
    """The buffers that belong in a checkpoint, by name."""
    model = unwrap(model)
    kept = model.state_dict().keys()
    return {plain_name(name): value for name, value in model.named_buffers() if name in kept}


def state_of(model: nn.Module) -> Tensors:
    """Every tensor that belongs in a checkpoint, by name."""
    return parameters_of(model) | buffers_of(model)


def lazy_names(model: nn.Module) -> list[str]:
    """The tensors that will get their shape from the first forward pass."""
    tensors = chain(model.named_parameters(), model.named_buffers())
    return [name for name, tensor in tensors if is_lazy(tensor)]


def check_sized(model: nn.Module) -> None:
    if lazy := lazy_names(model):
        raise InputError(
            f"'{lazy[0]}' belongs to a lazy layer that has not run, and has no shape yet: run the "
            "model once first, and remove any lazy layer that it does not use"
        )


def check_storable(model: nn.Module) -> None:
    """Refuse a network whose weights cannot be written to a file."""
    check_sized(model)
    for name, tensor in state_of(model).items():
        if tensor.layout != torch.strided:
            raise InputError(
                f"'{name}' is a sparse tensor, which cannot be stored; make it dense, or if it "
                "never changes, register it as a buffer with persistent=False"
            )


def check_modes_keep_weights(model: nn.Module) -> None:
    """Raise if `train()` or `eval()` changes a weight, as LoRA layers that merge do."""
    if all(type(module).train is nn.Module.train for module in model.modules()):
        return
    modes = {module: module.training for module in model.modules()}
    trained = {weight: weight.requires_grad for weight in model.parameters()}
    weights = {name: one for name, one in model.named_parameters() if not hasattr(one, SHARED)}
    # Checksums, since a copy would double a large network's memory.
    before, training = {name: checksum({name: weights[name]}) for name in weights}, model.training
    model.train(not training)
    changed = [name for name in weights if checksum({name: weights[name]}) != before[name]]
    model.train(training)
    for module, mode in modes.items():
        module.training = mode
    for weight, requires_grad in trained.items():
        weight.requires_grad_(requires_grad)
    if changed:
        raise InputError(
            f"switching between train() and eval() changes '{changed[0]}', so drawn weights would "
            "be misread; turn that off, as merge_weights=False does for LoRA layers"
        )


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    """Modules by name; the model itself is named ""."""
    return {plain_name(name): module for name, module in unwrap(model).named_modules()}


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def cpu_copy(tensors: Mapping[str, Tensor]) -> Tensors:
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def check_match(
    expected: Mapping[str, Tensor], given: Mapping[str, Tensor], owner: str, other: str
) -> None:
    """Refuse unless `owner`'s tensors and `other`'s have the same names and shapes."""
    problems = [f"'{name}' is missing from {other}" for name in expected if name not in given]
    problems += [f"'{name}' is missing from {owner}" for name in given if name not in expected]
    problems += [
        f"'{name}' is {list(tensor.shape)} in {owner} and {list(given[name].shape)} in {other}"
        for name, tensor in expected.items()
        if name in given and tensor.shape != given[name].shape
    ]
    if problems:
        more = f" (and {len(problems) - 1} more differences)" if len(problems) > 1 else ""
        raise InputError(f"{other} does not match {owner}: {problems[0]}{more}")


@torch.no_grad()
def assign(targets: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    """Copy each value into the target of the same name, which keeps ties, types and devices."""
    by_type = defaultdict(list)
    for name, value in values.items():
        if (target := targets[name]) is value:
            continue
        # Neither shared memory nor what `expand` made may be written to.
        if vars(target).pop(SHARED, None) is not None or 0 in target.stride():
            target.data = torch.empty_like(target)
        by_type[target.dtype, target.is_contiguous()].append((target, value))
    for pairs in by_type.values():  # A GPU copies tensors of one type and layout in one kernel.
        into, sources = zip(*pairs, strict=True)
        torch._foreach_copy_(into, sources)


@torch.no_grad()
def perturb(weights: Iterable[Tensor], share: float) -> None:
    """Add noise from the global generator, of about that `share` of each weight's usual size."""
    for weight in weights:
        if weight.is_floating_point() or weight.is_complex():
            weight += share * (weight.abs().mean() + 0.1) * torch.randn_like(weight)


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], source: str) -> None:
    """Set every parameter and buffer from `weights`, which `source` names in an error."""
    targets = state_of(model)
    check_match(targets, weights, "the model", source)
    assign(targets, weights)


def convolves(model: nn.Module) -> bool:
    return any(isinstance(one, nn.Conv2d) for one in model.modules())


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run the block in evaluation mode without gradients, then restore each module's mode."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        if modes[model]:
            model.train()  # A model's own train() may undo what its eval() did.
        for module, training in modes.items():
            module.training = training


@contextmanager
def preserving_weights(model: nn.Module, unchanged: Iterable[Tensor] = ()) -> Iterator[None]:
    """Like `evaluating`, and also restores every parameter and buffer afterwards.

    The block must not change the tensors in `unchanged`, which are not copied.
    """
    check_sized(model)
    skipped = set(map(id, unchanged))
    saved = cpu_copy({n: one for n, one in _dense_tensors(model).items() if id(one) not in skipped})
    try:
        with evaluating(model):
            yield
    finally:
        assign(_dense_tensors(model), saved)


def _dense_tensors(model: nn.Module) -> Tensors:
    tensors = chain(model.named_parameters(), model.named_buffers())
    return {name: tensor for name, tensor in tensors if tensor.layout == torch.strided}


def forward(model: Callable[..., Any], inputs: Inputs) -> Tensor:
    """The model's logits, whether it returns them bare or as `logits` of an object or dict."""
    heartbeat.beat()
    if isinstance(inputs, Mapping):
        output = model(**inputs)
    elif isinstance(inputs, tuple | list):
        output = model(*inputs)
    else:
        output = model(inputs)
    logits = _logits_in(output)
    squeezed = isinstance(logits, Tensor) and logits.ndim == 1 and is_one_row(inputs)
    return logits[None] if squeezed else logits


def trial_outputs(model: nn.Module, inputs: Inputs, seed: int = 0) -> Tensor:
    """Run the model once in evaluation mode, and leave the inputs and the generators unchanged."""
    device = device_of(model)
    # Calling eval() a second time might clear a cache that a check is looking for.
    is_training = any(module.training for module in model.modules())
    with evaluating(model) if is_training else torch.no_grad(), seeded(seed, device=device):
        return forward(model, cloned(to_device(inputs, device)))


def _logits_in(output: Any) -> Any:
    if isinstance(output, Tensor | fx.Proxy):
        return output
    logits = output.get("logits") if isinstance(output, dict) else getattr(output, "logits", None)
    if logits is None:
        raise InputError(
            f"the model returned a {type(output).__name__}; it must return a tensor of logits, or "
            "an object with `.logits`"
        )
    return logits


def is_one_row(inputs: Inputs) -> bool:
    """Whether the batch has one row, whose dimension a network's bare `squeeze()` would drop."""
    return {tensor.shape[:1] for tensor in tensors_in(inputs)} == {(1,)}


def as_tree(inputs: Inputs) -> Inputs:
    """Convert a mapping, such as a tokenizer's output, to a dict, which `tree_map` looks inside."""
    return dict(inputs) if isinstance(inputs, Mapping) else inputs


def to_device(inputs: Inputs, device: torch.device | str) -> Inputs:
    """Move tensors, and any object with a `to` method, such as a batch of graphs."""
    if isinstance(inputs, Tensor):  # The usual case, at every training step.
        return inputs.to(device)
    return tree_map(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, as_tree(inputs))


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def tensors_held(value: Any) -> list[Tensor]:
    """Like `tensors_in`, but also looks inside objects such as a batch of graphs."""
    objects = [leaf.to_dict() for leaf in tree_leaves(value) if hasattr(leaf, "to_dict")]
    return tensors_in([value, objects])


def size_of(value: Any) -> int:
    """The bytes of all tensors in `value`."""
    return sum(tensor.nbytes for tensor in tensors_held(value))


def cloned(value: Any) -> Any:
    """A copy that a model may change in place."""
    return tree_map(lambda leaf: leaf.clone() if hasattr(leaf, "clone") else leaf, value)


def in_batches(inputs: Inputs, size: int) -> list[Inputs]:
    """Cut every tensor in `inputs` along its first dimension."""
    inputs = as_tree(inputs)
    lengths = {len(tensor) for tensor in tensors_in(inputs)}
    if len(lengths) != 1:
        raise InputError(f"batch_size needs inputs of one length; got lengths {sorted(lengths)}")
    return [with_rows(inputs, slice(at, at + size)) for at in range(0, lengths.pop(), size)]


def with_rows(value: Any, rows: slice) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor[rows], value)


def widened(old: Tensors, new: Tensors) -> Tensors:
    """Fit trained tensors to a network with more outputs, which keep their weights in `new`."""
    found = {}
    for name, tensor in old.items():
        if (like := new.get(name)) is not None and tensor.shape[1:] == like.shape[1:]:
            found[name] = (
                torch.cat([tensor, like.detach().cpu()[len(tensor) :]]) if tensor.ndim else tensor
            )
        if name not in found or found[name].shape != new[name].shape:
            raise InputError(f"the trained '{name}' does not fit the network")
    return found

"""MC dropout (Gal and Ghahramani, 2016, eq. 6), as a distribution over weights.

Dropping a layer's input unit equals zeroing a column of its weight W. So a draw is

    W diag(z) / (1 − rate),    zⱼ ~ Bernoulli(1 − rate)

which is one dropout mask for all rows, and is scored and exported like any other draw.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from members.errors import InputError
from members.files import Tensors
from members.nn.branching import observed_order
from members.nn.models import Inputs, modules_of
from members.posteriors.posterior import Posterior, RandomDraws
from members.seeds import seeded_generator

# Dropout functions, by the weight's number of dimensions. A convolution drops whole channels.
_DROP = {
    2: functional.dropout,
    3: functional.dropout1d,
    4: functional.dropout2d,
    5: functional.dropout3d,
}

# Layers that commute with dropout.
_COMMUTING = (nn.ReLU, nn.LeakyReLU, nn.Flatten, nn.Identity)


class DropoutLayers(NamedTuple):
    """The dropout rate on each layer's inputs. It is `added` if the network has none of its own."""

    rates: dict[str, float]
    added: bool


def dropped_layers(model: nn.Module, example: Inputs, rate: float) -> DropoutLayers:
    """Find the linear layers that the network's own `nn.Dropout`s feed.

    If there are none, choose every linear layer and convolution after the first, at `rate`.
    """
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    outputs: list[tuple[Tensor, float]] = []
    fed: dict[str, float] = {}

    def after_dropout(module: Any, _: Any, output: Tensor) -> Tensor:
        # In evaluation mode it returns its input, which other layers may take too.
        outputs.append((output.clone(), module.p))
        return outputs[-1][0]

    def rate_of(args: tuple[Any, ...]) -> float:
        return next((p for output, p in outputs if args and output is args[0]), 0.0)

    def after_commuting(_: Any, args: tuple[Any, ...], output: Tensor) -> None:
        if own := rate_of(args):
            outputs.append((output, own))

    def before_layer(name: str, module: nn.Module, args: tuple[Any, ...]) -> None:
        if args:
            fed[name] = rate_of(args) if isinstance(module, nn.Linear) else 0.0

    with ExitStack() as hooks:
        for name, module in modules_of(model).items():
            if isinstance(module, nn.Dropout) and module.p < 1:
                hooks.enter_context(module.register_forward_hook(after_dropout))
            elif isinstance(module, _COMMUTING):
                hooks.enter_context(module.register_forward_hook(after_commuting))
            elif name and _has_columns(module) and uses[id(module.weight)] == 1:
                hooks.enter_context(module.register_forward_pre_hook(partial(before_layer, name)))
        first = observed_order(model, example).parameters[0].rpartition(".")[0]
    if own := {name: p for name, p in fed.items() if p}:
        return DropoutLayers(own, added=False)
    if not (added := {name: rate for name in fed if name != first}):
        raise InputError(
            "MC dropout needs a trained linear layer or convolution after the network's first "
            "layer, with a weight that is not tied; leave out mc_dropout and multiswa_dropout"
        )
    return DropoutLayers(added, added=True)


def _has_columns(module: nn.Module) -> bool:
    plain = isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)
    weight = module._parameters.get("weight") if plain else None
    return weight is not None and weight.requires_grad and getattr(module, "groups", 1) == 1


def add_dropout(model: nn.Module, rates: Mapping[str, float]) -> None:
    """Add hooks that apply dropout to those layers' inputs in training mode."""

    def drop(rate: float, layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return _DROP[layer.weight.ndim](args[0], rate, layer.training), *args[1:]

    modules = modules_of(model)
    for name, rate in rates.items():
        modules[name].register_forward_pre_hook(partial(drop, rate))


def names_in_layers(names: Iterable[str], rates: Mapping[str, float]) -> list[str]:
    """Select the weights and biases of the layers with dropout, which together are the branch."""
    return [name for name in names if name.rpartition(".")[0] in rates]


class DropoutPosterior(RandomDraws):
    """Draws a posterior's mean with each weight column zeroed, or else divided by 1 − rate."""

    def __init__(self, posterior: Posterior, rates: Mapping[str, float]) -> None:
        self.mean, self.buffers = posterior.mean, posterior.buffers
        self.stale_norms = posterior.stale_norms
        self.sampled = names_in_layers(self.mean, rates)
        self._rates = rates

    def sample_branch(self, key: int, scale: float | None, /) -> Tensors:
        weights = {}
        for layer, rate in self._rates.items():
            weight = self.mean[f"{layer}.weight"]
            shape = (weight.shape[1], *[1] * (weight.ndim - 2))
            kept = torch.rand(shape, generator=seeded_generator(key, layer)) >= rate
            weights[f"{layer}.weight"] = weight * kept / (1 - rate)
        return weights

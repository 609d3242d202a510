"""MC dropout, as a distribution over weights.

Dropping a layer's input unit is zeroing a column of its weight. So a draw is one thinned network,
the same for every row, and is scored and exported as any other draw is.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from members.errors import InputError
from members.files import Tensors
from members.nn.branching import observed_order
from members.nn.models import Inputs, modules_of, parameters_of
from members.posteriors.posterior import Posterior
from members.seeds import draw_seeds, seeded_generator

# By the dimensions of a layer's weight. A convolution loses whole channels.
_DROP = {
    2: functional.dropout,
    3: functional.dropout1d,
    4: functional.dropout2d,
    5: functional.dropout3d,
}

# Dropping before one of these is dropping after it.
_COMMUTING = (nn.ReLU, nn.LeakyReLU, nn.Flatten, nn.Identity)


class Dropped(NamedTuple):
    """The rate at which each layer loses inputs. If `added`, training must do the dropping."""

    rates: dict[str, float]
    added: bool


def dropped_layers(model: nn.Module, example: Inputs, rate: float) -> Dropped:
    """The linear layers that the network's own `nn.Dropout`s feed.

    If there are none: at `rate`, each linear layer and convolution after the first layer.
    """
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    outputs: list[tuple[Tensor, float]] = []
    fed: dict[str, float] = {}

    def leaving(module: Any, _: Any, output: Tensor) -> Tensor:
        # In evaluation mode it returns its input, which other layers may take too.
        outputs.append((output.clone(), module.p))
        return outputs[-1][0]

    def rate_of(args: tuple[Any, ...]) -> float:
        return next((p for output, p in outputs if args and output is args[0]), 0.0)

    def passing(_: Any, args: tuple[Any, ...], output: Tensor) -> None:
        if own := rate_of(args):
            outputs.append((output, own))

    def entering(name: str, module: nn.Module, args: tuple[Any, ...]) -> None:
        if args:
            fed[name] = rate_of(args) if isinstance(module, nn.Linear) else 0.0

    with ExitStack() as hooks:
        for name, module in modules_of(model).items():
            if isinstance(module, nn.Dropout) and module.p < 1:
                hooks.enter_context(module.register_forward_hook(leaving))
            elif isinstance(module, _COMMUTING):
                hooks.enter_context(module.register_forward_hook(passing))
            elif name and _has_columns(module) and uses[id(module.weight)] == 1:
                hooks.enter_context(module.register_forward_pre_hook(partial(entering, name)))
        first = observed_order(model, example).parameters[0].rpartition(".")[0]
    if own := {name: p for name, p in fed.items() if p}:
        return Dropped(own, added=False)
    if not (added := {name: rate for name in fed if name != first}):
        raise InputError(
            "MC dropout needs a trained linear layer or convolution after the network's first "
            "layer, with a weight that is not tied; leave out mc_dropout and multiswa_dropout"
        )
    return Dropped(added, added=True)


def _has_columns(module: nn.Module) -> bool:
    plain = isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)
    weight = module._parameters.get("weight") if plain else None
    return weight is not None and weight.requires_grad and getattr(module, "groups", 1) == 1


def add_dropout(model: nn.Module, rates: Mapping[str, float]) -> None:
    """In training mode, those layers lose inputs from now on."""

    def drop(rate: float, layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return _DROP[layer.weight.ndim](args[0], rate, layer.training), *args[1:]

    modules = modules_of(model)
    for name, rate in rates.items():
        modules[name].register_forward_pre_hook(partial(drop, rate))


def thinned_names(model: nn.Module, rates: Mapping[str, float]) -> list[str]:
    return [name for name in parameters_of(model) if name.rpartition(".")[0] in rates]


class DropoutPosterior:
    """A posterior's mean, with each column of those layers' weights dropped or else scaled up."""

    def __init__(self, posterior: Posterior, rates: Mapping[str, float]) -> None:
        self.mean, self.buffers = posterior.mean, posterior.buffers
        self.stale_norms = posterior.stale_norms
        # Biases are named too, so that a layer lies wholly in the branch.
        self.sampled = [name for name in self.mean if name.rpartition(".")[0] in rates]
        self._rates = rates

    def draw_keys(self, seed: int, member: int, draws: range) -> Sequence[int]:
        return draw_seeds(seed, member, draws)

    def share(self, key: int) -> float:
        return 1.0

    def sample_branch(self, key: int, scale: float | None, /) -> Tensors:
        weights = {}
        for layer, rate in self._rates.items():
            weight = self.mean[f"{layer}.weight"]
            shape = (weight.shape[1], *[1] * (weight.ndim - 2))
            kept = torch.rand(shape, generator=seeded_generator(key, layer)) >= rate
            weights[f"{layer}.weight"] = weight * kept / (1 - rate)
        return weights

"""The quick way to predict with a small network: all draws are stacked, and averaged at once."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from members.deploy.bundle import Bundle
from members.deploy.replicas import WeightFiles
from members.inference.draws import checked
from members.inference.stacked import StackedDraws
from members.likelihoods.averaging import Predictive, concatenate, mean_of
from members.nn.devices import is_gpu
from members.nn.models import device_of, size_of, state_of
from members.seeds import seeded_generator

# A network is small if one set of its weights, and all its sets together, are within these bytes.
SMALL_BYTES, STACK_BYTES = 2**23, 2**27
# All draws run at once for up to this many rows, or for images of this many values in all. On
# large batches, `vmap` is three times slower than one draw after another.
AT_ONCE_ROWS, AT_ONCE_VALUES = 48, 2**10
# On a CPU, fewer draws than this do not repay the overhead of `vmap`.
AT_ONCE_DRAWS = 10
# A block has at most this many outputs over all draws, and by default at most this many rows.
BLOCK_OUTPUTS, BLOCK_ROWS = 2**21, 2048


class Averaging:
    """Turns the outputs of all draws, shaped (draws, rows, ...), into the predictor's result."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        shares = [torch.tensor(one, dtype=torch.float64) for one in bundle.shares]
        self._within = [one / one.sum() for one in shares]
        self._weights = torch.cat(self._within) / len(shares)

    def __call__(self, outputs: Tensor) -> Predictive:
        temperature = self._bundle.temperature
        if not temperature or self._bundle.pooled:
            average = self._each(outputs).pooled(self._weights)
            return average.tempered(temperature) if temperature else average
        if len(self._weights) == len(self._within):  # Each member is one draw.
            return self._each(outputs).tempered(temperature).pooled(self._weights)
        members = zip(outputs.split(list(map(len, self._within))), self._within, strict=True)
        averages = (self._each(draws).pooled(weights) for draws, weights in members)
        return _of_members([one.tempered(temperature) for one in averages])

    def _each(self, outputs: Tensor) -> Predictive:
        return self._bundle.likelihood.predict(outputs.flatten(0, 1))


def _of_members(members: Sequence[Any]) -> Predictive:
    """Average members as `mean_of` does, but without NumPy, so that it converts to ONNX."""
    if len(members) == 1 or not members[0].discrete:
        return mean_of(members)
    weights = torch.full((len(members),), 1 / len(members), dtype=torch.float64)
    between: Any = concatenate([replace(one, variance=None) for one in members]).pooled(weights)
    within = sum(one.variance for one in members if one.variance is not None) / len(members)
    draws = sum(one.draws for one in members)
    return replace(between, draws=draws, variance=between.variance + within)


class QuickEnsemble:
    """Predicts with all draws of a small network, stacked in memory. Create one with `of`."""

    def __init__(self, draws: StackedDraws, bundle: Bundle, device: torch.device) -> None:
        self._draws, self._device, self._average = draws, device, Averaging(bundle)
        shape = bundle.network.shape or ()
        images = AT_ONCE_VALUES // math.prod(shape)
        self._at_once = AT_ONCE_ROWS if len(shape) == 1 else images
        self._at_once *= 32 if is_gpu(device) else bundle.draws >= AT_ONCE_DRAWS
        self._most_rows = max(BLOCK_OUTPUTS // (bundle.draws * bundle.network.outputs), 1)

    @classmethod
    def of(cls, model: nn.Module, bundle: Bundle, weights: WeightFiles, limit: int) -> Self | None:
        """Stack the draws of a small network that takes one float tensor, if it can be traced."""
        size, shape, device = size_of(state_of(model)), bundle.network.shape, device_of(model)
        is_float = all(weight.dtype == torch.float32 for weight in model.parameters())
        if size > SMALL_BYTES or size * bundle.draws > min(STACK_BYTES, limit):
            return None
        if not (shape and is_float and (bundle.preprocessing or bundle.network.takes_floats)):
            return None
        members = [[weights.read(name) for name in member] for member in bundle.members]
        example = torch.randn(3, *shape, generator=seeded_generator(0)).to(device)
        with suppress(Exception), torch.no_grad():  # A network can raise anything on proxies.
            return cls(StackedDraws(model, members, example), bundle, device)
        return None

    def predict(self, batches: Sequence[Tensor], batch_size: int | None) -> Predictive:
        rows = min(batch_size or BLOCK_ROWS, self._most_rows)
        blocks = (block for batch in batches for block in batch.to(self._device).split(rows))
        with torch.no_grad():
            parts = [self._average(self._outputs(block)) for block in blocks]
        return checked(parts[0] if len(parts) == 1 else concatenate(parts))

    def _outputs(self, block: Tensor) -> Tensor:
        return (self._draws.at_once if len(block) <= self._at_once else self._draws.in_turn)(block)

"""Bayesian model averaging for one member: the trunk runs once, the branch once a draw."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from members.batchnorm import refreshing
from members.errors import DivergedError, InputError
from members.files import Tensors
from members.models import (
    Batch,
    Inputs,
    assign,
    borrowed,
    cloned,
    device_of,
    load_weights,
    modules_of,
    parameters_of,
    tensors_in,
    to_device,
    unwrap,
)
from members.posterior import Posterior
from members.prediction import Prediction, average_by_halves, concatenate, from_logits
from members.seeds import derive_seed, global_seed
from members.splitting import split

CACHE_BYTES = 2**29


def draw_seeds(seed: int, member: int, draws: range) -> list[int]:
    """A draw is the same wherever it is computed, and whatever is drawn beside it."""
    return [derive_seed(seed, "draw", member, draw) for draw in draws]


def average_draws(
    model: nn.Module,
    posterior: Posterior,
    batches: Iterable[Inputs],
    seeds: Sequence[int],
    scale: float | None = None,
    bn_data: Iterable[Batch] | None = None,
    cache_bytes: int = CACHE_BYTES,
) -> Prediction:
    """The prediction for `batches`, averaged over one draw a seed. The model is left as it was.

    `batches` is read once; `bn_data` must be readable again. Trunk features are held up to
    `cache_bytes` at a time, first those of the refresh rows and then those of `batches`.
    """
    model = unwrap(model)
    device = device_of(model)
    inputs = (to_device(batch, device) for batch in batches)
    first = next(inputs, None)
    if first is None:
        raise InputError("there are no inputs to predict")
    with borrowed(model):
        load_weights(model, posterior.mean | posterior.buffers, "the posterior")
        member = _Member(model, posterior, scale, bn_data, first)
        statistics = member.refresh(seeds, cache_bytes)
        features = (member.split.trunk(cloned(batch)) for batch in chain([first], inputs))
        parts = []
        for chunk in _chunks(features, cache_bytes):
            one_draw = partial(member.one_draw, seeds, statistics, chunk)
            parts.append(average_by_halves(range(len(seeds)), one_draw))
            chunk.clear()
    prediction = concatenate(parts)
    if prediction.log_mean.isnan().any():
        raise DivergedError(
            "a draw's outputs are not finite: the inputs hold NaN, or the scale is too large"
        )
    return prediction


class _Member:
    """A model at a posterior's mean, split where sampling starts."""

    def __init__(
        self,
        model: nn.Module,
        posterior: Posterior,
        scale: float | None,
        bn_data: Iterable[Batch] | None,
        example: Inputs,
    ) -> None:
        self.posterior = posterior
        self.scale = scale
        self.bn_data = () if bn_data is None else bn_data
        self.device = device_of(model)
        self.weights = parameters_of(model)
        modules = modules_of(model)
        self.norms = [modules[name] for name in posterior.stale_norms]
        examples = [example]
        if self.norms:
            with global_seed("refresh"):
                examples.append(next(self._refresh_inputs(), None))
            if examples[-1] is None:
                raise InputError(
                    "this model has batch norm, whose statistics must be refreshed for new "
                    "weights: give bn_data, batches of (inputs, targets) from the training set"
                )
        self.split = split(model, posterior.variance, examples)
        self.branch_norms = [m for m in self.norms if m not in self.split.trunk_modules]
        self.statistics: Tensors = {
            f"{index}.{name}": buffer
            for index, norm in enumerate(self.branch_norms)
            for name, buffer in norm.named_buffers()
        }

    def refresh(self, seeds: Sequence[int], cache_bytes: int) -> list[Tensors]:
        """Refresh the trunk's batch norm for good, and give the branch's statistics by draw."""
        trunk_norms = [m for m in self.norms if m in self.split.trunk_modules]
        cache: list[Any] | None = [] if self.branch_norms else None
        if self.norms:
            size = 0
            with refreshing(trunk_norms), global_seed("refresh"):
                for features in self._refresh_features():
                    size += _size(features)
                    if cache is not None and size <= cache_bytes:
                        cache.append(features)
                    else:
                        cache = None
        statistics = []
        for seed in seeds:
            if self.branch_norms:
                self._draw(seed)
                # A trunk that runs again must normalise by the batch again; it ends as before.
                norms = self.norms if cache is None else self.branch_norms
                with refreshing(norms), global_seed("refresh"):
                    for features in self._refresh_features() if cache is None else cache:
                        self.split.branch(cloned(features))
            statistics.append(cloned(self.statistics))
        return statistics

    def one_draw(
        self, seeds: Sequence[int], statistics: list[Tensors], chunk: list[Any], draws: range
    ) -> Prediction | None:
        """None if `draws` holds several."""
        if len(draws) > 1:
            return None
        self._draw(seeds[draws[0]])
        assign(self.statistics, statistics[draws[0]])
        return from_logits(torch.cat([self.split.branch(cloned(features)) for features in chunk]))

    def _draw(self, seed: int) -> None:
        assign(self.weights, self.posterior.sample_branch(seed, self.scale))

    def _refresh_features(self) -> Iterator[Any]:
        return (self.split.trunk(cloned(inputs)) for inputs in self._refresh_inputs())

    def _refresh_inputs(self) -> Iterator[Inputs]:
        """Read under `global_seed`, so that a loader that shuffles gives every draw the same."""
        for batch in self.bn_data:
            if not isinstance(batch, tuple | list) or len(batch) not in (1, 2):
                raise InputError(
                    f"bn_data must yield (inputs, targets) pairs; it gave a {type(batch).__name__}"
                )
            yield to_device(batch[0], self.device)


def _size(features: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(features))


def _chunks(batches: Iterable[Any], limit: int) -> Iterator[list[Any]]:
    chunk, size = [], 0
    for batch in batches:
        chunk.append(batch)
        size += _size(batch)
        if size >= limit:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk

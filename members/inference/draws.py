"""Model averaging for one member. The trunk runs once, and the branch for each draw."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from members.ambient import default_device
from members.errors import DivergedError, InputError, error_context
from members.files import Tensors
from members.inference.shared_trunk import SharedTrunk, Trunk, identity_of, unshared
from members.likelihoods import Categorical, Likelihood
from members.likelihoods.averaging import Predictive, average_by_halves, concatenate
from members.nn.batchnorm import refreshing
from members.nn.devices import release_free_memory
from members.nn.inputs import conversion_for
from members.nn.models import (
    Batch,
    Inputs,
    assign,
    cloned,
    cpu_copy,
    device_of,
    load_weights,
    modules_of,
    parameters_of,
    preserving_weights,
    size_of,
    state_of,
    to_device,
    unwrap,
)
from members.nn.precision import without_tf32
from members.nn.splitting import Split, split
from members.posteriors.posterior import Posterior, moved_to
from members.seeds import global_seed

CACHE_BYTES = 2**29
# Caching a batch can fragment the heap. Free memory is released after caching this many bytes.
RELEASE_BYTES = 2**26
CLASSES = Categorical()


@dataclass(frozen=True)
class Masked:
    """A batch of inputs, and a mask of the output positions that become the prediction's rows.

    Batches with the same `key` have the same inputs, so a `SharedTrunk` runs them once.
    """

    inputs: Inputs
    keep: Tensor | None = None
    key: Hashable = None


class WeightDistribution(Protocol):
    """A distribution over the `sampled` weights: a Gaussian, snapshots, or dropout."""

    @property
    def mean(self) -> Tensors: ...

    @property
    def buffers(self) -> Tensors: ...

    @property
    def stale_norms(self) -> Sequence[str]: ...

    @property
    def sampled(self) -> Sequence[str]: ...

    def draw_keys(self, seed: int, member: int, draws: range) -> Sequence[int]:
        """Return the key of each draw: a seed, or the index of a snapshot."""

    def share(self, key: int) -> float:
        """Return the draw's weight, relative to the member's other draws."""

    def sample_branch(self, key: int, scale: float | None, /) -> Tensors: ...


# A callback that gets each draw's index and prediction, one chunk of rows at a time.
Observer = Callable[[int, Predictive], None]


def average_draws(
    model: nn.Module,
    posterior: WeightDistribution,
    batches: Iterable[Inputs | Masked],
    keys: Sequence[int],
    scale: float | None = None,
    bn_data: Iterable[Batch] | None = None,
    cache_bytes: int = CACHE_BYTES,
    likelihood: Likelihood = CLASSES,
    observe: Observer | None = None,
    shared: SharedTrunk | None = None,
) -> Predictive:
    """Predict `batches` with one draw for each key, and average. The model is left unchanged.

    `batches` is read once; `bn_data` must be readable again. Trunk features are held up to
    `cache_bytes` at a time, first those of the refresh rows and then those of `batches`. `shared`
    keeps the features of frozen layers for other members.
    """
    model = unwrap(model)
    masked = on_device(batches, device_of(model))
    first = next(masked, None)
    if first is None:
        raise InputError("there are no inputs to predict")
    with using_mean(model, posterior) as base, without_tf32(device_of(model)):
        shared = shared if base else None
        # A member with one set of weights has no branch, but may share the layers before its own.
        branch = posterior.sampled or list(posterior.mean if shared else ())
        member = SampledModel(model, posterior, branch, scale, bn_data, first.inputs)
        load_draw = partial(member.load_draw, keys, member.refresh(keys, cache_bytes))
        trunk = None
        if shared:
            trunk = shared.of(
                member.split, identity_of(member.split, model, branch, posterior.mean)
            )
        every = chain([first], masked)
        shares = list(map(posterior.share, keys))
        return average_branches(
            member.split, load_draw, shares, every, likelihood, cache_bytes, observe, trunk
        )


@contextmanager
def using_mean(model: nn.Module, posterior: WeightDistribution) -> Iterator[Tensors]:
    """Evaluate with the posterior's mean for the block. Yield the weights that it leaves out."""
    base = {name: one for name, one in parameters_of(model).items() if name not in posterior.mean}
    with preserving_weights(model, base.values()):
        load_weights(model, base | posterior.mean | posterior.buffers, "the posterior")
        yield base


def average_branches(
    network: Split,
    load_draw: Callable[[int], None],
    shares: Sequence[float],
    batches: Iterable[Masked],
    likelihood: Likelihood,
    cache_bytes: int = CACHE_BYTES,
    observe: Observer | None = None,
    trunk: Trunk | None = None,
) -> Predictive:
    """Run the trunk once and the branch for each draw, and average the predictions.

    `load_draw(i)` loads the weights and batch norm statistics of draw `i` into the branch.
    `trunk` takes the place of the network's own.
    """

    def one_draw(chunk: list[Masked], some: range) -> Predictive | None:
        if len(some) > 1:
            return None
        load_draw(some[0])
        # If the network uses autocast, its cache still holds the last draw's weights.
        torch.clear_autocast_cache()
        outputs = ((network.branch(cloned(one.inputs)), one.keep) for one in chunk)
        prediction = likelihood.predict_labelled(outputs)
        if observe:
            observe(some[0], prediction)
        return prediction

    trunk = trunk or unshared(network)
    features = (Masked(trunk(batch.inputs, batch.key), batch.keep) for batch in batches)
    parts = []
    for chunk in chunks_of(features, cache_bytes):
        parts.append(average_by_halves(range(len(shares)), partial(one_draw, chunk), shares))
        chunk.clear()
    return checked(concatenate(parts))


def checked(prediction: Predictive) -> Predictive:
    if not prediction.is_sound():
        raise DivergedError(
            "a draw's outputs are not finite: the inputs hold NaN, or the scale is too large"
        )
    return prediction


def exported_draws(
    model: nn.Module,
    posterior: WeightDistribution,
    example: Inputs,
    keys: Sequence[int],
    scale: float | None,
    bn_data: Iterable[Batch],
    base: Collection[str] = (),
) -> Iterator[Tensors]:
    """Yield the tensors that all draws share, but for those in `base`, and then each draw's own.

    The network is run, on `example` and `bn_data`, only if it has batch norm to refresh.
    """
    model, branch = unwrap(model), posterior.sampled if posterior.stale_norms else ()
    with using_mean(model, posterior):
        member = SampledModel(model, posterior, branch, scale, bn_data, example)
        statistics = member.refresh(keys, CACHE_BYTES)
        tensors = {name: one for name, one in state_of(model).items() if name not in base}
        refreshed = set(map(id, member.statistics.values()))
        sampled = set(posterior.sampled)
        per_draw = {n for n, t in tensors.items() if n in sampled or id(t) in refreshed}
        yield cpu_copy({name: tensors[name] for name in tensors if name not in per_draw})
        for draw in range(len(keys)):
            member.load_draw(keys, statistics, draw)
            yield cpu_copy({name: tensors[name] for name in tensors if name in per_draw})


def on_device(batches: Iterable[Inputs | Masked], device: torch.device) -> Iterator[Masked]:
    for batch in batches:
        masked = batch if isinstance(batch, Masked) else Masked(batch)
        yield Masked(to_device(masked.inputs, device), to_device(masked.keep, device), masked.key)


class SampledModel:
    """A model at a posterior's mean, split before the first weight of `branch`."""

    def __init__(
        self,
        model: nn.Module,
        posterior: WeightDistribution,
        branch: Collection[str],
        scale: float | None,
        bn_data: Iterable[Batch] | None,
        example: Inputs,
    ) -> None:
        self.device = device_of(model)
        self.posterior = (
            moved_to(posterior, self.device) if isinstance(posterior, Posterior) else posterior
        )
        self.scale = scale
        self.bn_data = () if bn_data is None else bn_data
        self.weights = parameters_of(model)
        modules = modules_of(model)
        self.norms = [modules[name] for name in posterior.stale_norms]
        examples = [example]
        if self.norms:
            with global_seed("refresh"):
                first = next(self._given_inputs(), None)
            if first is None:
                raise InputError(
                    "this model has batch norm, whose statistics must be refreshed for new "
                    "weights: give bn_data, batches of (inputs, targets) from the training set"
                )
            with error_context("bn_data"):
                self.convert = conversion_for(model, first)
            examples.append(to_device(self.convert(first), self.device))
        torch.clear_autocast_cache()
        self.split = split(model, branch, examples)
        self.branch_norms = [m for m in self.norms if m not in self.split.trunk_modules]
        self.statistics: Tensors = {
            f"{index}.{name}": buffer
            for index, norm in enumerate(self.branch_norms)
            for name, buffer in norm.named_buffers()
        }

    def refresh(self, keys: Sequence[int], cache_bytes: int) -> list[Tensors]:
        """Recompute the trunk's batch norm statistics, and return the branch's for each draw."""
        trunk_norms = [m for m in self.norms if m in self.split.trunk_modules]
        cache: list[Any] | None = [] if self.branch_norms else None
        if self.norms:
            size = 0
            with refreshing(trunk_norms), global_seed("refresh"):
                for features in self._refresh_features():
                    size += size_of(features)
                    if cache is not None and size <= cache_bytes:
                        cache.append(features)
                    else:
                        cache = None
        statistics = []
        for key in keys:
            if self.branch_norms:
                self._sample(key)
                # Without a cache the trunk runs again, and must use batch statistics again. Its own
                # statistics end up the same.
                norms = self.norms if cache is None else self.branch_norms
                with refreshing(norms), global_seed("refresh"):
                    for features in self._refresh_features() if cache is None else cache:
                        self.split.branch(cloned(features))
            statistics.append(cloned(self.statistics))
        return statistics

    def load_draw(self, keys: Sequence[int], statistics: list[Tensors], draw: int) -> None:
        self._sample(keys[draw])
        assign(self.statistics, statistics[draw])

    def _sample(self, key: int) -> None:
        with default_device("cpu"):  # Where the stored tensors are.
            assign(self.weights, self.posterior.sample_branch(key, self.scale))
        torch.clear_autocast_cache()

    def _refresh_features(self) -> Iterator[Any]:
        for inputs in self._given_inputs():
            yield self.split.trunk(cloned(to_device(self.convert(inputs), self.device)))

    def _given_inputs(self) -> Iterator[Any]:
        """Yield the inputs of `bn_data`. Callers seed this, in case a loader shuffles them."""
        for batch in self.bn_data:
            if not isinstance(batch, tuple | list) or len(batch) not in (1, 2):
                raise InputError(
                    f"bn_data must yield (inputs, targets) pairs; it gave a {type(batch).__name__}"
                )
            yield batch[0]


def chunks_of(batches: Iterable[Masked], limit: int) -> Iterator[list[Masked]]:
    chunk, size = [], 0
    for batch in batches:
        chunk.append(batch)
        before, size = size, size + size_of(batch.inputs)
        if before // RELEASE_BYTES < size // RELEASE_BYTES:
            release_free_memory()
        if size >= limit:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk

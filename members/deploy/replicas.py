"""Run any network for one draw after another, in a copy of the network for each thread."""

import copy
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from members.deploy.bundle import Bundle, FileOpener, read_weights
from members.errors import InputError
from members.files import Tensors
from members.inference.draws import CACHE_BYTES, Masked, average_branches, on_device
from members.inference.shared_trunk import SharedTrunk, identity_of
from members.likelihoods import Predictive
from members.nn.devices import is_gpu
from members.nn.models import (
    Inputs,
    assign,
    cloned,
    device_of,
    forward,
    parameters_of,
    state_of,
    to_device,
)
from members.nn.precision import without_tf32
from members.nn.splitting import Split, split


class WeightFiles:
    """Keeps weight files in memory up to `limit` bytes, and reads the rest whenever asked for.

    Each tensor gets the device, type and layout of its namesake in `like`.
    """

    def __init__(self, open_file: FileOpener, like: Tensors, limit: int) -> None:
        self._open_file, self._like, self._free = open_file, like, limit
        self._kept: dict[str, Tensors] = {}
        self._lock = threading.Lock()

    def __getitem__(self, name: str) -> Tensors:
        if name in self._kept:
            return self._kept[name]
        tensors = self.read(name)
        size = sum(tensor.nbytes for tensor in tensors.values())
        with self._lock:
            if name not in self._kept and size <= self._free:
                self._kept[name], self._free = tensors, self._free - size
        return self._kept.get(name, tensors)

    def read(self, name: str) -> Tensors:
        """Return a file's tensors without keeping them."""
        tensors = {}
        for key, value in read_weights(self._open_file, name).items():
            if key not in self._like or self._like[key].shape != value.shape:
                raise InputError(f"'{key}' of {self._open_file(name)} does not match the network")
            tensors[key] = torch.empty_like(self._like[key]).copy_(value)
        return tensors


@dataclass
class _NetworkCopy:
    """One copy of the network, with each member's `Split` of it and that trunk's `identity_of`.

    `load` makes a `borrowed` parameter share the given tensor's memory, and copies into the others.
    """

    model: nn.Module
    splits: list[Split]
    identities: list[Hashable]
    borrowed: frozenset[str] = frozenset()
    tensors: Tensors = field(init=False)

    def __post_init__(self) -> None:
        self.tensors = state_of(self.model)

    def load(self, weights: Tensors) -> None:
        for name in weights.keys() & self.borrowed:
            self.tensors[name].data = weights[name]
        assign(self.tensors, {name: weights[name] for name in weights.keys() - self.borrowed})


class Replicas:
    """Predicts with copies of `model`, which share its frozen base. `own` names its other weights.

    `is_known` means that multiswag built the network. Its copies then share the loaded draws'
    memory too. A user's network may change or alias its weights, so its copies have their own. If
    it cannot be copied, or is on a GPU, threads take turns.
    """

    def __init__(
        self, model: nn.Module, bundle: Bundle, weights: WeightFiles, own: list[str], is_known: bool
    ) -> None:
        self._model, self._bundle, self._weights, self._own = model, bundle, weights, own
        self._borrowed = frozenset(own if is_known else ())
        # Keyed by the inputs' structure. `_idle` lacks the key if copies cannot be used.
        self._originals: dict[str, _NetworkCopy] = {}
        self._idle: dict[str, list[_NetworkCopy]] = {}
        # Guards `model`, which is traced and copied.
        self.lock = threading.RLock()

    def by_member(self, inputs: Sequence[Inputs | Masked]) -> Iterator[Predictive]:
        """Yield each member's prediction for the batches."""
        device, bundle = device_of(self._model), self._bundle
        batches = [replace(one, key=at) for at, one in enumerate(on_device(inputs, device))]
        shared = SharedTrunk(CACHE_BYTES)
        for member, (_, *draws) in enumerate(bundle.members):
            with torch.no_grad(), without_tf32(device), self._lent(batches[0].inputs) as replica:
                self._start(replica, member)
                network = replica.splits[member]
                found = average_branches(
                    network,
                    partial(self._load, replica, draws),
                    bundle.shares[member],
                    batches,
                    bundle.likelihood,
                    trunk=shared.of(network, replica.identities[member]),
                )
            yield found

    def features(self, batches: Sequence[Inputs]) -> Tensor:
        """Return what the first draw's last linear layer reads, or else that draw's outputs."""
        device, read, found = device_of(self._model), list[Tensor](), []
        layers = [one for one in self._model.modules() if isinstance(one, nn.Linear)][-1:]
        with self.lock, torch.no_grad(), ExitStack() as hooks:
            self._start(_NetworkCopy(self._model, [], []), 0)
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, x: read.extend(x)))
            for batch in batches:
                outputs = forward(self._model, to_device(batch, device))
                is_by_row = read and len(read[-1]) == len(outputs)
                found.append((read[-1] if is_by_row else outputs).flatten(1).float().cpu())
                read.clear()
        return torch.cat(found)

    def _load(self, replica: _NetworkCopy, names: list[str], index: int) -> None:
        replica.load(self._weights[names[index]])

    def _start(self, replica: _NetworkCopy, member: int) -> list[str]:
        """Load a member's trunk and first draw, and return the names of its branch's weights."""
        trunk, draw = (self._weights[name] for name in self._bundle.members[member][:2])
        replica.load(trunk | draw)
        # With one set of weights, a member may still share the layers before its own.
        return [name for name in self._own if name in draw] or self._own

    @contextmanager
    def _lent(self, example: Inputs) -> Iterator[_NetworkCopy]:
        kind = repr(tree_map(type, example))
        with self.lock:
            if kind not in self._originals:
                self._prepare(kind, example)
            if (idle := self._idle.get(kind)) is None:
                yield self._originals[kind]
                return
            replica = idle.pop() if idle else self._copied(self._originals[kind])
        try:
            yield replica
        finally:
            idle.append(replica)

    def _prepare(self, kind: str, example: Inputs) -> None:
        """Split the network once for each trunk, since tracing copies its buffers."""
        original, splits = _NetworkCopy(self._model, [], []), {}
        for member, (trunk, *_) in enumerate(self._bundle.members):
            branch = self._start(original, member)
            if (key := (trunk, *branch)) not in splits:
                splits[key] = split(self._model, branch, [example])
            original.splits.append(splits[key])
            original.identities.append(identity_of(splits[key], self._model, branch, self._own))
        self._originals[kind] = original
        if is_gpu(device_of(self._model)):  # It runs one kernel after another anyway.
            return
        with suppress(Exception):  # A user's network can hold, and raise, anything.
            replica = self._copied(original)
            if self._borrowed or self._is_independent(replica, original, example):
                self._idle[kind] = [replica]

    def _copied(self, original: _NetworkCopy) -> _NetworkCopy:
        views = {
            id(weight): nn.Parameter(weight.data, weight.requires_grad)
            for name, weight in parameters_of(self._model).items()
            if name in self._borrowed or name not in self._own
        }
        model, splits = copy.deepcopy((original.model, original.splits), views)
        return _NetworkCopy(model, splits, original.identities, self._borrowed)

    def _is_independent(
        self, replica: _NetworkCopy, original: _NetworkCopy, example: Inputs
    ) -> bool:
        """Test that a copy does not read the original's weights, as it would through a closure."""

        def outputs(one: _NetworkCopy) -> Tensor:
            torch.clear_autocast_cache()
            self._start(one, 0)
            return one.splits[0].branch(one.splits[0].trunk(cloned(example)))

        expected = outputs(original).clone()
        try:
            for name in self._own:
                original.tensors[name].zero_()
            return outputs(replica).equal(expected)
        finally:
            self._start(original, 0)

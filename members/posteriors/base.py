"""The frozen base: weights that no member trains, which are stored once for all of them.

A posterior leaves out such a weight, and keeps its checksum. Whether a weight belongs to the base
is decided by its values, since a frozen weight may still differ between members, or change.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from members import files
from members.errors import InputError
from members.files import Readable, Tensors
from members.nn.models import SHARED, assign, parameters_of
from members.posteriors.moments import precision_of

BASE_FILE = "base.safetensors"

# By the weight's name.
Checksums = dict[str, int]


def frozen_weights(model: nn.Module) -> Tensors:
    return {name: one for name, one in parameters_of(model).items() if not one.requires_grad}


def rebuilt_weights(model: nn.Module) -> Tensors:
    """Return the frozen weights that building the model again would give the same values.

    transformers marks the weights that it loads, and makes the others, such as a new head, afresh.
    peft trains a copy of such a head, and keeps the frozen original as `original_module`.
    """
    frozen = frozen_weights(model)
    loaded = {name for name, one in frozen.items() if getattr(one, "_is_hf_initialized", False)}
    # A weight loses its mark when it is copied, so marks count only where most weights have one.
    if 2 * sum(frozen[name].numel() for name in loaded) > sum(map(Tensor.numel, frozen.values())):
        return {name: one for name, one in frozen.items() if name in loaded}
    return {name: one for name, one in frozen.items() if "original_module" not in name.split(".")}


def checksums_of(weights: Mapping[str, Tensor]) -> Checksums:
    """Checksum each weight at the precision of a posterior's mean, so that the two agree."""
    return {
        name: getattr(weight, SHARED, None)
        or files.checksum({name: weight.detach().to(precision_of(weight.dtype))})
        for name, weight in weights.items()
    }


def check_base(expected: Checksums, found: Checksums, owner: str) -> None:
    """Refuse unless `owner` has the frozen weights that a posterior was trained with."""
    for name, checksum in expected.items():
        if found.get(name) != checksum:
            fault = "has other values of" if name in found else "lacks"
            raise InputError(
                f"the posterior leaves out the frozen weights that it was trained with, and "
                f"{owner} {fault} '{name}'"
            )


@dataclass(frozen=True)
class Base:
    """A stored base, whose `tensors` are read a few at a time. The default is an empty one."""

    tensors: dict[str, Any] = field(default_factory=dict)
    checksums: Checksums = field(default_factory=dict)
    # The weights that networks share, on each device.
    _held: dict[torch.device, Tensors] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def open(cls, path: Readable) -> Self:
        """Open a base's file, or return an empty base if there is none."""
        try:
            groups, metadata = files.read_lazily(path, "base")
        except FileNotFoundError:
            return cls()
        return cls(groups["weights"], metadata["checksums"])

    @classmethod
    def of(cls, weights: Tensors) -> Self:
        return cls(weights, checksums_of(weights))

    def in_chunks(self) -> Iterator[bytes]:
        metadata = {"checksums": self.checksums}
        return files.encode_in_chunks("base", {"weights": self.tensors}, metadata)

    def only(self, names: Collection[str]) -> Self:
        kept = [name for name in self.checksums if name in names]
        return type(self)({n: self.tensors[n] for n in kept}, {n: self.checksums[n] for n in kept})

    def load_into(self, model: nn.Module) -> Tensors:
        """Copy the base into the model, and return the model's tensors that now hold it."""
        weights = self._places_in(model)
        lacking = (n for n in weights if getattr(weights[n], SHARED, None) != self.checksums[n])
        for name, tensor in files.each_loaded({name: self.tensors[name] for name in lacking}):
            assign(weights, {name: tensor})
        return weights

    def share_with(self, model: nn.Module, device: torch.device) -> None:
        """Let the model's frozen weights use the one copy that the base keeps on that device.

        Only `assign` may change them afterwards, so this does not suit a network of the user's own.
        """
        held = self._held.setdefault(device, {})
        frozen = {n: one for n, one in self._places_in(model).items() if not one.requires_grad}
        for name, tensor in files.each_loaded({n: self.tensors[n] for n in frozen.keys() - held}):
            held[name] = tensor.to(device, frozen[name].dtype, copy=True)
        shared = {id(frozen[name]): nn.Parameter(held[name], False) for name in frozen}
        for name, weight in frozen.items():
            setattr(shared[id(weight)], SHARED, self.checksums[name])
        for module in model.modules():
            for key, own in list(module._parameters.items()):
                setattr(module, key, shared.get(id(own), own))

    def _places_in(self, model: nn.Module) -> Tensors:
        weights = parameters_of(model)
        for name, tensor in self.tensors.items():
            if name not in weights or weights[name].shape != tensor.shape:
                raise InputError(f"the stored frozen weight '{name}' does not fit the network")
        return {name: weights[name] for name in self.tensors}

    def matching(self, weights: Mapping[str, Tensor]) -> Checksums:
        """Return the checksums of those `weights` that equal the base's."""
        found = checksums_of({name: weights[name] for name in self.checksums if name in weights})
        return {name: one for name, one in found.items() if one == self.checksums[name]}

    def removed_from(self, weights: Tensors) -> Tensors:
        same = self.matching(weights)
        return {name: weight for name, weight in weights.items() if name not in same}

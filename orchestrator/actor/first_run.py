"""The weights that `model.start_from` gives: each member's mean, with room for what is new."""

from dataclasses import dataclass

import torch
from torch import Tensor

from members.errors import InputError, error_context
from members.files import Tensors, all_loaded
from members.networks import BUILT_IN
from members.nn.models import state_of, widened
from orchestrator.methods import METHODS, default_method
from orchestrator.planning.plan import Plan
from orchestrator.store.phases import open_base
from orchestrator.store.runs import RunFolder

# The weights of `tabular` and `mlp` whose last dimension begins with the features.
BY_FEATURE = ("embedding.gate", "layer1.weight")


@dataclass(frozen=True)
class FirstRun:
    plan: Plan
    folder: RunFolder

    def digests(self, is_needed: bool) -> dict[str, str]:
        """Identify each member's posterior. If those are needed, check that they fit."""
        if not (is_needed or self.folder.exists()):
            return {}
        if is_needed:
            self.weights(0)
        with error_context("model.start_from"):
            members = range(self.plan.experiment.ensemble.members)
            return {str(at): str(self.folder.checksum(*self._source(at))) for at in members}

    def weights(self, member: int) -> Tensors:
        new = state_of(self.plan.new_network(member))
        with error_context("model.start_from"):
            posterior = self.folder.open_posterior(*self._source(member)).at_mean()
            old = all_loaded(open_base(self.folder.storage).tensors)
            old |= all_loaded(posterior.mean | posterior.buffers)
            if lacking := new.keys() - old.keys():
                raise InputError(f"its members are another network, which has no '{min(lacking)}'")
            if positions := self.plan.old_features:
                if self.plan.network.name not in BUILT_IN:
                    raise InputError("only tabular and mlp can take in new features; train anew")
                for name in old.keys() & BY_FEATURE:
                    old[name] = _rearranged(old[name], positions, new[name].shape[-1])
            return widened(old, new)

    def _source(self, member: int) -> tuple[int, str]:
        """Return the first run's member that this one continues, and the phase that it ended."""
        ensemble = self.folder.experiment.ensemble
        kept = [one for one in range(ensemble.members) if one not in self.folder.failures]
        if member >= len(kept):
            raise InputError(f"it has {len(kept)} member(s), and ensemble.members is more")
        return kept[member], METHODS[default_method(ensemble.methods)].phase.name


def _rearranged(weight: Tensor, positions: list[int], width: int) -> Tensor:
    """Move each feature's weights to its place. A new one gets zeros, so no prediction changes."""
    others = range(weight.shape[-1] - (width - len(positions)), weight.shape[-1])
    padded = torch.cat([weight, torch.zeros_like(weight[..., :1])], dim=-1)
    return padded[..., [*positions, *others]]

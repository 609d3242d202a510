"""Trained weights that members start from. Only the driver reads their source.

It stores the frozen ones in the folder, as the base, and sends the others to the workers.
"""

import hashlib
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from members import Posterior
from members.errors import InputError, error_context
from members.files import Tensors, checksum
from members.networks import is_hugging_face
from members.nn.checkpoints import choose_weights
from members.nn.models import SHARED, assign, parameters_of, state_of
from members.posteriors.base import Base, checksums_of
from orchestrator import locations
from orchestrator.actor.first_run import FirstRun
from orchestrator.methods import OWN, PRETRAIN
from orchestrator.planning.plan import Plan
from orchestrator.planning.posterior_files import files_of_members, header_of
from orchestrator.store.folder import Folder
from orchestrator.store.phases import Resume, open_base, with_retrain_advice
from orchestrator.store.runs import RunFolder


def starting_network(
    plan: Plan, member: int, device: torch.device, base: Base, start: Tensors | None
) -> nn.Module:
    """Build a member's network, with the initial weights that `Resume.start` gives, if any."""
    starts_from_base = start is not None or plan.network.pretrained
    # The user's training may change a frozen weight, so its network gets a copy of its own.
    own = replace(base) if plan.function else base
    with with_retrain_advice():
        model = plan.new_network(member, device, own if starts_from_base else None)
    assign(state_of(model), start or {})
    if plan.function:
        for weight in model.parameters():
            vars(weight).pop(SHARED, None)
    return model


def _varies(weight: Tensor) -> bool:
    return bool((weight != weight.flatten()[:1]).any())


class InitialWeights:
    """Another run's members, the user's checkpoints in turn, or a published trunk."""

    def __init__(self, plan: Plan, folder: Folder) -> None:
        self._plan, self._folder, self._settings = plan, folder, plan.experiment.model
        self._members, first = range(plan.experiment.ensemble.members), self._settings.start_from
        self._first = FirstRun(plan, RunFolder(first)) if first else None

    def digests(self) -> dict[str, str]:
        """Return each member's checkpoint's SHA-256, and check that those still needed fit."""
        if self._settings.posteriors:
            return self._posterior_digests()
        if self._first:
            is_needed = any(map(self._needs, self._members))
            # Once the members have their own weights, the first run may be gone or replaced.
            if is_needed or self._settings.start_from != self._folder.experiment.model.start_from:
                return self._first.digests(is_needed)
            return {}
        found = {}
        for member in self._members if self._settings.checkpoints else ():
            needed = self._needs(member)
            if needed or locations.is_file(self._path(member)):
                content = self._read(member)
                found[str(member)] = hashlib.sha256(content).hexdigest()
                if needed:
                    self._weights(member, content)
        return found

    def resume(self, member: int) -> Resume:
        resume = self._folder.resume(member, self._plan.trained_phases)
        # A training function always gets the initial weights, and loads its own checkpoint.
        if OWN not in resume.phases and (PRETRAIN not in resume.phases or resume.checkpoint):
            return resume
        return replace(resume, start=self._without_base(self._start(member)))

    def fetch(self, members: list[int]) -> None:
        """Download now what those members will need, so that a failure comes before Ray starts."""
        if any(map(self._needs, members)):
            self._published = self._without_base(self._published)

    def store_base(self) -> None:
        """Write the first member's frozen weights into the folder, unless they are there.

        The user's own training may freeze more. So all weights that the first two members have in
        common are stored too, other than constants such as biases of zero.
        """
        plan, own_training = self._plan, self._plan.experiment.own_training
        if not (plan.frozen or own_training) or not self._folder.needs_base():
            return
        second = checksums_of(self._known_weights(1)) if own_training else {}
        base = Base.of(self._known_weights(0))
        same = (n for n in second if second[n] == base.checksums[n] and _varies(base.tensors[n]))
        if names := {*plan.frozen, *same}:
            self._folder.write_base(base.only(names))

    def _known_weights(self, member: int) -> Tensors:
        """Return the member's initial weights, or the mean of its given posterior."""
        model = self._plan.new_network(member)
        # There may be fewer members than that, and then fewer files.
        assign(state_of(model), self._start(member % len(self._members)) or {})
        weights = parameters_of(model)
        if member < len(members := files_of_members(self._settings.posteriors)):
            path = next(iter(members[member].values()))
            with error_context(f"model.posteriors: {path}"):
                given = Posterior.load(locations.locate(path)).mean
            fitting = (n for n in weights if n in given and given[n].shape == weights[n].shape)
            assign(weights, {name: given[name] for name in fitting})
        return weights

    def _start(self, member: int) -> Tensors | None:
        if self._first:
            return self._first.weights(member)
        if self._settings.checkpoints:
            return self._weights(member, self._read(member))
        return self._published

    def _without_base(self, weights: Tensors | None) -> Tensors | None:
        with with_retrain_advice():
            return weights and open_base(self._folder.storage).removed_from(weights)

    def _needs(self, member: int) -> bool:
        missing = self._folder.missing_phases(member, self._plan.trained_phases)
        return PRETRAIN in missing or OWN in missing

    def _posterior_digests(self) -> dict[str, str]:
        """Identify each member's files by their checksums. They may be gone once all are stored."""
        paths, count = self._settings.posteriors, len(self._members)
        is_whole = all(map(locations.is_file, paths))
        if not is_whole and not any(map(self._needs, self._members)):
            return {}
        if len(members := files_of_members(paths)) < count:
            raise InputError(
                f"ensemble.members: is {count}, and model.posteriors has {len(members)}"
            )
        return {
            str(member): " ".join(str(header_of(path)["checksum"]) for path in given.values())
            for member, given in enumerate(members[:count])
        }

    @cached_property
    def _published(self) -> Tensors | None:
        network = self._plan.network
        if not network.pretrained or self._settings.starts_trained:
            return None
        with error_context("model.name"):
            trunk = network.published_trunk()
            if not is_hugging_face(network.name):  # Those are fetched at a recorded commit.
                self._folder.pin_published(checksum(trunk))
        return trunk

    def _path(self, member: int) -> str:
        return self._settings.checkpoints[member % len(self._settings.checkpoints)]

    def _read(self, member: int) -> bytes:
        locations.check_whole("model.checkpoints", self._path(member))
        if not (place := locations.locate(self._path(member))).is_file():
            raise InputError(f"model.checkpoints: {place} is not a file")
        return locations.read(place)

    def _weights(self, member: int, content: bytes) -> Tensors:
        prefix = self._settings.checkpoint_prefix
        with error_context("model.checkpoints"):
            return choose_weights(self._model, content, self._path(member), prefix).weights

    @cached_property
    def _model(self) -> nn.Module:
        return self._plan.new_network()

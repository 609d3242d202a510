"""What the members that a user trained have stored, and which methods follow from that."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from members import files
from members.errors import InputError
from orchestrator import locations
from orchestrator.data import Dataset
from orchestrator.methods import METHODS, OWN, SWAG
from orchestrator.planning.plan import Plan
from orchestrator.planning.probing.checkpoints import held_out_warning
from orchestrator.store.folder import Folder
from orchestrator.store.phases import with_retrain_advice


def forget_incomplete(plan: Plan, folder: Folder) -> None:
    """Mark as untrained each member that has lost one of its posteriors."""
    for member in range(plan.experiment.ensemble.members):
        marker = folder.phase_path(member, OWN)
        if marker.exists() and folder.missing_phases(member, _facts(folder, member)["phases"]):
            locations.remove(marker)


def with_stored_methods(plan: Plan, folder: Folder, members: list[int]) -> Plan:
    """Keep the methods for which every member has a posterior. Raise for one that was asked for."""
    source = (
        "model.posteriors has" if plan.experiment.model.posteriors else "train.function returned"
    )
    stored = {
        (member, phase): folder.open_posterior(member, phase)
        for member in members
        for phase in _facts(folder, member)["phases"]
    }

    def lacking(name: str) -> list[int]:
        found = ((m, stored.get((m, METHODS[name].phase.name))) for m in members)
        return [member for member, one in found if not (one and METHODS[name].accepts(one))]

    asked = plan.experiment.ensemble.methods
    kept = [name for name in asked if not lacking(name)]
    if kept != asked and (plan.methods_given or not kept):
        name = next(name for name in asked if name not in kept)
        possible = ", ".join(name for name in METHODS if not lacking(name)) or "no method"
        raise InputError(
            f"ensemble.methods: {source} no posterior for {name} of member {lacking(name)[0]}. "
            f"The members are stored, and all of them allow {possible}"
        )
    phases = {OWN, *(METHODS[name].phase.name for name in kept)}
    return replace(
        plan,
        experiment=plan.experiment.override({"ensemble.methods": kept}),
        recipes={phase: recipe for phase, recipe in plan.recipes.items() if phase in phases},
        sampled=list(stored[members[0], SWAG].sampled) if SWAG in phases else plan.sampled,
        ranks={SWAG: stored[members[0], SWAG].rank} if SWAG in phases else {},
        sweep=plan.sweep if "multiswag" in kept else {},
        surface_points=plan.surface_points if SWAG in phases else 0,
    )


def leak_warnings(plan: Plan, data: Dataset, folder: Folder, member: int) -> Iterator[str]:
    """Warn if the member cannot have known which rows the run holds out."""
    if plan.experiment.own_training and not _facts(folder, member).get("took_rows"):
        yield from held_out_warning("train.function" if plan.function else "model.posteriors", data)


def _facts(folder: Folder, member: int) -> dict[str, Any]:
    with with_retrain_advice():
        return dict(files.read_header(folder.phase_path(member, OWN), "checkpoint")["facts"])

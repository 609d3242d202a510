"""Copy `model.posteriors` into the run's folder. The driver does it, one posterior at a time."""

import torch

from members import Posterior
from members.errors import DivergedError, InputError, error_context
from members.files import Tensors
from orchestrator.actor.initial_weights import starting_network
from orchestrator.actor.own.results import write_posterior, write_summary
from orchestrator.locations import locate
from orchestrator.methods import OWN
from orchestrator.planning.plan import Plan
from orchestrator.planning.posterior_files import files_of_members
from orchestrator.store.folder import Folder
from orchestrator.store.phases import open_base


def import_member(plan: Plan, folder: Folder, member: int, start: Tensors | None) -> None:
    """`start` has the network's initial weights, which supply any that a posterior leaves out."""
    storage, base = folder.storage, open_base(folder.storage)
    model = starting_network(plan, member, torch.device("cpu"), base, start)
    paths = files_of_members(plan.experiment.model.posteriors)[member]
    for phase, path in paths.items():
        with error_context(f"model.posteriors: {path}"):
            try:
                update = write_posterior(
                    Posterior.load(locate(path)), model, base, storage, member, phase
                )
            except DivergedError as error:
                raise InputError(str(error)) from error
        folder.commit(member, phase, update)
    folder.commit(member, OWN, write_summary(storage, member, "", [], phases=list(paths)))

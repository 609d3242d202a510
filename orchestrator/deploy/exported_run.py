"""What an export takes from a run: from its folder if that has it, and else from its data."""

import copy
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from members.deploy.bundle import Bundle
from members.errors import DivergedError, InputError, error_context
from members.files import Tensors
from members.inference.draws import WeightDistribution, exported_draws
from members.nn.models import Batch, Inputs
from members.usercode import Code
from orchestrator.actor.worker import Worker
from orchestrator.data import Dataset
from orchestrator.data.custom.loading import MisleadingDataError
from orchestrator.deploy.export_facts import facts_of
from orchestrator.evaluator.scoring import Refresh
from orchestrator.methods import METHODS, SWAG
from orchestrator.methods.interface import MemberContext, Setup
from orchestrator.planning.building import make_plan
from orchestrator.planning.defaults import resolved
from orchestrator.planning.loading import data_of
from orchestrator.planning.plan import NOT_PORTABLE, Plan
from orchestrator.planning.probing import first_rows
from orchestrator.planning.probing.dry_run import dry_run_notes
from orchestrator.search.choice_space import ChoiceSpace
from orchestrator.settings import Experiment
from orchestrator.settings.experiment import DATA_FILES, settings_of
from orchestrator.stages import Stage
from orchestrator.store.draws import StoredDraws, draws_path
from orchestrator.store.exports import ExportFacts, MethodFacts, NotStored, read_facts
from orchestrator.store.folder import DATA_CODE, identity
from orchestrator.store.runs import RunFolder
from orchestrator.store.summaries import SummaryFiles

# Digests show that the data is the same at another place. Other settings may change its format.
_PLACES = frozenset({"data.source", *DATA_FILES})
_OF_PREDICTIONS = settings_of(Stage.DRAWS, Stage.PREDICTIONS)


class ExportedRun:
    """One method of a run, at the export's settings. The data is loaded when it is first needed."""

    def __init__(
        self,
        folder: RunFolder,
        experiment: Experiment,
        method: str,
        members: list[int],
        device: torch.device,
    ) -> None:
        self.folder, self.members, self.device = folder, members, device
        self.experiment, self.method = experiment.anchored(Path.cwd()), METHODS[method]
        stored = identity(folder.experiment)
        self._overridden = [key for key, one in identity(experiment).items() if one != stored[key]]
        self._draws_as_scored = _OF_PREDICTIONS.isdisjoint(self._overridden)
        self._loaded: tuple[Plan, Dataset] | None = None

    def facts(self, may_temper: bool) -> ExportFacts:
        """Return the stored facts, or else work them out. Data that the user names is checked."""
        folder, wanted = self.folder, {self.method.name: may_temper}
        if given := [key for key in self._overridden if key.startswith("data.")]:
            self.load(f"you gave {given[0]}, which is checked against the run")
        why = "it is to be read in another way"
        if _PLACES.issuperset(given):
            try:
                return read_facts(folder, self.experiment, self.members, wanted)
            except NotStored as lack:
                why = str(lack)
        plan, data = self.load(why)
        worker = Worker(data, folder.storage, self.device)
        return facts_of(plan, worker, self.members, wanted, self._is_scored(plan, data))

    def for_method(self, method: str) -> "ExportedRun":
        """Return another method of the same run, which shares any data that is loaded."""
        other = copy.copy(self)
        other.method = METHODS[method]
        return other

    def with_code(self, bundle: Bundle) -> Bundle:
        """Add the user's code for the network, from where the settings name it."""
        with error_context("model.name (if it has moved, give --set model.name=...)"):
            code = Code.named(self.experiment.model.name)
        if code and not self._loaded:
            stored = self.folder.read_code()
            of_data = {name: text for name, text in stored.items() if name.startswith(DATA_CODE)}
            sources = {**code.content(), **of_data}
            self.folder.check_same(self.experiment, self.folder.record["data"], sources)
        return replace(bundle, network=replace(bundle.network, code=code))

    def distribution(self, member: int, model: nn.Module, facts: MethodFacts) -> WeightDistribution:
        """Return what the method draws from for that member."""
        method, folder = self.method, self.folder
        stored = folder.open_posterior(member, method.phase.name)
        setup = Setup(experiment=self.experiment, inspected={method.phase: facts.inspected})
        found = method.distribution(setup, method.phase.used_part(self.experiment, stored))
        if not method.fits_on_data:
            return found
        draws = StoredDraws.read(folder, method.name, member, found)
        if draws and self._draws_as_scored:
            return draws
        lack = f"{draws_path(folder, method.name, member)} is missing, damaged or out of date"
        lack = "the run scored it with other settings" if draws else lack
        plan, data = self.load(f"{method.name} is fitted on training rows, and {lack}")
        return method.fit(found, MemberContext(plan, data, member, model, self.device))

    def draws(
        self,
        member: int,
        model: nn.Module,
        posterior: WeightDistribution,
        keys: Sequence[int],
        base: Collection[str],
    ) -> Iterator[Tensors]:
        """Yield the member's drawn weights, each with refreshed batch norm statistics."""
        example: Inputs = None
        refresh: Iterable[Batch] = ()
        if posterior.stale_norms:
            plan, data = self.load(
                f"the network has batch norm, which {self.method.name} refreshes on training rows"
            )
            train = data.batches("train", plan.batch_size, self.device)
            example, refresh = train.batch(slice(2))[0], Refresh.of(train, plan.experiment, member)
        scale = self.experiment.swag.scale if self.method.uses_scale else None
        # A buffer may hold NaN on purpose.
        marked = {name for name, buffer in posterior.buffers.items() if buffer.isnan().any()}
        for tensors in exported_draws(model, posterior, example, keys, scale, refresh, base):
            if any(tensors[name].isnan().any() for name in tensors.keys() - marked):
                raise DivergedError(f"member {member}: a draw is not finite; lower swag.scale")
            yield tensors

    def example(self) -> Inputs:
        why = "the network's code must be tried on some inputs, and it accepts no made-up ones"
        return first_rows(self.load(why)[1], 2)[0]

    def _is_scored(self, plan: Plan, data: Dataset) -> bool:
        """Whether the run has stored what these draws predict for these rows."""
        folder, name = self.folder, self.method.stored_as
        is_same = self._draws_as_scored and data.digests == folder.record["data"]["digests"]
        is_same &= folder.calibration.same_draws
        if plan.summarises:
            # Only the summary of all members together is always stored.
            is_same &= self.method.pools(plan.experiment)
            return is_same and SummaryFiles(folder, name, "calibrating").is_of(self.members)
        return is_same and all(folder.has_prediction(name, member) for member in self.members)

    def load(self, why: str) -> tuple[Plan, Dataset]:
        """Load the data once, and check it against the run. `why` is said if it cannot be had."""
        if not self._loaded:
            data = self._data(why)
            self._loaded = self._plan(data), data
        return self._loaded

    def _data(self, why: str) -> Dataset:
        try:
            return data_of(self.experiment, folder=self.folder)
        except MisleadingDataError as error:  # It spoils scores, but not the weights.
            assert error.data
            warnings.warn(str(error), stacklevel=1)
            return error.data
        except InputError as error:
            raise InputError(
                f"this export needs the run's data, because {why}. Say where the data is with "
                "--set data.source=PATH, or export on a cluster that has it with `multiswag "
                f"submit export`. It could not be loaded: {error}"
            ) from error

    def _plan(self, data: Dataset) -> Plan:
        folder = self.folder
        plan = make_plan(resolved(self.experiment, data, folder.experiment), data, dry_run=False)
        plan = replace(plan, chosen=folder.record.get("chosen", {}))
        folder.check_same(plan.experiment, data.describe(), plan.sources)
        keys = folder.record.get("to_choose")
        if keys and self.method.phase.name == SWAG and ChoiceSpace(plan, data, keys).is_possible:
            raise InputError(f"{folder.path} has not yet chosen {', '.join(keys)}: finish it first")
        if not plan.portable:
            raise InputError(f"model.name: {NOT_PORTABLE}")
        try:
            dry_run_notes(plan.network, data, plan.experiment, plan.recipes)
        except InputError as error:  # It would stop a new run, but these weights are trained.
            warnings.warn(str(error), stacklevel=1)
        self.experiment = plan.experiment
        return plan

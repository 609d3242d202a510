"""One run, from top to bottom: plan, train, choose, evaluate, analyse, report."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import pandas as pd

from members.ambient import default_state, in_turn
from members.errors import InputError
from orchestrator.actor.sources import source_of
from orchestrator.actor.worker import Place, Send, Task, Worker
from orchestrator.analysis import analyse
from orchestrator.analysis.passes import store_summaries
from orchestrator.coordinator.active_members import ActiveMembers
from orchestrator.coordinator.disk import DiskUse
from orchestrator.coordinator.engines import scheduler_for
from orchestrator.coordinator.flows import Flow, together, until
from orchestrator.coordinator.members import Arrivals, Coordinator
from orchestrator.coordinator.reuse import reuse_gaps, shared_pilot
from orchestrator.coordinator.scheduler import Scheduler
from orchestrator.coordinator.session import Session
from orchestrator.data import Dataset
from orchestrator.data.extras import with_extras
from orchestrator.deploy.export_calibration import lacks_targets
from orchestrator.deploy.export_facts import store_facts
from orchestrator.deploy.fitted_draws import store_draws
from orchestrator.evaluator.evaluator import Evaluator
from orchestrator.locations import Address
from orchestrator.methods import SWAG
from orchestrator.planning.building import make_plan
from orchestrator.planning.checks import check_workers_have_code
from orchestrator.planning.defaults import left_to_data, left_to_defaults, resolved
from orchestrator.planning.loading import data_of
from orchestrator.planning.plan import Plan
from orchestrator.report.page import report_files
from orchestrator.report.verdict import verdict
from orchestrator.search.choice import choose
from orchestrator.search.choice_space import LR, ChoiceSpace, unset_keys
from orchestrator.search.pilot import keys_to_pilot, pilot
from orchestrator.settings import Experiment
from orchestrator.settings.filling import filled
from orchestrator.store.folder import ReportFiles
from orchestrator.store.origins import store_rows, with_inherited
from orchestrator.store.runs import RunFolder
from orchestrator.store.searches import trial_phase
from orchestrator.streaming.site import Site

T = TypeVar("T")


@in_turn("workflow")
@default_state()
def run(
    experiment: Experiment | Address, out: Address, *, address: str | None = None
) -> pd.DataFrame:
    """Train, evaluate and report into the folder `out`, and return the rows of `results.csv`.

    `experiment` is an `Experiment`, a TOML file or a preset's name. `out` may be a URI, and work
    that it already holds is not done again. A Ray that the caller has initialised is used and left
    running; otherwise the cluster at `address` is joined, or a Ray is embedded for the call.
    With `resources.engine = "local"`, all work runs in this process instead, without Ray.
    The DataFrame's `attrs["verdict"]` has the verdict and the health findings: see `verdict`.
    """
    if not isinstance(experiment, Experiment):
        experiment = Experiment.load(experiment)
    with opened(experiment, out, address=address) as this:
        this.scheduler.complete(this.finish())
        results = this.folder.read_results()[0]
        results.attrs["verdict"] = verdict(this.folder.path)
        return results


@contextmanager
def opened(
    experiment: Experiment, out: Address, trained: bool = False, address: str | None = None
) -> Iterator["Run"]:
    """Hold the folder of one run, to take its steps one by one. `trained` requires its members."""
    with (
        scheduler_for(experiment.resources, address, out) as scheduler,
        Run(scheduler, experiment, out) as this,
    ):
        scheduler.complete(this.open(trained))
        yield this


def prepare(
    given: Experiment, folder: RunFolder | None = None, site: Site | None = None
) -> tuple[Plan, Dataset]:
    """Load the data, resolve the settings and plan. It trains nothing, and writes only shards.

    `folder` holds the run that is being resumed, whose defaults and choices stay as they were.
    """
    given = with_inherited(given, folder)
    experiment = filled(given.anchored(Path.cwd()), folder.defaults if folder else {})
    data = with_extras(data_of(experiment, folder=folder, site=site), experiment)
    experiment = resolved(experiment, data, folder.experiment if folder else None)
    # The choice is applied last, so that defaults derived from swag.lr stay as the run began.
    chosen, stated = folder.record.get("chosen", {}) if folder else {}, given.flat()
    chosen = {key: value for key, value in chosen.items() if stated[key] in (None, value)}
    return replace(make_plan(experiment.override(chosen), data), chosen=chosen), data


class Run(Session):
    """A run's steps. A step that decides settings gives the next one a new plan."""

    folder: RunFolder
    plan: Plan
    data: Dataset
    members: ActiveMembers
    evaluator: Evaluator

    def __init__(
        self,
        scheduler: Scheduler,
        given: Experiment,
        out: Address,
        name: str = "",
        siblings: Sequence[str] = (),
        after: Sequence[Arrivals] = (),
    ) -> None:
        """`after` are the siblings under way. A member trains only once it is among all of them."""
        super().__init__(scheduler, RunFolder(out), name, siblings)
        self._given = given
        self._after, self.arrivals = after, Arrivals()
        self.callback(self.arrivals.close)

    def rehearse(self, repeats: Sequence[Address] = ()) -> int:
        """Raise what `open` would raise about the settings, but write nothing.

        Return the bytes that runs like this one have still to write into the folders `repeats`.
        """
        plan, data = self._planned(trained=False)
        self.check(plan, data)
        if self.folder.has_begun():
            self.folder.check_same(plan.experiment, data.describe(), plan.sources)
        return sum(map(DiskUse(plan, data).unwritten, map(RunFolder, repeats)))

    def _planned(self, trained: bool) -> tuple[Plan, Dataset]:
        check_workers_have_code(self._given.anchored(Path.cwd()))
        self.folder.check_free()
        resumed = self.folder if self.folder.has_begun() else None
        self._given = with_inherited(self._given, resumed)
        plan, data = prepare(self._given, resumed, self.scheduler.site)
        _check_members(plan, self.folder, trained)
        return plan, data

    async def open(self, trained: bool = False) -> None:
        """Plan the run, lock its folder, run any pilot, and record the settings."""
        plan, data = self._planned(trained)
        given, folder = self._given, self.folder
        resumed = folder.has_begun()
        self.lock(plan, data)
        if not resumed and (keys := keys_to_pilot(given, plan.experiment, data)):
            await until(lambda: all(0 in arrivals for arrivals in self._after))
            found = shared_pilot(plan, data, keys, self.siblings) or await pilot(self, plan, keys)
            plan = make_plan(resolved(given.anchored(Path.cwd()).override(found), data), data)
        by_data, settings = left_to_data(given, plan.experiment), plan.experiment.flat()
        if resumed:  # The folder knows where the values that it kept came from.
            stored = folder.experiment.flat()
            by_data = [key for key in by_data if stored[key] != settings[key]]
        to_choose = _still_to_choose(plan, folder) if resumed else unset_keys(given, plan, data)
        defaults = left_to_defaults(given, plan.recipes)
        self.begin(plan, plan.experiment, by_data=by_data, defaults=defaults, to_choose=to_choose)
        store_rows(folder, plan.experiment, data, plan.network.scaling)
        if by_data:
            listed = ", ".join(f"{key} = {settings[key]}" for key in by_data)
            self.display.log(f"Defaults for this data: {listed}")
        self.plan, self.data = plan, data
        self.members = ActiveMembers.of_run(plan, folder)
        self.evaluator = Evaluator(self, folder, self.members)
        self.callback(delattr, self, "evaluator")  # The cycle would keep the data in memory.

    async def finish(self) -> None:
        """Do all that the folder lacks."""
        plan = await self._train(evaluating=True)
        await self._analyse(plan)
        self.folder.write_report(await self.run(_ReadFolder("the report", _report)))

    def train(self) -> None:
        """Train and choose. An export can follow, but needs the data until the run is evaluated."""
        self.scheduler.complete(self._train(evaluating=False))

    def evaluate(self) -> None:
        """Compute the predictions that are missing, and write the analysis and `results.csv`."""
        self.scheduler.complete(self._evaluate())

    async def _train(self, evaluating: bool) -> Plan:
        """Train the members, and return the plan that has the run's choices.

        With `evaluating`, each prediction is computed as soon as nothing can change it any more.
        """
        self.members.readmit()
        for failure in self.members.failures.values():
            self.display.note(f"Left out, as before: {failure.reason}")
        self._keep_chosen_rate()
        plan, space = self.plan, self._choice_space(self.plan)
        if not self.members.untrained(plan):
            self.display.note(f"Every member has its phases: {', '.join(plan.trained_phases)}")

        async def arrive(member: int) -> None:
            self.arrivals.add(member)
            await self.evaluator.evaluate(plan, space.unaffected if evaluating else (), member)

        await Coordinator(
            self, space.training_plan(), self.members, space.rates, self._after, arrive
        ).gather()
        self.arrivals.close()
        plan = await self._choose()
        if self.members.untrained(plan):  # Other phases at SWAG's rate have waited for the choice.
            await Coordinator(self, plan, self.members, self._choice_space(plan).rates).gather()
        later = [name for name in plan.scored if name not in space.unaffected]
        await self._predict(plan, later if evaluating else [])
        return plan

    async def _evaluate(self) -> None:
        self.folder.write_failures(self.members.failures)
        plan = await self._choose()
        await self._predict(plan, plan.scored)
        await self._analyse(plan)

    async def _choose(self) -> Plan:
        """Decide the settings that wait for trained members, and return the plan that has them."""
        folder, members = self.folder, self.members.remaining
        plan = source_of(self.plan).usable_plan(folder.storage, members)
        if (methods := plan.experiment.ensemble.methods) != folder.experiment.ensemble.methods:
            folder.record_settings({"ensemble.methods": methods})
        if (space := self._choice_space(plan)).is_possible:
            plan = await choose(space, self.evaluator, members, folder, self.display)
            self._keep_chosen_rate()
        reuse_gaps(folder)
        self.tracking.send_choice(plan.experiment)
        self.plan = plan
        return plan

    async def _predict(self, plan: Plan, names: list[str]) -> None:
        """Store a table's refits, and each member's predictions under those names."""
        if plan.summarises and names:
            await store_summaries(plan, self.data, self.folder, self.evaluator, self.members)
            return
        evaluator, members = self.evaluator, self.members.remaining
        flows: list[Flow[None]] = [evaluator.refit(plan)]
        flows += [evaluator.evaluate(plan, names, member) for member in members]
        await together(flows)
        if self.members.remaining != members:  # A refit is of the members that remain.
            await evaluator.refit(plan)

    async def _analyse(self, plan: Plan) -> None:
        await self.evaluator.loss_surfaces(plan)
        folder, members = self.folder, self.members.remaining
        for warning in source_of(plan).leak_warnings(self.data, folder.storage, members[0]):
            self.display.note(warning)
        await store_draws(self, folder, plan, members)
        needs_workers = self.name or lacks_targets(self.data)  # For other runs, or `store_facts`.
        if self.scheduler.engine and not needs_workers:
            self.scheduler.engine.stop_workers()
        task = _ReadFolder("the analysis", partial(analyse, plan, members=members))
        results, analysis, losses = await self.run(task)
        folder.write_analysis(analysis, losses)
        folder.write_results(results, {m: one.reason for m, one in self.members.failures.items()})
        self.tracking.send_scores(results)
        await store_facts(self, folder, plan, members, analysis)

    def _choice_space(self, plan: Plan) -> ChoiceSpace:
        return ChoiceSpace(plan, self.data, self.folder.record["to_choose"])

    def _keep_chosen_rate(self) -> None:
        """Give the chosen rate's files the name of the SWAG phase, and delete the other rate's."""
        if lr := self.folder.record.get("chosen", {}).get(LR):
            self.folder.keep_variant(SWAG, trial_phase(lr))


@dataclass(frozen=True)
class _ReadFolder(Task[T]):
    """Computes something from a run's data and its stored files."""

    what: str
    compute: Callable[[Dataset, RunFolder], T]

    MEMORY_SETTINGS = "resources.workers"
    place = Place.ANYWHERE

    @property
    def label(self) -> str:
        return self.what

    def run(self, worker: Worker, send: Send) -> T:
        worker.release()
        return self.compute(worker.data, RunFolder(worker.storage.path))


def _report(data: Dataset, folder: RunFolder) -> ReportFiles:
    return report_files(folder)


def _check_members(plan: Plan, folder: RunFolder, trained: bool) -> None:
    ensemble, members = plan.experiment.ensemble, ActiveMembers.of_run(plan, folder)
    if (fewest := ensemble.min_members or 0) > ensemble.members:
        raise InputError(
            f"ensemble.min_members: {fewest} is more than ensemble.members, {ensemble.members}"
        )
    if trained and (members.untrained(plan) or not members.enough):
        untrained = ", ".join(map(str, sorted([*members.untrained(plan), *members.failures])))
        raise InputError(
            f"{folder.path} has members that are not trained ({untrained}): train them first, "
            "with `multiswag train` or the command that began the run"
        )


def _still_to_choose(plan: Plan, folder: RunFolder) -> list[str]:
    """List a resumed run's settings that are still unchosen, and that the user has not changed."""
    stored, now = folder.experiment.flat(), plan.experiment.flat()
    waiting = folder.record.get("to_choose", []) if SWAG in plan.recipes else []
    return [key for key in waiting if stored[key] == now[key]]

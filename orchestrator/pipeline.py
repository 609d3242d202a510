"""The steps of a run: prepare, train, evaluate, report."""

from contextlib import AbstractContextManager
from pathlib import Path

import pandas as pd

from members.ambient import default_state, in_turn
from members.errors import InputError
from orchestrator.actor.own.outcome import forget_incomplete, leak_warnings, with_stored_methods
from orchestrator.analysis import analyse
from orchestrator.coordinator.reuse import predecessor, reuse_gaps
from orchestrator.coordinator.session import Session
from orchestrator.data import Dataset
from orchestrator.data.extras import with_extras
from orchestrator.evaluator.evaluation import Evaluation, LossSurfaces, Refits
from orchestrator.evaluator.refitting import RefitShard
from orchestrator.evaluator.surfaces import PLANES, has_plane
from orchestrator.locations import Address
from orchestrator.methods import METHODS, SWAG
from orchestrator.planning.building import make_plan
from orchestrator.planning.checks import check_workers_have_code
from orchestrator.planning.continued_data import with_earlier_network
from orchestrator.planning.defaults import left_to_data, resolved
from orchestrator.planning.loading import data_of
from orchestrator.planning.plan import Plan
from orchestrator.planning.refits import refits_of, stored_refits
from orchestrator.report import write_report
from orchestrator.report.verdict import verdict
from orchestrator.search.choosing import choose, train_each_rate, with_choice
from orchestrator.search.unset import LR, Candidates, unset_keys
from orchestrator.settings import Experiment
from orchestrator.store.runs import RunFolder
from orchestrator.store.searches import trial_phase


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
    with opened(experiment, out, address=address) as steps:
        steps.train()
        steps.evaluate()
        write_report(steps.folder)
        results = steps.folder.read_results()[0]
        results.attrs["verdict"] = verdict(steps.folder.path)
        return results


def prepare(experiment: Experiment, folder: RunFolder | None = None) -> tuple[Plan, Dataset]:
    """Load the data and resolve the plan. `folder` holds the run that is being resumed."""
    experiment = with_earlier_network(experiment.anchored(Path.cwd()), folder)
    data = with_extras(data_of(experiment, folder=folder), experiment)
    earlier = folder.experiment if folder else predecessor(experiment, data)
    if experiment.evaluate.pooled_temperature is None:
        pooled = folder.experiment.evaluate.pooled_temperature if folder else True
        experiment = experiment.override({"evaluate.pooled_temperature": pooled})
    if folder and experiment.evaluate.class_conditional is None:
        by_class = folder.experiment.evaluate.class_conditional
        experiment = experiment.override({"evaluate.class_conditional": by_class})
    plan = make_plan(resolved(experiment, data, earlier), data)
    # The choice is applied last, so that defaults derived from swag.lr stay as the run began.
    chosen, given = folder.record.get("chosen", {}) if folder else {}, experiment.flat()
    kept = {key: value for key, value in chosen.items() if given[key] in (None, value)}
    return with_choice(plan, kept), data


def _to_choose(given: Experiment, plan: Plan, data: Dataset, folder: RunFolder) -> list[str]:
    """List a new run's unset settings, or a resumed run's that are still unchosen and unchanged."""
    if not folder.exists():
        return unset_keys(given, plan, data)
    stored, now = folder.experiment.flat(), plan.experiment.flat()
    waiting = folder.record.get("to_choose", []) if SWAG in plan.recipes else []
    return [key for key in waiting if stored[key] == now[key]]


def opened(
    experiment: Experiment, out: Address, trained: bool = False, address: str | None = None
) -> AbstractContextManager["RunSession"]:
    """Check the experiment, then lock its folder. `trained` requires trained members."""
    check_workers_have_code(experiment.anchored(Path.cwd()))
    folder = RunFolder(out)
    folder.check_free()
    plan, data = prepare(experiment, folder if folder.exists() else None)
    ensemble = plan.experiment.ensemble
    fewest = ensemble.min_members or ensemble.members
    if fewest > ensemble.members:
        raise InputError(
            f"ensemble.min_members: {fewest} is more than ensemble.members, {ensemble.members}"
        )
    steps = RunSession(plan, data, folder, address, fewest)
    if trained and (steps.untrained() or not steps.active_members.enough):
        untrained = sorted([*steps.untrained(), *steps.active_members.failures])
        raise InputError(
            f"{out} has members that are not trained ({', '.join(map(str, untrained))}): run "
            "`multiswag train` first"
        )
    return steps.locked(
        plan.experiment,
        left_to_data(experiment, plan.experiment),
        to_choose=_to_choose(experiment, plan, data, folder),
    )


class RunSession(Session):
    folder: RunFolder

    def train(self) -> None:
        if self.plan.experiment.own_training:
            forget_incomplete(self.plan, self.folder)
        if LR in (keys := self.folder.record["to_choose"]):
            train_each_rate(self, Candidates(self.plan, self.data, keys))
            self._choose()
        if lr := self.folder.record.get("chosen", {}).get(LR):
            self.folder.keep_variant(SWAG, trial_phase(lr))
        if LR not in keys or self.untrained():
            lr = self.plan.experiment.swag.lr
            self.train_members({SWAG: lr} if lr and SWAG in self.plan.recipes else {})
        self._settle()

    def _settle(self) -> None:
        """Decide the settings that wait for trained members."""
        if self.plan.experiment.own_training:
            self.use(with_stored_methods(self.plan, self.folder, self.active_members.remaining))
            self.folder.record_settings({"ensemble.methods": self.plan.experiment.ensemble.methods})
        self._choose()
        reuse_gaps(self.folder)
        self.tracking.send_choice(self.plan.experiment)
        self._refit()

    def _refit(self) -> None:
        """Train the refits that are missing. A run of an earlier format keeps its own scores."""
        plan, folder, members = self.plan, self.folder, tuple(self.active_members.remaining)
        refits = [] if folder.has_earlier_encoding else refits_of(plan, self.data)
        names = dict.fromkeys(METHODS[one].stored_as for one in plan.experiment.ensemble.methods)
        stored = {name: stored_refits(plan, folder, refits, name, members) for name in names}
        shards = [
            RefitShard((refit.name, members[0]), range(1), range(1), refit, members, missing)
            for refit in refits
            if (missing := tuple(name for name in names if refit not in stored[name]))
        ]
        if shards:
            self.executor.run_shards(Refits(plan, folder, self.display, shards))

    def _choose(self) -> None:
        if keys := self.folder.record["to_choose"]:
            candidates = Candidates(self.plan, self.data, keys)
            if candidates.is_possible:
                choose(self, candidates)

    def evaluate(self) -> None:
        """Compute the predictions that are missing, and write the analysis and `results.csv`."""
        folder, active_members = self.folder, self.active_members
        folder.write_failures(active_members.failures)
        self._settle()
        for warning in leak_warnings(self.plan, self.data, folder, active_members.remaining[0]):
            self.display.note(warning)
        self.predict()
        self.shut_down()
        results, analysis, losses = analyse(self.plan, self.data, folder, active_members.remaining)
        folder.write_analysis(analysis, losses)
        folder.write_results(results, {m: one.reason for m, one in active_members.failures.items()})
        self.tracking.send_scores(results)

    def predict(self) -> None:
        """Store each member's missing predictions, and the first member's loss surfaces."""
        plan, folder, display, members = self.plan, self.folder, self.display, self.active_members
        jobs = [
            (name, member)
            for member in members.remaining
            for name in plan.scored
            if not folder.has_prediction(name, member)
        ]
        for path in folder.damaged:
            display.note(f"{path} is damaged, and is computed again")
        if jobs:
            self.executor.run_shards(Evaluation(plan, self.data, folder, display, members, jobs))
        first = members.remaining[0]
        names = [n for n in PLANES if plan.surface_points and not folder.read_surface(n, first)]
        if planes := [(name, first) for name in names if has_plane(name, folder, first)]:
            self.executor.run_shards(LossSurfaces(plan, folder, display, planes))

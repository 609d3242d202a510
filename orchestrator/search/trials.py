"""The driver's side of a search: which trial is next, and what happens to its updates."""

import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from orchestrator.actor.initial_weights import InitialWeights
from orchestrator.coordinator.flows import Flow, together
from orchestrator.coordinator.scheduler import Scheduler
from orchestrator.coordinator.tasks import Context, Engine, Supervisor
from orchestrator.data import Dataset
from orchestrator.progress import Display
from orchestrator.search.candidates import Candidate, key_of
from orchestrator.search.early_stopping import ASHAWithMargin
from orchestrator.search.proposals import Result, propose
from orchestrator.search.space import Space, of_pretraining
from orchestrator.search.spec import TrialSpec
from orchestrator.search.trial import ScheduledTrial, TrialUpdate
from orchestrator.search.trial_folder import Attempts, TrialFolder
from orchestrator.store.searches import SearchFolder


class Search:
    """Hands out the trials that have work left, each once its pretraining has ended.

    `count` candidates are left. Trials are known by name; `running` has those handed out.
    """

    def __init__(
        self, space: Space, folder: SearchFolder, display: Display, siblings: Sequence[str] = ()
    ) -> None:
        self.space, self.folder, self.display = space, folder, display
        self.budget_seconds = space.tune.minutes and 60 * space.tune.minutes
        self.specs: dict[str, TrialSpec] = {}
        self.running: dict[str, TrialFolder] = {}
        self._begun = {key_of(one): one for one in folder.candidates()}
        self._candidates = space.candidates(list(self._begun.values()))
        self._left = deque(filter(self._is_due, self._candidates))
        self._unproposed = max(space.budget - len(self._candidates), 0) if space.proposes else 0
        self.count = len(self._left) + self._unproposed
        self._waiting: dict[str, TrialSpec] = {}
        self._folders, self._claims = {"": folder}, ExitStack()
        self._asha: dict[str, ASHAWithMargin] = {}
        self._results: dict[str, Result] = {}
        self._shown: dict[str, str] = {}
        self._furthest: dict[str, float] = {}
        # The share that is done of each trial under way, and the number that have ended.
        self._shares: dict[str, float] = {}
        self._ends = 0
        self._rungs_in_turn = False
        # Inner folders are named after the searched keys. If those have changed, the search reuses
        # what it trained under the old names.
        rekeyed = any(one.keys() != space.axes.keys() for one in self._begun.values())
        self._sources = [str(folder.path)] * rekeyed + [*space.experiment.reuse]
        self._siblings = siblings
        self._check_inner_folders(self.tabulated)

    @property
    def tabulated(self) -> list[Candidate]:
        """The candidates that the results list: all, unless there are more than time allows."""
        listed = not self.space.open_ended
        return [one for one in self._candidates if listed or key_of(one) in self._begun]

    @property
    def has_more(self) -> bool:
        return bool(self._waiting or self._left or self._unproposed)

    @property
    def unended(self) -> int:
        """About how many trials could be running now, given the workers."""
        return len(self.running) + len(self._waiting) + len(self._left) + self._unproposed

    @property
    def is_complete(self) -> bool:
        return not self._unproposed and not any(map(self._is_due, self._candidates))

    def rates(self) -> dict[str, float]:
        """Return the rates of the SWAG phases to copy, if nothing else tells them apart."""
        if self.space.open_ended or self.space.axes.keys() - {"swag.lr"}:
            return {}
        trials = (spec for one in self._left for spec in self.space.trials(one))
        copied = (spec for spec in trials if not (spec.rungs and self._siblings))
        return {spec.stored_as: spec.lr for spec in copied if spec.lr}

    @contextmanager
    def started(self, slots: int, where: str) -> Iterator[None]:
        """Announce the trials, and show their progress. `slots` of them fit at once, if known."""
        at_once = f", {min(slots, self.count)} at a time," if slots else ""
        what = "rate(s)" if list(self.space.axes) == ["swag.lr"] else "training(s)"
        slices = self.space.variant({}).slice_count
        self.display.note(
            f"Trying up to {self.count} {what} at {slices} setting(s) each{at_once} {where}"
        )
        self._start = time.monotonic()
        self._claims.callback(self.display.drop_bar, "search")
        with self._claims:
            yield

    def next_trial(self, at_once: int = 1) -> TrialSpec | None:
        """Start a trial, or return None if none is ready.

        Optuna proposes each candidate from the results before it, so only `at_once` are under way.
        """
        while not (spec := next(filter(self._is_ready, self._waiting.values()), None)):
            if self._left:
                self._enqueue(self._left.popleft())
            elif self._unproposed and sum(map(self._is_under_way, self._candidates)) < at_once:
                self._unproposed -= 1
                self._candidates.append(propose(self.space, self._ended(), self._candidates))
                self._enqueue(self._candidates[-1])
            else:
                return None
        del self._waiting[spec.name]
        self.running[spec.name] = files = TrialFolder(spec, self.folder, self._folder_of(spec))
        # A copied phase has no scores at the rungs, so ASHA would decide otherwise than alone.
        for note in files.prepare([*self._sources, *(() if spec.rungs else self._siblings)]):
            (self.display.note if note.is_copy else self.display.log)(note.text)
        return spec

    async def run_on(self, scheduler: Scheduler, engine: Engine) -> None:
        """Run the trials as the scheduler's tasks, until the time is up.

        A trial waits for those whose results could change it, so timing changes no result.
        """
        deadline = time.monotonic() + (self.budget_seconds or math.inf)
        attempts, self._rungs_in_turn = engine.proxy_for(Attempts(self.running)), True
        ready: list[TrialSpec] = []

        def may_start(running: int) -> bool:
            has_room = not running or (running < engine.slots() and not self.space.open_ended)
            if has_room and time.monotonic() < deadline and (spec := self.next_trial()):
                ready.append(spec)
            return bool(ready) or not running

        async def run(spec: TrialSpec) -> None:
            name, storage = spec.name, spec.storage_in(self.folder.storage)
            context = Context(spec.plan, self.data_for(name), storage, self.display)
            supervisor = _TrialSupervisor(self, name)
            self.running[name].must_stop = lambda update: (
                self.stops_early(name, update) or time.monotonic() >= deadline
            )
            try:
                await scheduler.run(context, ScheduledTrial(spec, attempts), supervisor)
            finally:
                scheduler.forget(context)
                self.end(name)
            self.show_end(name, supervisor.last)

        def trials() -> Iterator[Flow[None]]:
            while ready:
                yield run(ready.pop())

        await together(trials(), may_start)

    def data_for(self, name: str) -> Dataset:
        return self.space.data_for(self.specs[name].settings)

    def stops_early(self, name: str, update: TrialUpdate) -> bool:
        """Decide whether a trial stops at this update. If so, store it as stopped."""
        spec = self.specs[name]
        if update.rung is None or not self._asha[spec.inner].should_stop(update.rung, update.nll):
            return False
        record = spec.record_in(self.folder)
        record.status = "stopped"
        self.folder.write_trial(record)
        return True

    def show(self, name: str, update: TrialUpdate) -> bool:
        """Show an update, and return whether the trial has never been that far."""
        label = self.specs[name].label
        self._shares[name] = update.share
        self._show_progress()
        self.display.bar(label, update.share, 1, update.status)
        if self._shown.get(name) != update.status and update.share < 1:
            self._shown[name] = update.status
            self.display.detail(f"{label}: {update.status}")
        before = self._furthest.get(name, 0)
        self._furthest[name] = max(before, update.share)
        return update.share > before

    def show_end(self, name: str, last: TrialUpdate) -> None:
        label = self.specs[name].label
        self.display.drop_bar(label)
        self._shares.pop(name, None)
        self._ends += 1
        self._show_progress()
        ending = "" if last.rung is None else "stopped early, with "
        self.display.note(f"{label}: {ending}{last.status}")

    def end(self, name: str) -> None:
        self.running.pop(name, None)

    def put_back(self, name: str) -> None:
        """Hand out again a trial that has left its worker before its end."""
        self._waiting = {name: self.specs[name]} | self._waiting

    def _show_progress(self) -> None:
        """Candidates that have not begun are taken to need as many trials as those that have."""
        begun = self.count - len(self._left) - self._unproposed
        total = round(len(self.specs) * self.count / max(begun, 1))
        spent = min((time.monotonic() - self._start) / (self.budget_seconds or math.inf), 1)
        partly = max(sum(self._shares.values()), spent * total - self._ends)
        self.display.count("search", self._ends, total, "trials", partly)

    def _is_due(self, candidate: Candidate) -> bool:
        if self.space.open_ended and key_of(candidate) not in self._begun:
            return True
        return any(one.is_due(one.record_in(self.folder)) for one in self.space.trials(candidate))

    def _is_open(self, spec: TrialSpec) -> bool:
        return spec.name in self._waiting or spec.name in self.running

    def _is_ready(self, spec: TrialSpec) -> bool:
        if self._rungs_in_turn and spec.rungs:  # ASHA compares it with the earlier ones.
            running = map(self.specs.__getitem__, self.running)
            if any(one.rungs and one.inner == spec.inner for one in running):
                return False
        return not (spec.after and self._is_open(spec.after))

    def _is_under_way(self, candidate: Candidate) -> bool:
        return any(map(self._is_open, self.space.trials(candidate)))

    def _enqueue(self, candidate: Candidate) -> None:
        if key_of(candidate) not in self._begun:
            self._check_inner_folders([candidate])
        trials = self.space.trials(candidate)
        self._begun[key_of(candidate)] = candidate
        self.folder.write_candidates(list(self._begun.values()))
        for spec in (one for one in trials if one.is_due(one.record_in(self.folder))):
            if spec.inner not in self._asha:
                self._asha[spec.inner] = self._early_stopping(spec.inner)
            for one in (spec.after, spec) if spec.after and self._lacks(spec.after) else (spec,):
                if one.name not in self.specs:
                    self.specs[one.name] = self._waiting[one.name] = one

    def _lacks(self, pretraining: TrialSpec) -> bool:
        folder = self.folder.inner(pretraining.inner)
        diverged = pretraining.record_in(self.folder).status == "diverged"
        return not diverged and bool(TrialFolder(pretraining, self.folder, folder).untrained())

    def _early_stopping(self, inner: str) -> ASHAWithMargin:
        """Compare only trials with the same pretraining, whose cost a stop could not save."""
        begun = (one for one in self._candidates if key_of(one) in self._begun)
        trials = {spec.name: spec for one in begun for spec in self.space.trials(one)}
        same = (spec for spec in trials.values() if spec.inner == inner)
        return ASHAWithMargin([spec.record_in(self.folder) for spec in same])

    def _ended(self) -> list[Result]:
        for candidate in self._candidates:
            if key_of(candidate) not in self._results and not self._is_under_way(candidate):
                losses: dict[str, float] = {}
                for spec in self.space.trials(candidate):
                    record = spec.record_in(self.folder)
                    methods = (name for name in spec.methods if name not in record.lacking)
                    losses |= {name: spec.loss(record, name) for name in methods}
                self._results[key_of(candidate)] = candidate, losses
        return [self._results[key] for key in map(key_of, self._candidates) if key in self._results]

    def _folder_of(self, spec: TrialSpec) -> SearchFolder:
        """Return the folder of the trial's phase. An inner one is claimed when first needed."""
        if spec.inner not in self._folders:
            folder = self._folders[spec.inner] = self.folder.inner(spec.inner)
            experiment = self.space.resolved(of_pretraining(spec.settings))
            data, plan = self.space.data_for(spec.settings), (spec.after or spec).plan
            defaults = self.space.left_to_defaults(of_pretraining(spec.settings))
            starts = InitialWeights(plan, folder).digests()
            self._claims.enter_context(
                folder.claimed(experiment, data.describe(), plan.sources, starts, defaults=defaults)
            )
            if data.model_files:
                folder.write_model_files(data.model_files)
        return self._folders[spec.inner]

    def _check_inner_folders(self, candidates: list[Candidate]) -> None:
        """Refuse to mix scores of other code or data with new ones, even in finished trials."""
        trials = (spec for one in candidates for spec in self.space.trials(one))
        unclaimed = {spec.inner: spec for spec in trials if spec.inner not in self._folders}
        for inner, spec in unclaimed.items():
            if (folder := self.folder.inner(inner)).exists():
                experiment = self.space.resolved(of_pretraining(spec.settings))
                data = self.space.data_for(spec.settings)
                folder.check_same(experiment, data.describe(), spec.plan.sources)


class _TrialSupervisor(Supervisor):
    """Shows a trial's updates."""

    def __init__(self, search: Search, name: str) -> None:
        self._search, self._name = search, name
        self.last = TrialUpdate("starting", 0)

    def receive(self, update: TrialUpdate) -> bool:
        self.last = update
        return self._search.show(self._name, update)

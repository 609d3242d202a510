"""The evaluator: it has a run's missing predictions computed in shards, and stores them."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from members.errors import DivergedError, MultiswagError
from members.inference.summarising import Mix, Summaries
from members.likelihoods.averaging import Predictive, mean_of
from orchestrator.conditions import VALIDATION
from orchestrator.coordinator.active_members import ActiveMembers
from orchestrator.coordinator.flows import together
from orchestrator.coordinator.retries import LostTooOften
from orchestrator.coordinator.session import Session
from orchestrator.evaluator.refitting import TrainRefit
from orchestrator.evaluator.scoring import PredictShard, batches_under
from orchestrator.evaluator.shards import Shard, cut, merge, plan_shards
from orchestrator.evaluator.summarising import SummarisePart, SummaryRequest
from orchestrator.evaluator.surfaces import PLANES, SurfacePoints, has_plane
from orchestrator.methods import METHODS
from orchestrator.planning.plan import Plan
from orchestrator.planning.refits import Refit, refit_basis, refits_of, stored_refits
from orchestrator.store.runs import RunFolder, Scored
from orchestrator.store.summaries import Pass, SummaryFiles


class Evaluator:
    def __init__(self, session: Session, folder: RunFolder, members: ActiveMembers) -> None:
        self._session, self._folder, self._members = session, folder, members
        self._data, self._display = session.context.data, session.display
        # The work that was asked for, and how much of it has ended.
        self._asked = self._ended = 0

    async def evaluate(self, plan: Plan, names: Iterable[str], member: int) -> None:
        """Store the member's predictions under those names, unless they are up to date.

        If they cannot be computed, the run goes on without the member, if it may.
        """
        folder = self._folder
        draws = {one: plan.draws(one) for one in names if not folder.has_prediction(one, member)}
        self._note_damage()
        if not draws:
            return
        # Each member gets its share of the workers, so draws are divided only if some would idle.
        workers = math.ceil(self._slots() / len(self._members.remaining))
        batches = {
            name: len(batches_under(plan.scored_on(name), self._data, "test", plan))
            for name in draws
        }
        shards = plan_shards(member, draws, batches, workers)
        try:
            await together(self._store(plan, name, member, shards[name]) for name in shards)
        except (DivergedError, LostTooOften) as error:
            self.leave_out(member, error)

    def leave_out(self, member: int, error: MultiswagError) -> None:
        """Go on without a member that cannot be evaluated. Raise `error` if too few remain."""
        self._display.note(self._members.drop(member, "evaluate", error))

    async def _store(self, plan: Plan, name: str, member: int, shards: list[Shard]) -> None:
        self._folder.write_scored(name, member, await self.predict(plan, shards))
        self._display.detail(f"member {member}: {name} is evaluated")

    async def predict(self, plan: Plan, shards: list[Shard], phase: str | None = None) -> Scored:
        """Compute and merge the shards of one prediction. `phase` is as in `PredictShard`."""
        draws = max(shard.draws.stop for shard in shards)
        with self._counted(draws, "draws"):
            parts = await together(self._session.run(PredictShard(plan, s, phase)) for s in shards)
        return merge(dict(zip(shards, parts, strict=True)))

    async def on_validation(
        self, plan: Plan, name: str, members: list[int], draws: int, phase: str
    ) -> Predictive:
        """Return the members' average for the validation rows, or a summary of it."""
        if plan.summarises:
            mixes = {"all": Mix(tuple(range(len(members))), "label")}
            request = SummaryRequest(name, members, draws, [VALIDATION], mixes, phase)
            parts = request.parts(plan, self._data)
            summaries = await together(self._summarise(plan, request, one) for one in parts)
            return Summaries.concatenate([one for one in summaries if one]).mixes["all"]
        every = batches_under(plan.conditions, self._data, "test", plan)
        held_out = [at for at, (condition, _) in enumerate(every) if condition == VALIDATION]
        batches = range(held_out[0], held_out[-1] + 1)
        shards = (Shard(name, member, range(draws), batches) for member in members)
        found = await together(self.predict(plan, [shard], phase) for shard in shards)
        return mean_of([one.prediction for one in found])

    async def store_summaries(self, plan: Plan, request: SummaryRequest, which: Pass) -> None:
        """Compute and store those parts of a pass that are not up to date."""
        stored = SummaryFiles(self._folder, request.method, which)
        parts = request.parts(plan, self._data)
        basis = stored.basis(request.members, len(parts), request.digest)
        stored.keep_only(len(parts))
        missing = [at for at in range(len(parts)) if not stored.has(at, basis)]
        self._note_damage()

        async def store(at: int) -> None:
            stored.write(at, basis, await self._summarise(plan, request, parts[at]))

        await together(map(store, missing))
        if missing:
            self._display.detail(f"{request.method}: the pass for {which} is done")

    async def _summarise(
        self, plan: Plan, request: SummaryRequest, part: range
    ) -> Summaries | None:
        with self._counted(len(part) * len(request.members) * request.draws, "batches"):
            return await self._session.run(SummarisePart(plan, request, part))

    async def refit(self, plan: Plan) -> None:
        """Train the refits whose predictions are missing, and store those."""
        folder, members = self._folder, self._members.remaining
        refits = refits_of(plan, self._data) if folder.calibration.refits else []
        names = dict.fromkeys(METHODS[one].stored_as for one in plan.experiment.ensemble.methods)
        stored = {name: stored_refits(plan, folder, refits, name, members) for name in names}
        missing = {
            refit: methods
            for refit in refits
            if (methods := [name for name in names if refit not in stored[name]])
        }
        if folds := sum(refit.column is None for refit in missing):
            self._display.note(
                f"Training {folds} fold(s) again, since few rows are held out to calibrate"
            )
        if len(missing) > folds:
            self._display.note("Training again without the latest rows, to test on later dates")
        done: list[Refit] = []

        async def store(refit: Refit) -> None:
            self._display.count("refitting", len(done), len(missing), "refits")
            found = await self._session.run(TrainRefit(plan, refit, members, missing[refit]))
            if None in found.values():
                self._display.note(
                    f"The training of {refit.name} diverged, so it does not calibrate"
                )
            for name, prediction in found.items():
                basis = refit_basis(plan, folder, refit, name, members)
                folder.write_refit(refit.name, name, basis, prediction)
            done.append(refit)
            self._display.count("refitting", len(done), len(missing), "refits")

        await together(map(store, missing))

    async def loss_surfaces(self, plan: Plan) -> None:
        """Store the first member's missing loss surfaces. The run can do without them."""
        folder, member, points = self._folder, self._members.remaining[0], plan.surface_points**2
        missing = (name for name in PLANES if points and not folder.read_surface(name, member))
        if not (planes := [name for name in missing if has_plane(name, folder, member)]):
            return
        self._display.note(f"Computing {len(planes)} loss surface(s) of {points} points each")

        async def store(name: str) -> None:
            tasks = (SurfacePoints(plan, name, member, some) for some in cut(points, self._slots()))
            parts = await together(map(self._session.run, tasks))
            if len(found := [part for part in parts if part]) == len(parts):
                losses = torch.cat([losses for losses, _ in found])
                folder.write_surface(name, member, losses, found[0][1])

        try:
            await together(map(store, planes))
        except (DivergedError, LostTooOften) as error:
            self._display.note(f"Going on without loss surfaces: {error}")

    def _slots(self) -> int:
        return self._session.scheduler.engine_for(self._session.context).slots() or 1

    def _note_damage(self) -> None:
        while self._folder.damaged:
            self._display.note(f"{self._folder.damaged.pop()} is damaged, and is computed again")

    @contextmanager
    def _counted(self, work: int, unit: str) -> Iterator[None]:
        self._asked += work
        self._display.count("evaluating", self._ended, self._asked, unit)
        try:
            yield
        finally:
            self._ended += work
            self._display.count("evaluating", self._ended, self._asked, unit)

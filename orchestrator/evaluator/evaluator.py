"""The evaluator: it has a run's missing predictions computed in shards, and stores them."""

import math
from collections.abc import Iterable

import torch

from members.errors import DivergedError
from orchestrator.coordinator.active_members import ActiveMembers
from orchestrator.coordinator.flows import together
from orchestrator.coordinator.retries import LostTooOften
from orchestrator.coordinator.session import Session
from orchestrator.evaluator.refitting import TrainRefit
from orchestrator.evaluator.scoring import PredictShard, batches_under
from orchestrator.evaluator.shards import Shard, cut, merge, plan_shards
from orchestrator.evaluator.surfaces import PLANES, SurfacePoints, has_plane
from orchestrator.methods import METHODS
from orchestrator.planning.plan import Plan
from orchestrator.planning.refits import Refit, refit_basis, refits_of, stored_refits
from orchestrator.store.runs import RunFolder, Scored


class Evaluator:
    def __init__(self, session: Session, folder: RunFolder, members: ActiveMembers) -> None:
        self._session, self._folder, self._members = session, folder, members
        self._data, self._display = session.context.data, session.display
        # The draws that were asked for, and how many of them have ended.
        self._draws = self._ended = 0

    async def evaluate(self, plan: Plan, names: Iterable[str], member: int) -> None:
        """Store the member's predictions under those names, unless they are up to date.

        If they cannot be computed, the run goes on without the member, if it may.
        """
        folder = self._folder
        draws = {one: plan.draws(one) for one in names if not folder.has_prediction(one, member)}
        while folder.damaged:
            self._display.note(f"{folder.damaged.pop()} is damaged, and is computed again")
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
            self._display.note(self._members.drop(member, "evaluate", error))

    async def _store(self, plan: Plan, name: str, member: int, shards: list[Shard]) -> None:
        self._folder.write_scored(name, member, await self.predict(plan, shards))
        self._display.detail(f"member {member}: {name} is evaluated")

    async def predict(self, plan: Plan, shards: list[Shard], phase: str | None = None) -> Scored:
        """Compute and merge the shards of one prediction. `phase` is as in `PredictShard`."""
        draws = max(shard.draws.stop for shard in shards)
        self._count(asked=draws)
        try:
            parts = await together(self._session.run(PredictShard(plan, s, phase)) for s in shards)
        finally:
            self._count(ended=draws)
        return merge(dict(zip(shards, parts, strict=True)))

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

    def _count(self, asked: int = 0, ended: int = 0) -> None:
        self._draws, self._ended = self._draws + asked, self._ended + ended
        self._display.count("evaluating", self._ended, self._draws, "draws")

"""Sharded work: score candidates for SWAG's settings on the validation rows."""

from collections import defaultdict

from members import MultiswagError
from members.evaluation.calibration.cross_fitting import RowScores
from members.likelihoods.averaging import Predictive, mean_of
from orchestrator.actor.worker import Worker
from orchestrator.conditions import VALIDATION
from orchestrator.coordinator.active_members import ActiveMembers
from orchestrator.evaluator.scoring import CandidateShard, Job, Shard, batches_under
from orchestrator.evaluator.sharding import ShardedWork
from orchestrator.progress import Display
from orchestrator.search.unset import LEAST_DRAWS, Candidate, Candidates
from orchestrator.store.runs import RunFolder


class CandidateScores(ShardedWork):
    """Fills `scores` with the whole ensemble's score on each row, for each candidate in `tried`.

    A candidate is left out if any member's outputs are not finite.
    """

    UNIT, DESCRIPTION = "draws", "the choice of settings"
    compute = staticmethod(Worker.predict_candidate)

    def __init__(
        self,
        candidates: Candidates,
        tried: list[Candidate],
        folder: RunFolder,
        display: Display,
        active_members: ActiveMembers,
    ) -> None:
        self._tried = {repr(candidate): candidate for candidate in tried}
        draws = {
            name: max(candidates.draws, LEAST_DRAWS) if one.scale else 1
            for name, one in self._tried.items()
        }
        sizes = {(name, m): draws[name] for name in draws for m in active_members.remaining}
        super().__init__(candidates.plan, folder, display, sizes)
        self._candidates, self._active_members = candidates, active_members
        self._targets = candidates.data.targets(
            "validation", self.plan.experiment.evaluate.batch_size
        )
        self._found: dict[str, dict[int, Predictive | None]] = defaultdict(dict)
        self.scores: dict[Candidate, RowScores] = {}

    def _cut(self, slots: int) -> list[Shard]:
        every = batches_under(self.plan.conditions, self._candidates.data, "test", self.plan)
        held_out = [at for at, (condition, _) in enumerate(every) if condition == VALIDATION]
        batches, phases = range(held_out[0], held_out[-1] + 1), self._candidates.phases
        return [
            CandidateShard(job, range(draws), batches, phases[one.lr], one.window, one.scale)
            for job, draws in self.sizes.items()
            for one in [self._tried[job[0]]]
        ]

    def _store(self, job: Job, parts: dict[Shard, Predictive | None]) -> None:
        (name, member), members = job, self._active_members.remaining
        (self._found[name][member],) = parts.values()
        if self._found[name].keys() >= set(members):
            found = self._found.pop(name)
            finite = [one for member in members if (one := found[member]) is not None]
            if len(finite) == len(members):
                self.scores[self._tried[name]] = RowScores.of(mean_of(finite), self._targets)

    def _fail(self, member: int, error: MultiswagError) -> None:
        raise error

"""One rate's trial: train its tail for each member, then score every slice on validation data."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

import torch

from members import Posterior, Prediction
from members.errors import DivergedError
from members.metrics import SCORES
from members.prediction import Average
from orchestrator.data import Dataset
from orchestrator.member import Phase
from orchestrator.methods import SWAG
from orchestrator.plan import Condition
from orchestrator.results import scores
from orchestrator.scoring import Scorer, Shard
from orchestrator.search_store import SearchFolder, TrialRecord, tail_name
from orchestrator.tuning.space import Slice, Space


@dataclass(frozen=True)
class News:
    """`share` runs from 0 to 1. At a rung, `loss` is that of the SWA weights so far."""

    status: str
    share: float
    loss: float = math.inf
    rung: int | None = None


def as_loss(objective: float, metric: str) -> float:
    """Never negative, and lower is better."""
    return 1 - objective if metric == "accuracy" else objective


def trial_loss(record: TrialRecord, space: Space) -> float:
    """What a searcher learns of a rate: its best affordable slice, or the rung it stopped at."""
    if record.status == "stopped":
        return record.rungs[max(record.rungs)]
    return min(
        (
            as_loss(row["objective"], space.tune.metric)
            for row in record.scores
            if space.affordable(row["branchout"])
        ),
        default=math.inf,
    )


def rates_left(space: Space, records: list[TrialRecord]) -> int:
    ended = {record.lr for record in records if record.status != "unfinished"}
    rates = space.rates()
    return max(space.budget - len(ended), 0) if rates is None else len(set(rates) - ended)


class Trial:
    """Members take turns, so one is in memory at a time. All progress is kept in the folder."""

    def __init__(
        self, space: Space, data: Dataset, folder: SearchFolder, lr: float, device: torch.device
    ) -> None:
        self.space = space
        self.data = data
        self.folder = folder
        self.device = device
        self.lr = lr
        self.plan = space.plan_at(lr)
        self.tail = tail_name(lr)
        self.members = range(space.tune.members)
        self.epochs = space.experiment.swag.epochs
        self.scorer = Scorer(self.plan, data, "validation", space.conditions, device)
        self._trained = dict.fromkeys(self.members, 0.0)

    def run(self) -> Iterator[News]:
        record = self.folder.read_trial(self.lr)
        if record.status == "unfinished":
            self.folder.write_trial(record)
            try:
                yield from self._train(record)
                yield from self._score(record)
                record.status = "finished" if record.scores else "diverged"
            except DivergedError as error:
                record.status, record.reason = "diverged", str(error)
            self.folder.write_trial(record)
        yield News(record.status, 1, trial_loss(record, self.space))

    def _train(self, record: TrialRecord) -> Iterator[News]:
        untrained = [m for m in self.members if self.folder.missing_phases(m, [self.tail])]
        # With a tail that is already whole, there is no earlier state to compare.
        rungs = self.space.rungs if len(untrained) == len(self.members) else []
        for rung in (rung for rung in rungs if rung > max(record.rungs, default=0)):
            average = Average()
            for member in self.members:
                phase = self._resumed(member)
                yield from self._advance(member, phase, until=rung)
                average.add(self._predict(member, phase.posterior().at_mean(), draws=1))
            objective = self._metrics(average.result())["objective"]
            record.rungs[rung] = as_loss(objective, self.space.tune.metric)
            self.folder.write_trial(record)
            status = f"SWA {self.space.tune.metric} {objective:.4f} at epoch {rung}"
            yield News(status, self._done(), record.rungs[rung], rung)
        for member in untrained:
            yield from self._advance(member, self._resumed(member), until=self.epochs)

    def _resumed(self, member: int) -> Phase:
        resume = self.folder.resume(member, [self.tail])
        phase = Phase(self.plan, self.data, SWAG, member, self.device)
        phase.start_from(resume.pretrained, resume.checkpoint)
        return phase

    def _advance(self, member: int, phase: Phase, until: int) -> Iterator[News]:
        for report in phase.run(until):
            self.folder.keep(member, self.tail, report)
            self._trained[member] = report.epochs
            yield News(f"member {member}: epoch {len(report.history)}/{self.epochs}", self._done())

    def _score(self, record: TrialRecord) -> Iterator[News]:
        """Every slice meets the same draws' random numbers and the same refresh rows."""
        slices, samples = self.space.slices, self.space.experiment.evaluate.samples
        averages: dict[Slice, Average] = {one: Average() for one in slices}
        for member in self.members:
            whole = self.folder.read_posterior(member, self.tail)
            for count, one in enumerate(slices, 1):
                if one in averages:
                    posterior = whole.sliced(one.rank, self.space.branches[one.branchout])
                    try:
                        averages[one].add(self._predict(member, posterior, samples, one.scale))
                    except DivergedError as error:
                        record.reason = str(error)
                        del averages[one]
                share = (member + count / len(slices)) / len(self.members)
                yield News(f"scoring {len(slices)} settings", (1 + share) / 2)
        record.scores = [
            one._asdict() | self._metrics(average.result()) for one, average in averages.items()
        ]

    def _predict(
        self, member: int, posterior: Posterior, draws: int, scale: float | None = None
    ) -> Prediction:
        shard = Shard(("multiswag", member), range(draws), range(len(self.scorer.batches)))
        return self.scorer.score(shard, posterior, scale)

    def _metrics(self, prediction: Prediction) -> dict[str, float]:
        labels = self.scorer.images.labels.cpu()
        found = {
            (condition, metric): score.value
            for condition, metric, score in scores(prediction, labels, self.space.conditions)
            if metric in SCORES and score.value is not None
        }
        objective = fmean(found[c, self.space.tune.metric] for c in self.space.conditions)
        return {"objective": objective} | {
            metric if condition == Condition() else "{}_{}_{}".format(metric, *condition): value
            for (condition, metric), value in found.items()
        }

    def _done(self) -> float:
        return fmean(self._trained.values()) / self.epochs / 2

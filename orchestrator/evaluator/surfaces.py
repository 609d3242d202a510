"""Loss surfaces: which planes a member has, and the loss at some of a plane's points."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from members import files
from members.errors import DivergedError
from members.evaluation import planes
from members.evaluation.planes import Plane
from members.inference.draws import Masked, average_draws
from members.posteriors.posterior import default_scale
from members.seeds import seeded_generator
from orchestrator.actor.worker import Send, Task, Worker
from orchestrator.evaluator.scoring import Refresh
from orchestrator.methods import PRETRAIN, SWAG
from orchestrator.planning.plan import Plan
from orchestrator.store.phases import PhaseFiles, open_result, result_name, with_retrain_advice
from orchestrator.store.storage import Storage

PLANES = ("swa", "principal")
SPLITS = ("train", "test")
# The rows used from each split, and the most for a batch-norm refresh.
ROWS = 512


def has_plane(name: str, folder: PhaseFiles, member: int) -> bool:
    """Whether the weights that define the plane were kept."""
    stored = folder.open_posterior(member, SWAG).lazy
    if name == "principal":
        return stored.rank >= planes.LEAST_RANK
    has_last = stored.last or (stored.rank and stored.variance.keys() == stored.mean.keys())
    return bool(has_last) and folder.phase_path(member, PRETRAIN).exists()


def plane_of(name: str, plan: Plan, storage: Storage, member: int) -> Plane | None:
    """Return a member's plane, or None if its weights span no plane."""
    stored = open_result(storage, member, SWAG)
    if name == "principal":
        scale = plan.experiment.swag.scale
        scale = default_scale(stored.rank) if scale is None else scale
        return planes.principal(stored.load(), scale, plan.surface_points)
    centre = stored.at_mean()
    last = stored.last() or {key: centre.mean[key] + d for key, d in stored.column(0).items()}
    state = files.read_lazily(storage.file(result_name(member, PRETRAIN)), "checkpoint")[0]
    return planes.through(centre, files.all_loaded(state["model"]), last, plan.surface_points)


@dataclass(frozen=True)
class SurfacePoints(Task[tuple[Tensor, dict[str, Any]] | None]):
    """Gives the losses at some points of a plane's grid, and a description of the plane."""

    plan: Plan
    plane: str
    member: int
    points: range

    @property
    def label(self) -> str:
        return f"a loss surface of member {self.member}"

    def run(self, worker: Worker, send: Send) -> tuple[Tensor, dict[str, Any]] | None:
        worker.release()
        with with_retrain_advice():
            plane = plane_of(self.plane, self.plan, worker.storage, self.member)
        if not plane:
            return None
        return self._losses(worker, plane), {"xs": plane.xs, "ys": plane.ys, "marks": plane.marks}

    def _losses(self, worker: Worker, plane: Plane) -> Tensor:
        """The NLL at each point, on each of `SPLITS`. It is NaN where outputs are not finite."""
        experiment, likelihood, member = self.plan.experiment, worker.data.likelihood, self.member
        batches, truths = [], []
        for split in SPLITS:
            rows = worker.data.batches(split, experiment.evaluate.batch_size, worker.device)
            order = torch.randperm(rows.rows, generator=seeded_generator(experiment.seed, split))
            pairs = [(x, y, likelihood.labelled(y)) for x, y in rows.subset(order[:ROWS])]
            batches += [Masked(inputs, keep) for inputs, _, keep in pairs]
            truths.append(torch.cat([likelihood.labelled_targets(y).cpu() for _, y, _ in pairs]))
        train = worker.data.batches("train", self.plan.batch_size, worker.device)
        refresh = list(Refresh.of(train, experiment, member, most=ROWS))
        model, found = self.plan.predicting_network(member, worker.device, worker.base), []
        for point in self.points:
            try:
                prediction = average_draws(
                    model, plane.at(point), batches, [0], None, refresh, likelihood=likelihood
                )
                each = prediction.log_prob(torch.cat(truths)).split(list(map(len, truths)))
                found.append([-float(part.mean()) for part in each])
            except DivergedError:
                found.append([math.nan] * len(SPLITS))
        return torch.tensor(found)

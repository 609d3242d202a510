"""The Ray actor. It holds no logic of its own, and sends only CPU data."""

from collections.abc import Iterator

import ray
import torch
from torch import Tensor

from members.evaluation.planes import Plane
from members.inference.draws import WeightDistribution
from members.nn.devices import dedicate_process
from orchestrator.data import Dataset
from orchestrator.distributed.pool.failures import explained
from orchestrator.evaluation.scoring import Scorer, Shard
from orchestrator.evaluation.surfaces import LossSurface
from orchestrator.planning.plan import Plan
from orchestrator.store.phases import Resume
from orchestrator.store.runs import Scored
from orchestrator.training.member import TrainingUpdates, train_members


def claim_device(cpus: float) -> torch.device:
    """Take this worker's share. With no GPU from Ray it uses none, though it sees them all."""
    torch.set_num_threads(max(int(cpus), 1))
    dedicate_process()
    if ray.get_gpu_ids() and torch.cuda.is_available():
        torch.backends.cudnn.benchmark = True
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def node_name() -> str:
    """An address, and the start of the id that tells apart nodes on one machine."""
    return f"{ray.util.get_node_ip_address()} ({ray.get_runtime_context().get_node_id()[:6]})"


@ray.remote
class Worker:
    """Trains one member after another, then scores: starting PyTorch takes seconds.

    Ray never restarts it, since it would come back empty. Its work goes to another instead.
    """

    def __init__(self, plan: Plan, data: Dataset) -> None:
        self._plan, self._data = plan, data
        self._device = claim_device(plan.experiment.resources.cpus_per_member)
        self._who = ""
        self._reports: Iterator[TrainingUpdates] = iter(())
        self._scorer: Scorer | None = None

    def ready(self) -> str:
        return node_name()

    def begin(self, resumes: dict[int, Resume]) -> TrainingUpdates | None:
        self._who = f"member{'s' * (len(resumes) > 1)} {', '.join(map(str, resumes))}"
        self._reports = train_members(self._plan, self._data, resumes, self._device)
        return self.advance()

    def advance(self) -> TrainingUpdates | None:
        """Train until there is news; None at the end."""
        with explained(self._who):
            return next(self._reports, None)

    def score(self, shard: Shard, posterior: WeightDistribution) -> Scored:
        plan = self._plan
        with explained(f"the evaluation of member {shard.job[1]}"):
            if not self._scorer:
                self._scorer = Scorer(plan, self._data, "test", plan.conditions, self._device)
            return self._scorer.score(shard, posterior, plan.scale(shard.job[0]))

    def survey(self, shard: Shard, plane: Plane) -> Tensor:
        member = shard.job[1]
        with explained(f"a loss surface of member {member}"):
            return LossSurface(self._plan, self._data, self._device).losses(
                plane, member, shard.draws
            )

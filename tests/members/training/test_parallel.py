import os
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributed, nn

from members.training.parallel import DataParallelRank
from members.training.sgmcmc import Langevin
from members.training.trainer import Recipe, Trainer
from orchestrator.distributed.cluster.runtime import LOOPBACK
from tests.members.cases import Listed, batches


def peer(rank, size):
    one = object.__new__(DataParallelRank)
    one.rank, one.size = rank, size
    return one


@given(rows=st.integers(1, 40), size=st.integers(2, 9))
def test_the_peers_weighted_losses_average_to_the_batchs(rows, size):
    losses = torch.randn(rows, dtype=torch.float64)
    parts = [peer(rank, size).part(({"x": losses}, losses)) for rank in range(size)]
    weighted = [weight * targets.mean() for (_, targets), weight in parts]
    torch.testing.assert_close(sum(weighted) / size, losses.mean())
    assert all(torch.equal(inputs["x"], targets) for (inputs, targets), _ in parts)
    assert min(len(targets) for (_, targets), _ in parts) >= min(rows, 2)


def train_with_peers(rank, folder):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=3)
    parallel, data = DataParallelRank(distributed.group.WORLD), Listed(batches((4,), [9, 8, 3]))

    def trainer():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 99), nn.BatchNorm1d(99), nn.Dropout(), nn.Linear(99, 3))
        return Trainer(model, data, Recipe(3, lambda _: 0.01), seed=0, parallel=parallel)

    unbroken, broken, resumed = trainer(), trainer(), trainer()
    losses = [step.loss for step in unbroken.steps()]
    list(islice(broken.steps(), 4))
    leaders = [broken.state()]
    distributed.broadcast_object_list(leaders)
    resumed.restore(leaders[0])
    assert [step.loss for step in resumed.steps()] == losses[4:]
    torch.testing.assert_close(resumed.state(), unbroken.state(), rtol=0, atol=0)

    model = nn.Linear(4, 3)
    recipe = Recipe(1, lambda _: 0.01, langevin=Langevin(0.5, 1))
    list(Trainer(model, data, recipe, seed=0, parallel=parallel).steps())
    leaders = [model.weight.detach().clone()]
    distributed.broadcast_object_list(leaders)
    assert torch.equal(model.weight, leaders[0]), "a sampler's parallel must add the same noise"
    distributed.destroy_process_group()


@pytest.mark.slow
def test_three_peers_resume_from_the_leaders_checkpoint_to_the_same_bits(tmp_path):
    """In a process of its own, which forks the parallel once PyTorch is loaded."""
    code = (
        "import sys, torch._dynamo; "
        "from tests.members.training.test_parallel import train_with_peers; "
        "torch.multiprocessing.start_processes("
        "train_with_peers, (sys.argv[1],), nprocs=3, start_method='fork')"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, tmp_path],
        env=os.environ | LOOPBACK,
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr

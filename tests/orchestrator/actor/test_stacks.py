"""Members that share a worker."""

import pandas as pd
import pytest
import torch

from members import files
from members.errors import DivergedError, InputError
from orchestrator import pipeline
from orchestrator.methods import PHASES
from tests.orchestrator.cases import TINY, on_table, stack_here, train_here
from tests.orchestrator.data.custom.programs import TAGGER, own

STACKED = {"resources.members_per_worker": 2}


def test_every_phase_of_a_stack_gives_its_members_own_results(tmp_path):
    """But for dropout and variational inference, whose noise is drawn for the whole stack."""
    experiment = on_table(tmp_path).override(
        {"ensemble.methods": "all", "train.epochs": 2, "train.optimizer": "sgd"}
        | {"sampler": {"temperature": 0.0, "cycles": 2, "cycle_weights": True}}
    )
    with pipeline.opened(experiment, tmp_path / "alone") as alone:
        train_here(alone, 1)
    with pipeline.opened(experiment.override(STACKED), tmp_path / "stacked") as stacked:
        stack_here(stacked, [0, 1])
    assert (stacked.plan.stack, stacked.plan.member_bytes) == (2, 2 * alone.plan.member_bytes)
    for phase in PHASES:
        found, expected = (pd.DataFrame(one.folder.history(1, phase)) for one in (stacked, alone))
        is_noisy = "dropout" in phase or phase == "variational"
        pd.testing.assert_frame_equal(found, expected, rtol=0.5 if is_noisy else 1e-4)
    for phase in ("swag", "csghmc"):
        found, expected = (one.folder.read_posterior(1, phase) for one in (stacked, alone))
        torch.testing.assert_close(found.deviations, expected.deviations)
        assert found.shares == pytest.approx(expected.shares, rel=1e-3)


def test_a_stack_names_the_member_that_diverged(tmp_path):
    with pipeline.opened(on_table(tmp_path), tmp_path / "run") as steps:
        stack_here(steps, [4, 7], stop=lambda report: report.result)
        state, facts = files.read(path := steps.folder.phase_path(7, "pretrain"), "checkpoint")
        state["model"]["fc.bias"] = state["model"]["fc.bias"] * torch.nan
        path.write_bytes(files.encode("checkpoint", state, facts))
        with pytest.raises(DivergedError) as caught:
            stack_here(steps, [4, 7])
    assert caught.value.member == 7


NET = """import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.fc = nn.Linear(64, 64), nn.Linear(64, 10)
        self.register_buffer("seen", torch.zeros(64))
        {}

    def forward(self, x):
        x = self.a(x.flatten(1))
        {}
        return self.fc(x)
"""


@pytest.mark.parametrize(
    ("built", "run", "why"),
    [
        ("self.drop = nn.Dropout()", "x = self.drop(x)", ""),
        ("", "x = x if x.sum() > 0 else -x", "data-dependent control flow"),
        ("", "assert self.training or x.isfinite().all()", "data-dependent control flow"),
        ("", "self.seen = self.seen + x.detach().mean(0) * self.training", "'seen' takes another"),
        ("self.a.weight.register_hook(torch.triu)", "", "'a.weight' takes another step"),
        ("self.held = [self.a.weight]", "x = x @ self.held[0]", "'a.weight' takes another step"),
        ("self.b = self.a", "x = self.b(x)", "escaped"),
    ],
)
def test_what_a_stack_would_get_wrong_trains_alone_and_says_why(tmp_path, built, run, why):
    (tmp_path / "net.py").write_text(NET.format(built, run))
    mine = {"model.name": f"{tmp_path}/net.py:Net", "swag.branchout": None}
    plan, _ = pipeline.prepare(TINY.override(mine | STACKED))
    assert (plan.stack, why in " ".join(plan.notes)) == (1 if why else 2, True), plan.notes


def test_stacks_go_with_built_in_networks_but_not_with_a_collate_or_ddp(tmp_path):
    for name in ("cnn", "preresnet20"):
        nine = {"resources.members_per_worker": 9, "model.name": name}
        assert pipeline.prepare(TINY.override(nine))[0].stack == 2
    plan, _ = pipeline.prepare(own(tmp_path, TAGGER, name="mine.py:Tagger").override(STACKED))
    assert (plan.stack, "collate" in plan.notes[-1]) == (1, True)
    with pytest.raises(InputError, match="members_per_worker: must be 1 if"):
        pipeline.prepare(TINY.override(STACKED | {"resources.workers_per_member": 2}))

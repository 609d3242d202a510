import pandas as pd
import pytest
import torch

from members import Posterior, files
from members.data.images import Images
from members.errors import DivergedError
from orchestrator import pipeline
from tests.orchestrator.cases import TINY, contents, run_here, train_here


def weights_in(out):
    return contents(out / "members/000", "[aps][nrw]*.safetensors")


def test_members_differ_in_initial_weights_and_in_batch_order(tmp_path, monkeypatch):
    epoch, orders = Images.epoch, []

    def recorded(self, seed, start=0):
        orders.append(tuple(torch.cat([labels for _, labels in epoch(self, seed)]).tolist()))
        return epoch(self, seed, start)

    monkeypatch.setattr(Images, "epoch", recorded)
    with pipeline.opened(TINY, tmp_path) as steps:
        for member in (0, 1):
            train_here(steps, member, stop=lambda report: report.result)
    assert len(set(orders)) == len(orders) == 4
    first, again, second = (steps.plan.new_network(m).fc.weight for m in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, second)


@pytest.mark.parametrize(("phase", "epochs"), [("pretrain", 1.5), ("anneal", 1), ("swag", 2.25)])
def test_a_member_resumed_from_its_checkpoint_ends_the_same(reference, tmp_path, phase, epochs):
    experiment = TINY.override({"train.checkpoint_seconds": 0})
    with pipeline.opened(experiment, tmp_path) as steps:
        train_here(steps, 0, stop=lambda report: (report.phase, report.epochs) == (phase, epochs))
    reports = []
    with pipeline.opened(experiment, tmp_path) as steps:
        train_here(steps, 0, stop=reports.append)
    assert (reports[0].phase, reports[0].epochs) == (phase, epochs)
    assert weights_in(tmp_path) == weights_in(reference)
    assert len(weights_in(tmp_path)) == 3
    assert contents(tmp_path / "members/000", "*.csv") == contents(
        reference / "members/000", "*.csv"
    )
    assert not contents(tmp_path / "members/000/checkpoints")


def test_both_phases_start_from_the_pretrained_weights(tmp_path):
    still = {"train.final_lr": 1e-30, "train.momentum": 0.0}
    with pipeline.opened(TINY.override(still), tmp_path) as steps:
        train_here(steps, 0)
    pretrained = files.read(steps.folder.phase_path(0, "pretrain"), "checkpoint")[0]["model"][
        "fc.weight"
    ]
    assert not torch.equal(pretrained, steps.plan.new_network().fc.weight)
    for tail in ("anneal", "swag"):
        posterior = Posterior.load(steps.folder.phase_path(0, tail))
        assert torch.equal(posterior.mean["fc.weight"], pretrained)


def test_the_settings_reach_the_posterior_and_the_history(reference):
    posterior = Posterior.load(reference / "members/001/swag.safetensors")
    assert (posterior.rank, posterior.snapshots) == (3, 4)
    assert {name.split(".")[0] for name in posterior.variance} == {"layer2", "layer3", "fc"}
    assert pd.read_csv(reference / "members/001/swag.csv")["lr"].tolist() == [0.05] * 4


def test_a_member_that_diverges_is_named_with_the_setting_to_lower(tmp_path):
    with pytest.raises(DivergedError, match=r"member 0, swag phase.*lower swag\.lr"):
        run_here(TINY.override({"swag.lr": 1e20}), tmp_path)

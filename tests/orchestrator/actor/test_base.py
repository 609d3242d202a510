"""Partly frozen networks: the frozen weights are stored, held and run once."""

import pickle
import shutil

import pandas as pd
import pytest
import torch

from members import files
from multiswag import Mixture, MultiswagError, Posterior, Predictor, export
from orchestrator import pipeline
from orchestrator.actor.loop import train_members
from orchestrator.report.status import Status
from orchestrator.store.folder import Folder
from orchestrator.store.runs import RunFolder
from orchestrator.store.storage import FileServer, RelayedStorage
from tests.orchestrator.cases import (
    LOCAL,
    birds,
    contents,
    evaluate_here,
    initial_weights,
    on_table,
    run_here,
    train_here,
    tune_here,
    worker_of,
)

NETWORK = """import builtins

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, input_shape, num_classes):
        super().__init__()
        with torch.random.fork_rng(enabled=SAME):
            if SAME:
                torch.manual_seed(1)
            self.body = nn.Sequential(
                nn.Linear(*input_shape, 600), nn.Tanh(), nn.Linear(600, 500), nn.Linear(500, 8)
            ).requires_grad_(False)
        self.body[0].register_forward_hook(self.count)
        self.fc = nn.Linear(8, num_classes)

    @staticmethod
    def count(layer, inputs, outputs):
        getattr(builtins, "frozen_rows", []).append(len(outputs))

    def forward(self, x):
        FIRST
        return self.fc(self.body(x))
"""
BASE_BYTES = 4 * 600 * 500
UNTRACEABLE = "assert bool(x.isfinite().all())"


def frozen(root, same=True, first="pass"):
    (root / "net.py").write_text(NETWORK.replace("SAME", str(same)).replace("FIRST", first))
    settings = {"model.name": f"{root / 'net.py'}:Net", "train.epochs": 3, "ensemble.members": 3}
    return on_table(root).override(settings | LOCAL)


def size(folder):
    return sum(map(len, contents(folder, "*.safetensors").values()))


def without_base(experiment, out):
    """Store every weight in every file, as format 6 did."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Folder, "needs_base", lambda _: False)
        return run_here(experiment, out)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    root = tmp_path_factory.mktemp("frozen")
    methods = ["deep_ensemble", "multiswa", "multiswag", "fge", "laplace"]
    experiment = frozen(root).override({"ensemble.methods": methods, "evaluate.surface_points": 3})
    return experiment, root / "run", run_here(experiment, root / "run")


def test_the_base_is_stored_and_exported_once_and_changes_no_number(finished, tmp_path):
    experiment, out, results = finished
    pd.testing.assert_frame_equal(without_base(experiment, tmp_path / "whole"), results)
    assert BASE_BYTES < size(out) < 1.2 * BASE_BYTES < size(tmp_path / "whole") / 10
    for method in ("deep_ensemble", "multiswag"):
        small = export(out, tmp_path / method, method=method)
        whole = export(tmp_path / "whole", tmp_path / f"whole-{method}", method=method)
        assert size(small) < 1.1 * BASE_BYTES
        predictor = Predictor.load(small, trust_code=True)
        expected = Predictor.load(whole, trust_code=True).predict(birds()).mean
        assert predictor.predict(birds()).mean.equal(expected)
    pickled = pickle.dumps(predictor)
    shutil.rmtree(small)
    assert pickle.loads(pickled).predict(birds()).mean.equal(expected)


def test_a_runs_posterior_loads_whole_and_a_copy_needs_the_same_model(finished, tmp_path):
    experiment, out, _ = finished
    model, path = (
        pipeline.prepare(experiment)[0].new_network(),
        out / "members/001/swag.safetensors",
    )
    whole, copy = Posterior.load(path), Posterior.load(shutil.copy(path, tmp_path), model)
    assert whole.mean.keys() == model.state_dict().keys() and list(copy.mean) == copy.sampled
    assert files.read_header(path, "posterior")["version"] == 2
    inputs = torch.randn(4, model.body[0].in_features)
    found, expected = (Mixture([one]).predict(model, inputs, 3).mean for one in (copy, whole))
    assert found.equal(expected)
    model.body[2].bias[0] += 1
    with pytest.raises(MultiswagError, match=r"the model has other values of 'body\.2\.bias'"):
        Mixture([copy]).predict(model, inputs)


@pytest.mark.slow_cases
@pytest.mark.parametrize("first", ["pass", UNTRACEABLE], ids=["traced", "replayed"])
def test_the_frozen_layers_run_once_for_all_members_and_draws(first, tmp_path, monkeypatch):
    experiment, rows = frozen(tmp_path, first=first), []
    monkeypatch.setattr("builtins.frozen_rows", rows, raising=False)
    settings = {
        "evaluate.batch_size": 4,
        "data.test_examples": 15,
    }  # The last batch has three rows.
    with pipeline.opened(experiment.override(settings), tmp_path / "run") as session:
        session.train()
        rows.clear()
        evaluate_here(session)
    # Beside the last test and validation batches, only checks of the split run, on full batches.
    assert rows.count(3) == 2
    predictor = Predictor.load(export(tmp_path / "run", tmp_path / "model"), trust_code=True)
    predictor.predict(birds(2))  # The first call tries the network on made-up rows.
    rows.clear()
    predictor.predict(birds(7), batch_size=4)
    assert rows.count(3) == 1


@pytest.mark.slow_cases
@pytest.mark.parametrize(
    ("same", "first"),
    [(False, "pass"), (True, "self.training and self.body[3].bias.data.add_(0.01)")],
    ids=["differ between members", "change in training"],
)
def test_frozen_weights_that_are_not_shared_stay_with_their_member(same, first, tmp_path):
    experiment = frozen(tmp_path, same, first).override({"ensemble.members": 2})
    expected = without_base(experiment, tmp_path / "whole")
    pd.testing.assert_frame_equal(run_here(experiment, tmp_path / "run"), expected)
    found, whole = (
        Predictor.load(export(tmp_path / name, tmp_path / f"{name}-model"), trust_code=True)
        for name in ("run", "whole")
    )
    for _ in range(2):  # The second starts with the last member's weights.
        assert found.predict(birds()).mean.equal(whole.predict(birds()).mean)


def test_checkpoints_leave_the_base_out_and_resume(finished, tmp_path):
    experiment, out, _ = finished
    with pipeline.opened(experiment.override({"train.checkpoint_seconds": 0}), tmp_path) as session:
        initial_weights(session).store_base()
        train_here(
            session, 1, lambda one: one.phase == "swag" and one.epochs > 2 and one.checkpoint
        )
        assert session.folder.read_checkpoint(1, "swag") and size(tmp_path / "members") < 50_000
        train_here(session, 1)
    path = "members/001/swag.safetensors"
    assert (tmp_path / path).read_bytes() == (out / path).read_bytes()


def test_checkpoints_of_the_user_send_only_what_differs_from_the_base(finished, tmp_path):
    experiment = finished[0].override({"model.checkpoints": [tmp_path / "*.pt"], "train": {}})
    network = pipeline.prepare(finished[0])[0].new_network
    for member in range(3):
        state = network(member).state_dict()
        state["body.0.bias"] += 1 + (member == 2)
        torch.save(state, tmp_path / f"{member}.pt")
    with pipeline.opened(experiment, tmp_path / "run") as session:
        initial_weights(session).store_base()
        sent = [set(initial_weights(session).resume(member).start) for member in range(3)]
        assert sent == [{"fc.weight", "fc.bias"}] * 2 + [{"fc.weight", "fc.bias", "body.0.bias"}]
        train_here(session, 1)
    stored = Posterior.load(tmp_path / "run/members/001/anneal.safetensors").mean
    assert all(stored[name].equal(one) for name, one in torch.load(tmp_path / "1.pt").items())


def test_a_stack_holds_the_base_once(finished, tmp_path):
    experiment, out, _ = finished
    with pipeline.opened(
        experiment.override({"resources.members_per_worker": 3}), tmp_path
    ) as session:
        assert session.plan.stack == 3
        initial_weights(session).store_base()
        resumes = {member: initial_weights(session).resume(member) for member in range(3)}
        updates = train_members(session.plan, worker_of(session), resumes)
        next(updates)
        models = [phase.trainer.model for phase in updates.gi_frame.f_locals["phases"]]
        assert len({model.body[2].weight.data_ptr() for model in models}) == 1
        for update in updates:
            for member, one in update.items():
                session.folder.commit(member, one.phase, one)
    found, expected = (RunFolder(path).open_posterior(2, "swag").load() for path in (tmp_path, out))
    assert torch.allclose(found.mean["fc.weight"], expected.mean["fc.weight"], atol=1e-4)


FREEZING = """
def train(member):
    from multiswag import Posterior

    member.model.body.requires_grad_(False)
    member.model.fc.bias.data += member.index
    return Posterior.from_model(member.model, store_frozen=member.index == 0)
"""


def test_layers_that_a_training_function_freezes_are_stored_once(tmp_path):
    experiment = frozen(tmp_path).override({"train": {"function": f"{tmp_path / 'net.py'}:train"}})
    source = (tmp_path / "net.py").read_text().replace(".requires_grad_(False)", "")
    (tmp_path / "net.py").write_text(source + FREEZING)
    results = run_here(experiment, tmp_path / "run")
    assert size(tmp_path / "run") < 1.1 * BASE_BYTES
    files = {"train": {}, "model.posteriors": [tmp_path / "run/members/*/anneal.safetensors"]}
    pd.testing.assert_frame_equal(run_here(experiment.override(files), tmp_path / "copy"), results)
    assert size(tmp_path / "copy") < 1.1 * BASE_BYTES


def test_a_worker_without_a_path_to_the_folder_fetches_the_base_once(finished, tmp_path):
    class Counting(FileServer):
        sent = 0

        def read(self, name, start, count):
            content = super().read(name, start, count)
            self.sent += len(content)
            return content

    with pipeline.opened(finished[0], tmp_path) as session:
        initial_weights(session).store_base()
        storage = RelayedStorage(server := Counting(tmp_path), "the driver")
        for member in range(3):
            train_here(session, member, storage=storage)
    assert BASE_BYTES < server.sent < 1.2 * BASE_BYTES


def test_a_lost_base_is_named_and_then_written_again(finished, tmp_path):
    experiment, out, results = finished
    copy = shutil.copytree(out, tmp_path / "run")
    with (copy / "base.safetensors").open("r+b") as file:
        file.seek(-100, 2)
        file.write(b"damage")
    assert "base.safetensors is damaged" in Status(copy, verify=True).damage[0]
    (copy / "base.safetensors").unlink()
    assert "base.safetensors is missing" in Status(copy).damage[0]
    with pytest.raises(MultiswagError, match=r"base\.safetensors is missing"):
        export(copy, tmp_path / "model")
    pd.testing.assert_frame_equal(run_here(experiment, copy), results)


def test_a_search_has_a_base_and_its_training_is_reused(finished, tmp_path, capsys):
    experiment = finished[0].override({"tune": {"lr": [0.001]}, "ensemble": {"members": 1}})
    assert tune_here(experiment, tmp_path / "search")["status"].tolist() == ["scored"]
    assert size(tmp_path / "search") < 1.1 * BASE_BYTES
    with pipeline.opened(
        type(experiment).load(tmp_path / "search/best.toml"), tmp_path / "run"
    ) as run:
        run.train()
    assert "member 0 reuses pretrain, anneal, swag" in capsys.readouterr().err

import textwrap

import pandas as pd
import pytest
import torch
from upath import UPath

from multiswag import Experiment, Mixture, MultiswagError, Posterior, Predictor, compare, export
from orchestrator import pipeline
from orchestrator.actor.own.member_folder import member_folder
from orchestrator.actor.sources import TrainMembers
from orchestrator.report import write_report
from orchestrator.report.status import Status
from orchestrator.store.choices import read_gaps
from orchestrator.store.runs import RunFolder
from orchestrator.store.storage import DirectStorage
from tests.orchestrator.cases import (
    LOCAL,
    birds,
    contents,
    initial_weights,
    on_table,
    run_here,
    tune_here,
    worker_of,
)

LOOP = """import torch
from torch.utils.data import DataLoader

from multiswag import SWAG, Posterior


def train(member):
    model, saved = member.model, member.folder / "last.pt"
    optimizer = torch.optim.Adam(model.parameters(), member.params.get("rate", 0.01))
    swag, first = SWAG(model, rank=3, branchout=member.params.get("branchout")), 1
    if saved.exists():
        state = torch.load(saved)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        swag.load_state_dict(state["swag"])
        first = state["epoch"] + 1
    for epoch in range(first, 7):
        torch.manual_seed(member.seed + epoch)
        for x, y in DataLoader(member.dataset(), 16, shuffle=True, collate_fn=member.collate):
            optimizer.zero_grad()
            loss = member.loss(model(x), y)
            loss.backward()
            optimizer.step()
        if epoch > 2:
            swag.collect()
        states = {"model": model, "optimizer": optimizer, "swag": swag}
        torch.save({k: v.state_dict() for k, v in states.items()} | {"epoch": epoch}, saved)
        member.report(epoch=epoch, loss=loss)
        AFTER_EPOCH
    return RESULT
"""
BOTH = '{"multiswag": swag.posterior(), "deep_ensemble": Posterior.from_model(model)}'


def own(root, result="swag.posterior()", after_epoch="pass", source=None, **data):
    loop = LOOP.replace("RESULT", result).replace("AFTER_EPOCH", after_epoch)
    (root / "own.py").write_text(textwrap.dedent(source) if source else loop)
    table = on_table(root, **data)
    return table.override({"train": {"function": f"{root / 'own.py'}:train"}, "swag": {}})


def nll(results):
    rows = results.query("metric == 'nll' and members == members.max() and shift == 'none'")
    return rows.set_index("method")["value"].to_dict()


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    root = tmp_path_factory.mktemp("own")
    experiment = own(root, BOTH).override({"train.params": {"rate": 0.02, "branchout": "fc"}})
    return experiment, root / "run", run_here(experiment, root / "run")


def test_the_scores_are_those_of_the_returned_posteriors(both):
    experiment, out, results = both
    plan, data = pipeline.prepare(experiment)
    inputs, labels = next(iter(data.batches("test", 1000)))
    assert list(nll(results)) == ["deep_ensemble", "multiswa", "multiswag"]
    for method, phase in (("deep_ensemble", "anneal"), ("multiswag", "swag")):
        paths = [out / f"members/00{member}/{phase}.safetensors" for member in range(2)]
        expected = Mixture(paths).predict(plan.new_network(), inputs, samples=3)
        assert nll(results)[method] == pytest.approx(
            -expected.log_prob(labels).mean().item(), abs=1e-5
        )
    first, second = (Posterior.load(path) for path in paths)
    assert first.sampled == ["fc.weight", "fc.bias"]
    assert not first.mean["fc.weight"].equal(second.mean["fc.weight"])


def test_the_report_has_the_curves_and_no_made_up_costs(both, figures, capsys):
    _, out, results = both
    write_report(RunFolder(out))
    assert pd.read_csv(out / "members/001/own.csv")["epoch"].tolist() == [1, 2, 3, 4, 5, 6]
    page = (out / "report.html").read_text()
    assert "trained by your own function" in page and (out / "figures/training.svg").exists()
    assert "epochs of training" not in page and "train.momentum" not in page
    assert "training_epochs" not in set(results["metric"])
    passes = results.query("metric == 'forward_passes' and method == 'multiswag' and members == 1")
    assert 1 < passes["value"].item() < 1.2  # Only the last layer runs for each draw.
    status = Status(out, verify=True)
    status.show()
    assert status.damage == [] and "3/3" in capsys.readouterr().out


def test_the_export_needs_no_training_code(both, tmp_path):
    experiment, out, _ = both
    model = export(out, tmp_path / "model", overrides={"train.function": "gone.py:train"})
    plan, data = pipeline.prepare(experiment)
    paths = sorted(out.glob("members/*/swag.safetensors"))
    inputs = torch.from_numpy(data.preprocessing.encode(birds(5)))
    expected = Mixture(paths).predict(plan.new_network(), inputs, samples=3).mean
    assert torch.allclose(Predictor.load(model).predict(birds(5)).mean.float(), expected, atol=1e-5)


def test_posteriors_from_elsewhere_give_the_same_results(both, tmp_path, capsys):
    experiment, out, results = both
    for path in out.glob("members/*/[as]*.safetensors"):
        Posterior.load(path).save(tmp_path / f"{path.stem}-{path.parent.name}.safetensors")
    given = {"train": {}, "ensemble": {}, "model.posteriors": [str(tmp_path / "*.safetensors")]}
    imported = experiment.override(given)
    pd.testing.assert_frame_equal(run_here(imported, tmp_path / "run"), results)
    assert (
        "model.posteriors may have been trained on the validation and test"
        in capsys.readouterr().err
    )
    assert len(compare([out, tmp_path / "run"]))
    tune_here(imported.override({"tune.scale": [0.5, 1.0]}), tmp_path / "search")
    run_here(Experiment.load(tmp_path / "search/best.toml"), tmp_path / "winner")
    assert "swag.scale" in read_gaps(RunFolder(tmp_path / "winner"))[0].settings

    (tmp_path / "swag-000.safetensors").write_bytes(
        (tmp_path / "swag-001.safetensors").read_bytes()
    )
    with pytest.raises(MultiswagError, match=r"model\.posteriors: member 0 .* other weights"):
        run_here(imported, tmp_path / "run")
    (tmp_path / "anneal-000.safetensors").unlink()
    with pytest.raises(MultiswagError, match="2 of SWAG and 1 with one set"):
        run_here(imported, tmp_path / "other")
    for path in tmp_path.glob("*.safetensors"):
        path.unlink()
    assert Predictor.load(export(tmp_path / "run", tmp_path / "model")).classes


def test_posteriors_of_another_network_or_kind_are_refused(tmp_path):
    experiment = on_table(tmp_path).override({"ensemble": {}})
    Posterior.from_model(torch.nn.Linear(2, 2)).save(tmp_path / "other.safetensors")
    torch.save({}, tmp_path / "weights.pt")
    for name, message in (
        ("other.safetensors", r"other\.safetensors: it is not over the network"),
        ("weights.pt", "not a multiswag posterior"),
        ("absent.safetensors", "is not a file"),
    ):
        with pytest.raises(MultiswagError, match=f"model.posteriors: .*{message}"):
            run_here(
                experiment.override({"model.posteriors": [tmp_path / name]}), tmp_path / name[0]
            )


def test_the_methods_follow_what_is_returned(tmp_path):
    experiment = own(tmp_path, target="grams")
    asked = experiment.override({"ensemble.methods": ["multiswag", "laplace"]})
    with pytest.raises(
        MultiswagError, match=r"no posterior for laplace.* allow multiswa, multiswag"
    ):
        run_here(asked, tmp_path / "run")
    for path in (tmp_path / "run").glob("checkpoints/*/last.pt"):
        path.write_text("Training again would fail on this")
    results = run_here(experiment, tmp_path / "run")
    assert list(nll(results)) == ["multiswa", "multiswag"]
    assert results.query("metric == 'rmse'")["value"].max() < birds()["grams"].std() / 2
    assert RunFolder(tmp_path / "run").experiment.ensemble.methods == ["multiswa", "multiswag"]


@pytest.mark.parametrize("place", ["disk", "store"])
def test_a_function_resumes_from_its_folder(place, tmp_path, monkeypatch):
    """In an object store, the folder is a copy that is uploaded at each report."""
    stop = 'assert epoch != int(__import__("os").environ["STOP"])'
    experiment = own(tmp_path, after_epoch=stop).override(LOCAL | {"ensemble.members": 1})
    out = tmp_path / "run" if place == "disk" else UPath(f"memory://{tmp_path.name}/run")

    def train(out, stop):
        monkeypatch.setenv("STOP", str(stop))
        with pipeline.opened(experiment, out) as session:
            session.train()
        return Posterior.load(out / "members/000/swag.safetensors").to_bytes()

    with pytest.raises(MultiswagError, match="AssertionError"):
        train(out, stop=4)
    resumed = train(out, stop=3)  # It would fail if it began again.
    assert resumed == train(tmp_path / "unbroken", stop=0)
    assert [one["epoch"] for one in RunFolder(out).history(0, "own")] == [1, 2, 3, 4, 5, 6]
    (out / "members/000/swag.safetensors").unlink()
    assert train(out, stop=3) == resumed


def test_a_worker_passes_on_updates_while_the_function_runs(tmp_path):
    experiment = own(tmp_path, after_epoch="1 / (epoch - 3)").override(LOCAL)
    with pipeline.opened(experiment, tmp_path / "run") as session:
        task = TrainMembers(session.plan, [0], {0: initial_weights(session).resume(0)})
        with pytest.raises(MultiswagError) as error:
            task.run(worker_of(session), (sent := []).append)
    assert [len(updates[0].history) for updates in sent] == [0, 1, 2, 3]
    assert str(error.value).splitlines() == [
        "member 0: own.py:train failed with ZeroDivisionError: division by zero",
        "  own.py:29, in train: 1 / (epoch - 3)",
    ]


def test_the_member_has_its_seeds_and_the_classes_of_its_own_file(tmp_path, capsys):
    source = """
        import random, numpy, torch
        from multiswag import Posterior

        class Net(torch.nn.Linear):
            def __init__(self, input_shape, num_classes):
                super().__init__(*input_shape, num_classes)

        def train(me):
            assert isinstance(me.model, Net) and me.device == torch.device("cpu")
            me.report(a=random.random(), b=numpy.random.rand(), c=torch.rand(1), d=me.seed)
            return Posterior.from_model(me.model)
        """
    experiment = own(tmp_path, source=source).override(LOCAL | {"train.lr": 0.5})
    experiment = experiment.override({"model.name": f"{tmp_path / 'own.py'}:Net"})
    found = []
    for name in ("one", "two"):
        with pipeline.opened(experiment, tmp_path / name) as session:
            session.train()
            if name == "one":
                session.evaluate()
        found.append([session.folder.history(member, "own")[0] for member in range(2)])
    assert found[0] == found[1]
    assert all(found[0][0][key] != found[0][1][key] for key in "abcd")
    notes = capsys.readouterr().err
    assert "does not read train.lr;" in notes and "train.function may have trained on the" in notes


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("None", "it returned None, and must return a Posterior"),
        ("swag", r"returned a SWAG, not its posterior\(\)"),
        ("model", "returned a model"),
        ("[swag.posterior()]", "returned a list"),
        ('{"swag": swag.posterior()}', "the key 'swag' .*did you mean 'multiswag'"),
        ('{"multiswag": model.state_dict()}', "'multiswag' is a OrderedDict"),
        ('{"multiswag": Posterior.from_model(model)}', "'multiswag' is one set of weights"),
        ('{"deep_ensemble": swag.posterior()}', "'deep_ensemble' is an average"),
        ('dict.fromkeys(["multiswa", "multiswag"], swag.posterior())', "follows from"),
        ("Posterior.from_model(torch.nn.Linear(2, 2))", "not over the network of model.name"),
        (
            "model.register_forward_pre_hook(lambda _, x: -x[0]) and swag.posterior()",
            "changed what the network computes",
        ),
        (
            'model.add_module("lora", torch.nn.Linear(1, 1)) or Posterior.from_model(model)',
            "'lora.weight' is missing.* with model.lora",
        ),
        ('member.report(loss="low")', "member.report takes numbers, and loss is 'low'"),
        ('member.dataset("test")', 'takes "train" or "validation"'),
    ],
)
def test_a_wrong_result_is_refused_by_name(result, message, tmp_path):
    with pytest.raises(MultiswagError, match=f"member 0: own.py:train.*{message}"):
        run_here(own(tmp_path, result), tmp_path / "run")


def test_a_function_that_failed_may_be_corrected(tmp_path):
    with pytest.raises(MultiswagError, match="returned a SWAG"):
        run_here(own(tmp_path, "swag"), tmp_path / "run")
    assert len(run_here(own(tmp_path), tmp_path / "run"))
    with pytest.raises(MultiswagError, match=r"own\.py has changed since"):
        run_here(own(tmp_path, BOTH), tmp_path / "run")


def test_members_with_different_branchouts_are_exported_whole(tmp_path):
    experiment = own(tmp_path).override(LOCAL | {"swag.scale": 20.0})
    loop = (tmp_path / "own.py").read_text()
    (tmp_path / "own.py").write_text(
        loop.replace('member.params.get("branchout")', '["fc", None][member.index]')
    )
    with pipeline.opened(experiment, tmp_path / "run") as session:
        session.train()
    inputs = torch.from_numpy(session.data.preprocessing.encode(birds(20)))
    mixture = Mixture(sorted(tmp_path.glob("run/members/*/swag.safetensors")))
    expected = mixture.predict(session.plan.new_network(), inputs, 3, scale=20).mean
    found = Predictor.load(export(tmp_path / "run", tmp_path / "model")).predict(birds(20)).mean
    assert torch.allclose(found.float(), expected, atol=1e-5)


def test_files_reach_an_object_store_without_a_report(tmp_path, monkeypatch):
    source = """
        import time, upath

        def train(member):
            (member.folder / "first").write_text("1")
            stored = upath.UPath(member.params["out"], "checkpoints/000/first")
            for _ in range(1000):
                if stored.exists():
                    (member.folder / "first").rename(member.folder / "second")
                    break
                time.sleep(0.01)
            raise OSError
        """
    monkeypatch.setattr("orchestrator.actor.own.function.WATCH_SECONDS", 0.01)
    out = UPath(f"memory://{tmp_path.name}/run")
    with pytest.raises(MultiswagError, match="OSError"):
        run_here(own(tmp_path, source=source).override({"train.params.out": str(out)}), out)
    assert [path.name for path in (out / "checkpoints/000").iterdir()] == ["second"]


def test_a_member_that_diverges_can_be_left_out(tmp_path):
    experiment = own(tmp_path, after_epoch="model.fc.bias.data /= member.index")
    results = run_here(experiment.override({"ensemble.min_members": 1}), tmp_path / "run")
    assert results["members"].max() == 1
    assert "training diverged" in RunFolder(tmp_path / "run").failures[0].reason


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.function": "own.py"}, "train.function: should be file.py:function"),
        (
            {"train.function": "own.py:fit"},
            "train.function: .* has no function 'fit'; it has train",
        ),
        ({"train.function": "own.py:DataLoader.x"}, "should be file.py:function"),
        ({"train.function": "os:getcwd"}, r"getcwd\(\) must take one argument"),
        ({"train.params": {"rate": None}}, "train.params: rate should be text"),
        ({"train": {"params": {"rate": 1}}}, "train.params: goes with train.function"),
        ({"ensemble.methods": ["sgld"]}, "sgld needs multiswag's own training"),
        ({"resources.members_per_worker": 2}, "does not go with train.function"),
    ],
)
def test_bad_settings_are_refused_before_training(overrides, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(MultiswagError, match=message):
        run_here(own(tmp_path).override(overrides), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_lightning_module_is_not_trained_by_another_loop_in_silence(tmp_path):
    source = """
        import lightning, torch

        class Net(lightning.LightningModule):
            def __init__(self, input_shape, num_classes):
                super().__init__()
                self.fc = torch.nn.Linear(*input_shape, num_classes)

            def forward(self, x):
                return self.fc(x)

            def training_step(self, batch):
                return self(batch[0]).sum()
        """
    experiment = own(tmp_path, source=source)
    experiment = experiment.override({"train": {}, "model.name": f"{tmp_path / 'own.py'}:Net"})
    with pytest.raises(MultiswagError, match=r"LightningModule.*lightning\.SWAGCallback"):
        run_here(experiment, tmp_path / "run")


def test_the_successor_of_a_worker_that_still_writes_has_a_folder_of_its_own(tmp_path):
    storage = DirectStorage(tmp_path)
    with member_folder(storage, 0, []) as lost:
        (lost.path / "last.pt").write_text("epoch 3")
        with member_folder(storage, 0, ["last.pt", "rotated-away.pt"]) as successor:
            (lost.path / "last.pt").write_text("half of epoch 4")
            assert contents(successor.path) == {"last.pt": b"epoch 3"}
            (successor.path / "last.pt").write_text("epoch 10")
            assert (tmp_path / successor.changes()["last.pt"]).read_text() == "epoch 10"
    with member_folder(storage, 0, ["last.pt"]) as later:
        assert later.path == lost.path

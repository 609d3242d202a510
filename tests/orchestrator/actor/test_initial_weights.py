import re

import pytest
import torch
from torchvision import models

from members import files
from members.errors import InputError
from orchestrator import Experiment, pipeline, run
from orchestrator.coordinator.reuse import reuse_phases
from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import (
    TINY,
    birds,
    initial_weights,
    on_table,
    run_here,
    train_here,
    tune_here,
    write_images,
)
from tests.orchestrator.data.custom.programs import own


@pytest.fixture
def started(reference, tmp_path):
    """An experiment that starts from the reference run's deep ensemble, saved as users do."""
    for member in range(2):
        posterior = RunFolder(reference).read_posterior(member, "anneal")
        torch.save({"model": posterior.mean | posterior.buffers}, tmp_path / f"net[{member}].pt")
    settings = TINY.model_dump(exclude_unset=True, exclude={"train", "ensemble"})
    return Experiment(**settings).override({"model.checkpoints": [tmp_path / "net[*].pt"]})


def test_an_ensemble_of_checkpoints_pays_only_for_the_phase(started, reference, tmp_path):
    results, folder = run_here(started, tmp_path / "run"), RunFolder(tmp_path / "run")
    theirs = RunFolder(reference).read_results()[0]
    ensemble = "method == 'deep_ensemble' and metric != 'training_epochs'"
    assert results.query(ensemble).equals(theirs.query(ensemble))
    assert [recipe.epochs for recipe in pipeline.prepare(started)[0].recipes.values()] == [0, 0, 4]
    start, tail = (
        folder.read_posterior(1, phase).mean["fc.weight"] for phase in ("anneal", "swag")
    )
    assert 0 < (tail - start).norm() < 0.5 * start.norm()


def test_checkpoints_may_go_once_used_but_not_change(started, tmp_path, no_ray):
    run_here(started, tmp_path / "run")
    stored = tmp_path / "run/experiment.toml"
    (tmp_path / "net[1].pt").unlink()
    assert run(started, tmp_path / "run")["members"].max() == 2
    (tmp_path / "net[1].pt").write_bytes((tmp_path / "net[0].pt").read_bytes())
    with pytest.raises(InputError, match=r"member 1 .* started from other weights"):
        run(stored, tmp_path / "run")
    with pipeline.opened(started.override({"reuse": [tmp_path / "run"]}), tmp_path / "new") as new:
        assert [note.is_copy for note in reuse_phases(new.plan, new.folder, {})] == [True]


def test_a_search_starts_from_them_and_its_winner_has_a_member_for_each(started, tmp_path):
    tune_here(started.override({"tune.lr": [0.01], "evaluate.samples": 2}), tmp_path / "search")
    assert Experiment.load(tmp_path / "search/best.toml").ensemble.members == 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.name": "mlp", "swag.branchout": None}, r"net\[0\].pt does not match the network"),
        ({"model.checkpoints": ["absent.pt"]}, "absent.pt is not a file"),
        ({"model.checkpoints": ["*.absent"]}, "no file matches"),
        ({"model.checkpoints": [], "train.epochs": 0}, "unless model.checkpoints are given"),
        ({"model.checkpoint_prefix": "ema"}, 'no weights under "ema"'),
        ({"model.checkpoints": [], "model.checkpoint_prefix": "ema"}, "goes with model.checkp"),
        ({"model.pretrained": True}, "cnn has no published weights"),
    ],
)
def test_what_cannot_start_a_member_is_refused_before_ray(
    started, tmp_path, no_ray, overrides, message
):
    with pytest.raises(InputError, match=message):
        run(started.override(overrides), tmp_path / "run")
    assert not (tmp_path / "run/run.json").exists()


@pytest.mark.parametrize(("prefix", "member"), [(None, 0), ("ema", 1)])
def test_the_choice_among_a_checkpoints_weights_is_said_and_kept(tmp_path, prefix, member):
    plan, _ = pipeline.prepare(experiment := on_table(tmp_path))
    states = [plan.new_network(m).state_dict() for m in range(2)]
    torch.save({"model": states[0], "ema": states[1]}, tmp_path / "both.pt")
    experiment = experiment.override({"model.checkpoints": [tmp_path / "both.pt"]})
    chosen = experiment.override({"model.checkpoint_prefix": prefix})
    with pipeline.opened(chosen, tmp_path / "run") as steps:
        torch.testing.assert_close(initial_weights(steps).resume(0).start, dict(states[member]))
    note = 'in both.pt: "model" is taken. For another, set model.checkpoint_prefix to "ema"'
    assert any(note in one for one in steps.plan.notes) == (prefix is None)
    with pytest.raises(InputError, match=r"different experiment \(model.checkpoint_prefix"):
        run(experiment.override({"model.checkpoint_prefix": "model"}), tmp_path / "run")


def rows_warned_of(experiment):
    plan, _ = pipeline.prepare(experiment.override({"model.checkpoints": ["trained.pt"]}))
    found = (re.search("may have been trained on the (.*?) rows", note) for note in plan.notes)
    return [one[1] for one in found if one]


@pytest.mark.parametrize(("given", "warned"), [(2, ["validation"]), (3, [])])
def test_splits_that_are_given_are_not_warned_of(tmp_path, given, warned):
    names = ["train", "test", "validation"][:given]
    table = birds().assign(part=[names[row // 3 % given] for row in range(90)])
    assert rows_warned_of(on_table(tmp_path, table, split_column="part")) == warned
    root = write_images(tmp_path / "images", {f"{n}/{c}": 10 for n in names for c in "ab"})
    assert rows_warned_of(Experiment(data={"source": root}, model={"name": "cnn"})) == warned


def test_held_out_rows_of_a_table_that_checkpoints_may_have_seen_are_warned_of(tmp_path):
    birds(seed=1).to_csv(tmp_path / "later.csv", index=False)
    assert rows_warned_of(on_table(tmp_path)) == ["validation and test"]
    assert rows_warned_of(on_table(tmp_path, test_source=tmp_path / "later.csv")) == ["validation"]


@pytest.mark.parametrize(
    ("given", "warned"), [(1, ["validation and test"]), (2, ["validation"]), (3, [])]
)
def test_so_are_those_of_your_own_datasets(tmp_path, given, warned):
    source = f"""import torch
def data():
    names = ["train", "test", "validation"][:{given}]
    return {{name: [(torch.randn(4), row % 2) for row in range(30)] for name in names}}
"""
    assert rows_warned_of(own(tmp_path, source)) == warned


def test_a_stock_checkpoint_gets_the_stock_stem(started):
    stock = started.override({"model.name": "torchvision:resnet18", "swag.branchout": None})
    assert pipeline.prepare(stock)[0].new_network().conv1.kernel_size == (7, 7)


def first_weights(name, tmp_path, **overrides):
    """Two members' weights after a step too small to matter, and their data."""
    experiment = Experiment(
        data={"source": write_images(tmp_path / "images", {"a": 3, "b": 3}), "image_size": 48},
        model={"name": name},
        train={"epochs": 1, "lr": 1e-12},
        ensemble={"members": 2},
    ).override(overrides)
    with pipeline.opened(experiment, tmp_path / "run") as steps:
        for member in range(2):
            train_here(steps, member, stop=lambda report: report.result)
    assert all(
        name.startswith(("fc", "classifier")) for name in steps.plan.recipes["pretrain"].factors
    )
    paths = (steps.folder.phase_path(member, "pretrain") for member in range(2))
    return [files.read(path, "checkpoint")[0]["model"] for path in paths], steps.data


def test_torchvisions_weights_come_with_their_preprocessing_and_a_fresh_head(tmp_path, monkeypatch):
    published = models.squeezenet1_1().state_dict()
    cached = tmp_path / "hub/checkpoints" / models.SqueezeNet1_1_Weights.DEFAULT.url.split("/")[-1]
    cached.parent.mkdir(parents=True)
    torch.save(published, cached)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (first, second), data = first_weights("torchvision:squeezenet1_1.DEFAULT", tmp_path)
    for name, weight in published.items():
        if name.startswith("features"):
            torch.testing.assert_close([first[name], second[name]], [weight, weight])
    assert not torch.allclose(first["classifier.1.weight"], second["classifier.1.weight"])
    assert data.preprocessing.mean[0] == pytest.approx(0.485 * 255)
    torch.save(models.squeezenet1_1().state_dict(), cached)
    grown = RunFolder(tmp_path / "run").experiment.override({"ensemble.members": 3})
    with pytest.raises(InputError, match="published weights have changed"):
        run_here(grown, tmp_path / "run")
    with pytest.raises(InputError, match="published weights have changed"):
        run_here(grown.override({"reuse": [tmp_path / "run"]}), tmp_path / "reusing")


def test_a_failed_download_is_one_line_before_ray(tmp_path, monkeypatch, no_ray):
    def offline(*_, **__):
        raise OSError("no route\nand much more")

    monkeypatch.setattr(models._api, "load_state_dict_from_url", offline)
    root = write_images(tmp_path / "images", {"a": 3, "b": 3})
    experiment = Experiment(data={"source": root}, model={"name": "torchvision:squeezenet1_1"})
    with pytest.raises(InputError, match=r"could not be fetched \(no route\)"):
        run(experiment.override({"model.pretrained": True}), tmp_path / "run")


@pytest.mark.slow
def test_timms_published_resnet_is_downloaded_and_gets_a_fresh_head(tmp_path):
    import timm

    (first, second), _ = first_weights("timm:resnet18.a1_in1k", tmp_path)
    published = timm.create_model("resnet18.a1_in1k", pretrained=True)
    torch.testing.assert_close(first["layer4.1.conv2.weight"], published.layer4[1].conv2.weight)
    assert not torch.allclose(first["fc.weight"], second["fc.weight"])

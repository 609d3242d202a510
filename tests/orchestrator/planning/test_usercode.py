import pickle
import re
import shutil

import pytest
import torch

from members.errors import InputError
from members.usercode import Code
from orchestrator import Experiment, export, pipeline, run
from orchestrator.coordinator.reuse import reuse_phases
from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import TINY, run_here, with_own_network

pytestmark = pytest.mark.usefixtures("no_ray")

LINEAR = "from torch import nn\n\ndef build({}):\n    return nn.Sequential(nn.Flatten(), {})\n"


def prepared(tmp_path, content):
    (tmp_path / "net.py").write_bytes(content if isinstance(content, bytes) else content.encode())
    overrides = {"model.name": f"{tmp_path}/net.py:build", "swag.branchout": None}
    return pipeline.prepare(TINY.override(overrides))


def test_only_the_files_that_are_imported_are_gathered(tmp_path):
    files = {
        "net.py": "import torch, a.b\nfrom members import SWAG\ndef build():\n    from c import d",
        "a/__init__.py": "from . import e",
        "a/b.py": "from .f import thing\nimport net",
        "a/e.py": "",
        "a/f.py": "",
        "c/d.py": "",
    }
    for name, text in (files | {"secrets.py": "", "a/g.py": "", "members.py": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert Code.named(f"{tmp_path}/net.py:build").sources == files


def test_a_plan_builds_its_network_where_the_files_are_gone_or_changed(tmp_path):
    plan, _ = pipeline.prepare(with_own_network(tmp_path / "code"))
    expected = plan.new_network(1).state_dict()
    (tmp_path / "code/parts/blocks.py").write_text("block = None")
    with pytest.raises(InputError, match=r"TypeError at net\.py:\d+: 'NoneType'"):
        pipeline.prepare(plan.experiment)
    shutil.rmtree(tmp_path / "code")
    sent = pickle.loads(pickle.dumps(plan))
    found = sent.new_network(1).state_dict()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_seed_set_on_import_leaves_members_different(tmp_path):
    source = "import torch\ntorch.manual_seed(0)\n" + LINEAR.format("", "nn.Linear(64, 10)")
    plan, _ = prepared(tmp_path, source)
    first, second = (plan.new_network(m) for m in (0, 1))
    assert not torch.equal(first[1].weight, second[1].weight)


def test_a_layer_made_on_import_is_not_shared_between_members(tmp_path):
    source = LINEAR.format("", "HEAD") + "HEAD = nn.Linear(64, 10)"
    plan, _ = prepared(tmp_path, source)
    first, other, again = (plan.new_network(m) for m in (0, 1, 0))
    assert first[1] is not again[1]
    assert torch.equal(first[1].weight, again[1].weight)
    assert not torch.equal(first[1].weight, other[1].weight)


def test_a_seed_set_in_the_function_is_noted_and_numpy_is_seeded(tmp_path):
    fixed = "import torch\n" + LINEAR.format("", "torch.manual_seed(1) and nn.Linear(64, 10)")
    assert "All members start from the same weights" in prepared(tmp_path, fixed)[0].notes[0]
    drawn = "import numpy\n" + LINEAR.format(
        "", "nn.Dropout(numpy.random.rand()), nn.Linear(64, 10)"
    )
    plan, _ = prepared(tmp_path, drawn)
    rates = [plan.new_network(m)[1].p for m in (0, 0, 1)]
    assert (rates[0] == rates[1] != rates[2], plan.notes) == (True, [])


@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize(
    "line", ["from .sizes import", "from nets.sizes import", "from sizes import"]
)
def test_a_network_in_a_package_travels_with_it(tmp_path, marked, line):
    package = tmp_path / "project/nets"
    package.mkdir(parents=True)
    (package / "sizes.py").write_text("WIDTH = 64")
    head = "nn.Linear(WIDTH, **{'out_features': kwargs.pop('num_classes')}, **kwargs)"
    (package / "net.py").write_text(f"{line} WIDTH\n" + LINEAR.format("**kwargs", head))
    if marked:
        (package / "__init__.py").write_text("from .net import build")
    code = Code.named(f"{package}/net.py:build")
    shutil.rmtree(tmp_path / "project")
    assert code.load()(num_classes=3, in_channels=1)[1].weight.shape == (3, 64)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "latin-1"])
def test_a_file_saved_on_windows_gives_the_same_network(tmp_path, encoding):
    mark = "# coding: latin-1\n" * (encoding == "latin-1")
    source = f"{mark}# café\n" + LINEAR.format("input_shape", "nn.Linear(input_shape[1] ** 2, 10)")
    plan, _ = prepared(tmp_path, source.replace("\n", "\r\n").encode(encoding))
    assert plan.network.code.sources == {"net.py": source}
    assert plan.new_network()[1].in_features == 64


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def build(:", "net.py is not valid Python"),
        ("x = 'é'".encode("utf-16"), "net.py is not valid Python"),
        ("def make(): pass", "has no function 'build'; it has make"),
        ("import absent_package", "ModuleNotFoundError at net.py:1: No module named"),
        ("raise SystemExit('usage')", "SystemExit at net.py:1: usage"),
        ("def build(): return 3", "must return an nn.Module with parameters; got 3"),
        (LINEAR.format("n", "nn.Linear(64, n)"), "argument 'n', and can be given only num_classes"),
        (
            LINEAR.format("", "nn.Linear(64, 3)"),
            "outputs shaped [2, 3] for targets shaped [2]; it must give [2, 10]",
        ),
        (LINEAR.format("", "nn.Linear(9, 10)"), "tried on two inputs of 1×8×8"),
    ],
)
def test_a_mistake_in_the_file_is_named_before_any_training(tmp_path, source, message):
    with pytest.raises(InputError, match=f"^model.name: .*{re.escape(message)}"):
        prepared(tmp_path, source)


def test_the_file_is_found_beside_the_experiment_and_needs_its_function_named(tmp_path):
    (tmp_path / "e.toml").write_text('model.name = "net.py:build"')
    assert Experiment.load(tmp_path / "e.toml").model.name == f"{tmp_path}/net.py:build"
    with pytest.raises(InputError, match=r"named as file\.py:function"):
        Experiment(model={"name": "net.py"})


def test_code_may_move_or_gain_comments_but_not_change_under_trained_members(tmp_path):
    one, out = {"ensemble.members": 1}, tmp_path / "run"
    with pipeline.opened(with_own_network(tmp_path / "draft"), out):
        (tmp_path / "draft/parts/blocks.py").write_text("block = None")
    run_here(with_own_network(tmp_path / "first").override(one), out)

    moved, blocks = (
        with_own_network(tmp_path / "moved").override(one),
        tmp_path / "moved/parts/blocks.py",
    )
    blocks.write_text('"""Docs."""  # A comment.\n' + blocks.read_text())
    run(moved, out)
    blocks.write_text(blocks.read_text().replace("ReLU", "Tanh"))
    with pytest.raises(InputError, match=r"has changed since .* delete .*code\.json"):
        run(moved, out)
    with pipeline.opened(moved.override({"reuse": [out]}), tmp_path / "new") as steps:
        assert list(reuse_phases(steps.plan, steps.folder, {}))[-1].text.endswith(
            "it differs in your code"
        )


def test_a_module_is_imported_where_it_is_installed_or_travels_as_a_file(tmp_path, monkeypatch):
    (tmp_path / "zoo_of_nets").mkdir()
    (tmp_path / "zoo_of_nets/flat.py").write_text(LINEAR.format("", "nn.Linear(64, 10)"))
    experiment = Experiment(model={"name": "zoo_of_nets.flat:build"})
    assert experiment.anchored(tmp_path).model.name == f"{tmp_path}/zoo_of_nets/flat.py:build"
    with pytest.raises(InputError, match=r"no module 'zoo_of_nets\.flat'"):
        pipeline.prepare(experiment)
    monkeypatch.syspath_prepend(tmp_path)
    assert pipeline.prepare(experiment)[0].new_network()[1].in_features == 64


def test_lazy_layers_are_sized_and_seeded_for_their_member(tmp_path):
    plan, _ = prepared(tmp_path, LINEAR.format("", "nn.LazyLinear(10)"))
    first, other, again = (plan.new_network(member)[1].weight for member in (0, 1, 0))
    assert (first.shape, first.equal(again), first.equal(other)) == ((10, 64), True, False)


def test_a_random_tensor_outside_the_state_dict_is_scored_as_it_was_trained(tmp_path):
    mixing = """
import torch


class Mixing(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = torch.randn(64, 64) / 8

    def forward(self, x):
        return x @ self.mix
"""
    plan, data = prepared(tmp_path, LINEAR.format("", "Mixing(), nn.Linear(64, 10)") + mixing)
    short = {"train.epochs": 1, "swag.epochs": 1, "ensemble.members": 2, "evaluate.shifts": []}
    experiment = plan.experiment.override(short | {"ensemble.methods": ["deep_ensemble"]})
    run_here(experiment, tmp_path / "run")
    folder, second = RunFolder(tmp_path / "run"), plan.new_network(1)
    second.load_state_dict(folder.read_posterior(1, "anneal").mean)
    expected = second(data.batches("test", 2).inputs(slice(None))).softmax(-1)
    torch.testing.assert_close(
        folder.read_scored("deep_ensemble", 1).prediction.mean[:11], expected
    )
    with pytest.raises(InputError, match="register_buffer"):
        export(tmp_path / "run", tmp_path / "model")

"""Functions, datasets and DataFrames as settings, given as a notebook would."""

import gc
import tempfile
import weakref

import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from members import Predictor
from members.errors import InputError
from members.usercode import Code
from members.usercode.rewritten import as_sources
from orchestrator import Experiment, export, pipeline, run, study, tune
from orchestrator.data import load_dataset
from orchestrator.settings import objects
from tests.orchestrator.cases import LOCAL, birds, contents, on_table
from tests.orchestrator.notebooks import Kernel

DATA = """import torch
from torch.utils.data import TensorDataset

X = torch.randn(100, 3, generator=torch.Generator().manual_seed(0))
rows = TensorDataset(X, (X[:, 0] > 0).long())
"""
NETWORK = """from dataclasses import dataclass
from torch import nn
import torch.nn.functional as F

@dataclass
class Config:
    width: int = 4

CONFIG, SLOPE = Config(width=5), 0.1

def bend(x):
    return F.leaky_relu(x, SLOPE)

class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.a, self.b = nn.Linear(X.shape[1], CONFIG.width), nn.Linear(CONFIG.width, classes)

    def forward(self, x):
        return self.b(bend(self.a(x)))
"""
BUILD = "def build(num_classes):\n    return Net(num_classes)\n"
TRAIN = """import pandas as pd
from multiswag import Posterior

shifts = pd.DataFrame({"by": [0.5]})

def train(member):
    assert isinstance(member.model, Net)
    member.model.b.bias.data[0] += shifts["by"][0]
    return Posterior.from_model(member.model)
"""
CELLS = DATA, NETWORK, BUILD, TRAIN


def quick(source, network, more=None):
    return Experiment(
        data={"source": source},
        model={"name": network},
        train={"epochs": 2, "weight_decay": 0.01},
        ensemble={"members": 1, "methods": ["deep_ensemble"]},
        evaluate={"calibration_rows": 0},
        resources={"engine": "local", "gpus_per_member": 0},
    ).override(more or {})


def own(kernel):
    return quick(kernel.rows, kernel.build, {"train": {"function": kernel.train}})


def trained(experiment, out):
    with pipeline.opened(experiment, out) as steps:
        steps.train()
    return out


def test_a_new_kernel_resumes_unless_a_cell_was_edited(monkeypatch, tmp_path):
    before = contents(trained(own(Kernel(monkeypatch, *CELLS)), tmp_path) / "members")
    trained(own(Kernel(monkeypatch, *(f"# Again\n{cell}" for cell in CELLS))), tmp_path)
    assert before and contents(tmp_path / "members") == before
    for edit, message in {
        "SLOPE = 0.2": r"^build\(\).*, or something that it uses, has changed",
        "CONFIG.width = 6": r"^build\(\)",
        NETWORK.replace("bend(self.a(x))", "self.a(x)"): r"^build\(\)",
        "shifts['by'] *= 2": r"^train\(\), or",
        "X[50, 1] += 1e-6": "its data, from .*TensorDataset, was not the same",
    }.items():
        experiment = own(kernel := Kernel(monkeypatch, *CELLS))
        kernel.run(edit)
        with pytest.raises(InputError, match=message):
            trained(experiment, tmp_path)


OPTIONS = """import collections, datetime, random, re
import numpy as np
import pandas as pd
import torch
from dataclasses import dataclass

class Options:
    _DEPTH = 2

    def __init__(self, widths):
        self._widths, self._seen, self._last = widths, {}, None

    def width(self, at):
        self._last = at
        return self._widths[at] + self.remembered(at)

    def remembered(self, at):
        return self._seen.setdefault(at, 1)

@dataclass(slots=True)
class Slotted:
    width: int

def build():
    return used
"""


@pytest.mark.parametrize(
    ("first", "edit"),
    [
        ("Options([4])", "used = Options([5])"),
        ("Options", "Options._DEPTH = 3"),
        ("Slotted(4)", "used.width = 5"),
        ("pd.Series({'a': 1, 'b': 2})", "used.index = ['b', 'a']"),
        ("datetime.date(2020, 1, 1)", "used = datetime.date(2021, 1, 1)"),
        ("torch.nn.Identity(); used.register_buffer('mask', torch.ones(2))", "used.mask[0] = 0"),
        ("collections.deque([1])", "used.append(2)"),
        ("bytearray(b'a')", "used[0] = 0"),
        ("np.random.default_rng(0)", "used = np.random.default_rng(1)"),
        ("np.random.RandomState(0)", "used.seed(1)"),
        ("random.Random(0)", "used.seed(1)"),
        ("torch.Generator().manual_seed(0)", "used.manual_seed(1)"),
        ("re.compile('head')", "used = re.compile('body')"),
    ],
)
def test_an_edit_within_an_object_is_noticed(monkeypatch, first, edit):
    def content(*cells):
        build = Kernel(monkeypatch, OPTIONS, f"used = {first}", *cells).build
        return Code.named(quick("digits", build).model.name).content()

    assert content() == content("if isinstance(used, Options): used.width(0)") != content(edit)


def test_a_predictor_has_the_networks_text_and_loads_without_the_notebook(monkeypatch, tmp_path):
    kernel = Kernel(monkeypatch, *CELLS)
    out = trained(quick(kernel.rows, kernel.build), tmp_path / "run")
    given, inputs = kernel.build(2), kernel.X
    monkeypatch.setattr("members.usercode.held._objects", weakref.WeakValueDictionary())
    Kernel(monkeypatch)
    with pytest.raises(InputError, match="was given as a Python object"):
        export(out, tmp_path / "model")
    Kernel(monkeypatch, *CELLS)
    model = export(out, tmp_path / "model")
    Kernel(monkeypatch)
    with pytest.raises(InputError, match="trust_code"):
        Predictor.load(model)
    found, expected = Predictor.load(model, trust_code=True), Predictor.load(model, model=given)
    assert torch.equal(found.predict(inputs).mean, expected.predict(inputs).mean)
    assert "nn.Linear((100, 3)[1], CONFIG.width)" in (model / "code/notebook.py").read_text()


def test_a_predictor_gets_no_text_that_would_build_another_network(monkeypatch, tmp_path):
    kernel = Kernel(monkeypatch, *CELLS, "Net.forward = lambda self, x: self.b(self.a(x))")
    out = trained(quick(kernel.rows, kernel.build), tmp_path / "run")
    with pytest.warns(UserWarning, match="does not hold the code of build, since its text alone"):
        model = export(out, tmp_path / "model")
    assert not (model / "code").exists() and Predictor.load(model, trust_code=True).classes
    Kernel(monkeypatch)
    with pytest.raises(InputError, match="model="):
        Predictor.load(model, trust_code=True)


@pytest.mark.parametrize(
    "cell",
    [
        "build = lambda: nn.Linear(len(X), 7)",
        "def of(n):\n    def f():\n        return nn.Linear(3, n)\n    return f\nbuild = of(7)",
        "from functools import partial\nbuild = partial(nn.Linear, 3, out_features=7)",
        "SIZES = {'a': (7, None)}\n@torch.no_grad()\ndef build():\n    return Net(SIZES['a'][0]).b",
    ],
)
def test_other_kinds_of_function_are_written_too(monkeypatch, cell):
    sources = as_sources(Kernel(monkeypatch, *CELLS, cell).build, "named")
    Kernel(monkeypatch)
    assert Code("/nowhere/notebook.py", "named", sources).find()().out_features == 7


@pytest.mark.parametrize(
    ("name", "value"), [("rows", "X"), ("cells", "X.tolist()"), ("tokens", "{'hub_token': 'abc'}")]
)
def test_data_and_secrets_are_never_written(monkeypatch, name, value):
    kernel = Kernel(monkeypatch, DATA, f"{name} = {value}\ndef build():\n    return {name}")
    with pytest.raises(InputError, match=f"it uses '{name}'"):
        as_sources(kernel.build, "build")


def test_a_frame_is_read_as_its_file_is_and_leaves_no_copy(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    frame = birds().astype({"eggs": "category"}).set_axis(range(500, 590))
    from_file = on_table(tmp_path, categorical=["eggs"]).data
    experiment = quick(frame, "mlp", {"evaluate.second_test": birds(20, 1)})
    assert load_dataset(experiment.data, 0).digests == load_dataset(from_file, 0).digests
    trained(experiment, tmp_path / "run")
    assert not [name for name, one in contents(tmp_path).items() if one.startswith(b"PAR1")]
    assert f"{id(frame):x}" not in (tmp_path / "run/run.json").read_text()
    frame.loc[503, "grams"] += 1
    with pytest.raises(InputError, match=r"its data, from .*DataFrame, was not the same"):
        trained(experiment, tmp_path / "run")


def test_a_target_of_numbered_categories_is_classified():
    frame = pd.DataFrame({"x": range(300), "y": pd.Categorical([*range(50)] * 6)})
    assert len(load_dataset(quick(frame, "mlp").data, 0).likelihood.classes) == 50


def test_an_object_lives_as_long_as_an_experiment_names_it_and_equal_ones_stay_apart():
    first, second = birds(), birds()
    experiment, alive = quick(first, "mlp").override({"seed": 1}), weakref.ref(first)
    quick(second, "mlp")
    second.loc[:39, "kind"] = None
    del first
    assert sum(load_dataset(experiment.data, 0).sizes.values()) == 90
    del experiment
    gc.collect()
    assert alive() is None and objects._latest["data.source"] is second


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.name": nn.Linear(3, 2)}, "model.name: .* builds a new network; got a Linear"),
        ({"data.source": DataLoader([1])}, "data.source: should be .*; got a DataLoader"),
        ({"data.source": pd.DataFrame([[1, 2]], columns=["a", "a"])}, "two columns are named 'a'"),
        ({"data.source": birds(), "data.test_source": birds()}, "it is data.source"),
        ({"model.name": lambda one=nn.Linear(3, 2): one}, "returns the same weight"),  # noqa: B008
        (
            {"model.name": lambda _=(n for n in ()): 0, "resources.engine": "ray"},
            "model.name: function cannot be sent to Ray's workers",
        ),
    ],
)
def test_what_cannot_work_is_refused(monkeypatch, tmp_path, no_ray, settings, message):
    with pytest.raises(InputError, match=message):
        run(quick(Kernel(monkeypatch, DATA).rows, "mlp", settings), tmp_path / "run")


@pytest.mark.slow
def test_a_grid_of_objects_keeps_its_cells_apart_and_resumes(monkeypatch, tmp_path):
    cell = "def of(n):\n    return lambda: nn.Sequential(nn.LazyLinear(n), nn.Linear(n, 2))"

    def studied():
        kernel = Kernel(monkeypatch, *CELLS, cell, "splits = {'train': rows}")
        grid = {"model.name": [kernel.build, kernel.of(2), kernel.of(3)]}
        return study(quick(kernel.splits, "mlp", {"study.grid": grid}), tmp_path)

    table = studied()
    assert table.query("metric == 'nll'").groupby("model.name")["value"].min().nunique() == 3
    before = contents(tmp_path, "*.safetensors")
    pd.testing.assert_frame_equal(studied(), table)
    assert contents(tmp_path, "*.safetensors") == before


@pytest.mark.slow
def test_on_ray_they_give_what_they_give_here(monkeypatch, tmp_path, cluster):
    kernel = Kernel(monkeypatch, *CELLS)
    # Workers cannot import this module.
    (tmp_path / "bends.py").write_text("def bend(x):\n    return x.tanh()\n")
    monkeypatch.syspath_prepend(tmp_path)
    kernel.run("from bends import bend")
    (tmp_path / "bends.py").unlink()
    searched = {"ensemble.methods": ["multiswag"], "tune.space": {"train.lr": [0.01, 0.1]}}
    for name, work, experiment, column in [
        ("own", run, own(kernel), "value"),
        ("frame", run, quick(birds(), lambda: nn.LazyLinear(3)), "value"),
        ("search", tune, quick(lambda rows=kernel.rows: rows, kernel.build, searched), "nll"),
    ]:
        here = work(experiment.override(LOCAL), tmp_path / name)
        there = work(experiment.override({"resources.engine": "ray"}), tmp_path / f"{name}-ray")
        if work is run:
            here, there = (one.query("metric == 'nll'") for one in (here, there))
        assert len(here) and list(here[column]) == pytest.approx(list(there[column]))

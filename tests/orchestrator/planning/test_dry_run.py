"""A user's network either works, or is refused or noted before Ray starts."""

import pytest
import torch

from members import Predictor
from members.errors import InputError
from orchestrator import export, pipeline, run
from tests.orchestrator.cases import train_here
from tests.orchestrator.data.custom.programs import own

pytestmark = pytest.mark.usefixtures("no_ray")

FILE = """import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)
        {init}

    def forward(self, x):
        {forward}


def data():
    x = torch.randn(30, 4)
    return dict(train=TensorDataset(x, x[:, :3].argmax(1)), loss={loss})
"""
MASKS = """import torch
from torch import nn


class Last(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).permute(0, 2, 3, 1)


def data():
    return [(torch.randn(3, {0}, {0}), torch.randint(2, ({0}, {0}))) for _ in range(20)]


def build(num_classes):
    return {1}
"""
TRACKS = "self.seen = x.mean(0) if self.training else self.seen; return self.fc(x - self.seen)"


def experiment(root, init="", forward="return self.fc(x)", loss=None, **overrides):
    source = FILE.format(init=init, forward=forward, loss=loss)
    return own(root, source, name="mine.py:Net").override({"train.epochs": 1} | overrides)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"forward": "return self.fc(x).softmax(-1)"}, "ends in a softmax"),
        ({"forward": "return self.fc(x).detach()"}, "outputs have no gradient"),
        ({"forward": "return self.fc(x).long()"}, "outputs of type torch.int64"),
        ({"forward": "return self.fc(x.log())"}, "the network's outputs are not finite"),
        ({"forward": "return (0 * self.fc(x)).sqrt()"}, "'fc.weight' is not finite after one"),
        ({"forward": "return self.fc(x).exp().mul_(2)"}, "step failed .* inplace operation"),
        ({"forward": "return self.fc(x.view(8, 4))"}, "a batch of 8 rows and not one of 2"),
        ({"forward": "return (x, x) if self.training else self.fc(x)"}, "training mode, .* tuple"),
        ({"forward": "return x if self.training else self.fc(x)"}, r"training mode, .* \[8, 4\]"),
        ({"init": "self.requires_grad_(False)"}, "every weight is frozen"),
        ({"init": "self.double()"}, "in float32, and its weights are torch.float64"),
        (
            {"init": "self.half()", "forward": "return self.fc(x.half()) / 100"},
            "float16 is too coarse",
        ),
        ({"init": "self.seen = torch.zeros(4)", "forward": TRACKS}, r"outside .* \(see 'seen'\)"),
        (
            {"init": "self.register_buffer('seen', torch.zeros(4), False)", "forward": TRACKS},
            r"outside .* \(see 'seen'\)",
        ),
        (
            {"init": "self.register_buffer('seen', torch.zeros(1))", "forward": TRACKS},
            r"'seen' is \[1\] in a new network and \[4\] in a trained one",
        ),
        (
            {
                "init": "self.w = None",
                "forward": "self.w = self.fc.weight + 0 if self.training or self.w is None "
                "else self.w; return x @ self.w.T",
            },
            r"\(see 'w'\).* cache nothing",
        ),
        (
            {
                "init": "self.w = None; self.eval = lambda: vars(self).update(w=None) "
                "or self.train(False)",
                "forward": "self.w = self.fc.weight + 0 if self.training or self.w is None "
                "else self.w; return x @ self.w.T",
            },
            "cache nothing",
        ),
        ({"loss": "nn.CrossEntropyLoss(reduction='none')"}, r"shaped \[8\]; it must return one"),
        ({"loss": "nn.BCEWithLogitsLoss()"}, "the loss failed with ValueError"),
        ({"loss": "lambda *both: F.cross_entropy(*both).item()"}, "a float without a gradient"),
        ({"loss": "lambda outputs, _: outputs.log().mean()"}, "the outputs are finite"),
        (
            {"forward": "return self.fc(x + 0 * x[1])", "evaluate.batch_size": 1},
            "cannot take a batch of one row",
        ),
    ],
)
def test_what_would_fail_or_mislead_is_refused_in_one_line(tmp_path, parts, message):
    with pytest.raises(InputError, match=rf"^model\.name: .*{message}.*\Z"):
        run(experiment(tmp_path, **parts), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "parts",
    [
        {"forward": "return self.fc(x).log_softmax(-1)"},
        {"init": "nn.init.zeros_(self.fc.weight); nn.init.constant_(self.fc.bias, 1 / 3)"},
        {"init": "self.register_buffer('seen', torch.zeros(4))", "forward": TRACKS},
        {"forward": "return self.fc(F.dropout(x, 0.1, self.training)).squeeze()"},
        {
            "init": "self.table = nn.Embedding(2, 4, sparse=True)",
            "forward": "return self.fc(self.table((x[:, 0] > 0).long()))",
        },
        {"init": "self.fc = nn.Sequential(self.fc, nn.LazyBatchNorm1d(affine=False))"},
        {"loss": "lambda *both: F.cross_entropy(*both)[None]"},
        {"loss": "lambda outputs, y: F.cross_entropy(outputs, y) / (len(y) > 3)"},
    ],
)
def test_a_healthy_network_trains_without_a_note(tmp_path, parts):
    settings = experiment(tmp_path, **parts, **{"train.lr": 0.01, "train.batch_size": 32})
    with pipeline.opened(settings.override({"ensemble.members": 1}), tmp_path / "run") as steps:
        train_here(steps, 0)
        assert (steps.plan.notes, steps.members.untrained(steps.plan)) == ([], [])


@pytest.mark.parametrize(
    ("forward", "note"),
    [
        ("return self.fc(F.dropout(x))", "other outputs each time"),
        ("return self.fc(x).log_softmax(0)", "depend on the other rows"),
        ("return self.fc(x.squeeze()[:, :4])", "cannot take a batch of one row"),
    ],
)
def test_what_works_with_a_flaw_is_noted(tmp_path, forward, note):
    (found,) = pipeline.prepare(experiment(tmp_path, forward=forward))[0].notes
    assert note in found


@pytest.mark.parametrize(("side", "network"), [(4, "3, 2, 1"), (2, "3, num_classes, 1")])
def test_classes_second_are_refused_with_the_permute(tmp_path, side, network):
    settings = own(tmp_path, MASKS.format(side, f"nn.Conv2d({network})"), name="mine.py:build")
    with pytest.raises(InputError, match=r"second.* return outputs\.permute\(0, 2, 3, 1\)$"):
        pipeline.prepare(settings)


@pytest.mark.parametrize(
    ("network", "notes"), [("nn.Conv2d(3, 2, 1)", 1), ("Last(3, num_classes, 1)", 0)]
)
def test_an_axis_of_classes_that_nothing_settles_is_noted(tmp_path, network, notes):
    plan, _ = pipeline.prepare(own(tmp_path, MASKS.format(2, network), name="mine.py:build"))
    assert ["ambiguous" in note and "permute(0, 2, 3, 1)" in note for note in plan.notes] == [
        True
    ] * notes


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"ensemble.methods": ["sgld"], "swag.epochs": 20}, "samplers need real weights"),
        ({"evaluate.surface_points": 3}, "surface_points: must be 0"),
    ],
)
def test_complex_weights_are_refused_where_real_ones_are_assumed(tmp_path, overrides, message):
    parts = "self.fc = nn.Linear(4, 3, dtype=torch.cfloat)", "return self.fc(x.cfloat()).abs()"
    with pytest.raises(InputError, match=message):
        pipeline.prepare(experiment(tmp_path, *parts, **overrides))


def test_the_dry_run_leaves_generators_and_shared_layers_alone(tmp_path, monkeypatch):
    layer = torch.nn.Linear(4, 3)
    monkeypatch.setattr(torch, "shared_layer", layer, raising=False)
    settings = experiment(tmp_path, "self.fc = torch.shared_layer")
    weight, generator = layer.weight.clone(), torch.get_rng_state()
    with torch.no_grad():
        pipeline.prepare(settings)
    assert layer.weight.equal(weight)
    assert layer.weight.grad is None
    assert torch.get_rng_state().equal(generator)


def test_a_trained_network_that_would_be_refused_is_exported_with_a_warning(tmp_path, monkeypatch):
    settings = experiment(tmp_path, forward="return self.fc(x).softmax(-1)")
    with monkeypatch.context() as unchecked:
        unchecked.setattr("orchestrator.planning.building.dry_run_notes", lambda *_: [])
        with pipeline.opened(settings.override({"ensemble.members": 1}), tmp_path / "run") as steps:
            train_here(steps, 0)
    with pytest.warns(UserWarning, match="ends in a softmax"):
        folder = export(tmp_path / "run", tmp_path / "model")
    assert Predictor.load(folder, trust_code=True).classes == ["0", "1", "2"]


def test_soft_labels_are_named_when_the_network_gives_a_logit_for_each(tmp_path):
    source = FILE.format(init="", forward="return self.fc(x)", loss=None)
    with pytest.raises(InputError, match="like one-hot or soft labels"):
        pipeline.prepare(own(tmp_path, source.replace("argmax", "softmax"), name="mine.py:Net"))

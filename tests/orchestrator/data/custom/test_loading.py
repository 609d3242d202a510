import pickle
import re

import pytest
import torch

from members import Mixture, Predictor
from members.errors import InputError
from orchestrator import export, run
from orchestrator.pipeline import opened, prepare
from orchestrator.planning.loading import data_of
from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import contents, run_here, train_here
from tests.orchestrator.data.custom.programs import TAGGER, own

LINE = """import torch
from torch.utils.data import TensorDataset

x = torch.randn(50, 3)


def data():
    return {}


def named(classes):
    dataset = TensorDataset(x, (x[:, :1] > 0).long())
    dataset.classes = list(classes)
    return dataset


def other():
    return data()
"""


@pytest.mark.filterwarnings("error:.*cannot be split")
def test_a_tagger_is_trained_scored_and_exported_on_its_unmasked_tokens(tmp_path):
    experiment = own(tmp_path, TAGGER, name="mine:Tagger").override({"swag.branchout": "head"})
    results = run_here(experiment, tmp_path / "run").query("method == 'multiswag' and members == 2")
    scores = results.set_index("metric")["value"]
    plan, data = prepare(experiment)
    model, folder = plan.new_network(), RunFolder(tmp_path / "run")
    mixture = Mixture(folder.read_posterior(member, "swag") for member in range(2))
    predictor = Predictor.load(export(folder.path, tmp_path / "model"), model=model)
    losses = []
    for inputs, tags in data.batches("test", 4):
        prediction = mixture.predict(model, inputs, samples=3)
        torch.testing.assert_close(predictor.predict(inputs).mean.float(), prediction.mean)
        losses += (-prediction.log_mean[tags >= 0, tags[tags >= 0]]).tolist()
    assert scores["nll"] == pytest.approx(sum(losses) / len(losses), rel=1e-4)
    assert (scores["accuracy"], predictor.classes) == (1, ["a", "b", "c"])
    assert plan.sampled == ["head.weight", "head.bias"]
    with pytest.raises(InputError, match="one for each token"):
        predictor.columns(predictor.predict(inputs))


def test_a_worker_makes_the_same_batches_from_any_step(tmp_path):
    data = prepare(own(tmp_path, TAGGER, name="mine.py:Tagger"))[1]
    (tmp_path / "mine.py").unlink()
    here, there = (one.batches("train", 8) for one in (data, pickle.loads(pickle.dumps(data))))
    torch.testing.assert_close(list(there.epoch(7, 2)), list(here.epoch(7))[2:], rtol=0, atol=0)
    assert not torch.equal(*(next(here.epoch(seed))[0]["gain"] for seed in (7, 8)))


def test_a_worker_that_gets_other_data_says_so(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gain").write_text("1")
    source = LINE.format("TensorDataset(x * int(open('gain').read()), x[:, 0])")
    sent = pickle.dumps(prepare(own(tmp_path, source))[1])
    monkeypatch.chdir("/")
    assert pickle.loads(sent).batches("train", 8).rows == 36
    (tmp_path / "gain").write_text("2")
    with pytest.raises(InputError, match="other data than the driver"):
        pickle.loads(sent).batches("train", 8)


def test_the_users_loss_is_the_one_trained_on_and_is_part_of_the_experiment(tmp_path):
    source = LINE.format(
        "{'train': TensorDataset(x, x[:, 0]), 'loss': lambda o, y: (o[:, 0] - 3).square().mean()}"
    )
    one = {"ensemble.members": 1, "ensemble.methods": ["deep_ensemble"], "train.lr": 0.01}
    one["train.weight_decay"] = 0
    run_here(experiment := own(tmp_path, source).override(one), tmp_path / "run")
    found = RunFolder(tmp_path / "run").read_scored("deep_ensemble", 0).prediction
    assert found.mean.mean().item() == pytest.approx(3, abs=0.5)
    before = contents(tmp_path / "run", "*.safetensors")
    with pytest.raises(InputError, match=r"function of data\.source is 'data\(\)' there"):
        run(experiment.override({"data.source": f"{tmp_path}/mine.py:other"}), tmp_path / "run")
    predictor = Predictor.load(export(tmp_path / "run", tmp_path / "model"))
    assert predictor.predict([[0, 0, 0]]).mean.item() == pytest.approx(3, abs=0.5)
    with pytest.raises(InputError, match=r"shaped \(rows, 3\); got \(3,\)"):
        predictor.predict(torch.zeros(3))
    (tmp_path / "mine.py").write_text(source.replace("- 3", "- 4"))
    with pytest.raises(InputError, match=r"mine\.py has changed"):
        run(experiment, tmp_path / "run")
    assert contents(tmp_path / "run", "*.safetensors") == before


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("1 / 0", "failed with ZeroDivisionError at mine.py:8"),
        ("{'training': TensorDataset(x, x)}", "unknown key 'training' (did you mean 'train'?)"),
        ("torch.utils.data.DataLoader(x)", "'train' must be a Dataset"),
        ("TensorDataset(x)", "a batch must be (inputs, targets)"),
        ("[(row, 'cat') for row in x]", "its targets a tensor of numbers"),
        ("TensorDataset(x, x[:, 0].sign().long())", "the target -1; labels count from 0"),
        ("TensorDataset(x, torch.full((50,), -100))", "every target of the train split is masked"),
        ("[(x[0], 0), (x[1], 1)] * 9, [(x[2], 2)]", "the test split has the label 2"),
        ("TensorDataset(x, x[:, :2])", "for targets shaped [2, 2]; it must give [2, 2, 2]"),
        ("TensorDataset(x.double(), x[:, 0])", "in float64, where networks usually take float32"),
        ("named('abc'), named('bc')", "the test split's classes (b, c) are not the train split's"),
        ("TensorDataset(x, x, x[:, 0])", "model.name: preresnet8 takes images"),
    ],
)
def test_a_mistake_in_the_data_is_named_before_any_training(tmp_path, result, message):
    with pytest.raises(InputError, match=re.escape(message)):
        prepare(own(tmp_path, LINE.format(result)))


def test_random_split_keeps_the_names_of_classes_and_targets_may_be_a_column(tmp_path):
    source = LINE.format("torch.utils.data.random_split(named('ab'), [40, 10])")
    data = prepare(own(tmp_path, source))[1]
    assert (data.rows("test"), data.likelihood.classes) == (10, ["a", "b"])
    assert data.batches("test", 4).batch(slice(4))[1].shape == (4,)


def loaded(root, result, **data):
    source = LINE.format(result).replace("import TensorDataset", "import Subset, TensorDataset")
    settings = {f"data.{key}": value for key, value in data.items()}
    return data_of(own(root, source).override(settings))


MASKS = "TensorDataset(x, torch.tensor([0, 1, 255], dtype=torch.uint8).expand(50, 3))"
VOID_LOSS = "lambda o, y: torch.nn.functional.cross_entropy(o.mT, y, ignore_index={})"


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (MASKS, "would make 256 classes: set data.ignore_index = 255"),
        (f"{{'train': {MASKS}, 'classes': 2}}", "set data.ignore_index = 255"),
        ("TensorDataset(x, (x > 0).float())", "like multi-label targets"),
        ("TensorDataset(x, torch.eye(3)[x.argmax(1)])", "like one-hot or soft labels"),
        ("TensorDataset(x, torch.arange(50) * 10**9)", "at most 1,000,000 classes"),
        ("TensorDataset(x, x[:, 0] * 1j)", "its targets a tensor of numbers"),
        ("{'train': named('ab'), 'classes': 2.0}", "'classes' must be their names"),
        ("(one := named('ab')), one", "the train and test splits share 50 item(s)"),
        ("named('ab'), (one := named('ab')), one", "validation and test splits share 50"),
        (
            "Subset(one := named('ab'), range(40)) + named('ab'), Subset(one, [-11, -10, 0])",
            "the train and test splits share 2 item(s)",
        ),
        ("dict.fromkeys(['train', 'val', 'valid'], x)", "both 'val' and 'valid'"),
    ],
)
def test_targets_and_splits_that_would_mislead_are_refused(tmp_path, result, message):
    with pytest.raises(InputError, match=re.escape(message)):
        loaded(tmp_path, result)


@pytest.mark.parametrize(
    ("result", "note"),
    [
        ("TensorDataset(x, x.softmax(1))", "like one-hot or soft labels"),
        ("TensorDataset(x, (x[:, 0] > 0).float())", "their only values are 0, 1"),
        (
            "TensorDataset(x, x[:, 0].where(torch.arange(50) % 20 > 0, 999999))",
            "first at",
        ),
        ("TensorDataset(x, x.where(x < 0, -100))", "set data.ignore_index = -100"),
        ("TensorDataset(x, torch.tensor([0, 1, 999]).expand(50, 3))", "data.ignore_index = 999"),
        (
            "[(row, row[0]) for row in x[:40]], [(x[0], x[0, 0])], [(r, r[0]) for r in x[37:]]",
            "3 of 13 test items are identical to train items",
        ),
    ],
)
def test_doubtful_targets_and_copied_items_get_a_note(tmp_path, result, note):
    assert any(note in one for one in loaded(tmp_path, result).notes)


def test_ordinary_data_gets_no_note_and_the_task_settles_floats_of_zero_and_one(tmp_path):
    for targets in ("x[:, 0]", "x[:, 0].relu()", "x.argmax(1)", "x > 0"):
        assert loaded(tmp_path, f"TensorDataset(x, {targets})").notes == []
    for task in ("classification", "regression"):
        data = loaded(tmp_path, "TensorDataset(x, (x > 0).float())", task=task)
        assert (data.likelihood.task, data.notes) == (task, [])


def test_the_void_label_is_masked_and_a_loss_that_expects_it_is_refused(tmp_path):
    result = f"{{'train': {MASKS}, 'loss': {VOID_LOSS.format(-100)}}}"
    data = loaded(tmp_path, result, ignore_index=255)
    assert data.likelihood.classes == ["0", "1"]
    assert data.batches("test", 1).batch(slice(1))[1].tolist() == [[0, 1, -100]]
    assert data.targets("test", 4).tolist() == [0, 1] * data.rows("test")
    assert data.training_targets == 2 * data.rows("train")
    with pytest.raises(InputError, match=r"'loss' gets -100 in place of data\.ignore_index"):
        loaded(tmp_path, result.replace("-100", "255"), ignore_index=255)


def test_a_run_that_was_trained_on_overlapping_splits_is_still_exported(tmp_path, monkeypatch):
    experiment = own(tmp_path, LINE.format("named('ab'), (one := named('ab')), one"))
    quick = {"ensemble.members": 1, "train.epochs": 1, "train.weight_decay": 0, "train.lr": 0.001}
    with monkeypatch.context() as unchecked:
        unchecked.setattr("orchestrator.data.duplicates.overlap", lambda datasets: None)
        with opened(experiment.override(quick), tmp_path / "run") as steps:
            train_here(steps, 0)
    with pytest.warns(UserWarning, match="splits share 50 item"):
        assert Predictor.load(export(tmp_path / "run", tmp_path / "model")).classes == ["a", "b"]


def test_a_run_that_took_the_void_label_for_a_class_is_still_exported(tmp_path, monkeypatch):
    experiment = own(tmp_path, LINE.format("TensorDataset(x, (x[:, 0] > 0) * 255)"))
    quick = {"ensemble.members": 1, "train.epochs": 1, "train.weight_decay": 0, "train.lr": 0.001}
    with monkeypatch.context() as unchecked:
        unchecked.setattr("orchestrator.data.custom.labels.USUAL_VOID", -1)
        with opened(experiment.override(quick), tmp_path / "run") as steps:
            train_here(steps, 0)
    with pytest.warns(UserWarning, match="would make 256 classes"):
        assert len(Predictor.load(export(tmp_path / "run", tmp_path / "model")).classes) == 256

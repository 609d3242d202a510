import json
import pickle
import shutil
import socket
import sys
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from members import files
from members.data.preprocessing.tables import UnseenWarning
from members.inference.draws import using_mean
from multiswag import Experiment, MultiswagError, Posterior, Predictor, export
from orchestrator import pipeline
from orchestrator.actor.initial_weights import starting_network
from orchestrator.deploy.predicting import predict
from orchestrator.store.phases import open_base
from orchestrator.store.runs import RunFolder
from tests.orchestrator.architectures import write_architecture
from tests.orchestrator.cases import CPU, contents, initial_weights, run_here, write_images
from tests.orchestrator.hub_models import questions, write_image_model, write_text_model

QUICK = Experiment(
    train={"epochs": 2, "lr": 0.02},
    swag={"epochs": 1, "rank": 3},
    ensemble={"members": 2},
    evaluate={"samples": 2},
    resources={"engine": "local", "gpus_per_member": 0},
)


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    def refuse(*address):
        raise OSError(f"no test may reach {address}")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return write_text_model(tmp_path_factory.mktemp("bert"))


def on_questions(root, name, table=None, **settings):
    (questions() if table is None else table).to_csv(root / "questions.csv", index=False)
    data = {"source": root / "questions.csv", "text": "question"}
    return QUICK.override({"data": data, "model": {"name": name, "lora": 2}} | settings)


def first_network(experiment, out):
    """Member 0's network before training."""
    with pipeline.opened(experiment, out) as session:
        initial_weights(session).store_base()
        start, base = initial_weights(session).resume(0).start, open_base(session.folder.storage)
        return starting_network(session.plan, 0, CPU, base, start).eval(), session.data


@pytest.fixture(scope="module")
def finished(bert, tmp_path_factory):
    """A run, and its predictor from after the model's own folder was deleted."""
    root = tmp_path_factory.mktemp("text")
    name = f"hf:{shutil.copytree(bert.removeprefix('hf:'), root / 'bert')}"
    (root / "unknown.csv").write_text("question\nmy\nthe is not\n" + "please " * 40 + "\n")
    settings = {"evaluate.shifts": "all", "evaluate.severities": [5], "train.epochs": 8}
    experiment = on_questions(root, name, **settings, **{"evaluate.ood": root / "unknown.csv"})
    results = run_here(experiment, root / "run")
    shutil.rmtree(root / "bert")
    return root / "run", results, export(root / "run", root / "model")


def test_text_is_classified_and_scored_under_shifts_and_unknown_inputs(finished):
    out, results, _ = finished
    scores = results.query("members == 2 and method == 'multiswag'")
    scores = scores.set_index(["shift", "metric"])["value"]
    assert scores["none", "accuracy"] == 1
    assert scores["none", "nll"] < min(scores["typos", "nll"], scores["dropped_words", "nll"]) / 2
    assert scores["ood", "auroc"] > 0.8
    page = (out / "report.html").read_text()
    assert "Typos 5 (50% of words)" in page and "card" in page and "86 texts of 3 classes" in page
    log = (out / "run.log").read_text()
    assert "evaluate.ood of 3 rows, 1 row(s) have more than 24 tokens" in log and "line 4" in log


def test_neither_the_report_nor_the_predictor_holds_texts_or_the_models_path(finished, bert):
    run, _, model = finished
    data = pipeline.prepare((folder := RunFolder(run)).experiment, folder)[1]
    page, table = folder.report.read_text(), pd.read_csv(folder.experiment.data.source)
    (name,), strings = data.preprocessing.names, data.splits["test"].strings
    assert not any(text in page for text in strings[:, 0])
    for one in folder.read_analysis()["examples"]["least"]:
        assert table[name][int(one["place"].removeprefix("line ")) - 2] == strings[one["row"], 0]
    assert str(bert).removeprefix("hf:") not in (model / "predictor.json").read_text()


def test_members_hold_only_adapters_and_the_head(finished, bert):
    out, _, model = finished
    base = (out / "base.safetensors").stat().st_size
    for folder in (out, model):
        assert sum(map(len, contents(folder, "*.safetensors").values())) < 1.25 * base
    mean = RunFolder(out).open_posterior(0, "swag").lazy.mean
    layers = {name.split(".")[-4] for name in mean if "lora_" in name}
    assert layers == {"query", "value"} and len(mean) == 2 * 2 * 2 + 2


def test_the_predictor_gives_the_runs_predictions_in_the_order_of_its_inputs(finished):
    out, _, model = finished
    folder, predictor = RunFolder(out), Predictor.load(model)
    texts = pipeline.prepare(folder.experiment, folder)[1].splits["test"].strings[:, 0]
    stored = (
        sum(folder.read_scored("multiswag", m).prediction.mean[: len(texts)] for m in (0, 1)) / 2
    )
    order = np.random.default_rng(0).permutation(len(texts))
    found = predictor.predict(texts[order].tolist(), batch_size=5).mean
    assert torch.allclose(found, stored[order].double(), atol=1e-5)
    text = texts[order[0]]
    for inputs in (text, pd.Series([text]), {"Question": text}, [{"question": f" {text}\r\n"}]):
        assert torch.allclose(predictor.predict(inputs).mean, found[:1], atol=1e-5)
    assert pickle.loads(pickle.dumps(predictor)).predict(text).mean.allclose(found[:1], atol=1e-5)
    composed, decomposed = predictor.predict(["caf\u00e9", "cafe\u0301"]).mean
    assert composed.allclose(decomposed)


def test_odd_inputs_are_reported_or_refused(finished):
    predictor = Predictor.load(finished[2])
    for text, note in (("card " * 100_000, "more than 24 tokens"), (None, "no text")):
        with pytest.warns(UnseenWarning, match=note):
            assert predictor.predict([text]).mean.isfinite().all()
    for inputs, message in (
        ([], "no inputs"),
        ([("a", "b")], "must be a string"),
        ([b"a"], "text"),
    ):
        with pytest.raises(MultiswagError, match=message):
            predictor.predict(inputs)


def test_a_table_of_text_is_predicted(finished, tmp_path):
    texts = ["=card pin", "loan, rate\nplease", "trip euro " * 20, "NA"]
    pd.DataFrame({"id": range(4), "question": texts}).to_csv(tmp_path / "new.csv", index=False)
    rows, notes = predict(finished[2], tmp_path / "new.csv", tmp_path / "out.csv", keep=["id"])
    written = pd.read_csv(tmp_path / "out.csv", keep_default_na=False)
    assert rows == 4 and written["label"].tolist()[:3] == ["cards", "loans", "travel"]
    assert written["question"].tolist() == ["'=card pin", *texts[1:]] and "id" in written
    assert "1 row(s) have more than 24 tokens, and are truncated to that many. See line 5" in notes


def test_a_file_of_one_column_may_hold_any_separator(finished, tmp_path):
    texts = ["card; pin", "loan | rate", "trip\teuro", "card, pin"]
    pd.DataFrame({"Question": texts}).to_csv(tmp_path / "new.csv", index=False)
    predict(finished[2], tmp_path / "new.csv", tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv")["Question"].tolist() == texts


def test_a_predictors_configuration_cannot_name_code(finished, tmp_path):
    model = shutil.copytree(finished[2], tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config |= {"auto_map": {"AutoModel": "a/b--c.D"}, "attn_implementation": "a/kernel"}
    (model / "config.json").write_text(json.dumps(config))
    expected = Predictor.load(finished[2]).predict("card").mean
    assert Predictor.load(model).predict("card").mean.equal(expected)


@pytest.mark.parametrize(("kind", "lora"), [("bert", None), ("bert", 0), ("gpt2", 2), ("t5", 2)])
def test_a_member_starts_as_the_published_model_whatever_the_padding(kind, lora, tmp_path):
    from transformers import AutoModel, AutoTokenizer

    name = write_text_model(tmp_path / "model", kind)
    experiment = on_questions(tmp_path, name, **{"model.lora": lora})
    network, data = first_network(experiment, tmp_path / "run")
    published = AutoModel.from_pretrained(tmp_path / "model").eval()
    published = published.encoder if kind == "t5" else published
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    inputs, _ = data.batches("train", 6).batch(slice(6))
    assert not inputs["attention_mask"].all() and inputs["attention_mask"][:, -1].any()
    for text, found in zip(data.splits["train"].strings[:6, 0], network(**inputs), strict=True):
        mean = published(tokenizer(text, return_tensors="pt")["input_ids"])[0][0].mean(0)
        standard = (mean - mean.mean()) / (mean.var(correction=0) + 1e-5).sqrt()
        assert torch.allclose(found, network.head(standard), atol=1e-4)
    trained = {name for name, weight in network.named_parameters() if weight.requires_grad}
    outside = {name for name in trained if "lora_" not in name} - {"head.weight", "head.bias"}
    assert bool(outside) == (lora is None) and (len(trained) == 2) == (lora == 0)


def test_pairs_are_regressed_with_all_weights_trained(bert, tmp_path):
    from transformers import AutoTokenizer

    table = questions().assign(answer="help")
    settings = {"data.text": ["question", "answer"], "data.target": "words", "model.lora": None}
    settings |= {"train.lr": 0.003, "train.epochs": 8, "ensemble": {"members": 1}}
    results = run_here(on_questions(tmp_path, bert, table, **settings), tmp_path / "run")
    assert results.query("metric == 'rmse'")["value"].max() < table["words"].std() / 2
    predictor = Predictor.load(export(tmp_path / "run", tmp_path / "model"))
    assert predictor.predict([("my card", "help"), ("my card is not a pin", "")]).mean.shape == (2,)
    form = predictor.bundle.preprocessing
    tokenizer = AutoTokenizer.from_pretrained(bert.removeprefix("hf:"))
    expected = tokenizer("my card", "help", return_token_type_ids=True)
    found = form.encode(form.matched([("my card", "help")]))[0].tolist()
    assert found == [expected["input_ids"], expected["token_type_ids"]]


@pytest.mark.parametrize(("kind", "lora"), [("vit", 2), ("resnet", 2), ("resnet", None)])
def test_an_image_classifier_keeps_its_trunk_and_preprocessing(kind, lora, tmp_path):
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    name = write_image_model(tmp_path / "hub", kind)
    photos = write_images(tmp_path / "photos", {"a": 15, "b": 15}, size=(16, 16))
    settings = {"data.source": photos, "model": {"name": name, "lora": lora}, "swag.epochs": 2}
    settings |= {"train.lr": 0.002, "evaluate.shifts": [], "ensemble.members": 1}
    experiment = QUICK.override(settings)
    network, _ = first_network(experiment, tmp_path / "run")
    published = AutoModelForImageClassification.from_pretrained(tmp_path / "hub").eval()
    paths = sorted(photos.glob("a/*"))[:3]
    processor = AutoImageProcessor.from_pretrained(tmp_path / "hub")
    pixels = processor([Image.open(path) for path in paths], return_tensors="pt")["pixel_values"]
    assert torch.allclose(network.base_model(pixels)[0], published.base_model(pixels)[0], atol=1e-5)
    assert not torch.allclose(network(pixels).logits, published(pixels).logits, atol=1e-3)

    with pipeline.opened(experiment, tmp_path / "run") as session:
        session.train()
    model = export(tmp_path / "run", tmp_path / "model", method="deep_ensemble")
    with using_mean(network, Posterior.load(tmp_path / "run/members/000/anneal.safetensors")):
        expected = network(pixels).logits.softmax(-1)
    assert torch.allclose(Predictor.load(model).predict(paths).mean.float(), expected, atol=2e-3)


@pytest.mark.slow
def test_members_never_start_from_two_versions_of_a_model(tmp_path):
    write_architecture(tmp_path / "hub", "RobertaModel")
    settings = {"model.lora": None, "ensemble": {"members": 1, "methods": ["deep_ensemble"]}}
    settings |= {"train.lr": 1e-4}
    experiment = on_questions(tmp_path, f"hf:{tmp_path / 'hub'}", questions(30), **settings)
    with pipeline.opened(experiment, tmp_path / "run") as session:
        session.train()
    write_architecture(tmp_path / "hub", "RobertaModel", seed=1)
    with pytest.raises(MultiswagError, match="hub have changed since this run began"):
        run_here(experiment.override({"ensemble.members": 2}), tmp_path / "run")
    reusing = experiment.override({"reuse": [str(tmp_path / "run")]})
    with pipeline.opened(reusing, tmp_path / "other") as session:
        session.train()
    assert "the version of its pretrained model" in (tmp_path / "other/run.log").read_text()


def test_training_batches_hold_rows_of_about_one_length(bert, tmp_path):
    table = questions(500)
    table.loc[[3, 7], "question"] = ["", "  "]
    _, data = pipeline.prepare(on_questions(tmp_path, bert, table))
    assert "Skipping 2 row(s) without text; the first is line 5" in data.notes
    rows = data.batches("train", 16)
    batches = list(rows.epoch(seed=1))
    masks = torch.cat([inputs["attention_mask"].flatten() for inputs, _ in batches])
    assert masks.sum() == rows.lengths.sum() and masks.float().mean() > 0.93
    widths = [inputs["input_ids"].shape[1] for inputs, _ in batches]
    assert widths[:16] != sorted(widths[:16])
    for (found, _), (expected, _) in zip(rows.epoch(1, start=5), batches[5:], strict=True):
        assert found["input_ids"].equal(expected["input_ids"])
    items = data.items("train")
    assert data.collate(items[:4])[0]["input_ids"].equal(rows.batch(slice(4))[0]["input_ids"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.text": []}, "data.text: name the column of text.*question, words"),
        ({"data.text": "questions"}, "no column 'questions' .did you mean 'question'"),
        ({"data.text": "topic"}, "'topic' is the target"),
        ({"data.text": ["a", "b", "c"]}, "data.text: .*at most 2"),
        ({"data.max_tokens": 100}, "the model takes 24; got 100"),
        ({"evaluate.shifts": ["jpeg"]}, "jpeg does not corrupt .* choose from typos"),
        ({"model": {}}, "data.text: goes with a table of text for an hf: model"),
        ({"model.pretrained": False}, "model.lora: goes with a pretrained hf: model"),
        ({"model.name": "hf:./absent"}, "absent has no config.json"),
        ({"data": {"source": "digits"}}, "a bert model, which does not classify images"),
    ],
)
def test_bad_settings_are_refused(settings, message, bert, tmp_path):
    with pytest.raises(MultiswagError, match=message):
        pipeline.prepare(on_questions(tmp_path, bert, **settings))


def test_a_model_that_cannot_be_used_is_refused_in_one_line(bert, tmp_path, monkeypatch):
    def refusal(name):
        with pytest.raises(MultiswagError) as error:
            run_here(
                on_questions(tmp_path, name), tmp_path / f"run-{len(list(tmp_path.iterdir()))}"
            )
        assert "\n" not in str(error.value)
        return str(error.value)

    def changed(name, **config):
        folder = shutil.copytree(bert.removeprefix("hf:"), tmp_path / name)
        stored = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(stored | config))
        return folder

    remote = changed("remote", model_type="novel", auto_map={"AutoConfig": "novel.Config"})
    (remote / "novel.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "needs code from its repository" in refusal(f"hf:{remote}")
    assert not (tmp_path / "ran").exists()
    assert "lack 'encoder.layer.2" in refusal(f"hf:{changed('deeper', num_hidden_layers=3)}")
    for path in changed("bare").glob("tokenizer*"):
        path.unlink()
    assert "no tokenizer.json" in refusal(f"hf:{tmp_path / 'bare'}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "model.name: hf:nobody/nothing could not be fetched" in refusal("hf:nobody/nothing")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install 'multiswag[hf]'" in refusal(bert)


def test_a_function_in_a_file_named_hf_is_still_the_users(tmp_path):
    (tmp_path / "hf.py").touch()
    named = Experiment(model={"name": "hf:build"}).anchored(tmp_path).model.name
    assert named == f"{tmp_path / 'hf.py'}:build"


class RandomFills(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default):
            self.shapes.add(tuple(args[0].shape))
        return func(*args, **kwargs or {})


def test_a_worker_reads_its_base_once_and_neither_initialises_nor_checksums_it(
    bert, tmp_path, monkeypatch
):
    """The embedding stands for the base. It is the only tensor of its size."""
    seen = Counter()

    def count(owner, name, tensors_of):
        original = getattr(owner, name)

        def counted(*args, **kwargs):
            seen[name] += sum(one.shape == (8000, 32) for one in tensors_of(*args))
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)

    with pipeline.opened(on_questions(tmp_path, bert), tmp_path / "run") as steps:
        (drivers := initial_weights(steps)).store_base()
        drivers.fetch([0])
        monkeypatch.setattr(drivers, "store_base", lambda: None)
        monkeypatch.setattr("orchestrator.coordinator.members.InitialWeights", lambda *_: drivers)
        count(files, "_checksums", dict.values)
        count(files, "each_loaded", dict.values)
        with RandomFills() as filled:
            steps.train()
        steps.evaluate()
    assert {(8000, 32), (3, 32)} & filled.shapes == {(3, 32)}
    assert seen == {"each_loaded": 1, "_checksums": 0}


def test_a_training_function_that_changes_the_base_changes_only_its_own(bert, tmp_path):
    experiment = on_questions(tmp_path, bert, **{"train.function": f"{tmp_path}/own.py:train"})
    (tmp_path / "own.py").write_text(
        "from multiswag import Posterior\n"
        "def train(member):\n"
        "    member.model.backbone.embeddings.word_embeddings.weight.data += member.index\n"
        "    return Posterior.from_model(member.model)"
    )
    run_here(experiment.override({"ensemble.methods": ["deep_ensemble"]}), tmp_path / "run")
    paths = (RunFolder(tmp_path / "run").phase_path(member, "anneal") for member in range(2))
    name = "backbone.embeddings.word_embeddings.weight"
    first, second = (Posterior.load(path).mean[name] for path in paths)
    assert second.equal(first + 1)

    with pipeline.opened(experiment, tmp_path / "other") as steps:
        initial_weights(steps).store_base()
        base = open_base(steps.folder.storage)
        changed, other = (starting_network(steps.plan, at, CPU, base, {}) for at in range(2))
        changed.get_parameter(name).data += 1
        assert other.get_parameter(name).equal(first)
        assert name not in base.matching(dict(changed.named_parameters()))

"""Each example, cut short, on the local engine."""

import math
import random
import re
import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from members import MultiswagError, Predictor
from members.nn.models import cloned, tensors_held
from orchestrator.actor.own.member import Member

SHORT = (
    *("resources.engine=local", "ensemble.members=1", "swag.epochs=1", "swag.snapshot_every=2"),
    *("evaluate.samples=2", "evaluate.branchouts=[]", "evaluate.surface_points=0"),
)


@pytest.fixture
def example(monkeypatch, capsys, tmp_path):
    """Runs an example and returns its output. The report's figures are slow, and skipped."""
    monkeypatch.setattr("orchestrator.report.page.figures_of", lambda *_: ())

    def printed(name, *arguments, sets=None):
        script = Path(__file__).parents[1] / f"examples/{name}.py"
        if sets:
            arguments = (*arguments, tmp_path, *(f"--set={one}" for one in (*SHORT, *sets)))
        monkeypatch.setattr(sys, "argv", list(map(str, (script, *arguments))))
        runpy.run_path(str(script), run_name="__main__")
        return capsys.readouterr().out

    return printed


@pytest.fixture
def resumed(example, monkeypatch):
    """Runs an example until its fourth report fails, then again. Adds that run's reports."""
    reports, report = [], Member.report

    def failing(member, **scores):
        reports.append(scores)
        if len(reports) == 4:
            raise RuntimeError("cut short")
        report(member, **scores)

    def twice(*arguments, **sets):
        monkeypatch.setattr(Member, "report", failing)
        with pytest.raises(MultiswagError, match="cut short"):
            example(*arguments, **sets)
        return example(*arguments, **sets), reports[4:]

    return twice


@pytest.mark.slow
def test_the_band_follows_the_curve(example, tmp_path):
    example("band", sets=["train.epochs=40", "train.weight_decay=0"])
    assert (tmp_path / "band.png").read_bytes().startswith(b"\x89PNG")
    found = Predictor.load(tmp_path / "model").predict({"x": [-3.0]})
    assert found.lower < math.sin(-4.5) - 0.9 < found.upper < found.lower + 1


@pytest.mark.slow
def test_each_synthetic_problem_is_scored_beside_its_truth(example):
    printed = example("synthetic", sets=["train.epochs=2", "train.weight_decay=0"])
    nlls = [float(n) for n in re.findall(r"(?:multiswag|the truth) +(\S+)", printed)]
    assert len(nlls) == 8
    assert all(0 < found - best < 2 for found, best in zip(nlls[::2], nlls[1::2], strict=True))


def test_the_language_model_beats_guessing(example, tmp_path_factory):
    root = tmp_path_factory.mktemp("text")
    for name, lines in (("train", 600), ("test", 9)):
        (root / f"{name}.txt").write_text("one two three four five six seven\n" * lines)
    printed = example("language_model", root, sets=["train.epochs=3", "train.batch_size=8"])
    assert 1 <= float(re.search(r"multiswag +(\S+)", printed)[1]) < 2


@pytest.mark.slow
@pytest.mark.torchscript
def test_the_gcn_scores_the_nodes_of_its_test_graphs(example, tmp_path, monkeypatch):
    sets = ["train.epochs=1", "data.train_examples=32", "data.test_examples=4"]
    example("graphs", sets=[*sets, "evaluate.bn_examples=8"])
    accuracy = pd.read_csv(tmp_path / "results.csv").query("metric == 'accuracy'")
    # An interval this narrow rests on hundreds of nodes, not on four graphs.
    assert ((accuracy["high"] - accuracy["low"]) < 0.12).tolist() == [True] * 3


@pytest.mark.torchscript
def test_a_batch_of_graphs_is_copied_and_its_tensors_are_found():
    from torch_geometric.data import Batch, Data

    batch = Batch.from_data_list([Data(x=torch.ones(3, 2))])
    cloned(batch).x.zero_()
    assert any(one.equal(torch.ones(3, 2)) for one in tensors_held((batch,)))


def test_the_plain_loop_learns_the_digits(example):
    assert [float(n) > 90 for n in re.findall(r"accuracy (\S+)%", example("plain_loop"))] == [1] * 3


def test_the_lightning_project_resumes_and_learns_the_digits(resumed):
    printed, reports = resumed("lightning_project", sets=["train.params={epochs=5}"])
    assert [scores["epoch"] for scores in reports] == [4, 5]
    accuracy = dict(re.findall(r"(deep_ensemble|multiswag?) +\S+ +(\S+)", printed))
    assert [float(value) > 0.85 for value in accuracy.values()] == [True] * 3


def test_the_lora_example_resumes_learns_and_stores_only_adapters(
    resumed, tmp_path, tmp_path_factory, monkeypatch
):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    # Transformers prefers a local folder of the pretrained model's name to a download.
    monkeypatch.chdir(tmp_path_factory.mktemp("tiny"))
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate("?abcdefg")}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("distilbert/distilgpt2")
    size = {"vocab_size": 8, "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 1}
    config = GPT2Config(**size, bos_token_id=0, eos_token_id=0, initializer_range=0.5)
    GPT2LMHeadModel(config).save_pretrained("distilbert/distilgpt2")
    Path("text.txt").write_text(" ".join(random.Random(0).choices("ab", k=1200)))

    printed, reports = resumed("lora_trainer", "text.txt", sets=["train.params={steps=6, lr=0.05}"])
    assert len(reports) == 3
    stored = load_file(tmp_path / "members/000/swag.safetensors")
    assert {"lora" in name for name in stored} == {True}
    perplexity = {k: float(v) for k, v in re.findall(r"(deep_ensemble|multiswa) +(\S+)", printed)}
    assert 2 <= perplexity["multiswa"] < perplexity["deep_ensemble"]


@pytest.mark.parametrize(
    ("name", "package", "extra"),
    [("lightning_project", "lightning", "lightning"), ("lora_trainer", "transformers", "hf")],
)
def test_a_frameworks_example_names_its_extra(name, package, extra, example, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(SystemExit, match=rf"pip install 'multiswag\[{extra}\]'"):
        example(name)


def test_the_gcn_says_how_to_install_what_it_lacks(example, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_geometric.data", None)
    with pytest.raises(SystemExit, match="run `pip install torch-geometric`"):
        example("graphs")

"""Each page's commands and snippets, in its own order, on the files that it speaks of.

Experiments are cut short, and run on the local engine.
"""

import argparse
import re
import runpy
import shlex
import shutil
import sys
import tomllib
from contextlib import chdir
from pathlib import Path

import pytest
import torch
import typer

from orchestrator import Experiment, cli, export, run
from tests.orchestrator.cases import birds, run_here, write_images
from tests.orchestrator.hub_models import questions, write_text_model
from tests.test_docs import PAGES, ROOT

SHORT = {
    "resources.engine": "local",
    "data.train_examples": 32,
    "data.test_examples": 30,
    "train.epochs": 1,
    "train.lr": 0.001,
    "train.batch_size": 8,
    "train.weight_decay": 0.01,
    "swag.epochs": 2,
    "ensemble.members": 1,
    "evaluate.samples": 2,
    "evaluate.calibration_rows": 0,
    "evaluate.severities": [5],
    "evaluate.branchouts": [],
    "evaluate.surface_points": 0,
    "tune.scale": [0.5],
}
# These pages go on from the tutorial's run and predictor.
AFTER_THE_TUTORIAL = ("comparison", "deployment", "faults", "runs", "serving", "tracking")
# Only these pages' arguments are checked. They need whole data sets or a cluster, or they repeat a
# command of the tutorial. `after` has a test of its own.
NOT_RUN = ("jobs", "results", "README", "after")
SLOW = ("comparison", "deployment", "models", "studies")


def fenced(page, languages):
    return re.findall(rf"```({languages})\n(.*?)```", page.read_text(), re.DOTALL)


def lines(block):
    joined = block.replace("\\\n", "").replace(" &\n", "\n")
    return [shlex.split(line, comments=True) for line in joined.splitlines()]


def commands(program):
    return [
        pytest.param(words[1:], id=" ".join(words[1:4]))
        for page in PAGES
        for _, block in fenced(page, "sh")
        for words in lines(block)
        if words[:1] == [program]
    ]


def is_run_here(page):
    blocks = "".join(block for _, block in fenced(page, "sh|py"))
    return re.search(r"multiswag(?! submit)", blocks) and page.stem not in NOT_RUN


def save_files(page):
    """Save the blocks that a page tells its reader to save."""
    for name, block in re.findall(r" as `(\w+\.\w+)`.*\n\n```\w+\n([^`]*)```", page.read_text()):
        Path(name).write_text(block)
    for _, block in fenced(page, "ini"):
        if named := re.match(r"# (\w+\.toml)\n", block):
            Path(named[1]).write_text(block)


def write_birds():
    names = {"coast": "island", "wing": "bill_length_mm", "kind": "species"}
    table = birds(180).replace("north", "Dream").rename(columns=names)
    table[list(names.values())].to_csv("birds.csv", index=False)


@pytest.fixture(scope="module")
def tutorial_folder(tmp_path_factory):
    """What a reader has after the tutorial."""
    with chdir(folder := tmp_path_factory.mktemp("tutorial")):
        write_birds()
        save_files(ROOT / "docs/tutorial.md")
        run(Experiment.load("table.toml", SHORT), "runs/table")
        export("runs/table", "model")
    return folder


@pytest.fixture
def reader_files(command, monkeypatch, tmp_path):
    """A working directory with a reader's data."""
    write_birds()
    write_images(tmp_path / "photos", {"cats": 25, "dogs": 25})
    load = Experiment.load

    def shortened(source, overrides=()):
        experiment = load(source, overrides).override(SHORT)
        if experiment.model.name.startswith("timm:"):  # Without a download.
            return experiment.override({"model.pretrained": False, "swag.branchout": "fc"})
        if experiment.model.name.startswith("hf:"):
            questions().rename(columns={"topic": "intent"}).to_csv("questions.csv", index=False)
            return experiment.override({"model.name": write_text_model(tmp_path / "bert")})
        return experiment

    monkeypatch.setattr(Experiment, "load", shortened)
    monkeypatch.setenv("MULTISWAG_TOKEN", "secret")
    monkeypatch.setattr("orchestrator.serving.server.run", lambda *_: None)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * (page.stem in SLOW))
        for page in filter(is_run_here, PAGES)
    ],
)
def test_a_pages_commands_and_snippets_succeed(
    page, tutorial_folder, reader_files, command, request
):
    if page.stem in AFTER_THE_TUTORIAL:
        shutil.copytree(tutorial_folder, Path.cwd(), dirs_exist_ok=True)
    if page.stem == "comparison":
        Path("runs/table").rename("runs/other")
    if page.stem == "deployment":
        shutil.rmtree("model")
    save_files(page)
    for language, block in fenced(page, "sh|py"):
        if language == "py":
            exec(block, {})
            continue
        if "s3://bucket" in block:
            block = block.replace("s3://bucket", request.getfixturevalue("bucket"))
        for program, *words in filter(None, lines(block)):
            if program != "multiswag" or "--address" in words:
                continue
            if words[0] == "serve":  # It stops when it is ready.
                words += ["--port", "0"]
            code, _, said = command(*words)
            assert code == 0, (words, said)
            if "--out" in words and "://" not in (out := words[words.index("--out") + 1]):
                assert Path(out).exists()


def test_the_checkpoints_and_the_network_of_the_models_page_train_together(reader_files):
    page = ROOT / "docs/models.md"
    save_files(page)
    Path("ensemble").mkdir()
    for name in "ab":
        torch.save(runpy.run_path("net.py")["build"](10, 1).state_dict(), f"ensemble/{name}.pt")
    experiment = Experiment(**tomllib.loads(fenced(page, "ini")[1][1]))
    short = {
        key: value
        for key, value in SHORT.items()
        if key not in ("ensemble.members", "train.epochs")
    }
    assert set(run_here(experiment.override(short), "run")["members"]) == {1, 2}


@pytest.mark.parametrize("words", commands("multiswag"))
def test_every_command_has_arguments_and_settings_that_exist(words):
    command = typer.main.get_command(cli.app)
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    given = command.make_context("multiswag", words).params
    Experiment().override(given.get("sets") or ())


@pytest.mark.parametrize("words", commands("python"))
def test_every_script_takes_its_arguments(words, monkeypatch):
    def parse_and_stop(parser):
        parse(parser)
        sys.exit("parsed")

    parse, module = argparse.ArgumentParser.parse_args, words[0] == "-m"
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    monkeypatch.setattr(sys, "argv", words[module:])
    monkeypatch.chdir(ROOT)
    with pytest.raises(SystemExit, match="parsed"):
        (runpy.run_module if module else runpy.run_path)(words[module], run_name="__main__")


@pytest.mark.parametrize("words", commands("make"))
def test_every_make_target_exists(words):
    assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()

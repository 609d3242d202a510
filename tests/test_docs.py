import re
import tomllib
from pathlib import Path

import pytest

from orchestrator import Experiment
from orchestrator.workflows.running import prepare

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("[ce]*/README.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return [
        pytest.param(block, id=page.stem)
        for page in PAGES
        for block in pattern.findall(page.read_text())
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_python_examples_run(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, {})


@pytest.mark.parametrize("text", blocks("toml"))
def test_example_experiments_are_valid(text):
    assert prepare(Experiment(**tomllib.loads(text)))[0].recipes


@pytest.mark.parametrize("text", blocks("ini"))
def test_experiments_on_a_readers_own_files_have_valid_settings(text):
    assert Experiment(**tomllib.loads(text)) != Experiment()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_named_settings_exist(page):
    text, keys = page.read_text(), Experiment().flat()
    links = re.findall(r"\]\(([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    named = re.findall(r"`((?:data|model|train|evaluate|ensemble|resources|tune)\.\w+)`", text)
    assert [key for key in named if key not in keys] == []

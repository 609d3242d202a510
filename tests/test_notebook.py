"""The example notebook, in a real kernel."""

import subprocess
import sys
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from traitlets.config import Config

from tests.orchestrator.cases import contents

ROOT = Path(__file__).parents[1]
NO_FIGURES = "import orchestrator.report.page as page\npage.figures_of = lambda *_: ()"


@pytest.fixture
def execute(tmp_path, monkeypatch):
    """Runs the notebook's cells before the one with `until`, after replacing some of their text."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))

    def executed(old="", new="", until=None):
        notebook = nbformat.read(ROOT / "examples/notebook.ipynb", 4)
        end = [at for at, cell in enumerate(notebook.cells) if until and until in cell.source]
        notebook.cells = [
            nbformat.v4.new_code_cell(NO_FIGURES),
            *notebook.cells[: min(end or [99])],
        ]
        for cell in notebook.cells:
            cell.source = cell.source.replace(old, new)
        config = Config({"KernelManager": {"ip": "127.0.0.1"}})
        return NotebookClient(notebook, config=config).execute(cwd=tmp_path)

    return executed


def test_it_trains_and_exports_the_network_of_its_cells(execute, tmp_path):
    assert "malignant" in str(execute(until="## A study").cells[-1].outputs)
    assert "class Net(" in (tmp_path / "runs/tumours-model/code/notebook.py").read_text()
    results = pd.read_csv(tmp_path / "runs/tumours/results.csv")
    assert results.query("metric == 'accuracy'")["value"].min() > 0.9


@pytest.mark.slow
def test_on_ray_it_ends_with_a_study_and_a_new_kernel_resumes_unless_edited(execute, tmp_path):
    on_ray = '"engine": "local"', '"workers": 1, "gpus_per_member": 0'
    assert "multiswag" in str(execute(*on_ray).cells[-1].outputs)
    assert set(pd.read_csv(tmp_path / "runs/widths/study.csv")["model.params.width"]) == {4, 64}
    before = contents(tmp_path, "*.safetensors")
    execute()
    assert contents(tmp_path, "*.safetensors") == before
    with pytest.raises(CellExecutionError, match="or something that it uses, has changed"):
        execute("nn.ReLU", "nn.Tanh")
    load = "import multiswag; multiswag.Predictor.load('runs/tumours-model', trust_code=True)"
    subprocess.run([sys.executable, "-c", load], cwd=tmp_path, check=True)

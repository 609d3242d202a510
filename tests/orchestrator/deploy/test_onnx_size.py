"""An ONNX file holds 2 GB, and an export finds that out before it makes all draws."""

import pytest

from members.errors import InputError
from members.onnx import graph
from multiswag import export
from orchestrator.deploy import exporting
from tests.orchestrator.cases import birds, on_table, run_here


@pytest.mark.slow
def test_too_many_weights_are_refused_at_the_first_draw(tmp_path, monkeypatch):
    experiment = on_table(tmp_path, birds(), target="grams")
    run_here(experiment.override({"ensemble": {"members": 2}}), tmp_path / "run")
    files = list((export(tmp_path / "run", tmp_path / "plain") / "weights").iterdir())
    size, written, write = sum(one.stat().st_size for one in files), [], exporting.locations.write
    assert len(files) > 4
    monkeypatch.setattr(exporting.locations, "write", lambda *a: written.append(write(*a)))
    monkeypatch.setattr(graph, "MOST_BYTES", 0.9 * size)
    with pytest.raises(InputError, match="--format onnx: its weights exceed"):
        export(tmp_path / "run", tmp_path / "model", format="onnx")
    assert len(written) == 1
    monkeypatch.setattr(graph, "MOST_BYTES", 1.1 * size)
    assert (export(tmp_path / "run", tmp_path / "model", format="onnx") / "model.onnx").exists()

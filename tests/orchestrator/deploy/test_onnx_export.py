"""From a run to a graph that ONNX Runtime runs."""

import numpy as np
import pandas as pd
import pytest

from members.errors import InputError
from members.onnx import graph
from multiswag import export
from orchestrator.deploy import exporting
from tests.members.onnx.test_onnx import assert_agrees, session_of
from tests.orchestrator.cases import birds, on_table, run_here


@pytest.mark.filterwarnings("ignore::members.data.preprocessing.tables.UnseenWarning")
def test_a_runs_graph_agrees_with_its_predictor_inside_and_outside_training(tmp_path):
    table = birds(200).assign(seen=pd.date_range("2020-01-01", periods=200).strftime("%Y-%m-%d"))
    experiment = on_table(tmp_path, table, target="grams", validation_fraction=0.3)
    quick = {"train.epochs": 3, "ensemble": {"members": 1, "methods": ["multiswag"]}}
    run_here(experiment.override({"model.name": "tabular"} | quick), tmp_path / "run")
    model = export(tmp_path / "run", tmp_path / "model", format="onnx", abstain=1e4)

    rows = table[50:80].fillna({"coast": ""}).reset_index(drop=True)
    rows.loc[:1, "wing"], rows.loc[2, "coast"] = [table["wing"].max() + 1, 400], "moon"
    rows.loc[3, "seen"] = "2031-01-01"
    content = (model / "model.onnx").read_bytes()
    session = session_of(content)
    kinds = {one.name: object if "string" in one.type else float for one in session.get_inputs()}
    given = {name: rows[name].to_numpy(kind) for name, kind in kinds.items()}
    names = assert_agrees(model, content, rows, given, relative=1e-4)
    assert names[4:] == ["lower", "upper", "outside_training", "abstain"]
    lower, marks, abstains = session.run(["lower", *names[-2:]], given)
    assert marks[:4].tolist() == ["wing", "wing", "coast", "seen"] and abstains[:4].all()
    assert np.isnan(lower[:2]).tolist() == [False, True] and not abstains.all()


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

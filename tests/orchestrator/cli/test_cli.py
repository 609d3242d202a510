import io
import subprocess
import sys

import pytest

from orchestrator import Experiment


def test_help_loads_no_heavy_library():
    code = "from orchestrator.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", code, "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "ray", "pandas", "numpy", "matplotlib"}
    commands = ("run", "train", "evaluate", "report", "layers", "init", "submit", "status")
    assert all(name in done.stdout for name in commands)


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "demo", "--set", "swag.rnak=3"],
        ["train", "demo", "--set", "swag.branchout=nowhere"],
        ["run", "missing.toml"],
        ["evaluate", "nowhere"],
        ["report", "."],
        ["init", "nothing"],
        ["status", "nowhere"],
        ["run", "demo", "--set", "ensemble.min_members=5"],
        ["run", "demo", "--set", "model.name=missing.py:build"],
        ["run", "demo", "--out", "nonsense://bucket/run"],
        ["run", "demo", "--address", "http://127.0.0.1:8265"],
        ["run", "demo", "--address", "head"],
        ["submit", "run", "demo", "--address", "ray://127.0.0.1:10001"],
    ],
)
def test_a_mistake_is_one_line_and_leaves_no_file(command, tmp_path, arguments):
    code, out, err = command(*arguments)
    assert (code, out) == (2, "")
    assert err.startswith("error: ")
    assert err.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_init_writes_a_file_that_loads_and_never_overwrites(command, tmp_path):
    assert command("init", "demo")[0] == 0
    assert Experiment.load(tmp_path / "experiment.toml") == Experiment.load("demo")
    assert command("init")[0] == 2
    assert command("init", "demo", "--out", "-")[1] == (tmp_path / "experiment.toml").read_text()


def test_layers_lists_nested_points_in_order(command):
    settings = ["model.name=torchvision:densenet121", "data.image_size=32", "swag.branchout=wrong"]
    code, out, _ = command("layers", "demo", *(f"--set={setting}" for setting in settings))
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines() if "%" in line}
    assert code == 0
    assert list(rows)[:2] == ["features", "features.conv0"]
    assert rows["features.conv0"][1:] == ["100.0%", "100.0%"]
    assert rows["classifier"][0] == "10,250"
    assert "features.denseblock3" in rows
    assert "features.denseblock3.denselayer1" not in rows


@pytest.mark.parametrize(
    ("step", "written"), [("evaluate", "results.csv"), ("report", "report.html")]
)
@pytest.mark.parametrize("by_experiment", [False, True])
def test_single_steps_take_a_run_folder_or_an_experiment(
    command, finished, step, written, by_experiment
):
    before = (finished / written).read_bytes()
    (finished / written).unlink()
    target = [finished / "experiment.toml", "--out", finished] if by_experiment else [finished]
    code, out, _ = command(step, *target)
    assert code == 0
    assert "MultiSWAG" in out
    assert (finished / written).read_bytes() == before


def test_evaluating_again_keeps_an_existing_report_in_step(command, finished):
    assert command("evaluate", finished, "--set", 'ensemble.methods=["multiswa"]')[0] == 0
    assert "Deep ensemble" not in (finished / "report.html").read_text()


def test_a_finished_search_prints_its_best_settings_and_the_next_command(command, searched):
    for arguments in (
        ["tune", searched / "experiment.toml", "--out", searched],
        ["report", searched],
    ):
        (searched / "report.html").unlink()
        code, out, _ = command(*arguments)
        assert code == 0
        assert "best settings on validation data" in out
        assert out.endswith(f"multiswag run {searched / 'best.toml'} --out {searched}-best\n")
        assert (searched / "report.html").exists()


def test_an_ascii_terminal_still_gets_the_table(command, finished, monkeypatch):
    screen = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", screen)
    assert command("report", finished)[0] == 0
    assert b"Blur 5 (? 1)" in screen.buffer.getvalue()

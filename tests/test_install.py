"""A new user's way in: a clean environment, far from the checkout, and without any extra."""

import subprocess
import sys
import venv
from pathlib import Path

import pandas as pd
import pytest
from sklearn.datasets import load_iris

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_a_clean_install_runs_the_demo_a_search_and_a_prediction(way, tmp_path):
    def call(program, *arguments, status=0):
        command = [tmp_path / "env/bin" / program, *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        print(program, *arguments, "\n", done.stderr, done.stdout)
        assert done.returncode == status
        return done.stdout + done.stderr

    venv.create(tmp_path / "env", with_pip=True)
    source = f"git+{ROOT.as_uri()}"  # The last commit.
    if way == "wheel":
        build = [sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, ROOT]
        subprocess.run(build, check=True, capture_output=True)
        (source,) = tmp_path.glob("*.whl")
    call("pip", "install", "--quiet", "--no-compile", source)

    call("multiswag", "run", "demo")
    assert "image/svg+xml" in (tmp_path / "runs/demo/report.html").read_text()

    iris = load_iris(as_frame=True).frame
    iris.to_csv(tmp_path / "iris.csv", index=False)
    (tmp_path / "iris.toml").write_text('[data]\nsource = "iris.csv"\n[ensemble]\nmembers = 1\n')
    call("multiswag", "tune", "iris.toml", "--set", "tune.lr=[0.001, 0.003]")
    call("multiswag", "run", "runs/iris-tune/best.toml", "--out", "best")
    call("multiswag", "export", "best", "--out", "model")
    call("multiswag", "predict", "model", "iris.csv", "--out", "found.csv")
    assert (pd.read_csv(tmp_path / "found.csv")["label"] == iris["target"]).mean() > 0.9

    optuna = ("tune", "demo", "--set", "tune.search=optuna")
    assert "pip install optuna" in call("multiswag", *optuna, status=2)
    assert "pip install s3fs" in call("multiswag", "run", "demo", "--out", "s3://b/run", status=2)

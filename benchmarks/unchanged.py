"""Check that a change to the code leaves every stored file and prediction as it was.

    python -m benchmarks.unchanged before.json           # on the old code: records digests
    python -m benchmarks.unchanged before.json --check   # on the new code: lists what differs

Each case is a run, an export with its predictions, and a search with its winner's run. Digests hold
only for one kind of processor and one version of PyTorch.
"""

import argparse
import hashlib
import json
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.torch import load_file

import multiswag
from multiswag import Experiment
from orchestrator.cli import main as command_line
from tests.orchestrator.cases import birds, write_images
from tests.orchestrator.hub_models import questions, write_text_model

QUICK = Experiment(
    ensemble={"members": 2}, evaluate={"samples": 3}, resources={"engine": "local"}
).override({"resources.gpus_per_member": 0})
FUNCTION = """import torch
from multiswag import SWAG, Posterior


def train(member):
    model = member.model
    optimizer = torch.optim.Adam(model.parameters(), member.params.get("rate", 0.01))
    swag = SWAG(model, rank=3)
    for epoch in range(8):
        for inputs, targets in torch.utils.data.DataLoader(member.dataset(), 32):
            optimizer.zero_grad()
            member.loss(model(inputs), targets).backward()
            optimizer.step()
        if epoch > 2:
            swag.collect()
    return {"multiswag": swag.posterior(), "deep_ensemble": Posterior.from_model(model)}
"""
# The other files hold times, versions and paths.
COMPARED = (".csv", ".safetensors", "analysis.json")


def images() -> tuple[dict, dict, str]:
    write_images(Path("images"), {"a": 40, "b": 40, "c": 40})
    settings = {
        "data": {"source": "images", "validation_fraction": 0.25},
        "model.name": "cnn",
        "train.epochs": 6,
        "swag": {"epochs": 6, "rank": 4},
        "ensemble.methods": "all",
        "evaluate": {"samples": 3, "severities": [3], "surface_points": 3},
    }
    search = {"lr": [0.01, 0.05], "rank": [0, 4], "branchout": ["layer1", "fc"]}
    return settings, {"tune": search, "ensemble.methods": ["multiswag"]}, "images/a"


def table() -> tuple[dict, dict, str]:
    """The default network, with its pilot, a choice of settings, a fold and a backtest."""
    rows = birds(260)
    rows.insert(1, "seen", pd.date_range("2020-01-01", periods=len(rows)).strftime("%Y-%m-%d"))
    rows.to_csv("birds.csv", index=False)
    data = {"source": "birds.csv", "target": "grams"}
    settings = {"data": data, "train.epochs": 12, "evaluate.calibration_rows": 40}
    return settings, {"tune.space": {"train.weight_decay": [0.001, 0.01]}}, "birds.csv"


def classes() -> tuple[dict, dict, str]:
    birds(300).to_csv("birds.csv", index=False)
    settings = {"data.source": "birds.csv", "evaluate.calibration_rows": 0}
    return settings, {"tune.scale": [0.5, 1.0]}, "birds.csv"


def text() -> tuple[dict, dict, str]:
    questions(260).to_csv("questions.csv", index=False)
    settings = {
        "data": {"source": "questions.csv", "text": "question"},
        "model": {"name": write_text_model(Path("bert").absolute()), "lora": 2},
        "train": {"epochs": 3, "lr": 0.02},
        "swag": {"epochs": 1, "rank": 3},
    }
    return settings, {"tune.lr": [0.002, 0.01]}, "questions.csv"


def function() -> tuple[dict, dict, str]:
    birds(300).to_csv("birds.csv", index=False)
    Path("own.py").write_text(FUNCTION)
    settings = {"data.source": "birds.csv", "train.function": "own.py:train"}
    return settings, {"tune.space": {"train.params.rate": [0.003, 0.03]}}, "birds.csv"


CASES = {case.__name__: case for case in (images, table, classes, text, function)}


def digest(path: Path) -> str:
    """Hash a file. Of a tensor file, only the tensors count."""
    content = path.read_bytes().replace(str(Path.cwd()).encode(), b"")
    if path.suffix == ".safetensors":
        tensors = sorted(load_file(path).items())
        content = b"".join(n.encode() + np.ascontiguousarray(t).tobytes() for n, t in tensors)
    return hashlib.sha256(content).hexdigest()[:16]


def digests(case: Callable[[], tuple[dict, dict, str]]) -> dict[str, str]:
    settings, search, inputs = case()
    experiment = QUICK.override(settings)
    multiswag.run(experiment, "out/run")
    multiswag.export("out/run", "out/model")
    sys.argv = ["multiswag", "predict", "out/model", inputs, "--out", "out/predicted.csv"]
    try:
        command_line()
    except SystemExit as ended:
        if ended.code:
            raise
    multiswag.tune(experiment.override(search), "out/search")
    multiswag.run("out/search/best.toml", "out/best")
    paths = (path for path in sorted(Path("out").rglob("*")) if path.name.endswith(COMPARED))
    return {str(path.relative_to("out")): digest(path) for path in paths}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--check", action="store_true", help="compare with the file's digests")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    found, root = {}, Path(tempfile.mkdtemp(prefix="unchanged-"))
    print(f"The runs and their logs go to {root}", flush=True)
    for name in options.cases:
        (root / name).mkdir()
        with (
            chdir(root / name),
            Path("screen.txt").open("w") as screen,
            redirect_stdout(screen),
            redirect_stderr(screen),
        ):
            found[name] = digests(CASES[name])
    if not options.check:
        options.file.write_text(json.dumps(found, indent=1))
        return
    before = json.loads(options.file.read_bytes())
    changed = [
        f"{name}/out/{file}"
        for name, now in found.items()
        for file in now | before[name]
        if now.get(file) != before[name].get(file)
    ]
    if changed:
        sys.exit("\n".join(["These files differ:", *changed]))
    print(f"All {sum(map(len, found.values()))} files are as before")


if __name__ == "__main__":
    main()

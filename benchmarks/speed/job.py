"""The main job on the local engine, a command at a time. `folder` holds its data and results."""

from pathlib import Path

from PIL import Image

from benchmarks.speed.measure import BATCH, Figures, noise, timed
from multiswag import Experiment
from orchestrator import pipeline
from orchestrator.deploy import exporting, predicting
from orchestrator.report import write_report


def run(
    folder: str, device: str, members: int, epochs: int, train: int, test: int, draws: int
) -> Figures:
    """PreResNet-20 with the default stacks. Half of the `epochs` are SWAG's."""
    for split, rows in (("train", train), ("test", test)):
        for row, (pixels, label) in enumerate(zip(*noise(rows), strict=True)):
            path = Path(folder, "images", split, str(label), f"{row}.png")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path, compress_level=0)
    experiment = Experiment(
        data={"source": Path(folder, "images"), "validation_fraction": 0},
        model={"name": "preresnet20"},
        train={"epochs": epochs // 2, "lr": 0.01, "batch_size": BATCH},
        swag={"epochs": epochs // 2},
        ensemble={"members": members, "methods": ["multiswag"]},
        evaluate={"samples": draws, "shifts": []},
        resources={"engine": "local", "gpus_per_member": int(device != "cpu")},
    )
    with pipeline.opened(experiment, Path(folder, "run")) as steps:
        training, evaluation = timed(steps.train), timed(steps.evaluate)
        write_report(steps.folder)
    return {"seconds": training + evaluation, "training": training, "evaluation": evaluation}


def export(folder: str, device: str) -> Figures:
    paths = Path(folder, "run"), Path(folder, "model")
    return {"seconds": timed(lambda: exporting.export(*paths, device=device))}


def predict(folder: str, device: str) -> Figures:
    paths = [Path(folder, name) for name in ("model", "images/test", "predictions.csv")]
    return {"seconds": timed(lambda: predicting.predict(*paths, device=device))}

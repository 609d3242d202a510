"""Continuing, distilling, recalibrating and choosing rows on a GPU. None needs Ray."""

import pandas as pd
import pytest
from torch.testing import assert_close

from multiswag import Predictor, export
from tests.orchestrator.cases import TINY, birds, on_table, run_here, write_images
from tests.orchestrator.hub_models import questions, write_text_model


def table(root):
    experiment = on_table(root, birds(400), target="grams", validation_fraction=0.25)
    birds(200, 1).to_csv(fresh := root / "fresh.csv", index=False)
    return experiment.override({"model.name": "tabular", "train.epochs": 6}), fresh


def images(root):
    write_images(root / "photos", {"cat": 60, "dog": 60})
    data = {"source": root / "photos", "validation_fraction": 0.3}
    fresh = write_images(root / "fresh", {"cat": 30, "dog": 30}, size=(9, 9))
    return TINY.override({"data": data, "evaluate.shifts": [], "train.lr": 0.01}), fresh


def texts(root):
    pytest.importorskip("peft")
    model = {"name": write_text_model(root / "bert"), "lora": 2}
    experiment = on_table(root, questions(150), text="question", validation_fraction=0.3)
    return experiment.override({"model": model, "train.epochs": 2}), root / "birds.csv"


SOURCES = [table, images, texts]


def check_later_steps(kind, command, tmp_path, gpu):
    def succeeds(*arguments):
        status, _, said = command(*arguments)
        assert status == 0, said

    experiment, fresh = kind(tmp_path)
    experiment = experiment.override({"resources.gpus_per_member": 1})
    run_here(experiment, first := tmp_path / "first")
    run_here(experiment.override({"model.start_from": str(first)}), "run")
    assert f"on {gpu} in this process" in (tmp_path / "run/run.log").read_text()

    lessons = "--unlabelled", fresh, "--made-up", 3000, "--steps", 200
    succeeds("distill", "run", "--out", "one", "--device", "cuda", *lessons)
    inputs = sorted(fresh.glob("*/*")) if fresh.is_dir() else pd.read_csv(fresh)
    ours, theirs = (Predictor.load(one).predict(inputs) for one in ("one", export("run", "all")))
    assert (ours.mean - theirs.mean).abs().mean() < 0.15 * theirs.total.sqrt().mean()

    for device in ("cpu", "cuda"):
        place = "--device", device
        succeeds("calibrate", "one", fresh, "--out", device, "--all-new", *place)
        succeeds("select", "all", fresh, "--rows", 3, "--out", f"{device}.csv", *place)
    plain, quick = Predictor.load("cpu"), Predictor.load("cuda", device=gpu)
    assert_close(plain.predict(inputs).mean, quick.predict(inputs).mean, rtol=1e-3, atol=1e-4)
    assert quick.calibration.threshold == pytest.approx(plain.calibration.threshold, rel=1e-3)
    pd.testing.assert_frame_equal(pd.read_csv("cpu.csv"), pd.read_csv("cuda.csv"), rtol=0.01)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", SOURCES)
def test_each_later_step_on_a_gpu_gives_what_it_does_on_a_cpu(kind, command, tmp_path):
    check_later_steps(kind, command, tmp_path, "cuda:0")

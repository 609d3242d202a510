"""Whatever trains is also scored, calibrated, exported and predicted, with the same numbers."""

import math
import pickle
import random

import pytest
import torch

from members import Calibration, Mixture, Predictor
from members.likelihoods.averaging import concatenate
from orchestrator import export
from orchestrator.evaluator.scoring import Refresh
from orchestrator.pipeline import opened
from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import evaluate_here, train_here
from tests.orchestrator.data.custom.programs import ANY_FORM, own

CHOICES = (
    [(), (1,), (5,), (5, 1), (4, 4), (2, 3, 2), "padded", "joined", (1, 2, 2)],
    ["bool", "uint8", "int32", "float16", "bfloat16", "float32", "float64", "python", "numpy"],
    ["classification", "regression"],
    [False, True, True],
    ["tensor", "tuple", "dict"],
    [None, "dict", "object"],
)


def forms(seed):
    """Random combinations, among which each choice occurs at least once."""
    generator, count = random.Random(seed), max(map(len, CHOICES))
    columns = [generator.sample((values * count)[:count], count) for values in CHOICES]
    return list(zip(*columns, strict=True))


@pytest.mark.filterwarnings("ignore:.*cannot be split")
@pytest.mark.parametrize("form", forms(seed=0), ids=str)
def test_every_step_takes_what_training_took(tmp_path, form):
    task = form[2]
    experiment = own(tmp_path, f"FORM = {form!r}" + ANY_FORM, name="mine.py:Net").override(
        {"data.task": task, "data.ignore_index": 99, "train.epochs": 2, "swag.epochs": 2}
        | {"ensemble.members": 1, "ensemble.methods": ["multiswag"], "swag.branchout": "head"}
        | {"train.lr": 0.01, "evaluate.batch_size": 2, "evaluate.coverage": 0.5}
    )
    with opened(experiment, tmp_path / "run") as steps:
        train_here(steps, 0)
        evaluate_here(steps)
        steps.evaluate()
    plan, data, folder = steps.plan, steps.data, RunFolder(tmp_path / "run")
    scores = folder.read_results()[0].set_index("metric")["value"]
    exported = Predictor.load(export(folder.path, tmp_path / "model"), trust_code=True)
    predictor = pickle.loads(pickle.dumps(exported))
    mixture, model = Mixture([folder.read_posterior(0, "swag")]), plan.new_network()
    refresh = Refresh.of(data.batches("train", 8), plan.experiment, 0)

    losses = []
    for inputs, targets in data.batches("test", 2):
        prediction = predictor.predict(inputs)
        mixed = mixture.predict(model, inputs, 3, refresh, task=task)
        torch.testing.assert_close(mixed.mean, prediction.mean.float())
        assert prediction.total.shape == prediction.epistemic.shape == targets.shape
        losses += [-one for one in prediction.log_prob(targets).flatten().tolist()]
        if task == "regression":
            assert (prediction.lower < prediction.upper).all()
            answer = predictor.calibration.conformal_interval(prediction)[0]
        else:
            answer = predictor.calibration.conformal_set(prediction)
            assert predictor.calibration.credible_interval(prediction)[0].shape == answer.shape
        assert answer.shape == prediction.mean.shape
    losses = [loss for loss in losses if not math.isnan(loss)]
    assert scores["nll"] == pytest.approx(sum(losses) / len(losses), rel=1e-4)

    held = [(x, data.likelihood.labelled(y)) for x, y in data.batches("validation", 2)]
    whole = concatenate([predictor.predict(inputs)[keep] for inputs, keep in held])
    refitted = Calibration.fit(whole, data.targets("validation", 2), 0.5)
    assert refitted.threshold == pytest.approx(predictor.calibration.threshold)

"""The default network for tables."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch

from members import Predictor
from members.networks import Network
from members.networks.tabular import robust_scaling
from orchestrator import Experiment, export, pipeline
from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import birds, run_here, tune_here


def experiment_on(folder, table, **sections):
    table.to_csv(folder / "t.csv", index=False)
    return Experiment(data={"source": folder / "t.csv"}).override(sections)


def rents(rows=400):
    """Skewed and positive, with a weekend effect that only the date shows."""
    generator = np.random.default_rng(0)
    days = pd.Timestamp("2022-01-01") + pd.to_timedelta(generator.integers(120, size=rows), "D")
    shops = generator.integers(60, size=rows)
    rent = np.exp(1.5 * (days.day_of_week >= 5) + 0.4 * generator.normal(size=rows))
    return pd.DataFrame(
        {"day": days.strftime("%d/%m/%Y"), "shop": [f"s{one}" for one in shops], "rent": rent}
    )


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tabular")
    quick = {"ensemble": {"members": 2, "methods": ["multiswag"]}, "train": {"epochs": 12}}
    quick |= {"evaluate": {"samples": 2, "surface_points": 0, "calibration_rows": 0}}
    experiment = experiment_on(folder, rents(), **quick)
    return experiment, folder / "run", run_here(experiment, folder / "run")


def test_the_predictor_gives_the_runs_scores_and_has_learned_the_weekend(finished, tmp_path):
    experiment, out, results = finished
    stored = RunFolder(out).experiment
    assert (stored.model.name, stored.model.components, stored.data.features) == (
        *("tabular", 5, "full"),
    )
    predictor = Predictor.load(export(out, tmp_path / "model", method="multiswag"))
    features, truth = pipeline.prepare(experiment, RunFolder(out))[1].splits["test"]
    found = predictor.predict_encoded(torch.from_numpy(features))
    scores = results.query("members == 2").set_index("metric")["value"]
    assert found.crps(truth).mean().item() == pytest.approx(scores["crps"], rel=1e-4)
    found = predictor.predict({"day": ["2022-02-05", "9 Feb 2022"], "shop": ["s1", "s1"]})
    assert found.mean[0] > 2 * found.mean[1] and found.lower.min() >= 0


def test_a_spike_in_a_mixtures_loss_is_no_divergence(finished):
    """A run on 150 rows ended an epoch at 2.7 after starting at 1.6, and recovered."""
    plan = pipeline.prepare(finished[0], RunFolder(finished[1]))[0]
    assert min(recipe.slack for recipe in plan.recipes.values()) > 2.7 - 1.6


def test_its_own_files_are_checkpoints_for_the_same_network(finished):
    given = {"model.checkpoints": [finished[1] / "members/000/pretrain.safetensors"]}
    plan = pipeline.prepare(finished[0].override(given | {"ensemble.members": 1}))[0]
    assert plan.network.name == "tabular"


def test_a_pattern_of_checkpoints_may_have_brackets_in_its_folder(finished, tmp_path):
    members = shutil.copytree(finished[1] / "members", tmp_path / "members[1]")
    given = {"model.checkpoints": [members / "*/pretrain.safetensors"]}
    found = pipeline.prepare(finished[0].override(given))[0].experiment
    assert (found.model.name, found.model.components, found.data.features) == ("tabular", 5, "full")


@pytest.mark.parametrize(
    ("settings", "name", "outputs"),
    [
        ({"model.name": "mlp"}, "mlp", 2),
        ({"data.features": "basic"}, "mlp", 2),
        ({"model.name": "mlp", "model.components": 2}, "mlp", 6),
        ({"model.components": 1}, "tabular", 3),
    ],
)
def test_mlp_keeps_its_likelihood_unless_asked(tmp_path, settings, name, outputs):
    experiment = experiment_on(tmp_path, birds(), train={"epochs": 1, "weight_decay": 0})
    plan, _ = pipeline.prepare(experiment.override(settings | {"data.target": "grams"}))
    assert (plan.network.name, plan.network.outputs) == (name, outputs)


def test_a_search_of_components_trains_each_number_and_leaves_the_scale_to_the_run(tmp_path):
    quick = {"train": {"epochs": 2, "weight_decay": 0.01}, "ensemble.methods": ["multiswag"]}
    space = {"tune.space": {"model.components": [1, 3]}, "evaluate.samples": 2}
    trials = tune_here(experiment_on(tmp_path, rents(), **quick | space), tmp_path / "search")
    best = Experiment.load(tmp_path / "search/best.toml")
    assert trials["nll"].nunique() == 2 and best.swag.scale is None
    assert pipeline.prepare(best)[0].network.outputs == 3 * trials["model.components"][0]


def test_scaling_resists_a_long_tail_and_no_input_overflows():
    values = torch.randn(5000, 1).mul(1.5).exp()
    values = (values - values.mean()) / values.std()
    ((_, centre, spread),) = scaling = robust_scaling(values, [0])
    low, middle, high = values.quantile(torch.tensor([0.25, 0.5, 0.75])).tolist()
    assert (centre, spread) == pytest.approx((middle, (high - low) / 1.349), abs=1e-3)
    model = Network("tabular", (2,), 3, scaling=scaling).build()
    far, farther = model(torch.tensor([[1e5, 1.0], [1e30, 1.0]]))
    torch.testing.assert_close(far, farther, rtol=1e-3, atol=1e-4)

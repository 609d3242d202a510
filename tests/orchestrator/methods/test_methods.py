"""Every method, from its recipe to its exported predictor."""

import json
import shutil

import pandas as pd
import pytest
import torch

from members import Predictor, files
from members.errors import InputError
from members.evaluation.resampling import log_mean
from members.likelihoods.averaging import mean_of
from orchestrator import Experiment, export, pipeline
from orchestrator.coordinator.reuse import reuse_phases
from orchestrator.methods import METHODS
from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import EVERY_METHOD, TINY, contents, on_table, run_here, train_here


def test_every_name_plans_on_the_demo_with_its_defaults_and_equal_epochs():
    plan, _ = pipeline.prepare(Experiment.load("demo", ["ensemble.methods=all"]))
    assert [recipe.epochs for recipe in plan.recipes.values()] == [16] + [10] * 10
    draws = {name: plan.draws(name) for name in METHODS}
    assert [draws[name] for name in ("multiswa_cyclic", "fge", "mc_dropout")] == [1, 4, 10]
    assert {draws[name] for name in ("sgld", "sghmc", "csgld", "csghmc")} == {12}
    rules = [plan.recipes[name].langevin for name in ("sgld", "sghmc", "csgld", "csghmc")]
    assert [rule.friction for rule in rules] == [1, 0.9, 1, 0.9]
    assert [rule.noisy and rule.noisy(0) for rule in rules] == [None, None, False, False]
    assert rules[0].temperature == pytest.approx(1 / 1294**2, rel=1e-3)
    assert [plan.recipes[name].schedule(0) for name in ("cyclic", "sgld", "csgld")] == [
        0.1,
        0.5,
        0.5,
    ]
    assert min(plan.recipes["sgld"].snapshot_steps) >= 205
    assert (list(plan.sweep), plan.surface_points) == (["layer1", "layer2", "layer3", "fc"], 11)


def test_many_outputs_get_no_sweep_or_surface_unasked(monkeypatch):
    monkeypatch.setattr("orchestrator.planning.building.SMALL_OUTPUTS", 5000)
    plan, _ = pipeline.prepare(Experiment.load("demo"))
    assert (plan.sweep, plan.surface_points) == ({}, 0)


def test_no_two_methods_predict_the_same(every_method):
    results = RunFolder(every_method).read_results()[0]
    nll = results.query("metric == 'nll' and members == 2 and shift == 'none'")
    assert (list(nll["method"]), nll["value"].nunique()) == (list(METHODS), 17)


def test_adding_methods_changes_no_other(every_method, reference):
    for name in ("anneal", "swag"):
        path = f"members/001/{name}.safetensors"
        assert (every_method / path).read_bytes() == (reference / path).read_bytes()


def test_dropout_is_added_in_its_own_phases_alone(every_method):
    losses = {
        name: RunFolder(every_method).history(0, name)[0]["loss"]
        for name in ("anneal", "dropout", "swag", "dropout_swa")
    }
    assert len(set(losses.values())) == 4


def test_diagonal_swag_has_scale_1_and_no_columns(every_method):
    plan, _ = pipeline.prepare(EVERY_METHOD.override({"swag.scale": 0.1}))
    posterior = RunFolder(every_method).read_posterior(0, "swag")
    diagonal = plan.distribution(
        "multiswag_diag", RunFolder(every_method).open_posterior(0, "swag")
    )
    drawn = diagonal.sample_branch(0, plan.scale("multiswag_diag"))["fc.weight"]
    noise = (drawn - posterior.mean["fc.weight"]) / posterior.variance["fc.weight"].sqrt()
    assert (diagonal.rank, float(noise.std())) == (0, pytest.approx(1, abs=0.05))


@pytest.mark.parametrize("method", [name for name in METHODS if name not in TINY.ensemble.methods])
def test_an_exported_predictor_gives_the_tables_scores(every_method, tmp_path, method):
    predictor = Predictor.load(export(every_method, tmp_path, method=method))
    pixels, labels = pipeline.prepare(EVERY_METHOD)[1].splits["test"]
    prediction, labels = predictor.predict(pixels), torch.tensor(labels)
    rows = RunFolder(every_method).read_results()[0]
    rows = rows.query("method == @method and members == 2 and shift == 'none'")
    scores = rows.set_index("metric")["value"]
    assert -prediction.log_prob(labels).mean() == pytest.approx(scores["nll"], rel=1e-4)
    sets = predictor.calibration.conformal_set(prediction)
    assert sets.sum(-1).double().mean() == pytest.approx(scores["conformal_size"])
    assert (predictor.bundle.temperature or 0) == pytest.approx(scores.get("temperature", 0), 1e-3)


def test_cycle_weights_follow_the_training_likelihood_and_survive_a_restart(tmp_path):
    experiment = on_table(tmp_path).override(
        {
            "ensemble": {"members": 1, "methods": ["csghmc"]},
            "sampler": {"cycles": 2, "sampling_share": 0.5, "samples_per_cycle": 2},
            "sampler.cycle_weights": True,
            "train.checkpoint_seconds": 0,
            "train.epochs": 4,
        }
    )
    run_here(experiment, tmp_path / "whole")
    with pipeline.opened(experiment, tmp_path / "cut") as steps:
        train_here(steps, 0, stop=lambda report: (report.phase, report.epochs) == ("csghmc", 2.5))
    run_here(experiment, tmp_path / "cut")
    assert contents(tmp_path / "cut/members") == contents(tmp_path / "whole/members")

    samples = steps.plan.distribution("csghmc", steps.folder.open_posterior(0, "csghmc"))
    model, (inputs, labels) = (
        steps.plan.new_network(),
        steps.data.batches("train", 2).batch(slice(None)),
    )
    inverses = []
    for key in range(4):
        logits = torch.func.functional_call(model, samples.sample_branch(key, None), inputs)
        inverses.append(torch.nn.functional.cross_entropy(logits, labels, reduction="sum").exp())
    scored = steps.folder.read_scored("csghmc", 0)
    ratio = float(sum(inverses[2:]) / sum(inverses[:2]))
    assert (scored.shares[0] / scored.shares[3]).item() == pytest.approx(ratio, rel=1e-3)
    assert abs(ratio - 1) > 0.02

    features, labels = map(torch.tensor, steps.data.splits["test"])
    expected = log_mean(scored.each[: len(labels)], scored.shares)
    exported = Predictor.load(export(tmp_path / "cut", tmp_path / "model")).predict_encoded(
        features
    )
    for prediction in (exported, scored.prediction[: len(labels)]):
        torch.testing.assert_close(
            prediction.log_prob(labels).double(), expected, atol=1e-6, rtol=0
        )


def test_a_temperature_is_fitted_on_validation_rows(tmp_path):
    experiment = on_table(tmp_path, target="grams").override(
        {"ensemble.methods": ["multiswa_temp"], "train.epochs": 4}
    )
    rows = run_here(experiment, tmp_path / "run").query("metric == 'temperature'")
    folder, labels = (
        RunFolder(tmp_path / "run"),
        pipeline.prepare(experiment)[1].targets("validation", 1),
    )
    members = [folder.read_scored("multiswa", m).prediction[-len(labels) :] for m in (0, 1)]
    assert list(rows["members"]) == [1, 2]
    for size, temperature in zip(rows["members"], rows["value"], strict=True):
        fits = [
            mean_of(members[:size]).tempered(temperature * factor).log_prob(labels).mean()
            for factor in (0.98, 1, 1.02)
        ]
        assert max(fits) == fits[1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"cyclic.cycles": 9},
            "cyclic.cycles: 9 cycles need at least 18 steps, and the phase has 16",
        ),
        ({"cyclic.final_lr": 1.0}, "cyclic.final_lr: 1 is above"),
        ({"sampler.cycles": 1, "sampler.samples_per_cycle": 1}, "at least 2 samples"),
        ({"data.validation_fraction": 0}, "deep_ensemble_temp needs validation rows"),
        ({"train.epochs": 0}, "or every method is a sampler"),
        ({"evaluate.branchouts": ["layer1"]}, "'layer1' runs before swag.branchout"),
        ({"evaluate.branchouts": ["head"]}, "evaluate.branchouts: 'head' is not a branchout"),
        ({"evaluate.branchouts": ["head"], "ensemble.methods": ["fge"]}, "not a branchout"),
        ({"evaluate.surface_points": 2}, "evaluate.surface_points: should be"),
    ],
)
def test_what_cannot_work_is_refused_before_training(overrides, message):
    with pytest.raises(InputError, match=message):
        pipeline.prepare(EVERY_METHOD.override(overrides))


def test_samplers_alone_can_start_from_scratch(tmp_path):
    overrides = {
        "train.epochs": 0,
        "swag.epochs": 80,
        "sampler.lr": 0.2,
        "ensemble.methods": ["csgld"],
    }
    results = run_here(on_table(tmp_path).override(overrides), tmp_path / "run")
    assert results.query("metric == 'accuracy'")["value"].min() > 0.8


def test_a_phases_settings_may_change_until_it_is_begun(finished, every_method, tmp_path):
    hotter = {"sampler.temperature": 1.0}
    with pipeline.opened(TINY.override(hotter), finished):
        assert (
            json.loads((finished / "run.json").read_text())["experiment"]["sampler"]["temperature"]
            == 1
        )
    copy = shutil.copytree(every_method, tmp_path / "copy")
    with pytest.raises(InputError, match=r"sampler\.temperature is"):
        run_here(EVERY_METHOD.override(hotter), copy)
    # As an earlier version stored it, without its kind.
    groups, metadata = files.read(path := copy / "members/000/cyclic.safetensors", "posterior")
    del metadata["distribution"]
    files.write_whole(path, files.encode("posterior", groups, metadata))
    with pipeline.opened(
        EVERY_METHOD.override(hotter | {"reuse": [copy]}), tmp_path / "new"
    ) as steps:
        said = next(reuse_phases(steps.plan, steps.folder, {})).text
    assert "reuses pretrain, anneal, cyclic, dropout, dropout_swa, variational from" in said
    assert steps.folder.read_posterior(0, "cyclic").kind == "snapshots"


def test_each_phase_records_the_kind_of_its_posterior(every_method):
    expected = {"anneal": "point", "dropout": "point", "swag": "gaussian"}
    expected |= dict.fromkeys(["cyclic", "sgld", "sghmc", "csgld", "csghmc"], "snapshots")
    folder = RunFolder(every_method)
    assert {name: folder.read_posterior(0, name).kind for name in expected} == expected


def test_status_counts_every_phase_and_method(every_method, command):
    status, said, _ = command("status", every_method, "--verify")
    assert (status, "8/8 done" in said, "17/17" in said) == (0, True, True)
    assert len(pd.read_csv(every_method / "members/000/csgld.csv")) == 4

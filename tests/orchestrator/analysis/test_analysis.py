"""What is made of stored predictions, against plain calculations from them."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score
from torch.utils.flop_counter import FlopCounterMode

from members import files
from members.errors import InputError
from members.likelihoods.averaging import mean_of
from orchestrator import pipeline
from orchestrator.actor.worker import Worker
from orchestrator.evaluator.surfaces import SurfacePoints, plane_of
from orchestrator.planning.loading import data_of
from orchestrator.store.runs import RunFolder
from tests.orchestrator.analysis.cases import NO_CHOICE, ONE_NETWORK, on_table
from tests.orchestrator.cases import EVERY_METHOD, TINY, birds, run_here, write_images
from tests.orchestrator.data.custom.programs import TAGGER, own


def table(folder, name):
    return pd.DataFrame(RunFolder(folder).read_analysis()[name])


def ensemble(folder, name, members=(0, 1)):
    return mean_of(RunFolder(folder).read_scored(name, m).prediction for m in members)


def score(folder, query):
    return RunFolder(folder).read_results()[0].query(query)["value"].item()


@pytest.fixture(scope="module")
def labels():
    return pipeline.prepare(TINY)[1].targets("test", 1)


def test_the_curve_over_size_averages_subsets_and_ends_at_the_tables_score(every_method, labels):
    curves = table(every_method, "by_size")
    alone = [-ensemble(every_method, "fge", [m])[-11:].log_prob(labels).mean() for m in (0, 1)]
    row = curves.query("method == 'fge' and members == 1 and severity == 5").iloc[0]
    expected = [2, np.mean(alone), np.min(alone), np.max(alone)]
    assert row[["subsets", "nll", "lowest", "highest"]].tolist() == pytest.approx(
        expected, rel=1e-5
    )
    results = pd.read_csv(every_method / "results.csv").query("metric == 'nll' and members == 2")
    np.testing.assert_allclose(curves.query("members == 2")["nll"], results["value"], rtol=1e-5)


def test_the_curve_over_draws_runs_from_single_draws_to_the_tables_score(every_method):
    curve = table(every_method, "by_draws").query("method == 'multiswag'").set_index("samples")
    each = [RunFolder(every_method).read_scored("multiswag", m).each[:11].exp() for m in (0, 1)]
    assert curve["nll"][1] == pytest.approx(float(-(sum(each) / 2).log().mean()), rel=1e-5)
    whole = "method == 'multiswag' and members == 2 and shift == 'none' and metric == 'nll'"
    assert curve["nll"][3] == pytest.approx(score(every_method, whole), rel=1e-5)


def test_a_difference_has_the_interval_of_scipys_paired_bootstrap(reference, tmp_path):
    assert table(reference, "differences")["low"].isna().all()  # It has too few test rows.
    methods = ["deep_ensemble", "multiswa"]
    evaluate = {"shifts": ["gaussian_noise"], "batch_size": 30}
    enough = {"data.test_examples": 30, "ensemble": {"members": 1, "methods": methods}}
    run_here(experiment := TINY.override(enough | {"evaluate": evaluate}), tmp_path)
    labels = pipeline.prepare(experiment)[1].targets("test", 1)
    first, other = (ensemble(tmp_path, name, [0]) for name in methods)
    found = table(tmp_path, "differences").query("metric == 'nll'").set_index("shift")
    for shift, starts in (("none", [0]), ("all_shifts", [43, 73])):
        rows = [slice(at, at + 30) for at in starts]
        gaps = np.mean([other[at].log_prob(labels) - first[at].log_prob(labels) for at in rows], 0)
        ends = stats.bootstrap([gaps], np.mean, method="percentile", random_state=0)
        assert found.loc[shift, ["value", "low", "high"]].tolist() == pytest.approx(
            [gaps.mean(), *ends.confidence_interval], abs=0.25 * ends.standard_error
        )


@pytest.mark.parametrize("batch_size", [2, 4])
def test_a_sentence_is_one_item_with_all_its_labelled_tokens(tmp_path, batch_size):
    data = pipeline.prepare(own(tmp_path, TAGGER, name="mine.py:Tagger"))[1]
    counts = [int((row >= 0).sum()) for _, tags in data.batches("test", 9) for row in tags]
    assert data.item_sizes("test", batch_size).tolist() == [n for n in counts if n]
    assert sum(counts) == len(data.targets("test", batch_size)) > 9


def test_a_batch_with_time_first_is_one_item(tmp_path):
    program = TAGGER.replace("pad_sequence(tags, True, -100)", "pad_sequence(tags, False, -100)")
    data = data_of(own(tmp_path, program.replace("Sentences(9)", "Sentences(12)")))
    assert data.item_sizes("test", 20).tolist() == [len(data.targets("test", 20))]


def test_the_validation_nll_is_that_of_the_validation_rows(reference):
    labels = pipeline.prepare(TINY)[1].targets("validation", 1)
    expected = -ensemble(reference, "multiswag")[11:24].log_prob(labels).mean()
    query = "method == 'multiswag' and members == 2 and metric == 'validation_nll'"
    assert score(reference, query) == pytest.approx(float(expected))


def test_costs_count_the_trunk_once_and_the_sweep_is_a_run_at_that_branchout(
    every_method, tmp_path
):
    model, counter = pipeline.prepare(TINY)[0].new_network().eval(), FlopCounterMode(display=False)
    with counter:
        model(torch.zeros(1, 1, 8, 8))
    branch = 1 - 2 * 64 * 9 * 16 / counter.get_total_flops()
    start = "members == 2 and metric == 'forward_passes' and method =="
    assert score(every_method, f"{start} 'multiswag'") == pytest.approx(2 * (1 + 2 * branch))
    assert score(every_method, f"{start} 'fge'") == 2 * 4
    assert (
        score(every_method, "members == 2 and metric == 'training_epochs' and method == 'fge'")
        == 12
    )

    later = {
        "swag.branchout": "fc",
        "ensemble.methods": ["multiswag"],
        "evaluate.surface_points": 0,
    }
    direct = run_here(EVERY_METHOD.override(later), tmp_path).query(
        "members == 2 and shift == 'none'"
    )
    sweep = table(every_method, "sweep").set_index("branchout")
    assert list(sweep.index) == ["layer2", "fc"]
    names = ["nll", "ece", "ece_log", "wasserstein_unimodal", "forward_passes"]
    np.testing.assert_allclose(
        sweep.loc["fc", names].astype(float), direct.set_index("metric")["value"][names], rtol=1e-4
    )


def test_a_surface_has_the_swa_weights_loss_at_its_centre_and_the_last_weights(
    every_method, labels
):
    surfaces = RunFolder(every_method).read_analysis()["surfaces"]
    swa = float(-ensemble(every_method, "multiswa", [0])[:11].log_prob(labels).mean())
    assert surfaces["principal"]["test"][1][1] == pytest.approx(swa, rel=1e-4)
    assert len({loss for row in surfaces["swa"]["train"] for loss in row}) == 9
    posterior = RunFolder(every_method).read_posterior(0, "swag")
    newest = posterior.mean["fc.weight"] + posterior.deviations["fc.weight"][0]
    torch.testing.assert_close(posterior.last["fc.weight"], newest)
    assert posterior.last.keys() == posterior.mean.keys()


def test_a_surfaces_rows_are_along_y(every_method):
    (plan, data), folder = pipeline.prepare(EVERY_METHOD), RunFolder(every_method)
    plane, stored = (
        plane_of("swa", plan, folder.storage, 0),
        folder.read_analysis()["surfaces"]["swa"],
    )
    corner = replace(plane, xs=stored["xs"][2:], ys=stored["ys"][:1])
    worker = Worker(data, folder.storage, torch.device("cpu"))
    found = SurfacePoints(plan, "swa", 0, range(1))._losses(worker, corner)
    assert found[0].tolist() == pytest.approx(
        [stored[s][0][2] for s in ("train", "test")], rel=1e-4
    )


def test_the_examples_are_the_surest_and_the_least_sure(reference, labels):
    examples = RunFolder(reference).read_analysis()["examples"]
    confidence, chosen = ensemble(reference, "multiswag")[:11].mean.max(-1)
    for kind, row in (("most", confidence.argmax()), ("least", confidence.argmin())):
        one = examples[kind][0]
        assert (one["row"], one["label"], one["truth"]) == (row, f"{chosen[row]}", f"{labels[row]}")
        assert one["interval"][0] < confidence[row] < one["interval"][1]


def test_a_second_test_set_is_matched_by_name_and_its_other_classes_are_strange(tmp_path):
    images = write_images(tmp_path / "first", {"automobile": 8, "Big_cat": 8, "dog": 8})
    other = write_images(tmp_path / "other/test", {"car": 2, "big cat": 3, "monkey": 4}, (12, 12))
    write_images(tmp_path / "other/train", {"car": 1, "dog": 1})
    overrides = {"data.source": images, "evaluate.second_test": other.parent, "evaluate.shifts": []}
    experiment, out = TINY.override(overrides), tmp_path / "run"
    run_here(experiment, out)
    data = pipeline.prepare(experiment)[1]
    labels = data.targets("second_test", 1)
    assert (
        sorted(data.likelihood.classes[at] for at in labels) == ["Big_cat"] * 3 + ["automobile"] * 2
    )
    assert "training lacks: monkey" in data.notes[-1]
    whole, start = ensemble(out, "multiswag"), "method == 'multiswag' and members == 2 and"
    nll = float(-whole[-9:-4].log_prob(labels).mean())
    assert score(out, f"{start} shift == 'second_test' and metric == 'nll'") == pytest.approx(nll)
    expected = roc_auc_score([0] * 5 + [1] * 4, torch.cat([whole.total[:5], whole.total[-4:]]))
    assert score(out, f"{start} shift == 'ood' and metric == 'auroc'") == pytest.approx(expected)

    write_images(other, {"dog": 1})
    with pipeline.opened(experiment, out) as steps:
        assert not steps.folder.has_prediction("multiswag", 0)
    loose = write_images(tmp_path / "loose", {"": 7})
    assert pipeline.prepare(experiment.override({"evaluate.ood": loose}))[1].rows("ood") == 7
    for source, message in [
        (loose, "no subfolders of images"),
        ("digits", "none of its classes"),
        (out / "results.csv", "must be images"),
        ("a.csv", "a.csv does not exist$"),
        ("stl-10", "did you mean 'stl10'"),
        (images, "is data.source itself"),
    ]:
        with pytest.raises(InputError, match=f"^evaluate.second_test: .*{message}"):
            pipeline.prepare(experiment.override({"evaluate.second_test": source}))


@pytest.mark.parametrize(
    ("key", "layout", "packed"),
    [
        ("second_test", {"test/a": 2, "test/b": 1}, False),
        ("second_test", {"train/a": 5, "train/b": 5, "val/a": 2, "val/b": 1}, False),
        ("second_test", {"train/a": 2, "train/b": 1}, True),
        ("second_test", {"a": 2, "b": 1, "train": 4, "test": 4}, False),
        ("second_test", {"a": 3}, True),
        ("ood", {"2023/may": 1, "2023/june": 1, "2024/may": 1, "2024/june": 0}, False),
        ("second_test", {"train/a": 5, "val/a": 3, "test": 4}, False),
        ("ood", {"train": 5, "test": 3, "meta": 0}, False),
        ("ood", {"cars": 2, "test_tubes/glass": 1}, False),
        ("ood", {"": 2, "test": 1}, False),
    ],
)
def test_other_images_may_be_laid_out_as_people_keep_them(tmp_path, key, layout, packed):
    other = write_images(tmp_path / "other", layout)
    other = shutil.make_archive(other, "zip", other) if packed else other
    images = write_images(tmp_path / "first", {"a": 6, "b": 6})
    experiment = TINY.override({"data.source": images, f"evaluate.{key}": other})
    assert pipeline.prepare(experiment)[1].rows(key) == 3
    assert key not in pipeline.prepare(experiment.override([f"evaluate.{key}="]))[1].sizes


@pytest.mark.slow_cases
@pytest.mark.parametrize("target", ["kind", "grams"])
def test_other_tables_are_read_as_the_training_table_was(tmp_path, target):
    birds(30, seed=3).iloc[:, ::-1].rename(columns=str.upper).to_csv(
        tmp_path / "later.csv", sep=";", decimal=",", index=False
    )
    birds(20, seed=4).assign(wing=900).drop(columns=target).to_csv(
        tmp_path / "odd.csv", index=False
    )
    birds(30, seed=3).to_csv(tmp_path / "plain.csv", index=False)
    paths = {"evaluate.second_test": tmp_path / "later.csv", "evaluate.ood": tmp_path / "odd.csv"}
    experiment = on_table(tmp_path, target=target).override(
        paths | NO_CHOICE | {"ensemble.methods": ["multiswag"]}
    )
    plain = experiment.override({"evaluate.second_test": tmp_path / "plain.csv"})
    assert pipeline.prepare(experiment)[1].extras == pipeline.prepare(plain)[1].extras
    results = run_here(experiment, tmp_path / "run").query("method == 'multiswag' and members == 2")
    scores = results.set_index(["shift", "metric"])["value"]
    assert set(scores["ood"].index) == {"auroc", "fpr95", "auroc_epistemic", "fpr95_epistemic"}
    if target == "kind":
        assert scores["second_test", "accuracy"] > 0.8
    else:
        assert scores["second_test", "rmse"] < 0.5 * birds()["grams"].std()
        assert scores["ood", "auroc_epistemic"] == 1


def checks(experiment, out):
    run_here(experiment, out)
    return {one["check"]: one for one in RunFolder(out).read_analysis()["health"]}


@pytest.fixture
def healthy(tmp_path):
    alone = {"ensemble.methods": ["multiswag"], "data.validation_fraction": 0.3}
    return on_table(tmp_path, birds(150), target="grams").override(alone | NO_CHOICE)


@pytest.mark.slow_cases
@pytest.mark.parametrize(
    ("overrides", "expected", "remedy"),
    [
        ({}, [], ""),
        ({"swag.lr": 1e-6}, ["still"], "Raise swag.lr from 1e-06"),
        ({"swag.scale": 300.0}, ["wild_draws"], "Lower swag.scale"),
        ({"swag.rank": 6, "swag.snapshot_every": 3}, ["few_snapshots"], "snapshot_every = 2"),
        (
            {"data.test_examples": 29, "ensemble.methods": ["deep_ensemble", "multiswa"]},
            ["few_test_rows"],
            "multiswag repeat",
        ),
        ({"evaluate.coverage": 0.999}, ["few_rows"], "lower evaluate.coverage"),
        (
            {
                "ensemble.methods": ["multiswag", "multiswa"],
                "evaluate.samples": 1,
                "swag.scale": 0.01,
            },
            ["few_draws"],
            "samples=20",
        ),
    ],
)
def test_each_fault_is_found_alone_with_its_remedy(healthy, tmp_path, overrides, expected, remedy):
    # With the default network, some of these faults bring a second finding.
    found = checks(healthy.override(overrides | {"model.name": "mlp"}), tmp_path / "run")
    assert list(found) == expected
    assert all(remedy in one["remedy"] for one in found.values())


def test_a_clear_lead_needs_no_more_draws_and_noise_is_unlearned(healthy, tmp_path):
    apart = {
        "ensemble.methods": ["multiswag", "mc_dropout"],
        "ensemble.members": 1,
        "dropout.rate": 0.3,
        "evaluate.samples": 20,
    }
    assert "few_draws" not in checks(healthy.override(apart), tmp_path / "apart")
    noise = birds(150).assign(grams=np.random.default_rng(1).normal(size=150))
    assert "unlearned" in checks(
        on_table(tmp_path, noise, target="grams").override(ONE_NETWORK), tmp_path / "noise"
    )


def test_one_faulty_test_row_is_found(healthy, tmp_path):
    table = birds(150).assign(part=np.where(np.arange(150) < 40, "test", "train"))
    table.loc[7, "grams"] *= 3
    table.to_csv(tmp_path / "birds.csv", index=False)
    assert "outlier" in checks(
        healthy.override(ONE_NETWORK | {"data.split_column": "part"}), tmp_path / "run"
    )


def test_members_from_one_checkpoint_are_near_copies(healthy, tmp_path, command):
    run_here(healthy.override(ONE_NETWORK), tmp_path / "first")
    weights = files.read(tmp_path / "first/members/000/pretrain.safetensors", "checkpoint")[0]
    torch.save(weights["model"], tmp_path / "one.pt")
    again = {"model.checkpoints": [tmp_path / "one.pt"], "train.epochs": 0, "swag.lr": 1e-5}
    found = checks(healthy.override(again), tmp_path / "run")["copies"]
    assert "its own checkpoint" in found["remedy"]
    assert f"Health: {found['finding']} Remedy: {found['remedy']}" in command("report", "run")[1]
    assert found["finding"] in (tmp_path / "run/report.html").read_text()


def test_a_damaged_analysis_is_named_and_written_again(reference, finished, command):
    (finished / "analysis.json").write_text(json.dumps({}))
    for step in ("report", "status"):
        status, out, said = command(step, finished)
        assert (status, "analysis.json is missing or damaged" in out + said) == (2, True)
    assert command("evaluate", finished)[0] == 0
    assert (finished / "analysis.json").read_bytes() == (reference / "analysis.json").read_bytes()

"""Distilling a run, recalibrating a predictor, and choosing rows to label."""

import hashlib
import pickle
import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch

from members.data.preprocessing.images import ImageFormat
from members.errors import InputError
from members.likelihoods.classification import MAX_SCORE
from multiswag import Predictor, export
from orchestrator.deploy import distilling, inputs, work
from tests.orchestrator.cases import (
    TINY,
    birds,
    contents,
    on_table,
    run_here,
    with_own_network,
    write_images,
)
from tests.orchestrator.hub_models import questions, write_text_model

TARGETS = {"kind": "kind", "grams": "grams", "two": ["grams", "wing"], "labels": ["big", "laying"]}
QUICK = "--made-up", 500, "--steps", 60


def flock(rows, seed=0):
    """Birds whose kinds overlap, and which have two labels too."""
    table = birds(rows, seed)
    table["wing"] = (table["grams"] / 100 + np.random.default_rng(seed).normal(0, 2, rows)).round(2)
    return table.assign(big=(table["grams"] > 2600) * 1, laying=(table["eggs"] > 2) * 1)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Gives the folder that has a `run` and its `model`, for one of `TARGETS`."""
    folders = {}

    def folder(name):
        if name not in folders:
            folders[name] = root = tmp_path_factory.mktemp(name)
            ignored = ["big", "laying", "grams"]
            ignored = [one for one in ignored if one not in TARGETS[name]]
            data = {"target": TARGETS[name], "ignore": ignored, "validation_fraction": 0.25}
            settings = {"model.name": "tabular", "train.epochs": 6, "swag.scale": 0.5}
            run_here(on_table(root, flock(400), **data).override(settings), root / "run")
            export(root / "run", root / "model")
        return folders[name]

    return folder


def held(predictor, table, name):
    targets = table[TARGETS[name]]
    if name == "kind":
        targets = targets.map(predictor.classes.index)
    return predictor.calibration.held(predictor.predict(table), torch.tensor(targets.to_numpy()))


def changed(rows, seed):
    """The same inputs, with targets that are far noisier."""
    table, generator = flock(rows, seed), np.random.default_rng([1, seed])
    is_mixed = generator.random(rows) < 0.4
    for name in ("kind", "big", "laying"):
        table[name] = table[name].mask(is_mixed, generator.permutation(table[name]))
    return table.assign(grams=table["grams"] + generator.normal(0, 600, rows))


@pytest.mark.parametrize("name", TARGETS)
def test_calibrate_restores_coverage_and_changes_no_weight(trained, command, tmp_path, name):
    model, before = trained(name) / "model", contents(trained(name))
    changed(1500, 1).to_csv("fresh.csv", index=False)
    status, _, said = command("calibrate", model, "fresh.csv", "--out", "new")
    assert status == 0 and "The old 95% bounds held" in said, said
    old, new, later = Predictor.load(model), Predictor.load("new"), changed(2000, 2)
    assert held(old, later, name) < 0.9 and 0.93 < held(new, later, name) < 0.975
    assert contents(tmp_path / "new/weights") == contents(model / "weights")
    assert new.bundle.reference.rows == 1500 and not new.drift(later)
    assert contents(trained(name)) == before


@pytest.mark.parametrize("name", TARGETS)
def test_updates_follow_a_change_and_survive_saving(trained, tmp_path, name):
    predictor, shares = Predictor.load(trained(name) / "model"), []
    for seed in range(25):
        shares.append(held(predictor, batch := changed(60, seed), name))
        assert predictor.update(batch, batch[TARGETS[name]]) is predictor
    assert shares[0] < 0.92 < np.mean(shares[3:]) < 0.98
    for copied in (
        Predictor.load(export(predictor, tmp_path / "m")),
        pickle.loads(pickle.dumps(predictor)),
    ):
        assert copied.bundle.tracks == predictor.bundle.tracks
        assert held(copied, batch, name) == held(predictor, batch, name)


def test_calibrate_reads_a_spreadsheets_file_as_a_clean_one_and_adapts_as_update(trained, command):
    model, table = trained("grams") / "model", changed(200, 1).round(2)
    table.loc[::7, "grams"] = np.nan
    table.rename(columns=str.upper).to_csv("eu.csv", index=False, sep=";", decimal=",")
    assert command("calibrate", model, "eu.csv", "--out", "new", "--adaptive")[0] == 0
    expected = Predictor.load(model).update(table, table["grams"]).bundle
    assert Predictor.load("new").bundle.fitted_entries() == expected.fitted_entries()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table[:5], "needs 19 labelled rows; got 5"),
        (lambda table: table.drop(columns="kind"), "lacks the target 'kind'"),
        (lambda table: pd.concat([table, table[:1].assign(ring_id="Total")]), "line 52"),
        (lambda table: table.assign(kind=""), "no row has a target"),
        (lambda table: table.replace("tern", "emu"), "line 4 has the class 'emu'"),
    ],
)
def test_calibrate_refuses_bad_rows_and_writes_nothing(trained, command, tmp_path, change, message):
    change(flock(50)).to_csv("bad.csv", index=False)
    status, _, said = command("calibrate", trained("kind") / "model", "bad.csv", "--out", "new")
    assert status == 2 and message in said and not (tmp_path / "new").exists()


def test_an_update_with_bad_targets_changes_nothing(trained):
    predictor, table = Predictor.load(trained("grams") / "model"), flock(30)
    before = predictor.bundle
    for targets, message in ((table["grams"][:5], "shaped"), (table, "one column")):
        with pytest.raises(InputError, match=message):
            predictor.update(table, targets)
    assert predictor.bundle is before


def days(first, count, rows_a_day=1):
    dates = pd.date_range("2020-01-01", periods=first + count)[first:].repeat(rows_a_day)
    return flock(len(dates), first)[["wing", "grams"]].assign(day=dates)


@pytest.fixture(scope="module")
def dated(tmp_path_factory):
    root, data = tmp_path_factory.mktemp("dated"), {"validation_fraction": 0.25, "missing": [-9999]}
    experiment = on_table(root, days(0, 200, 2), target="grams", **data)
    run_here(experiment.override({"model.name": "tabular", "train.epochs": 4}), root / "run")
    return export(root / "run", root / "m")


def test_later_dates_are_answered_once_abstention_has_followed_enough_of_them(dated):
    predictor = Predictor.load(dated, abstain=1000)

    def passed_on_after(first):
        predictor.update(fresh := days(first, 10, 20), fresh["grams"])
        return predictor.abstains(predictor.predict(days(first + 10, 10, 20))).double().mean()

    with pytest.warns(UserWarning, match="outside"):
        shares = [passed_on_after(first) for first in (600, 610, 620, 630, 900)]
    assert shares[0] == shares[1] == shares[4] == 1 and max(shares[2:4]) < 0.1


@pytest.mark.filterwarnings("ignore:.*outside")
@pytest.mark.parametrize("empty", [np.nan, -9999])
def test_rows_without_a_target_change_no_update(dated, empty):
    fresh = days(600, 300)
    few = Predictor.load(dated).update(fresh[:30], fresh["grams"][:30])
    every = Predictor.load(dated).update(fresh, fresh["grams"].mask(fresh.index >= 30, empty))
    assert every.bundle.bounds.later == few.bundle.bounds.later
    assert every.calibration.threshold == pytest.approx(few.calibration.threshold)


@pytest.mark.filterwarnings("ignore:.*outside")
@pytest.mark.parametrize("rows", [1, 5, 30])
def test_a_mistyped_year_gives_no_bounds_to_the_years_before_it(dated, rows):
    predictor, mistyped = Predictor.load(dated), days(700, rows)
    mistyped.loc[0, "day"] = pd.Timestamp("2120-01-01")
    for fresh in (days(600, 100), mistyped):
        predictor.update(fresh, fresh["grams"])
    assert predictor.predict(days(800, 5)).lower.isnan().all()
    assert predictor.predict(days(700, 5).assign(wing=26.0)).lower.isfinite().all()


def test_updates_give_bounds_to_the_dates_that_follow_them_and_to_no_others(dated):
    predictor, fresh = Predictor.load(dated), days(600, 40)
    with pytest.warns(UserWarning, match="far outside"):
        assert predictor.predict(days(640, 5)).lower.isnan().all()
        predictor.update(fresh, fresh["grams"])
        assert predictor.predict(soon := days(640, 5).assign(wing=26.0)).lower.isfinite().all()
        assert predictor.predict(soon.assign(day="2023-01-01")).lower.isnan().all()


@pytest.mark.parametrize("name", TARGETS)
def test_a_student_is_one_network_that_predicts_like_its_ensemble(trained, command, name):
    flock(50, 3).to_csv("more.csv", index=False)
    more = "--unlabelled", "more.csv", "--made-up", 3000, "--steps", 200
    status, printed, said = command("distill", trained(name) / "run", "--out", "one", *more)
    assert status == 0 and "On 80 test rows" in printed, said
    student, teacher = Predictor.load("one"), Predictor.load(trained(name) / "model")
    ours, theirs = student.predict(table := flock(1000, 4)), teacher.predict(table)
    assert (
        student.bundle.draws == 1 and student.columns(ours).keys() == teacher.columns(theirs).keys()
    )
    assert ((ours.mean - theirs.mean).abs().mean(0) < 0.25 * theirs.mean.std(0)).all()
    assert np.corrcoef(ours.epistemic.flatten().log(), theirs.epistemic.flatten().log())[0, 1] > 0.4
    assert held(student, table, name) > 0.88 and student.drift(table.assign(eggs=9))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "error"), [("kind", 0.4), ("grams", 900)])
def test_a_student_has_a_graph_and_abstains(trained, command, tmp_path, name, error):
    options = "--format", "onnx", "--abstain", error, *QUICK
    status, _, said = command("distill", trained(name) / "run", "--out", "one", *options)
    assert status == 0 and (tmp_path / "one/model.onnx").exists(), said
    assert Predictor.load("one").bundle.threshold.kept > 0.5


def test_select_picks_unfamiliar_rows_however_the_pool_is_cut(trained, command, monkeypatch):
    model, pool = trained("grams") / "model", flock(300, 5).drop(columns="grams")
    pool.loc[[17, 170], ["wing", "eggs"]] = [60, 40], [-5, -30]
    pool.to_csv("pool.csv", index=False)
    known = "--labelled", trained("grams") / "birds.csv"
    assert command("select", model, "pool.csv", "--rows", 8, "--out", "all.csv", *known)[0] == 0
    picks = pd.read_csv("all.csv")
    assert list(picks) == ["ring_id", "line", "uncertainty"] and picks["line"].is_unique
    assert picks["ring_id"].tolist() == pool["ring_id"][picks["line"] - 2].tolist()
    assert {19, 172} <= set(picks["line"]) and len(picks) == 8
    monkeypatch.setattr(inputs, "chunk_rows", lambda _: 50)
    monkeypatch.setattr(work, "TABLE_CHUNKS", 1)
    assert command("select", model, "pool.csv", "--rows", 8, "--out", "cut.csv", *known)[0] == 0
    pd.testing.assert_frame_equal(pd.read_csv("cut.csv"), picks, rtol=1e-3)
    assert "only 300" in command("select", model, "pool.csv", "--rows", 999, "--out", "o.csv")[2]
    assert "overwrite" in command("select", model, "pool.csv", "--rows", 1, "--out", "pool.csv")[2]


@pytest.mark.parametrize("chunk", [1, 50])
def test_select_leaves_out_rows_without_any_input(trained, command, monkeypatch, chunk):
    monkeypatch.setattr(inputs, "chunk_rows", lambda _: chunk)
    model, pool = trained("grams") / "model", flock(9, 5).astype(object)
    pool.loc[[0, 4]] = "-"
    pool.loc[[0, 4], ["coast", "kind"]] = ""
    pool.to_csv("pool.csv", index=False)
    said = command("select", model, "pool.csv", "--rows", 9, "--out", "picks.csv")[2]
    assert "2 row(s) have no input, and are left out. See line 2, line 6" in said
    picks = pd.read_csv("picks.csv").sort_values("line")
    assert picks["line"].tolist() == [3, 4, 5, 7, 8, 9, 10]
    assert picks["ring_id"].tolist() == pool["ring_id"].drop([0, 4]).tolist()
    pool.loc[[0, 4]].to_csv("none.csv", index=False)
    status, _, said = command("select", model, "none.csv", "--rows", 1, "--out", "o.csv")
    assert status == 2 and "none.csv: no row has an input" in said


@pytest.mark.slow
def test_select_on_ray_gives_the_same_picks(trained, cluster, tmp_path):
    from orchestrator.cli.later import select

    flock(300, 5).to_csv(pool := tmp_path / "pool.csv", index=False)
    for name, workers in (("here.csv", None), ("ray.csv", 2)):
        select(trained("kind") / "model", pool, 9, tmp_path / name, workers=workers, device="cpu")
    pd.testing.assert_frame_equal(*(pd.read_csv(tmp_path / one) for one in ("here.csv", "ray.csv")))


def test_images_are_distilled_recalibrated_and_selected(command, tmp_path):
    write_images(tmp_path / "photos", {"cat": 60, "dog": 60})
    data = {"source": tmp_path / "photos", "validation_fraction": 0.3}
    run_here(
        TINY.override({"data": data, "evaluate.shifts": [], "train.lr": 0.01}), tmp_path / "run"
    )
    assert command("distill", "run", "--out", "one", "--unlabelled", "photos/cat", *QUICK)[0] == 0
    shutil.rmtree("run")
    assert "on 120 targets" in command("calibrate", "one", "photos", "--out", "two")[2]
    assert command("select", "two", "photos", "--rows", 3, "--out", "picks.csv")[0] == 0
    picks = pd.read_csv("picks.csv")
    assert list(picks) == ["file", "uncertainty"] and picks["file"].str.match("cat/|dog/").all()
    assert Predictor.load("two").predict("photos/cat/0.png").epistemic > 0


@pytest.mark.slow
def test_adapters_are_distilled_onto_the_same_frozen_weights(command, tmp_path, monkeypatch):
    monkeypatch.setattr(distilling, "Trainer", trainer := Mock(wraps=distilling.Trainer))
    model = {"name": write_text_model(tmp_path / "bert"), "lora": 2}
    experiment = on_table(
        tmp_path, table := questions(150), text="question", validation_fraction=0.3
    )
    run_here(experiment.override({"model": model, "train.epochs": 2}), tmp_path / "run")
    status, _, said = command("distill", "run", "--out", "one", "--unlabelled", "birds.csv", *QUICK)
    assert status == 0, said
    assert trainer.call_args.kwargs["loss"].keywords["temperature"] == 3
    student, teacher = Predictor.load("one"), Predictor.load(export("run", "all"))
    assert student.bundle.base == teacher.bundle.base is not None
    assert (student.predict(table).mean - teacher.predict(table).mean).abs().mean() < 0.15
    assert command("calibrate", "one", "birds.csv", "--out", "two")[0] == 0
    table.assign(question=table["question"].mask(table.index > 1, "")).to_csv("pool.csv")
    assert command("select", "two", "pool.csv", "--rows", 3, "--out", "picks.csv")[0] == 0
    assert set(pd.read_csv("picks.csv")["line"]) == {2, 3}


def test_a_few_fresh_rows_never_narrow_the_bounds(trained):
    predictor, table = Predictor.load(trained("grams") / "model"), flock(300, 6)
    before, easy = predictor.calibration.threshold, predictor.predict(table).mean
    assert predictor.update(table[:20], easy[:20], all_new=True).calibration.threshold == before
    assert predictor.update(table[20:], easy[20:], all_new=True).calibration.threshold < before / 2


@pytest.mark.parametrize("name", ["grams", "two"])
def test_bounds_narrow_once_they_have_had_to_widen(trained, name):
    predictor = Predictor.load(trained(name) / "model")
    before = predictor.calibration.of_target(0).threshold

    def threshold_after(error, batches):
        for seed in range(batches):
            mean = predictor.predict(batch := flock(100, seed)).mean
            truth = torch.tensor(batch[TARGETS[name]].to_numpy())
            predictor.update(batch, mean + error * (truth - mean))
        return predictor.calibration.of_target(0).threshold

    assert threshold_after(0.3, 5) == before
    assert threshold_after(1.5, 5) > before
    assert threshold_after(0.3, 40) < 0.7 * before


def test_calibrate_fits_abstention_to_the_fresh_rows(trained, command):
    export(Predictor.load(trained("grams") / "model"), "old", abstain=400)
    changed(1000, 1).to_csv("fresh.csv", index=False)
    assert "no error as low as 400" in command("calibrate", "old", "fresh.csv", "--out", "new")[2]
    assert command("calibrate", "old", "fresh.csv", "--out", "new", "--abstain", 900)[0] == 0
    assert Predictor.load("new").bundle.threshold.bound > 550


@pytest.mark.parametrize("name", TARGETS)
def test_calibrate_refuses_the_rows_that_trained_however_they_are_saved(trained, command, name):
    old = pd.read_csv(trained(name) / "birds.csv", keep_default_na=False, dtype=str)
    pd.concat([flock(50, 1), old[::-1]]).iloc[:, ::-1].to_csv("all.tsv", index=False, sep="\t")
    for more in ((), ("--adaptive",)):
        status, _, said = command(
            "calibrate", trained(name) / "model", "all.tsv", "--out", "n", *more
        )
        assert status == 2 and "the model trained on roughly" in said


@pytest.fixture(scope="module", params=["plain", "stream", "group"])
def memorised(request, tmp_path_factory):
    """A predictor of noise, which is far too sure of the rows that it trained on."""
    root, generator = tmp_path_factory.mktemp(request.param), np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(300, 21)).round(3)).add_prefix("x")
    data = {"stream": {"stream": True}, "group": {"group": "nest"}}.get(request.param, {})
    given = table.assign(nest=np.arange(300) // 2) if "group" in data else table
    experiment = on_table(root, given, target="x0", validation_fraction=0.2, **data)
    settings = {"train.epochs": 60, "train.lr": 0.01, "train.weight_decay": 0, "swag.scale": 0.1}
    run_here(experiment.override(settings), root / "run")
    model = export(root / "run", root / "m", abstain=5)
    errors = (Predictor.load(model).predict(table).mean - torch.tensor(table["x0"])).abs()
    return model, table.iloc[errors.argsort()]


def test_rows_that_may_have_trained_make_nothing_more_confident(memorised, command):
    model, easiest = memorised[0], memorised[1][:40]
    # Neither rows without targets nor a few that get no bounds make them pass as new.
    unlabelled = pd.concat([easiest * (1 + at / 1000) for at in range(1, 50)]).assign(x0=np.nan)
    outside = easiest[:4].assign(x1=1000.0)
    pd.concat([easiest, unlabelled, outside]).to_csv("mixed.csv", index=False)
    assert "No bound is narrowed" in command("calibrate", model, "mixed.csv", "--out", "mixed")[2]
    easiest.to_csv("easy.csv", index=False)
    status, _, said = command("calibrate", model, "easy.csv", "--out", "new")
    assert status == 0 and "No bound is narrowed" in said, said
    old, new = Predictor.load(model).bundle, Predictor.load("new").bundle
    for name in ("calibration", "bounds", "temperature"):
        assert getattr(new, name) == getattr(old, name)
    assert new.threshold.bound > 0.9 * min(one[2] for one in old.risks.thresholds)
    assert new.reference.rows == 40 and not Predictor.load("new").drift(easiest)
    assert command("calibrate", model, "easy.csv", "--out", "sure", "--all-new")[0] == 0
    assert Predictor.load("sure").calibration.threshold < old.calibration.threshold / 2


def test_a_rounded_copy_of_the_training_rows_narrows_nothing(memorised, command):
    (model, table), old = memorised, Predictor.load(memorised[0]).bundle
    copies = pd.concat([table[:200].round(2) + at / 1000 for at in range(3)]).sample(frac=1)
    copies.to_csv("copy.csv", index=False)
    for at, more in enumerate([(), ("--adaptive",)]):
        said = command("calibrate", model, "copy.csv", "--out", f"doubt{at}", *more)[2]
        assert "add --all-new" in said
        assert command("calibrate", model, "copy.csv", "--out", at, "--all-new", *more)[0] == 0
        assert Predictor.load(str(at)).calibration.threshold < old.calibration.threshold / 2
    batched, reloaded = Predictor.load(model), Predictor.load("doubt1")
    for at in range(0, 600, 20):
        batched.update(batch := copies[at : at + 20], batch["x0"])
    reloaded.update(batch, batch["x0"]).update(batch, batch["x0"], all_new=True)
    for new in (Predictor.load("doubt0"), Predictor.load("doubt1"), batched, reloaded):
        assert new.calibration.threshold == old.calibration.threshold
        assert new.bundle.bounds == old.bounds
    sure = batched.update(copies, copies["x0"], all_new=True)
    assert sure.calibration.threshold < old.calibration.threshold / 2


@pytest.mark.parametrize("name", TARGETS)
def test_rows_in_doubt_widen_the_bounds_that_miss_them_and_narrow_no_other(trained, command, name):
    old = Predictor.load(trained(name) / "model")
    fresh, later = changed(1500, 1), changed(2000, 2)
    if name == "two":
        fresh["wing"] = old.predict(fresh).mean[:, 1].numpy()
    fresh.to_csv("fresh.csv", index=False)
    assert command("calibrate", export(old, "old"), "fresh.csv", "--out", "new")[0] == 0
    new = Predictor.load("new")
    assert held(old, later, name) < 0.9 and not new.drift(later)
    if name == "two":
        (grams, wing), before = new.calibration.by_target, old.calibration.by_target
        assert grams > 2 * before[0] and wing == before[1]
    else:
        assert 0.93 < held(new, later, name) < 0.975
    if name == "kind":
        assert min(np.subtract(new.calibration.by_class, old.calibration.by_class)) == 0
    if name == "grams":
        assert new.bundle.temperature > (old.bundle.temperature or 1)


@pytest.mark.parametrize("labels", [0, 18])
def test_a_target_or_class_with_too_few_fresh_rows_keeps_its_bounds(trained, command, labels):
    fresh = changed(600, 1)
    is_cut = fresh["kind"].eq("tern") & (fresh["kind"].eq("tern").cumsum() > labels)
    fresh[~is_cut].to_csv("kind.csv", index=False)
    fresh.assign(grams=fresh["grams"][:labels]).to_csv("two.csv", index=False)
    old, new = {}, {}
    for name in ("kind", "two"):
        assert command("calibrate", trained(name) / "model", f"{name}.csv", "--out", name)[0] == 0
        old[name], new[name] = (Predictor.load(one) for one in (trained(name) / "model", name))
    assert new["kind"].calibration.by_class[2] == old["kind"].calibration.by_class[2] < MAX_SCORE
    assert new["two"].calibration.by_target[0] == old["two"].calibration.by_target[0]
    assert new["two"].bundle.bounds.reach[0] == old["two"].bundle.bounds.reach[0]


def test_bounds_are_empty_if_a_few_rows_miss_by_more_than_a_score_can_tell(trained, command):
    (far := flock(60, 8)).assign(grams=far["grams"] + 1e6).to_csv("far.csv", index=False)
    model = trained("grams") / "model"
    assert command("calibrate", model, "far.csv", "--out", "new", "--all-new")[0] == 0
    new = Predictor.load("new")
    assert new.calibration.threshold is None and new.predict(far).upper.isnan().all()
    with pytest.raises(InputError, match="all_new=True"):
        new.update(far, far["grams"] + 1e6, all_new=True).update(far, far["grams"])


def test_calibrate_gives_later_dates_bounds_that_are_no_narrower(dated, command):
    days(600, 40).to_csv("later.csv", index=False)
    assert command("calibrate", dated, "later.csv", "--out", "a")[0] == 0
    new, old = Predictor.load("a"), Predictor.load(dated)
    assert new.calibration.threshold >= old.calibration.threshold
    with pytest.warns(UserWarning, match="outside"):
        assert new.predict(soon := days(640, 5).assign(wing=26.0)).lower.isfinite().all()
        assert old.predict(soon).lower.isnan().all()


def test_rows_that_are_said_to_be_new_narrow_the_bounds(trained, command):
    old, table = Predictor.load(model := trained("grams") / "model"), flock(1000, 6)
    calm = (old.predict(table).mean.numpy() + table["grams"]) / 2
    table.assign(grams=calm).to_csv("calm.csv", index=False)
    assert command("calibrate", model, "calm.csv", "--out", "new", "--all-new")[0] == 0
    assert held(old, table.assign(grams=calm), "grams") > 0.99
    assert 0.94 < held(Predictor.load("new"), table.assign(grams=calm), "grams") < 0.96


def test_a_predictor_without_bounds_gets_them_only_from_new_rows(trained, command):
    old = Predictor.load(trained("grams") / "model")
    old.bundle = replace(old.bundle, calibration=None)
    export(old, "old")
    flock(100, 6).to_csv("fresh.csv", index=False)
    for more in ((), ("--adaptive",)):
        status, _, said = command("calibrate", "old", "fresh.csv", "--out", "new", *more)
        assert status == 2 and "add --all-new" in said
    with pytest.raises(InputError, match="no bounds to fall back on"):
        old.update(flock(100, 6), flock(100, 6)["grams"])
    assert command("calibrate", "old", "fresh.csv", "--out", "new", "--all-new")[0] == 0
    assert Predictor.load("new").calibration.threshold


def test_abstention_follows_the_updates_even_if_no_row_is_then_sure_enough(trained, command):
    predictor = Predictor.load(trained("grams") / "model", abstain=400)
    worse, calm = changed(1000, 1), flock(5000, 2)
    assert not predictor.abstains(predictor.predict(worse)).all()
    export(predictor.update(worse, worse["grams"]), "passing")
    assert (saved := Predictor.load("passing", abstain=400)).abstains(saved.predict(worse)).all()
    worse.to_csv("worse.csv", index=False)
    assert command("calibrate", "passing", "worse.csv", "--out", "new", "--adaptive")[0] == 0
    assert not saved.update(calm, calm["grams"]).abstains(saved.predict(calm)).all()


def test_a_student_that_cannot_meet_the_wanted_error_is_kept(trained, command, monkeypatch):
    def forget(model, *_):
        for weight in model.parameters():
            weight.data.zero_()

    monkeypatch.setattr(distilling, "_train", forget)
    arguments = "--out", "one", "--abstain", 400, *QUICK
    status, _, said = command("distill", trained("grams") / "run", *arguments)
    assert status == 2 and "is written to one, but does not abstain" in said, said
    assert Predictor.load("one").bundle.abstain is None


def test_a_students_temperature_follows_the_weights_of_the_rows(command, tmp_path):
    """The rows that count are far noisier than the others, and the inputs cannot tell which."""
    table, generator = flock(1200)[["wing"]].dropna(), np.random.default_rng(0)
    counts = generator.random(len(table)) < 0.5
    noise = generator.normal(size=len(table)) * np.where(counts, 10, 1)
    table = table.assign(grams=noise, weight=np.where(counts, 1, 0.01))
    data = {"target": "grams", "weight": "weight", "validation_fraction": 0.4}
    run_here(on_table(tmp_path, table, **data).override({"model.name": "tabular"}), "run")
    assert command("distill", "run", "--out", "one", *QUICK)[0] == 0
    assert Predictor.load("one").predict(table).total.sqrt().mean() == pytest.approx(10, rel=0.15)


def test_a_streamed_table_is_distilled(command, tmp_path):
    experiment = on_table(tmp_path, flock(400), target="grams", validation_fraction=0.25)
    run_here(experiment.override({"data.stream": True, "train.epochs": 3}), tmp_path / "run")
    status, _, said = command("distill", "run", "--out", "one", *QUICK)
    assert status == 0, said
    assert held(Predictor.load("one"), flock(1000, 4), "grams") > 0.88


def test_a_student_trains_without_dropout(command, tmp_path, monkeypatch):
    source = "Sequential(Linear(1, 8), Dropout(0.5), Linear(8, num_classes))"
    (tmp_path / "net.py").write_text(f"from torch.nn import *\ndef f(num_classes): return {source}")
    experiment = on_table(tmp_path, flock(200)[["wing", "kind"]], validation_fraction=0.25)
    run_here(experiment.override({"model.name": f"{tmp_path}/net.py:f"}), tmp_path / "run")
    monkeypatch.setattr(distilling, "Trainer", trainer := Mock(wraps=distilling.Trainer))
    assert command("distill", "run", "--out", "one", *QUICK)[0] == 0
    assert trainer.call_args.args[0][1].p == 0


def test_fixed_outputs_are_refused_before_the_ensemble_predicts(command, tmp_path, monkeypatch):
    monkeypatch.delattr(distilling, "_lessons")
    (tmp_path / "net.py").write_text("import torch\ndef build(): return torch.nn.Linear(1, 3)")
    experiment = on_table(tmp_path, flock(200)[["wing", "kind"]], validation_fraction=0.25)
    run_here(experiment.override({"model.name": f"{tmp_path}/net.py:build"}), tmp_path / "run")
    status, _, said = command("distill", "run", "--out", "one")
    assert status == 2 and "must take num_classes" in said, said


def test_calibrate_keeps_a_threshold_for_each_class(command, tmp_path):
    experiment = on_table(tmp_path, flock(400), target="kind", ignore=["big", "laying", "grams"])
    run_here(experiment.override({"evaluate.class_conditional": True}), tmp_path / "run")
    export("run", "m")
    changed(1500, 1).to_csv("fresh.csv", index=False)
    assert command("calibrate", "m", "fresh.csv", "--out", "new", "--all-new")[0] == 0
    new, later = Predictor.load("new"), changed(3000, 2)
    assert len(set(new.calibration.by_class)) == 3
    assert all(0.92 < held(new, rows, "kind") < 0.98 for _, rows in later.groupby("kind"))
    # Too few validation rows had put each class in every set.
    before = (old := Predictor.load("m")).calibration
    easy = np.array(old.classes)[old.predict(later).mean.argmax(dim=1)]
    assert min(before.by_class) == MAX_SCORE
    assert old.update(later, easy).calibration.by_class == before.by_class


def test_calibrate_refuses_the_images_that_trained(command, tmp_path):
    write_images(tmp_path / "photos", {"cat": 200, "dog": 200}, size=(12, 10))
    data = {"source": tmp_path / "photos", "image_size": 8}
    run_here(with_own_network(tmp_path).override({"data": data, "evaluate.shifts": []}), "run")
    export("run", "m")
    status, _, said = command("calibrate", "m", "photos", "--out", "new", "--trust-code")
    assert status == 2 and "the model trained on roughly" in said
    paths = sorted(tmp_path.glob("photos/*/*"))
    with pytest.raises(InputError, match="the model trained on roughly"):
        Predictor.load("m", trust_code=True).update(iter(paths), [one.parent.name for one in paths])


def test_a_cropped_image_is_known_by_the_hash_of_its_pixels_on_every_way_in(tmp_path):
    write_images(tmp_path, {"cat": 3}, size=(12, 10))
    form, paths = (
        ImageFormat(size=8, channels=3, mean=[0] * 3, std=[1] * 3, crop=0.8),
        sorted(tmp_path.glob("cat/*")),
    )
    expected = [hashlib.sha256(one.tobytes()).hexdigest() for one in form.pixels(paths)]
    (chunk,) = inputs._images(form, tmp_path, 9, [], ["folder"])
    assert chunk.values[0].tolist() == form.identities(paths)[0].tolist() == expected


def test_an_update_refuses_the_rows_that_trained(tmp_path):
    table = flock(1000).assign(day=pd.date_range("2020-01-01", periods=1000))
    run_here(on_table(tmp_path, table, target="kind"), tmp_path / "run")
    predictor = Predictor.load(export(tmp_path / "run", tmp_path / "m"))
    for rows in (table, table.astype(str).to_dict("records")):
        with pytest.raises(InputError, match="the model trained on roughly"):
            predictor.update(rows, table["kind"])
    assert not predictor.bundle.tracks


def test_grouped_rows_leave_no_fingerprint(tmp_path):
    table = flock(200).assign(nest=np.arange(200) // 4)
    run_here(on_table(tmp_path, table, target="grams", group="nest"), tmp_path / "run")
    assert Predictor.load(export(tmp_path / "run", tmp_path / "m")).bundle.fingerprint is None


def test_calibrate_reads_dates_and_missing_codes_as_training_did(command, tmp_path):
    def sightings(rows, seed):
        table = flock(rows, seed)[["wing", "eggs", "grams"]]
        table["grams"] = (
            table["grams"].map("{:,.2f}".format).mask(table.index % 10 == 0, "-9,999.00")
        )
        table["eggs"] = table["eggs"].astype(str).mask(table.index % 4 > 0, "-9,999.00")
        return table.assign(day=pd.date_range("2020-01-01", periods=rows))

    experiment = on_table(tmp_path, sightings(600, 0), target="grams", missing=[-9999])
    run_here(experiment.override({"model.name": "tabular"}), tmp_path / "run")
    export("run", "m")
    assert "trained on roughly" in command("calibrate", "m", "birds.csv", "--out", "new")[2]
    sightings(100, 1).to_csv("fresh.csv", index=False)
    assert "on 90 targets" in command("calibrate", "m", "fresh.csv", "--out", "new")[2]

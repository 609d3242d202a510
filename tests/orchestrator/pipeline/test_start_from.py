"""Continuing a run on more data."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from members.errors import InputError
from members.nn.models import assign, state_of
from multiswag import Experiment, Predictor, export, study, tune
from orchestrator.actor.first_run import FirstRun
from orchestrator.data.origin import EARLIER, Origin
from orchestrator.pipeline import prepare
from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import TINY, birds, contents, on_table, run_here, write_images
from tests.orchestrator.hub_models import questions, write_text_model

SPLITS = ("train", "validation", "test")
QUICK = {"samples": 3, "surface_points": 0, "branchouts": []}


def sightings(rows, start=0):
    table = birds(rows, start).assign(ring_id=np.arange(rows) + start)
    days = pd.to_datetime("2020-01-01") + pd.to_timedelta(table["ring_id"], "D")
    return table.assign(day=days.dt.strftime("%Y-%m-%d"), nest=table["ring_id"] % 70)


OLD, NEW = sightings(200), sightings(60, 200)


def first_run(root, **data):
    experiment = on_table(root, OLD, **{"target": "kind", "ignore": ["nest"]} | data)
    run_here(experiment.override({"model.name": "tabular", "train.epochs": 8}), root / "first")
    return splits_of(RunFolder(root / "first").experiment, OLD)


def continuing(root, table, first="first"):
    """The user overwrites the first run's file."""
    table.to_csv(root / "birds.csv", index=False)
    data, model = {"source": root / "birds.csv"}, {"start_from": root / first}
    return Experiment(seed=7, data=data, model=model, evaluate=QUICK)


def splits_of(experiment, table):
    places = prepare(experiment)[1].places
    return {name: set(table["ring_id"].iloc[places[name] - 2]) for name in SPLITS}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return (root := tmp_path_factory.mktemp("first")), first_run(root)


@pytest.fixture
def old_splits(trained, tmp_path):
    shutil.copytree(trained[0] / "first", tmp_path / "first")
    return trained[1]


def test_old_rows_keep_their_splits_however_the_file_is_saved(old_splits, tmp_path):
    table = pd.concat([OLD, NEW]).sample(frac=1, random_state=0)
    table = table.assign(day=table["day"] + " 00:00:00", eggs=table["eggs"] * 1.0).iloc[:, ::-1]
    table.loc[table["ring_id"] % 9 == 0, "kind"] = "auk"  # Corrected labels.
    found = splits_of(continuing(tmp_path, table), table)
    assert {name: rows & {*OLD["ring_id"]} for name, rows in found.items()} == old_splits
    assert all(rows & {*NEW["ring_id"]} for rows in found.values())


def test_a_loss_that_rises_as_training_resumes_is_no_divergence(old_splits, tmp_path):
    first = prepare(RunFolder(tmp_path / "first").experiment.override({"data.source": OLD}))[0]
    second = prepare(continuing(tmp_path, pd.concat([OLD, NEW])))[0]
    assert all(one.slack > first.recipes[name].slack for name, one in second.recipes.items())


def test_new_categories_and_classes_change_no_prediction_at_the_start(old_splits, tmp_path):
    model = export(tmp_path / "first", tmp_path / "model", method="multiswa")
    more = NEW.assign(coast="east", eggs=NEW["eggs"].mask(NEW.index < 20))
    more.loc[:25, "kind"] = "albatross"
    plan, data = prepare(continuing(tmp_path, pd.concat([OLD, more])))
    assert data.likelihood.classes == ["auk", "gull", "tern", "albatross"]
    assert any("coast = 'east'" in note and "eggs = ''" in note for note in data.notes)
    chances, rows = [], OLD[20:150]
    for member in range(2):
        network = plan.new_network(member)
        assign(state_of(network), FirstRun(plan, RunFolder(tmp_path / "first")).weights(member))
        outputs = network(torch.from_numpy(data.preprocessing.encode(rows)))
        chances.append(outputs[:, :3].softmax(dim=1).detach().double())
    expected = Predictor.load(model).predict(rows).mean
    torch.testing.assert_close(sum(chances) / 2, expected, atol=1e-5, rtol=0)


def test_a_continuation_learns_what_is_new_and_needs_the_first_run_no_more(old_splits, tmp_path):
    more = NEW.assign(coast="east", kind="albatross", wing=NEW["wing"] + 15)
    experiment, before = continuing(tmp_path, pd.concat([OLD, more])), contents(tmp_path / "first")
    results = run_here(experiment.override({"train.epochs": 6}), tmp_path / "second")
    assert contents(tmp_path / "first") == before
    shutil.rmtree(tmp_path / "first")
    again = run_here(experiment.override({"train.epochs": 6}), tmp_path / "second")
    pd.testing.assert_frame_equal(again, results)
    predictor = Predictor.load(export(tmp_path / "second", tmp_path / "model"))
    columns = predictor.columns(predictor.predict(more[5:50]))
    assert set(columns["label"]) == {"albatross"}
    assert not any("day" in one or "coast" in one for one in columns["outside_training"])


def test_a_trained_row_that_leaves_and_returns_is_still_not_held_out(old_splits, tmp_path):
    run_here(continuing(tmp_path, pd.concat([OLD[80:], NEW])), tmp_path / "second")
    table = pd.concat([OLD, NEW])
    assert splits_of(continuing(tmp_path, table, "second"), table)["train"] >= old_splits["train"]


def test_new_rows_of_an_old_group_join_its_split(tmp_path):
    old, table = first_run(tmp_path, group="nest", target="grams"), pd.concat([OLD, NEW])
    found = splits_of(continuing(tmp_path, table), table)
    for name in SPLITS:
        assert {row % 70 for row in found[name]} == {row % 70 for row in old[name]}
    first, (_, data) = RunFolder(tmp_path / "first"), prepare(continuing(tmp_path, table))
    assert data.likelihood.describe().items() <= first.record["data"].items()
    with pytest.raises(InputError, match="'grams' is now negative"):
        prepare(
            continuing(
                tmp_path,
                pd.concat(
                    [OLD, sightings(60, 200).assign(grams=NEW.index - 30.5, nest=99 + NEW.index)]
                ),
            )
        )


def test_in_time_the_latest_rows_are_held_out(tmp_path):
    old, table = first_run(tmp_path, time="day"), pd.concat([OLD, NEW])
    found = splits_of(continuing(tmp_path, table), table)
    assert old["train"] < found["train"] and max(found["train"]) < min(found["validation"])


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        (NEW, {}, r"lacks \d+ of the first run's \d+ training rows"),
        (OLD.drop(columns="eggs"), {}, r"need the input\(s\) eggs"),
        (OLD, {"data.target": "nest", "data.ignore": []}, "data.target: is 'nest'"),
        (OLD.assign(s=["train", "test"] * 100), {"data.split_column": "s"}, "given to the test"),
        (OLD, {"model.name": "cnn"}, "cnn takes images"),
        (OLD, {"model.params": {"width": 200}}, "does not fit"),
        (OLD, {"model.params": {"depth": 2}}, "does not fit"),
        (OLD, {"data.folds": 2}, "rows keep the first run's splits"),
        (OLD, {"ensemble.members": 3}, "it has 2 member"),
        (OLD, {"data.source": "digits"}, "goes with a table|is not images"),
        (OLD, {"model.start_from": "nowhere"}, "model.start_from: .* is not a run folder"),
    ],
)
def test_what_cannot_be_continued_is_refused(old_splits, tmp_path, table, settings, message):
    with pytest.raises(InputError, match=message):
        run_here(continuing(tmp_path, table).override(settings), tmp_path / "second")
    assert not (tmp_path / "second/run.json").exists()


def test_seeds_that_share_a_first_run_give_no_interval(old_splits, tmp_path):
    experiment = continuing(tmp_path, pd.concat([OLD, NEW])).override({"study.seeds": 2})
    with pytest.raises(InputError, match="interval would be too narrow"):
        study(experiment, tmp_path / "study")
    assert not (tmp_path / "study").exists()


def test_the_first_run_is_not_overwritten_or_searched_from(old_splits, tmp_path):
    before = contents(tmp_path / "first")
    with pytest.raises(InputError, match="different experiment"):
        run_here(continuing(tmp_path, OLD), tmp_path / "first")
    with pytest.raises(InputError, match="a search trains anew"):
        tune(continuing(tmp_path, OLD).override({"resources.engine": "local"}), tmp_path / "search")
    assert contents(tmp_path / "first") == before


KEYS = st.lists(
    st.tuples(st.integers(0, 5), st.integers(0, 1), st.sampled_from(SPLITS)), max_size=30
)


@given(KEYS, KEYS, st.randoms(use_true_random=False))
def test_identical_rows_keep_their_numbers_in_each_split(old, new, random):
    def by_split(rows):
        each = ([row[:2] for row in rows if row[2] == name] for name in (*SPLITS, EARLIER))
        return dict(
            zip(
                (*SPLITS, EARLIER), (np.array(one, int).reshape(-1, 2) for one in each), strict=True
            )
        )

    old = [*old, (9, 9, "test")]
    keys = by_split([*((*row[:2], random.choice(SPLITS)) for row in old), *new])
    del keys[EARLIER]
    parts = Origin(by_split(old), *[None] * 6).dealt(keys, SPLITS[1:], []).parts
    found = [
        (*keys[source][at], name) for name in parts for source in keys for at in parts[name][source]
    ]
    assert len(found) == len(old) + len(new) and all(
        found.count(one) >= old.count(one) for one in old
    )


def test_images_keep_their_splits_and_take_a_new_class(tmp_path):
    write_images(tmp_path / "photos", {"cat": 20, "dog": 20})
    experiment = TINY.override(
        {"data": {"source": tmp_path / "photos"}, "evaluate.shifts": [], "train.lr": 0.01}
    )
    run_here(experiment, tmp_path / "first")
    old = prepare(experiment)[1]
    write_images(tmp_path / "photos", {"cat": 20, "dog": 20, "ant": 10})
    more = Experiment(
        data={"source": tmp_path / "photos"}, model={"start_from": tmp_path / "first"}
    )
    new = prepare(more)[1]
    assert (new.likelihood.classes, new.preprocessing) == (["cat", "dog", "ant"], old.preprocessing)
    for name in SPLITS:
        before, (pixels, labels) = old.splits[name], new.splits[name]
        kept = zip(map(bytes, pixels[labels < 2]), labels[labels < 2], strict=True)
        assert set(kept) == set(zip(map(bytes, before.pixels), before.labels, strict=True))
    run_here(more.override({"evaluate": QUICK}), tmp_path / "second")


@pytest.mark.slow
def test_adapters_go_on_from_their_weights(tmp_path):
    model = {"name": write_text_model(tmp_path / "bert"), "lora": 2}
    experiment = on_table(tmp_path, questions(100), text="question").override(
        {"model": model, "train.epochs": 4}
    )
    run_here(experiment, tmp_path / "first")
    more = continuing(tmp_path, table := pd.concat([questions(100), questions(20, 1)]))
    run_here(
        more.override({"train.lr": 1e-9, "train.final_lr": 1e-9, "swag.lr": 1e-9}),
        tmp_path / "second",
    )
    exported = (
        export(tmp_path / one, tmp_path / f"{one}-model", method="multiswa")
        for one in ("first", "second")
    )
    before, after = (Predictor.load(one).predict(table).mean for one in exported)
    torch.testing.assert_close(after, before, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_it_goes_on_alike_on_ray(old_splits, tmp_path, cluster):
    from multiswag import run

    experiment = continuing(tmp_path, pd.concat([OLD, NEW.assign(coast="east")]))
    experiment = experiment.override({"resources.gpus_per_member": 0})
    pd.testing.assert_frame_equal(
        run(experiment, tmp_path / "ray"), run_here(experiment, tmp_path / "here")
    )


@pytest.mark.parametrize("cause", ["edited", "handpicked"])
def test_rows_that_may_not_be_held_out_only_train(old_splits, tmp_path, cause):
    table = pd.concat([OLD, NEW])
    if cause == "edited":
        table["grams"] += (table["ring_id"] % 4 == 0) / 2
    experiment = continuing(tmp_path, table).override({"model.hold_out_new": cause == "edited"})
    assert splits_of(experiment, table)["train"] >= old_splits["train"] | {*NEW["ring_id"]}


def test_a_category_whose_rows_are_deleted_is_not_exported(old_splits, tmp_path):
    run_here(continuing(tmp_path, OLD[OLD["coast"] != "south"]), tmp_path / "second")
    stored = (export(tmp_path / "second", tmp_path / "model") / "predictor.json").read_text()
    assert "north" in stored and "south" not in stored


def test_another_run_at_the_first_ones_path_does_no_harm(old_splits, tmp_path):
    results = run_here(experiment := continuing(tmp_path, OLD), tmp_path / "second")
    shutil.rmtree(tmp_path / "first")
    shutil.copytree(tmp_path / "second", tmp_path / "first")
    pd.testing.assert_frame_equal(run_here(experiment, tmp_path / "second"), results)
    with pytest.raises(InputError, match="started from other weights"):
        run_here(continuing(tmp_path, OLD, "second"), tmp_path / "second")


def test_many_categories_keep_their_features_and_get_fresh_statistics(tmp_path):
    def shops(rows, seed, favourite):
        generator = np.random.default_rng(seed)
        shop = np.where(generator.random(rows) < 0.5, favourite, generator.integers(150, size=rows))
        return pd.DataFrame(
            {
                "shop": [f"s{one}" for one in shop],
                "x": generator.random(rows),
                "y": shop + generator.random(rows),
            }
        )

    old = shops(3000, 0, 99)
    experiment = on_table(tmp_path, old).override({"model.name": "tabular", "train.epochs": 1})
    run_here(experiment, tmp_path / "first")
    before = prepare(experiment)[1].preprocessing.columns[0]
    data = prepare(continuing(tmp_path, pd.concat([old, shops(300, 1, 1000)])))[1]
    after = data.preprocessing.columns[0]
    assert after.categories[: after.one_hot] == [*before.categories[: before.one_hot], "s1000"]
    effects = after.table[after.codes(pd.Series(["s3", "s99", "s1000"])), 0]
    assert effects.tolist() == sorted(effects)


def test_stored_rows_of_format_1_are_still_recognised(tmp_path):
    shutil.unpack_archive(
        Path(__file__).parents[2] / "fixtures/rows-1.tar.xz", tmp_path, filter="data"
    )
    data, second = {"source": tmp_path / "birds.csv"}, RunFolder(tmp_path / "second")
    for first, folder, new in (("first", None, 20), ("second", None, 0), ("gone", second, 20)):
        found = prepare(Experiment(data=data, model={"start_from": tmp_path / first}), folder)[1]
        assert f"Continuing with {new} new row(s)" in found.notes
        assert found.sizes == second.record["data"]["rows"]

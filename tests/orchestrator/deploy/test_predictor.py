"""From a run, through `export`, to `Predictor` and `multiswag predict`."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from members import Predictor, files
from members.data.preprocessing.tables import UnseenWarning
from members.deploy import bundle
from members.errors import InputError
from members.likelihoods.averaging import mean_of
from orchestrator import export, pipeline
from orchestrator.store.runs import RunFolder
from tests.orchestrator.cases import (
    TINY,
    birds,
    contents,
    on_table,
    run_here,
    with_own_network,
    write_images,
)


def evaluated(run, method="multiswag"):
    folder = RunFolder(run)
    members = range(folder.experiment.ensemble.members)
    return mean_of(folder.read_scored(method, member).prediction for member in members)


def exported(root, experiment):
    experiment = experiment.override({"ensemble.methods": ["multiswag"]})
    run_here(experiment, root / "run")
    return export(root / "run", root / "model")


@pytest.fixture(scope="module")
def weigher(tmp_path_factory):
    root = tmp_path_factory.mktemp("weigher")
    return exported(root, on_table(root, target="grams"))


@pytest.fixture(scope="module")
def namer(tmp_path_factory):
    root = tmp_path_factory.mktemp("namer")
    return exported(root, on_table(root, birds().replace({"auk": "=1+1", "gull": "-7"})))


@pytest.fixture(scope="module")
def reader(reference, tmp_path_factory):
    return export(reference, tmp_path_factory.mktemp("reader") / "model")


@pytest.mark.parametrize("method", TINY.ensemble.methods)
def test_images_get_the_evaluators_numbers(reference, tmp_path, method):
    predictor = Predictor.load(export(reference, tmp_path, method=method))
    found = predictor.predict(pipeline.prepare(TINY)[1].splits["test"].pixels)
    expected = evaluated(reference, method)[:11]
    torch.testing.assert_close(vars(found), vars(expected), rtol=1e-5, atol=1e-5)


def test_a_table_gets_the_evaluators_numbers_and_scores(weigher):
    folder = RunFolder(weigher.parent / "run")
    truth = pipeline.prepare(folder.experiment)[1].targets("test", 1)
    found = Predictor.load(weigher).predict(birds().set_index("grams").loc[truth.numpy()])
    torch.testing.assert_close(found.means, evaluated(folder.path).means[:18], rtol=1e-5, atol=0)
    scores = folder.read_results()[0].query("method == 'multiswag' and members == 2")
    scores = scores.set_index("metric")["value"]
    assert -found.log_prob(truth).mean().item() == pytest.approx(scores["nll"], rel=1e-5)
    assert (found.mean - truth).square().mean().sqrt().item() == pytest.approx(scores["rmse"], 1e-4)
    assert scores["rmse"] < 0.5 * truth.std()
    assert "95% coverage" in folder.report.read_text()


def test_the_trunk_is_stored_once_and_each_draw_has_its_own_statistics(reader):
    trunk, *draws = (
        files.read(reader / name, "draw")[0]["weights"]
        for name in json.loads((reader / "predictor.json").read_text())["members"][0]
    )
    assert {name.partition(".")[0] for name in trunk} == {"layer1"}
    assert {name.partition(".")[0] for name in draws[0]} == {"layer2", "layer3", "fc"}
    assert len({draw["layer3.bn.running_mean"][0].item() for draw in draws}) == 7


def test_predicting_needs_no_ray_run_or_data_and_no_public_name_loads_ray(weigher, tmp_path):
    shutil.copytree(weigher, tmp_path / "deployed")
    row = {"coast": "north", "wing": 26.0, "eggs": 1, "kind": "gull"}
    script = (
        "import sys; sys.modules.update(ray=None, orchestrator=None); import members\n"
        f"print(members.Predictor.load('deployed').predict({row}).mean.item())\n"
        "del sys.modules['ray'], sys.modules['orchestrator']\n"
        "from multiswag import *; assert 'ray' not in sys.modules"
    )
    said = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert float(said) == pytest.approx(Predictor.load(weigher).predict([row]).mean.item())
    assert str(weigher.parent) not in (weigher / "predictor.json").read_text()


def test_the_folders_code_runs_only_if_trusted_and_may_read_files_beside_it(
    tmp_path, command, monkeypatch
):
    experiment = with_own_network(tmp_path / "code").override({"ensemble.members": 1})
    (tmp_path / "code/width.txt").write_text("4")
    with (tmp_path / "code/net.py").open("a") as file:
        file.write(
            "import pathlib\nWIDTH = pathlib.Path(__file__).with_name('width.txt').read_text()"
        )
    model = exported(tmp_path, experiment)
    assert set(contents(model / "code")) == {"net.py", "parts/blocks.py"}
    shutil.copy(tmp_path / "code/width.txt", model / "code")
    plan, data = pipeline.prepare(experiment)
    network, pixels = plan.new_network(), data.splits["test"].pixels
    shutil.rmtree(tmp_path / "code")
    with (model / "code/parts/blocks.py").open("a") as file:
        file.write("import os; os.environ['RAN'] = 'yes'")
    monkeypatch.setenv("RAN", "no")
    with pytest.raises(InputError, match="trust_code=True"):
        Predictor.load(model)
    assert "--trust-code" in command("predict", model, tmp_path, "--out", "a.csv")[2]
    before = network.fc.weight.clone()
    lent = Predictor.load(model, model=network).predict(pixels).mean
    assert (os.environ["RAN"], network.fc.weight.equal(before)) == ("no", True)
    trusting = pickle.loads(pickle.dumps(Predictor.load(model, trust_code=True)))
    trusted = trusting.predict(pixels).mean
    assert trusting.calibration
    assert os.environ["RAN"] == "yes"
    torch.testing.assert_close([lent, trusted], [evaluated(tmp_path / "run").mean[:11]] * 2)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.update(format=bundle.FORMAT + 1), "upgrade multiswag"),
        (lambda m: m["network"].update(name="os:abort"), "trust_code=True"),
        (lambda m: m["network"].update(outputs=5), "does not match the network"),
        (lambda m: m["members"][1].append("../run/x"), "outside the folder"),
        (lambda m: m["members"][1].__setitem__(-1, "weights/gone"), "gone is missing"),
        (lambda m: m["members"][1].pop(), "shares do not match"),
        (lambda m: m.pop("likelihood"), "predictor.json is damaged"),
    ],
)
def test_a_folder_that_is_not_as_written_is_refused(weigher, tmp_path, edit, message):
    copy = shutil.copytree(weigher, tmp_path / "copy")
    edit(manifest := json.loads((copy / "predictor.json").read_text()))
    (copy / "predictor.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=message):
        Predictor.load(copy).predict(birds())


def test_columns_go_by_name_and_an_unseen_category_is_none_of_them(weigher):
    predictor, table = Predictor.load(weigher), birds(5, seed=1)
    expected = predictor.predict(table).mean
    shuffled = table.iloc[:, ::-1].assign(extra=1).astype({"eggs": str, "kind": "category"})
    shuffled = shuffled.rename(columns={"wing": " WING"})
    for inputs in (shuffled, table.to_dict("list"), table.to_dict("records")):
        torch.testing.assert_close(predictor.predict(inputs).mean, expected)
    with pytest.warns(UnseenWarning, match="5 row.* 'coast' that training lacked"):
        found = predictor.predict(table.assign(coast="moon"))
    assert found.mean.isfinite().all() and found.upper.isnan().all()
    with pytest.raises(InputError, match=r"lacks the column\(s\) wing"):
        predictor.predict(table.drop(columns="wing"))


def test_chunks_and_weights_that_stay_on_disk_change_nothing(weigher, monkeypatch):
    expected = Predictor.load(weigher).predict(birds())
    monkeypatch.setattr("members.deploy.predictor.CHUNK_ROWS", 32)
    monkeypatch.setattr("members.deploy.predictor.RESIDENT_BYTES", 0)
    found = Predictor.load(weigher).predict(birds())
    torch.testing.assert_close(found.lower, expected.lower, rtol=1e-5, atol=0, equal_nan=True)


def test_an_image_may_come_in_any_usual_form(reader, tmp_path):
    predictor, pixels = Predictor.load(reader), torch.randint(256, (2, 1, 8, 8), dtype=torch.uint8)
    pictures = [Image.fromarray(one[0].numpy()).convert("RGB") for one in pixels]
    pictures[1].save(tmp_path / "a.png")
    expected = predictor.predict(pixels).mean
    for inputs in (pixels / 255, pictures, [pixels[0, 0].numpy(), tmp_path / "a.png"]):
        torch.testing.assert_close(predictor.predict(inputs).mean, expected)
    with pytest.raises(InputError, match="not normalised"):
        predictor.predict(pixels / 128 - 1)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet"])
def test_predict_keeps_rows_in_order_across_chunks(weigher, command, monkeypatch, suffix):
    monkeypatch.setattr("members.deploy.predictor.CHUNK_ROWS", 32)
    table = birds(seed=2).assign(mean="kept", coast=lambda t: t["coast"].replace("Øst", "moon"))
    table.iloc[:, ::-1].to_csv("in.csv", sep=";", decimal=",", index=False)
    status, _, said = command(
        "predict", weigher, "in.csv", "--out", f"o.{suffix}", "--keep", "mean"
    )
    assert (status, said.count("\n")) == (0, 2) and "outside_training marks" in said
    assert f"{(table['coast'] == 'moon').sum()} row(s) have a value of 'coast'" in said
    read = {"csv": pd.read_csv, "tsv": pd.read_table, "parquet": pd.read_parquet}[suffix]
    found = read(f"o.{suffix}")
    assert list(found)[:6] == ["ring_id", "input_mean", "mean", "std", "lower", "upper"]
    assert found["ring_id"].astype(int).equals(table["ring_id"])
    with pytest.warns(UnseenWarning):
        expected = Predictor.load(weigher).predict(table)
    for name in ("mean", "std", "lower", "upper"):
        np.testing.assert_allclose(found[name], getattr(expected, name), rtol=1e-5)


def test_text_that_a_spreadsheet_would_run_stays_text(namer, command):
    remarks = ["=HYPERLINK(1)", "+a", "@b", " -c", "-1.5", "d\r=e"]
    table = birds(6).assign(**{"@note": remarks})
    table.to_csv("in.csv", index=False, lineterminator="\r\n", quoting=1)
    assert command("predict", namer, "in.csv", "--out", "o.csv", "--keep", "@note")[0] == 0
    found = pd.read_csv("o.csv", dtype={"label": str})
    assert found["'@note"].tolist() == [*(f"'{one}" for one in remarks[:4]), *remarks[4:]]
    assert found["label"][:3].tolist() == ["'=1+1", "-7", "tern"]
    np.testing.assert_allclose(found[["p_=1+1", "p_-7", "p_tern"]].sum(axis=1), 1)


def test_predict_writes_the_calibrated_sets_and_intervals(tmp_path, command):
    quick = {"train.epochs": 2, "ensemble.members": 1}
    for target in ("kind", "grams"):
        (root := tmp_path / target).mkdir()
        experiment = on_table(root, birds(300), target=target, validation_fraction=0.5)
        model = exported(root, experiment.override(quick | {"evaluate.coverage": 0.98}))
        assert command("predict", model, root / "birds.csv", "--out", "o.csv")[0] == 0
        found, predictor = pd.read_csv("o.csv"), Predictor.load(model)
        prediction, calibration = predictor.predict(birds(300)), predictor.calibration
        if target == "grams":
            ends = {"conformal": calibration.conformal_interval(prediction)}
            assert birds(300)["grams"].between(*map(np.asarray, ends["conformal"])).mean() > 0.94
        else:
            top = np.arange(300), prediction.mean.argmax(-1)
            ends = {
                name: [
                    end[top] for end in calibration.credible_interval(prediction, recalibrated=way)
                ]
                for name, way in (("label", False), ("recalibrated", True))
            }
            sets = [
                set(np.compress(row, predictor.classes))
                for row in calibration.conformal_set(prediction).numpy()
            ]
            assert [set(json.loads(text)) for text in found["conformal_set"]] == sets
            assert found["conformal_size"].tolist() == list(map(len, sets)) != [1] * 300
            assert not found["label_lower"].equals(found["recalibrated_lower"])
        for name, pair in ends.items():
            np.testing.assert_allclose(found[[f"{name}_lower", f"{name}_upper"]].T, np.stack(pair))


def test_predict_names_each_image_of_a_folder_and_a_broken_one(reader, command, tmp_path):
    root = write_images(tmp_path / "in", {"b": 2, "a/deep": 1, ".hidden": 1}, (30, 20), ".JPG")
    assert command("predict", reader, root, "--out", "o.csv")[0] == 0
    found = pd.read_csv("o.csv")
    assert found["file"].tolist() == ["a/deep/0.JPG", "b/0.JPG", "b/1.JPG"]
    expected = Predictor.load(reader).predict([root / name for name in found["file"]])
    np.testing.assert_allclose(found["epistemic_uncertainty"], expected.epistemic)
    (root / "b/1.JPG").write_text("broken")
    assert "b/1.JPG cannot be read" in command("predict", reader, root, "--out", "o.csv")[2]
    assert pd.read_csv("o.csv").equals(found)


def test_a_last_row_of_totals_is_pointed_out(weigher, command):
    birds(5).assign(ring_id=[1, 2, 3, 4, "Total"]).to_csv("in.csv")
    assert (
        "line 6 looks like a summary" in command("predict", weigher, "in.csv", "--out", "o.csv")[2]
    )


def test_a_bad_cell_late_in_the_file_is_named_and_leaves_no_output(
    weigher, command, monkeypatch, tmp_path
):
    monkeypatch.setattr("members.deploy.predictor.CHUNK_ROWS", 32)
    birds().astype({"eggs": str}).assign(eggs=["1"] * 80 + ["two"] * 10).to_csv("in.csv")
    status, _, said = command("predict", weigher, "in.csv", "--out", "o.csv")
    assert (status, "in.csv: line 82: 'eggs' holds numbers, and 'two'" in said) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def test_commands_refuse_to_overwrite_or_to_guess(weigher, command, reference_search, tmp_path):
    run, table = weigher.parent / "run", weigher.parent / "birds.csv"
    birds(seed=5).to_csv("other.csv", index=False)
    for arguments, message in [
        (("predict", weigher, table, "--out", table), "would overwrite the input"),
        (("predict", weigher, table, "--out", "o.xlsx"), "must end in .csv"),
        (("predict", weigher, tmp_path, "--out", "o.csv"), "takes a table"),
        (("predict", run, table, "--out", "o.csv"), "it is a run"),
        (("export", run, "--out", weigher), "is in use"),
        (("export", run, "--out", "m", "--method", "fge"), "no method 'fge'"),
        (("export", run, "--out", "m", "--set", "ensemble.members=3"), "not trained (2)"),
        (("export", run, "--out", "m", "--set", "data.source=other.csv"), "was not the same"),
        (("export", reference_search, "--out", "m"), "holds a search"),
    ]:
        status, _, said = command(*arguments)
        assert (status, message in said) == (2, True), said
    assert [path.name for path in tmp_path.iterdir()] == ["other.csv"]


def test_thousands_that_training_read_are_never_taken_for_fractions(tmp_path, command):
    table = birds()[["wing", "grams"]].dropna()
    written = table.assign(
        grams=table["grams"].map(lambda n: f"{n / 1000:.3f}"),
        wing=table["wing"].map(lambda n: f"{n:.1f}".replace(".", ",")),
    )
    experiment = on_table(tmp_path, written, target="wing")
    model = exported(tmp_path, experiment.override({"ensemble.members": 1}))
    written[["grams"]].to_csv("bare.csv", index=False)
    for arguments in (["birds.csv"], ["bare.csv"], ["bare.csv", "--decimal", ","]):
        assert command("predict", model, *arguments, "--out", "o.csv")[0] == 0
        assert np.abs(pd.read_csv("o.csv")["mean"].to_numpy() - table["wing"]).mean() < 1


def test_a_kept_column_keeps_its_name_beside_a_calibrations(namer, command):
    birds().assign(label_lower="mine", label="old").to_csv("new.csv", index=False)
    keep = ["--keep", "label_lower", "--keep", "label"]
    assert command("predict", namer, "new.csv", "--out", "o.csv", *keep)[0] == 0
    found = pd.read_csv("o.csv").iloc[0]
    assert (found["label_lower"], found["input_label"]) == ("mine", "old")
    assert 0 < found["model_label_lower"] <= found["label_upper"]


@pytest.mark.parametrize("version", range(1, bundle.FORMAT + 1))
def test_a_predictor_of_each_format_gives_the_numbers_that_it_gave_when_written(command, version):
    archive = Path(__file__).parents[2] / f"fixtures/predictor-{version}.tar.xz"
    shutil.unpack_archive(archive, filter="data")
    for name, source in (("table", "birds.csv"), ("images", "images-in")):
        assert command("predict", name, source, "--out", "now.csv")[0] == 0
        now, then = pd.read_csv("now.csv"), pd.read_csv(f"{name}.csv")
        pd.testing.assert_frame_equal(now, then, rtol=1e-3, atol=1e-5)
        assert Predictor.load(name)._stacked()


@pytest.mark.parametrize("version", [9, 10])
def test_the_stored_state_of_updates_opens_whole(tmp_path, version):
    archive = Path(__file__).parents[2] / f"fixtures/predictor-{version}.tar.xz"
    shutil.unpack_archive(archive, tmp_path, filter="data")
    stored = json.loads((tmp_path / "table/predictor.json").read_text())["tracks"]
    tracks = Predictor.load(tmp_path / "table").bundle.tracks
    assert {name: vars(one) for name, one in tracks.items()} == {
        name: {"floors": [], "doubted": 0} | one for name, one in stored.items()
    }
    assert any(one.floors for one in tracks.values()) == (version > 9)


def test_abstention_and_drift_are_fitted_on_validation_rows_and_reported(tmp_path, command):
    def blurred(rows, seed):
        table = birds(rows, seed).drop(columns="grams")
        return table.assign(wing=table["wing"] + np.random.default_rng(seed).normal(0, 2, rows))

    experiment = on_table(tmp_path, blurred(900, 0), validation_fraction=0.5)
    plain = exported(tmp_path, experiment.override({"train.lr": 0.01, "ensemble.members": 1}))
    validation = pipeline.prepare(experiment)[1].rows("validation")
    _, printed, said = command("export", "run", "--out", "m", "--abstain", 0.1)
    assert "it answers" in printed, said
    stored = Predictor.load("m").bundle
    assert stored.risks.rows == stored.reference.rows == validation
    (new := blurred(900, 1)).to_csv("new.csv", index=False)
    for arguments in (["m"], [plain, "--abstain", 0.1]):
        status, _, said = command("predict", *arguments, "new.csv", "--out", "o.csv")
        found = pd.read_csv("o.csv")
        assert (status, "Drift" in said, found.columns[-1]) == (0, False, "abstain")
        assert f"abstain marks {found['abstain'].sum()} of 900 rows" in said
        wrong = found["label"] != new["kind"]
        assert wrong[~found["abstain"]].mean() < 0.1 < 0.13 < wrong.mean()
    new.assign(wing=new["wing"] / 2.54).to_csv("inches.csv", index=False)
    assert "validation rows in wing (" in command("predict", "m", "inches.csv", "--out", "o.csv")[2]
    assert Predictor.load("m").drift(pd.read_csv("inches.csv"))[0].measure == "wing"
    assert "ask for" in command("export", "run", "--out", "strict", "--abstain", 1e-4)[2]
    assert not Path("strict").exists()


def test_a_pickle_of_an_untrusted_predictor_imports_none_of_its_code(weigher, tmp_path):
    copy, network = (
        shutil.copytree(weigher, tmp_path / "copy"),
        Predictor.load(weigher).bundle.network,
    )
    manifest = copy / "predictor.json"
    manifest.write_text(manifest.read_text().replace(f'"{network.name}"', '"absent_module:build"'))
    predictor = pickle.loads(pickle.dumps(Predictor.load(copy, model=network.build())))
    assert predictor.predict(birds()).mean.isfinite().all()

"""`predict` from many files to many files, compared with predicting each file alone."""

import operator
import os
import signal

import pandas as pd
import pytest

from members import Predictor
from members.errors import InputError, MultiswagError
from orchestrator import export, locations
from orchestrator.deploy import output_folder, parts, work
from orchestrator.deploy.output_folder import Footer
from orchestrator.deploy.predicting import predict, started_predictors
from orchestrator.store.storage import FileServer
from tests.orchestrator.cases import birds, contents, on_table, run_here, write_images
from tests.orchestrator.coordinator.scenes import unshared
from tests.test_docs import ROOT

TABLES = {"a.csv": "a.csv.parquet", "2024/b.tsv": "2024%2Fb.tsv.parquet", "c.csv": "c.csv.parquet"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("birds")
    experiment = on_table(root, birds(300), target="kind")
    run_here(experiment.override({"train.epochs": 3, "ensemble.members": 1}), root / "run")
    return export(root / "run", root / "model")


@pytest.fixture
def tables(tmp_path):
    (folder := tmp_path / "in").joinpath("2024").mkdir(parents=True)
    birds(30, 1).to_csv(folder / "a.csv", index=False)
    birds(40, 2).assign(wing=500).to_csv(folder / "2024/b.tsv", sep="\t", index=False)
    birds(50, 3).to_csv(folder / "c.csv", index=False)
    (folder / "README.txt").write_text("Birds")
    return folder


@pytest.fixture
def predicted(monkeypatch):
    """The number of rows in each chunk that this process predicts."""
    sizes = []

    def counting(predictor, chunk):
        sizes.append(len(chunk.encoded))
        return work.predict_chunk(predictor, chunk)

    monkeypatch.setattr(output_folder, "predict_chunk", counting)
    return sizes


def rows_in(folder):
    names = (name for name in locations.files_in(folder) if name != "_SUCCESS")
    return {name: pd.read_parquet(str(folder / name)).to_csv() for name in names}


def test_each_table_gets_its_own_predictions_and_the_notes_count_all(model, tables, tmp_path):
    rows, notes = predict(model, tables, tmp_path / "out")
    for table, output in TABLES.items():
        predict(model, tables / table, tmp_path / "alone.parquet")
        alone = pd.read_parquet(tmp_path / "alone.parquet")
        pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out" / output), alone)
    whole = pd.read_parquet(tmp_path / "out")
    marked = (whole["outside_training"] != "").sum()
    assert rows == len(whole) == 120 and marked >= 40
    assert any(note.startswith(f"outside_training marks {marked} of 120") for note in notes)
    assert "Ignoring 1 file(s) of another kind, such as README.txt" in notes
    assert locations.files_in(tmp_path / "out") == sorted(["_SUCCESS", *TABLES.values()])


def test_only_missing_and_changed_parts_are_predicted_again(model, tables, tmp_path, predicted):
    out, good = tmp_path / "out", (tables / "c.csv").read_bytes()
    unbroken = predict(model, tables, tmp_path / "unbroken")
    (tables / "c.csv").write_bytes(good.replace(b"wing", b"beak"))
    with pytest.raises(InputError, match=rf"^{tables}/c.csv: .*wing"):
        predict(model, tables, out)
    assert not (out / "_SUCCESS").exists()

    (tables / "c.csv").write_bytes(good)
    (out / ".multiswag-upload-0").touch()
    predicted.clear()
    rows, notes = predict(model, tables, out)
    assert (rows, notes[-2:], predicted) == (unbroken[0], unbroken[1][-2:], [50])
    assert rows_in(out) == rows_in(tmp_path / "unbroken") and not list(out.glob(".multiswag*"))

    birds(7).to_csv(tables / "a.csv", index=False)
    assert predict(model, tables, out)[0] == predict(model, tables, out)[0] == 97
    assert predicted == [50, 7]


def test_a_folder_with_anything_else_is_refused_and_kept(model, tables, tmp_path):
    predict(model, tables, out := tmp_path / "out")
    before = contents(out)
    (tmp_path / "own").mkdir()
    birds().to_parquet(tmp_path / "own/c.csv.parquet")
    with pytest.raises(InputError, match="another predictor, or with other options"):
        predict(model, tables, out, ["kind"])
    with pytest.raises(InputError, match=r"2 file\(s\) that are no predictions of this input"):
        predict(model, tables / "a.csv", out)
    with pytest.raises(InputError, match="must not lie in the input"):
        predict(model, tables, tables / "out")
    with pytest.raises(
        InputError, match=r"c\.csv\.parquet is not a prediction of this multiswag's"
    ):
        predict(model, tables / "c.csv", tmp_path / "own")
    with pytest.raises(InputError, match="give --out a folder"):
        predict(model, tables / "2024", tmp_path / "one.csv")
    assert contents(out) == before


def test_a_partitions_key_is_a_column_of_its_files(model, tmp_path):
    birds(60).dropna().to_parquet(tmp_path / "in", partition_cols=["coast"])
    predict(model, tmp_path / "in", tmp_path / "out", ["coast"])
    predict(model, tmp_path / "in", tmp_path / "one.parquet", ["coast"])
    many, one = (pd.read_parquet(tmp_path / name) for name in ("out", "one.parquet"))
    assert many["coast"].nunique() == 3
    pd.testing.assert_frame_equal(many, one.astype(many.dtypes[:2]), atol=1e-6)
    (tmp_path / "in/_delta_log").mkdir()
    with pytest.raises(InputError, match="Delta or Iceberg"):
        predict(model, tmp_path / "in", tmp_path / "out")


def test_unlike_parts_with_odd_names_read_as_one_table(model, tmp_path, capsys):
    tables = {
        "_day=1/a.parquet": birds(3).astype({"ring_id": "int32"}),
        f"{'鳥' * 60}/{'鳥' * 60}.parquet": birds(3).rename(columns={"ring_id": "Ring_ID"}),
        "text.parquet": birds(3).assign(ring_id="007"),
        "unnamed.parquet": birds(3).drop(columns="ring_id"),
        "empty.parquet": birds(3)[:0],
    }
    for name, table in tables.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        table.to_parquet(tmp_path / "in" / name)
    (tmp_path / "in/manifest.csv").symlink_to("gone")
    assert predict(model, tmp_path / "in", f"{tmp_path}/v1.2/")[0] == 12
    ids = pd.read_parquet(tmp_path / "v1.2")["ring_id"].fillna("")
    assert sorted(ids) == sorted(["", "007"] * 3 + ["1000", "1001", "1002"] * 2)
    assert "empty.parquet: it has no rows of data" in capsys.readouterr().err

    (tmp_path / "in/text.parquet").write_bytes(b"PAR1")
    with pytest.raises(
        InputError, match=rf"^{tmp_path}/in/text.parquet: it is not a whole Parquet"
    ):
        predict(model, tmp_path / "in", tmp_path / "v1.2")
    (tmp_path / "in/latest.parquet").symlink_to("unnamed.parquet")
    with pytest.raises(InputError, match="the same file twice"):
        predict(model, tmp_path / "in", tmp_path / "v1.2")
    (tmp_path / "in/latest.parquet").unlink()
    for name in ("b.pq", "b.pq.parquet"):
        birds(3).to_parquet(tmp_path / "in" / name)
    with pytest.raises(InputError, match=r"b\.pq would get another table's output"):
        predict(model, tmp_path / "in", tmp_path / "v1.2")


def test_an_edit_that_keeps_the_size_and_the_date_is_noticed(model, tables, tmp_path):
    predict(model, tables, tmp_path / "out")
    before = (path := tables / "a.csv").stat()
    path.write_text(path.read_text().replace("\n10", "\n90"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    predict(model, tables, tmp_path / "out")
    assert pd.read_parquet(tmp_path / "out/a.csv.parquet")["ring_id"].min() == "9000"


def test_images_go_in_parts_of_a_fixed_size(reference, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "PART_IMAGES", 4)
    model = export(reference, tmp_path / "model", method="deep_ensemble")
    images = write_images(tmp_path / "in", {"a": 3, "b/c": 6})
    predict(model, images, tmp_path / "out")
    predict(model, images, tmp_path / "one.parquet")
    assert len(rows_in(tmp_path / "out")) == 3
    many, one = (pd.read_parquet(tmp_path / name) for name in ("out", "one.parquet"))
    pd.testing.assert_frame_equal(many, one, atol=1e-5)
    (images / "b/c/5.png").write_text("No image")
    with pytest.raises(InputError, match=rf"{images}/b/c/5\.png"):
        predict(model, images, tmp_path / "out")


def test_it_reads_and_writes_a_bucket_and_resumes_there(model, tables, tmp_path, bucket, predicted):
    source, out = (locations.locate(f"{bucket}/{name}") for name in ("in", "out"))
    for name in TABLES:
        locations.write(source / name, (tables / name).read_bytes())
    locations.write(source / "_temporary/d.csv", b"unfinished")
    predict(model, tables, tmp_path / "out")
    assert predict(model, str(source), str(out))[0] == 120
    locations.download(out, tmp_path / "copy")
    assert rows_in(tmp_path / "copy") == rows_in(tmp_path / "out")
    predicted.clear()
    for name in ("a.csv", "new[1].csv"):
        locations.write(source / name, birds(7).to_csv(index=False).encode())
    assert (predict(model, str(source), str(out))[0], predicted) == (104, [7, 7])
    source.fs.pipe_file(f"{source.path}//d.csv", b"a")
    with pytest.raises(InputError, match="with // in its name"):
        predict(model, str(source), str(out))


def test_a_footer_of_format_1_is_read():
    footer = Footer.read(ROOT / "tests/fixtures/predictions-1.parquet")
    assert (footer.format, footer.totals.rows, footer.totals.outside) == (1, 3, {"wing": 3})


@pytest.mark.slow
def test_workers_on_ray_use_a_bucket_themselves(model, tables, bucket, capsys):
    """It comes before the tests that share a Ray, whose workers lack the bucket's address."""
    source, out = (locations.locate(f"{bucket}/{name}") for name in ("in", "out"))
    for name in TABLES:
        locations.write(source / name, (tables / name).read_bytes())
    assert predict(model, str(source), str(out), workers=2)[0] == 120
    assert "pass through the driver" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [True, False])
def test_workers_on_ray_give_the_same_files(
    cluster, model, tables, tmp_path, monkeypatch, is_shared
):
    expected = predict(model, tables, tmp_path / "here")
    relayed, read = set(), FileServer.read
    monkeypatch.setattr(FileServer, "read", lambda *call: relayed.add(call[1]) or read(*call))
    source, out = (p if is_shared else unshared(p, monkeypatch) for p in (tables, tmp_path / "ray"))
    assert predict(model, source, out, workers=2) == expected
    assert rows_in(tmp_path / "ray") == rows_in(tmp_path / "here")
    assert relayed == (set() if is_shared else set(TABLES))


@pytest.mark.slow
def test_on_ray_a_lost_worker_changes_nothing_and_errors_keep_their_kind(cluster, model, tmp_path):
    def doubled(_, item):
        if item == "fatal" or (item == 2 and not (tmp_path / "killed").exists()):
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if item == "bad":
            raise InputError("a bad item")
        return 2 * item

    def unreadable():
        yield 1
        raise InputError("a bad line")

    with started_predictors(Predictor.load(model), model, 2, None, "cpu") as workers:
        items = iter(range(20))
        for at, result in enumerate(workers.map(doubled, items)):
            assert result == 2 * at and operator.length_hint(items) >= 20 - (at + 1) - 6
        assert at == 19
        for items, message in (([1, "bad"], "^a bad item"), (unreadable(), "^a bad line")):
            with pytest.raises(InputError, match=message):
                list(workers.map(doubled, items))
        with pytest.raises(MultiswagError, match="lost its worker 3 times"):
            list(workers.map(doubled, ["fatal"]))

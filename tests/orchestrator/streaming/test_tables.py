"""Streamed tables, against the table itself and against the same one loaded into memory."""

import os
import re

import numpy as np
import pandas as pd
import pytest
import torch

from members import Predictor
from members.errors import DamagedError, InputError
from orchestrator import export, run
from orchestrator.data.tables.target_encoding import Tally, folds_of, signals_like, signals_of
from orchestrator.streaming.tables import encoding, pieces
from tests.orchestrator.cases import contents
from tests.orchestrator.streaming.scenes import (
    experiment_on,
    numbers_in,
    rows_of,
    sales,
    write_parts,
)

pytestmark = pytest.mark.usefixtures("sampled", "no_ray")
SPLITS = ("train", "validation", "test")


def split_rows(data, table):
    """Return each split as rows of the table, which they must share out."""
    numbers = {split: numbers_in(data, split) for split in SPLITS}
    assert len(set(every := np.concatenate([*numbers.values()]))) == len(every)
    return {split: table.set_index("n").loc[own] for split, own in numbers.items()}


@pytest.mark.parametrize("suffix", [".parquet", ".csv", ".csv.gz"])
def test_each_row_is_in_one_split_and_encoded_as_a_predictor_encodes_it(load, tmp_path, suffix):
    table = sales().drop(columns="shop").sort_values("price")
    data = load(folder := write_parts(tmp_path / "t", table, suffix=suffix))
    assert sum(data.sizes.values()) == 6000 and len(data.splits["train"][0]) < 2000
    assert [data.rows(one) / 6000 for one in SPLITS] == pytest.approx([0.72, 0.08, 0.2], abs=0.02)
    form = data.preprocessing
    for split, own in split_rows(data, table).items():
        inputs, targets = rows_of(data, split)
        expected = form.training_range.filled(torch.from_numpy(form.encode(own.reset_index())))
        torch.testing.assert_close(inputs, expected)
        np.testing.assert_allclose(targets, own["price"], rtol=1e-12)
        assert own["price"].mean() == pytest.approx(table["price"].mean(), abs=0.15)
    unit, line, name = re.fullmatch(r"(\w+) (\d+) of (.*)", data.place("test", 5)).groups()
    part = pd.read_csv(folder / name) if unit == "line" else pd.read_parquet(folder / name)
    assert part["n"][int(line) - 1 - (unit == "line")] == numbers_in(data, "test")[5]


def test_an_empty_cell_that_the_sample_misses_gets_the_mean(load, tmp_path):
    table = sales()[["n", "x", "price"]]
    table.loc[2500, "x"] = np.nan
    data = load(write_parts(tmp_path / "t", table))
    assert not data.preprocessing.columns[1].flagged
    inputs = torch.cat([rows_of(data, split)[0] for split in SPLITS])
    numbers = np.concatenate([numbers_in(data, split) for split in SPLITS])
    assert inputs[numbers == table["n"][2500], 1].tolist() == [0]


def test_size_starts_streaming_and_few_rows_are_held_out(load, tmp_path, monkeypatch):
    folder = write_parts(tmp_path / "t", sales())
    assert not load(folder, stream=None).STREAMED and not (tmp_path / "runs").exists()
    monkeypatch.setattr(pieces, "LARGE_CELLS", 29_000)
    monkeypatch.setattr("orchestrator.streaming.preparation.HELD_ROWS", 300)
    data = load(folder, stream=None)
    assert data.STREAMED and not load(folder, stream=False).STREAMED
    assert sum(data.sizes.values()) == 6000 and 200 < data.rows("test") < 400
    assert load(folder, stream=None, test_fraction=0.2).rows("test") > 1000


def test_a_small_folder_of_csv_files_is_the_table_in_one_file(load, tmp_path):
    table = sales(600)
    for year in (2023, 2024):
        write_parts(tmp_path / f"t/year={year}", table[300 * (year - 2023) :][:300], 2, ".csv")
    table.insert(0, "year", np.repeat([2023, 2024], 300))
    table.to_csv(tmp_path / "t.csv", index=False)
    assert (
        load(tmp_path / "t", stream=None).digests == load(tmp_path / "t.csv", stream=None).digests
    )


def test_files_for_each_of_many_classes_are_mixed(load, tmp_path, monkeypatch):
    """A window has 8 blocks, and there are 24 files."""
    monkeypatch.setattr("members.data.shards.BLOCK_BYTES", 12 * 40)
    monkeypatch.setattr("members.data.shards.WINDOW_BLOCKS", 8)
    table = pd.DataFrame({"x": np.sin(np.arange(7200)), "kind": np.arange(7200) // 300})
    data = load(write_parts(tmp_path / "t", table, 24), task="classification")
    windows = [labels.unique() for _, labels in data.batches("train", 64).epoch(0)]
    assert np.mean(list(map(len, windows))) > 18  # Shuffled rows would give 22.4.
    assert not list(tmp_path.rglob("unmixed*"))


def test_groups_stay_in_one_split_and_are_scored_together(load, tmp_path):
    table = sales()
    data = load(write_parts(tmp_path / "t", table), group="shop")
    shops = {split: own["shop"] for split, own in split_rows(data, table).items()}
    assert sum(one.nunique() for one in shops.values()) == 120 and shops["test"].nunique() > 15
    assert data.sample("test").groups.tolist() == pd.factorize(shops["test"])[0].tolist()
    assert data.item_sizes("test", 1).tolist() == shops["test"].value_counts(sort=False).tolist()


def test_the_latest_rows_are_held_out_whatever_the_order_of_the_files(load, tmp_path, monkeypatch):
    """Most chunks have only days up to 12, so only the whole table shows the order of dates."""
    table = sales().sort_values("day", key=lambda days: days.dt.day, kind="stable")
    written = table.assign(day=table["day"].dt.strftime("%d/%m/%y"))
    folder = write_parts(tmp_path / "t", written, suffix=".csv")
    days = [own["day"] for own in split_rows(load(folder, time="day"), table).values()]
    assert days[0].max() < days[1].min() and days[1].max() < days[2].min()
    assert sum(map(len, days)) == 6000 and days[2].is_monotonic_increasing

    monkeypatch.setattr("orchestrator.streaming.tables.preparing.HELD_ROWS", 200)
    data = load(folder, time="day", cache=str(tmp_path / "other"))
    assert (data.sizes["train"], data.sizes["validation"], data.sizes["test"]) == (
        len(days[0]),
        200,
        200,
    )
    assert split_rows(data, table)["test"]["day"].nunique() > 0.8 * days[2].nunique()


def test_with_times_too_the_groups_that_begin_last_are_held_out(load, tmp_path):
    table = sales().assign(shop=lambda t: (t.index // 100 - t.index % 3).map("s{}".format))
    data = load(write_parts(tmp_path / "t", table.sample(frac=1)), group="shop", time="day")
    firsts = [own.groupby("shop")["day"].min() for own in split_rows(data, table).values()]
    assert sum(map(len, firsts)) == table["shop"].nunique()
    assert firsts[0].max() <= firsts[1].min() and firsts[1].max() <= firsts[2].min()


def test_folds_share_out_the_rows_and_subsets_have_their_size(load, tmp_path):
    folder = write_parts(tmp_path / "t", sales().drop(columns=["shop", "day"]))
    tested = [numbers_in(load(folder, folds=3, fold=fold), "test") for fold in range(3)]
    assert sorted(np.concatenate(tested)) == list(range(6000))
    assert load(folder, train_examples=300, test_examples=50).rows("train") == 300
    assert load(folder, test_examples=50).rows("test") == 50
    assert load(folder, train_examples=3000).rows("train") == pytest.approx(3000, rel=0.1)
    assert load(folder, validation_fraction=0).rows("validation") == 0
    assert load(folder, test=False).digests == {n: load(folder).digests[n] for n in SPLITS[:2]}


def test_given_splits_are_kept_however_rare(load, tmp_path):
    table = sales().drop(columns="day")
    table.insert(
        1, "part", np.where(table["n"] < 3, "val", np.where(table["n"] < 900, "test", "train"))
    )
    data = load(write_parts(tmp_path / "t", table), split_column="part")
    assert data.sizes == {"train": 5100, "validation": 3, "test": 897} and not data.drawn
    sales(70, 1).to_csv(tmp_path / "new.csv", index=False)
    data = load(tmp_path / "t", test_source=str(tmp_path / "new.csv"), ignore=["part"])
    assert sorted(numbers_in(data, "test")) == list(range(70))
    assert data.rows("train") + data.rows("validation") == 6000


def test_one_shared_group_among_given_splits_is_found(load, tmp_path, monkeypatch):
    table = sales().assign(shop=lambda t: (t.index // 2).map("s{}".format))
    table.insert(1, "part", np.where(table.index < 4001, "train", "test"))
    monkeypatch.setattr("orchestrator.streaming.tables.sampling.MOST_ROWS", 200)
    with pytest.raises(InputError, match=r"1 group.* both .*'s2000' \(row 1 of part-2.parquet"):
        load(write_parts(tmp_path / "t", table), split_column="part", group="shop")


def test_weights_draw_training_rows_and_score_the_others(load, tmp_path):
    table = sales().drop(columns=["shop", "day"])
    table.insert(1, "w", np.where(table.index < 600, 0, np.where(table["x"] > 0, 3e40, 1e40)))
    data = load(write_parts(tmp_path / "t", table), weight="w")
    own = split_rows(data, table)
    assert sum(data.sizes.values()) == 5400
    for split in ("train", "test"):
        np.testing.assert_allclose(
            data.sample(split).weights, own[split]["w"] / own[split]["w"].mean(), rtol=1e-5
        )
    column = data.preprocessing.columns[1]
    drawn = torch.cat([x[:, 1] for x, _ in data.batches("train", 64).epoch(0)]).numpy()
    expected = own["train"].query("x > 0")["w"].sum() / own["train"]["w"].sum()
    assert (column.restored(drawn) > 0).mean() == pytest.approx(expected, abs=0.02)
    skipped = [int(re.search(r"\d+", note)[0]) for note in data.notes if "Skipping" in note]
    assert sum(skipped) == 600


def test_many_categories_are_encoded_by_all_rows_and_never_by_a_rows_own_target(load, tmp_path):
    """The sample has two rows of each shop, which is too few to keep one."""
    generator = np.random.default_rng(0)
    shops, effects = generator.integers(600, size=12_000), generator.normal(size=600)
    table = pd.DataFrame({"shop": shops, "noise": generator.integers(600, size=12_000)})
    table = table.map("s{}".format).assign(y=effects[shops] + generator.normal(size=12_000))
    folder = write_parts(tmp_path / "t", table.sort_values("y"))

    def correlations(data, split):
        inputs, targets = rows_of(data, split)
        return [
            np.corrcoef(inputs[:, span.start], targets)[0, 1] for span in data.preprocessing.spans
        ]

    streamed, held = load(folder), load(folder, stream=False)
    for split in ("train", "test"):
        assert correlations(streamed, split) == pytest.approx(correlations(held, split), abs=0.05)
    assert correlations(streamed, "train") == pytest.approx([0.67, 0], abs=0.04)


def test_tallies_add_up_and_keep_the_commonest(monkeypatch):
    generator = np.random.default_rng(0)
    names, signals = (
        pd.Series(generator.zipf(1.5, 400).astype(str)),
        generator.normal(size=(400, 2)),
    )
    folds = folds_of(400, None)
    whole, *parts = (
        Tally.of(names[r], signals[r], folds[r]) for r in (slice(400), slice(150), slice(150, 400))
    )
    for found, expected in zip(parts[0].plus(parts[1])[1:], whole[1:], strict=True):
        np.testing.assert_allclose(found, expected)
    monkeypatch.setattr("orchestrator.data.tables.target_encoding.MOST_TALLIED", 3)
    kept = parts[0].plus(parts[1])
    assert kept.counts.to_dict() == names.value_counts()[:3].to_dict()
    assert kept.others == 400 - kept.counts.sum()


@pytest.mark.parametrize("targets", [[0, 2, 1, 1, 3], [[0.5, 2], [np.nan, 1], [7, 1], [-1, 9]]])
def test_sampled_targets_get_their_own_signals(targets):
    signals = signals_of(targets := np.array(targets))
    np.testing.assert_allclose(signals_like(targets[::-1], targets, signals), signals[::-1])


def test_a_class_that_the_sample_misses_is_known_and_label_noise_spares_the_test(load, tmp_path):
    table = sales().drop(columns="price").assign(kind=np.where(np.arange(6000) < 3000, "a", "b"))
    table.loc[[10, 2500, 5990], "kind"] = ["c", "d", "e"]
    data = load(write_parts(tmp_path / "t", table), label_noise=0.5)
    assert list(data.likelihood.classes) == list("abcde")
    for split, own in split_rows(data, table).items():
        names = np.array(data.likelihood.classes)[rows_of(data, split)[1]]
        assert (names != own["kind"]).mean() == pytest.approx(0.4 * (split != "test"), abs=0.06)


@pytest.mark.parametrize(
    ("usual", "in_one_file", "kept"),
    [(["Low", "High", "None"], ["None", "1", "2"], 6000), (["0", "1"], ["NA"], 4000)],
)
def test_a_file_is_read_by_what_the_whole_table_shows(load, tmp_path, usual, in_one_file, kept):
    table = sales()[["n", "x"]].assign(kind=np.resize(usual, 6000))
    table.loc[4000:, "kind"] = np.resize(in_one_file, 2000)
    assert sum(load(write_parts(tmp_path / "t", table, suffix=".csv")).sizes.values()) == kept


def test_a_rare_class_is_known_from_its_training_rows(load, tmp_path, monkeypatch):
    table = sales().drop(columns=["day", "price"]).assign(part="train", kind="usual")
    table.loc[:999, "part"], table.loc[[5, 6, 7, 3000], "kind"] = "test", "rare"
    monkeypatch.setattr("orchestrator.streaming.tables.sampling.MOST_ROWS", 300)
    data = load(write_parts(tmp_path / "t", table), split_column="part")
    assert list(data.likelihood.classes) == ["rare", "usual"] and "shop" in data.preprocessing.names


def test_categories_that_a_sample_seldom_repeats_are_no_identifier(load, tmp_path, monkeypatch):
    table = sales(24_000)[["x", "price"]]
    table.insert(0, "shop", (table.index % 1000).map("s{}".format))
    table.insert(0, "receipt", (table.index % 23_000).map("r{}".format))
    monkeypatch.setattr("orchestrator.streaming.tables.sampling.MOST_ROWS", 200)
    form = load(write_parts(tmp_path / "t", table)).preprocessing
    assert form.names == ["shop", "x"] and list(form.identifiers) == ["receipt"]


def test_only_the_end_of_a_file_is_taken_for_a_total(load, tmp_path):
    table = sales()[["shop", "x", "price"]]
    table.loc[499, "shop"] = "Average"
    assert sum(load(write_parts(tmp_path / "t", table, suffix=".csv")).sizes.values()) == 6000
    table.loc[1999, "shop"] = "Total"
    with pytest.raises(InputError, match=r"part-0\.csv: line 2001 looks like a summary"):
        load(write_parts(tmp_path / "t", table, suffix=".csv"))


def test_one_file_may_be_named_for_two_splits(load, tmp_path):
    sales(200).to_csv(tmp_path / "train_val.csv", index=False)
    assert sum(load(tmp_path / "train_val.csv", stream=None).sizes.values()) == 200


def test_several_targets_and_a_label_that_the_sample_misses(load, tmp_path, monkeypatch):
    table = sales().drop(columns=["shop", "day"]).assign(up=lambda t: t["x"] > 0, rare=0)
    table.loc[4321, "rare"], table.loc[::7, "price"] = 1, np.nan
    folder = write_parts(tmp_path / "t", table)
    monkeypatch.setattr("orchestrator.streaming.tables.sampling.MOST_ROWS", 200)
    for targets in (["up", "rare"], ["price", "x"]):
        data = load(folder, target=targets)
        assert list(data.likelihood.target_names) == targets
        for split, own in split_rows(data, table).items():
            np.testing.assert_array_equal(rows_of(data, split)[1], own[targets].astype(float))


def test_a_repeated_identifier_is_found_where_the_sample_cannot_show_it(
    load, tmp_path, monkeypatch
):
    table = sales(12_000).drop(columns=["shop", "day"])
    table.insert(1, "patient_id", table.index // 2)
    monkeypatch.setattr("orchestrator.streaming.tables.sampling.MOST_ROWS", 150)
    data = load(write_parts(tmp_path / "t", table))
    assert 'data.group = "patient_id"' in data.leaks["repeated_identifier"].remedy


@pytest.mark.parametrize(
    ("column", "cell", "settings"),
    [
        ("x", "n/a?", {}),
        ("day", "2021-13-45", {}),
        ("price", "cheap", {}),
        ("n", "-1", {"weight": "n"}),
        ("shop", "", {"group": "shop"}),
        ("day", "", {"time": "day"}),
        ("x", "1,2,3", {}),
    ],
)
def test_a_bad_cell_outside_the_sample_is_refused_by_file_and_line(
    load, tmp_path, monkeypatch, column, cell, settings
):
    table = sales().astype(str)
    table.loc[4010, column] = "BAD"
    path = write_parts(tmp_path / "t", table, suffix=".csv") / "part-2.csv"
    path.write_text(path.read_text().replace("BAD", cell))
    monkeypatch.setattr("orchestrator.streaming.tables.sampling.MOST_ROWS", 300)
    messages = []
    for source, stream in ((path, False), (path.parent, True)):
        with pytest.raises(InputError, match=re.escape(f"{path}: line 12")) as refused:
            load(source, stream=stream, **settings)
        messages.append(str(refused.value))
    assert messages[0] == messages[1]


def test_a_file_in_another_currency_is_refused(load, tmp_path, monkeypatch):
    table = sales().assign(x=lambda t: np.where(t.index < 5995, "€", "$") + t["n"].astype(str))
    write_parts(tmp_path / "t", table[:5995], suffix=".csv")
    table[5995:].to_csv(tmp_path / "t/part-9.csv", index=False)
    monkeypatch.setattr("orchestrator.streaming.tables.sampling.MOST_ROWS", 40)
    with pytest.raises(InputError, match=r"part-9\.csv: line \d+: 'x' is in \$"):
        load(tmp_path / "t", task="regression")


def test_files_that_are_no_one_table_are_refused(load, tmp_path):
    folder = write_parts(tmp_path / "t", sales(), suffix=".csv")
    with pytest.raises(InputError, match="no column 'prize'"):
        load(folder, target="prize")
    with pytest.raises(InputError, match="lie one within the other"):
        load(folder, test_source=str(folder / "part-0.csv"))
    sales().drop(columns="x").to_csv(folder / "part-3.csv", index=False)
    with pytest.raises(InputError, match=r"part-0\.csv and part-3\.csv has the column 'x'"):
        load(folder)
    sales(100).to_excel(tmp_path / "t.xlsx", index=False)
    with pytest.raises(InputError, match=r"data\.stream: goes with Parquet or CSV"):
        load(tmp_path / "t.xlsx")


def test_prepared_data_is_reused_until_a_file_changes_or_a_shard_is_gone(
    load, tmp_path, monkeypatch
):
    folder, encoded, encode = write_parts(tmp_path / "t", sales()), [], encoding.Encoder.encode
    first = load(folder)
    monkeypatch.setattr(encoding.Encoder, "encode", lambda *a: encoded.append(1) or encode(*a))
    assert load(folder).describe() == load(folder, **first.chosen).describe() == first.describe()
    assert not encoded

    shard = next((tmp_path / "runs").rglob("*.shard"))
    shard.write_bytes(b"\1" + shard.read_bytes()[1:])
    with pytest.raises(DamagedError, match=f"{shard} is damaged: delete it"):
        rows_of(first, "train")
    shard.unlink()
    assert load(folder).digests == first.digests and encoded

    before = (path := folder / "part-1.parquet").stat()
    pd.read_parquet(path).eval("x = -x").to_parquet(path, row_group_size=700)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load(folder).digests["train"] != first.digests["train"]
    monkeypatch.setattr(encoding.Encoder, "encode", lambda *a: path.touch() or encode(*a))
    with pytest.raises(InputError, match="changed while it was read"):
        load(folder, test_fraction=0.3)


def test_a_table_in_a_bucket_gives_the_same_shards_there(load, tmp_path, bucket):
    import s3fs

    folder = write_parts(tmp_path / "t", sales(), suffix=".csv")
    s3fs.S3FileSystem().put(str(folder), f"{bucket}/sales", recursive=True)
    there, here = load(f"{bucket}/sales", cache=f"{bucket}/cache"), load(folder)
    assert there.digests == here.digests
    torch.testing.assert_close(*([*one.batches("train", 64).epoch(1)] for one in (there, here)))


def test_a_run_on_sorted_files_learns_and_later_commands_prepare_nothing(tmp_path, monkeypatch):
    table = sales().drop(columns="n").sort_values("price")
    quick = {"train.epochs": 6, "train.weight_decay": 1e-4, "swag.epochs": 2, "ensemble.members": 1}
    experiment = experiment_on(write_parts(tmp_path / "t", table)).override(quick)
    results = run(experiment, out := tmp_path / "runs/first")
    assert results.query("metric == 'rmse'")["value"].max() < 0.25
    monkeypatch.setattr(encoding.Encoder, "encode", None)
    before = contents(out / "members", "*.safetensors")
    run(out / "experiment.toml", out)
    assert contents(out / "members", "*.safetensors") == before
    new = sales(seed=1)
    found = Predictor.load(export(out, tmp_path / "model")).predict(new)
    assert (found.mean - torch.tensor(new["price"])).std() < 0.25

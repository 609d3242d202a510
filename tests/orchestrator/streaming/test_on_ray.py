"""Preparing on Ray Data and streaming to Ray's workers, against the local engine."""

import pandas as pd
import pytest

from members.errors import InputError
from orchestrator import Experiment, run, study
from orchestrator.planning.loading import data_of
from orchestrator.store.storage import FileServer
from orchestrator.streaming.site import Site
from tests.orchestrator.cases import contents, write_images
from tests.orchestrator.coordinator.scenes import unshared
from tests.orchestrator.streaming.scenes import experiment_on, numbers_in, sales, write_parts

pytestmark = pytest.mark.usefixtures("cluster")
ON_RAY = {"resources.engine": "ray", "resources.gpus_per_member": 0, "resources.workers": 2}
QUICK = {
    "train": {"epochs": 1, "weight_decay": 1e-4},
    "swag": {"epochs": 1, "lr": 0.001, "scale": 0.5, "rank": 2},
    "ensemble.members": 2,
    "evaluate.samples": 2,
    "evaluate.surface_points": 0,
}


def test_workers_that_lack_the_files_and_the_shards_give_the_same_run(tmp_path, monkeypatch):
    folder = write_parts(tmp_path / "t", sales(2000))
    run(experiment_on(folder).override(QUICK), tmp_path / "here/run")
    relayed, read = set(), FileServer.read
    monkeypatch.setattr(FileServer, "read", lambda *call: relayed.add(call[1][-6:]) or read(*call))
    monkeypatch.setattr(
        "orchestrator.settings.experiment.absolute", lambda path, _: type(folder)(path)
    )
    monkeypatch.setattr(Site, "cache", lambda *_: unshared(tmp_path / "cache", monkeypatch))
    run(experiment_on(unshared(folder, monkeypatch)).override(QUICK | ON_RAY), tmp_path / "ray/run")
    assert relayed == {"arquet", ".shard"}
    here, there = (contents(tmp_path / one / "run/members") for one in ("here", "ray"))
    assert here == there


@pytest.mark.slow
def test_images_and_refusals_are_the_same_on_ray(tmp_path):
    def load(source, name, settings):
        return data_of(experiment_on(source).override(settings), site=Site(tmp_path / name / "run"))

    images = write_images(tmp_path / "images", {"a": 9, "b": 9})
    assert load(images, "ray", ON_RAY).digests == load(images, "here", {}).digests
    (images / "a/bad.png").write_text("no image")
    with pytest.raises(InputError, match=f"^data.source: the image {images}/a/bad.png cannot"):
        load(images, "ray", ON_RAY)


@pytest.mark.slow
def test_a_study_prepares_its_next_seed_while_its_workers_hold_every_cpu(tmp_path):
    settings = {"resources.workers": 4, "ensemble.members": 4, "study.seeds": 2}
    experiment = experiment_on(write_parts(tmp_path / "t", sales(2000)))
    table = study(experiment.override(QUICK | ON_RAY | settings), tmp_path / "study")
    assert set(table["seed"]) == {0, 1}
    assert [path.parent for path in tmp_path.rglob(".multiswag-data")] == [tmp_path]


def test_a_ray_dataset_gives_the_same_data_in_any_order_and_any_blocks(tmp_path):
    from ray import data

    def load(rows, **settings):
        experiment = Experiment(data={"source": rows} | settings).override(ON_RAY)
        return data_of(experiment, site=Site(tmp_path / "run"))

    table = sales(900)
    first = load(data.from_pandas(table))
    assert sorted(n for split in first.sizes for n in numbers_in(first, split)) == list(range(900))
    assert load(data.from_pandas([table[400:], table[:400][::-1]])).digests == first.digests
    assert len(list(tmp_path.rglob("*.parquet"))) == 1 and not first.STREAMED


@pytest.mark.slow
def test_a_ray_dataset_streams_into_a_run_and_must_be_a_table(tmp_path):
    from ray import data

    rows = data.from_pandas(sales(2000)).filter(lambda row: row["x"] > 0)
    experiment = Experiment(data={"source": rows, "stream": True}).override(QUICK | ON_RAY)
    pd.testing.assert_frame_equal(*(run(experiment, tmp_path / "run") for _ in range(2)))
    with pytest.raises(InputError, match="each cell of 'data' must hold one value"):
        run(Experiment(data={"source": data.range_tensor(9, shape=(2,))}), tmp_path / "other")

"""Streamed images, against the same images loaded into memory."""

import shutil
import tarfile
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from members.errors import InputError
from orchestrator import run
from orchestrator.data.rules import Rules
from orchestrator.streaming.images import files
from orchestrator.streaming.loading import Loader
from orchestrator.streaming.site import Site
from tests.orchestrator.cases import LOCAL, TINY, write_images
from tests.orchestrator.streaming.scenes import experiment_on, rows_of

pytestmark = pytest.mark.usefixtures("no_ray")


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr("orchestrator.streaming.cache.SHARD_BYTES", 2000)


@pytest.fixture
def root(tmp_path):
    return write_images(tmp_path / "set", {"a": 20, "é": 20}, size=(12, 9))


def labelled_pixels(data, *splits):
    every = (data.batches(split, 1).subset(torch.arange(data.rows(split))) for split in splits)
    return sorted(
        (int(label), image.numpy().tobytes())
        for one in every
        for image, label in zip(one.pixels, one.labels, strict=True)
    )


def test_a_folder_gives_the_same_splits_batches_and_corruptions(load, root):
    held, streamed = (load(root, stream=stream, label_noise=0.3) for stream in (False, True))
    assert streamed.STREAMED and not streamed.nbytes
    assert replace(streamed, digests=held.digests).describe() == held.describe()
    assert streamed.places == held.places and streamed.shown("test", 3) == held.shown("test", 3)

    def everything(data):
        shifted = data.batches("test", 4).shifted(slice(2, 5), "gaussian_noise", 3, seed=0)
        chosen = data.batches("train", 4).subset(torch.tensor([4, 0, 27, 2, 9]))
        splits = [rows_of(data, split) for split in data.sizes]
        return splits, shifted, list(chosen.epoch(5)), data.targets("test", 4)

    torch.testing.assert_close(everything(streamed), everything(held), rtol=0, atol=0)
    first, second = (next(streamed.batches("train", 64).epoch(seed))[0] for seed in (1, 2))
    assert first.sum() != second.sum()  # Each epoch crops anew.


def test_a_run_from_before_streaming_by_size_keeps_its_digests(load, root, tmp_path):
    rules, site = Rules(stream_by_size=False), Site(tmp_path / "run")
    streamed = Loader(experiment_on(root), True, None, None, rules, site).load(True)
    assert streamed.STREAMED and streamed.describe() == load(root, stream=False).describe()


def test_many_images_stream_and_so_do_those_beyond_memory(load, root, tmp_path, monkeypatch):
    assert not load(root, stream=None).STREAMED
    with monkeypatch.context() as patch:
        patch.setattr(files, "LARGE_IMAGES", 40)
        assert load(root, stream=None).STREAMED
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=8000))
    assert load(shutil.make_archive(tmp_path / "packed", "gztar", root), stream=None).STREAMED
    with pytest.raises(InputError, match="the limit is a quarter of the memory"):
        load(root, stream=False)


def test_archives_give_the_images_of_their_folder(load, root, tmp_path):
    """Two tars have the same names for different images, and each has one class."""
    (tars := tmp_path / "tars").mkdir()
    for number, (kind, start) in enumerate([("a", 0), ("a", 10), ("é", 0), ("é", 10)]):
        with tarfile.open(tars / f"{number}.tar.gz", "w:gz") as tar:
            for at in range(10):
                tar.add(root / kind / f"{start + at}.png", f"{kind}/{at}.png")
    (tars / "labels.csv").write_text("a,b\n1,2\n")
    held, packed = load(root, stream=False), load(tars, stream=None)
    assert labelled_pixels(packed, *packed.sizes) == labelled_pixels(held, *held.sizes)
    assert packed.sizes == held.sizes and packed.likelihood == held.likelihood
    assert packed.targets("test", 1).tolist() == rows_of(packed, "test")[1].tolist()
    whole = load(shutil.make_archive(tmp_path / "one", "tar", tmp_path, "set"))
    assert labelled_pixels(whole, "train") == labelled_pixels(held, "train")

    (tars / "3.tar.gz").write_bytes((tars / "3.tar.gz").read_bytes()[:-200])
    with pytest.raises(InputError, match=f"^data.source: {tars}/3.tar.gz is not"):
        load(tars)


@pytest.mark.parametrize("inside", ["", "{}/"])
def test_archives_that_are_named_for_splits_stay_apart(load, root, tmp_path, inside):
    (tars := tmp_path / "tars").mkdir()
    for split, numbers in {"train": range(17), "test": range(17, 20)}.items():
        with tarfile.open(tars / f"{split}-00.tar", "w") as tar:
            for kind, at in product("aé", numbers):
                tar.add(root / kind / f"{at}.png", f"{inside.format(split)}{kind}/{at}.png")
    assert sorted(load(tars).places["test"]) == sorted(["17.png", "18.png", "19.png"] * 2)


def test_images_in_a_bucket_give_the_same_shards_and_refusals(load, root, bucket):
    import s3fs

    (store := s3fs.S3FileSystem()).put(str(root), f"{bucket}/set", recursive=True)
    assert load(f"{bucket}/set").digests == load(root).digests
    store.pipe_file(f"{bucket}/set/a/bad.png", b"no image")
    with pytest.raises(InputError, match=f"the image {bucket}/set/a/bad.png cannot be read"):
        load(f"{bucket}/set")
    with pytest.raises(InputError, match=f"{bucket}/set/a needs a subfolder of images"):
        load(f"{bucket}/set/a")


def test_copies_are_noted_and_a_changed_image_is_noticed(load, root, monkeypatch):
    shutil.copy(root / "a/0.png", root / "é/twin.png")
    first = load(root)
    assert any("of another class" in note and "twin.png" in note for note in first.notes)
    with monkeypatch.context() as patch:
        patch.setattr(Image, "open", None)
        assert load(root, augment="none", mean=[0.5]).digests == first.digests
    Image.new("RGB", (12, 9)).save(root / "a/3.png")
    assert load(root).digests != first.digests


def test_a_run_with_batch_norm_shifts_and_unknown_images(root, tmp_path):
    others = write_images(tmp_path / "others", {"c": 3})
    settings = {"data": {"source": str(root), "stream": True}, "evaluate.ood": str(others)}
    results = run(TINY.override(settings | LOCAL), tmp_path / "run")
    assert {"gaussian_noise", "ood"} < set(results.dropna(subset="value")["shift"])
    assert (tmp_path / ".multiswag-data/.gitignore").read_text() == "*\n"

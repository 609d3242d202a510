import json
import os
import shutil
import tarfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from PIL import Image

from members.errors import InputError
from orchestrator import export
from orchestrator.data import load_dataset
from orchestrator.data.extras import with_extras
from orchestrator.data.images import archives
from orchestrator.data.images.listing import images_under
from orchestrator.deploy.predicting import predict
from orchestrator.settings.sections import Data
from tests.orchestrator.cases import TINY, run_here, write_images

LEAST = TINY.override({"ensemble.members": 1, "ensemble.methods": ["deep_ensemble"]})


def load(source, **settings):
    return load_dataset(Data(source=source, **settings), 0)


def splits(root, *names):
    return write_images(root, {f"{name}/{kind}": 10 for name in names for kind in ("cat", "dog")})


def sizes_if_apart(data):
    """Training, validation and test sizes, of splits that share no image."""
    images = [{one.tobytes() for one in split.pixels} for split in data.splits.values()]
    assert len(set().union(*images)) == sum(map(len, images))
    return tuple(data.sizes.values())


def noted(data, words):
    return any(words in note for note in data.notes)


@pytest.mark.parametrize(
    ("names", "sizes", "note"),
    [
        ("train_val test", (18, 2, 20), "validation images are held out"),
        ("trainval test", (18, 2, 20), "validation images are held out"),
        ("train_test", (14, 2, 4), "test images are held out"),
        ("train_test val", (16, 20, 4), "test images are held out"),
        ("train val_test", (18, 2, 20), "serves as the test split"),
        ("train test_val", (18, 2, 20), "serves as the test split"),
        ("training_train training_test", (18, 2, 20), None),
        ("train_a train_b test", (18, 2, 20), "train_b is the train split"),
        ("train_images train_masks", (14, 2, 4), "train_images is the train split"),
    ],
)
def test_a_folder_serves_one_split(tmp_path, names, sizes, note):
    data = load(splits(tmp_path, *names.split()))
    assert sizes_if_apart(data) == sizes
    assert noted(data, note) if note else not data.notes


@pytest.mark.parametrize(("part", "sizes"), [("train", (18, 2, 20)), ("val", (36, 4, 20))])
def test_a_folder_and_its_union_with_another_are_not_both_used(tmp_path, part, sizes):
    splits(tmp_path, part, "train_val", "test")
    for path in (tmp_path / "train_val").glob("*/*"):
        path.rename(path.with_stem(f"more{path.stem}"))
    shutil.copytree(tmp_path / part, tmp_path / "train_val", dirs_exist_ok=True)
    data = load(tmp_path)
    assert sizes_if_apart(data) == sizes
    assert noted(data, "it shares images with train")


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_a_linked_file_stays_in_one_split(tmp_path, link):
    given = splits(tmp_path / "given", "train", "val", "test")
    link(given / "test/cat/link.png", given / "train/cat/0.png")
    link(given / "test/dog/link.png", given / "val/dog/0.png")
    data = load(given)
    assert sizes_if_apart(data) == (20, 20, 20)
    assert noted(data, "Leaving out 2 test image(s)")

    drawn = write_images(tmp_path / "drawn", {"cat": 30, "dog": 10})
    for path in list(drawn.glob("dog/*")):
        link(path.with_stem(f"again{path.stem}"), path)
    assert sizes_if_apart(load(drawn))[0] == 36


def test_a_split_that_is_a_link_to_another_is_refused(tmp_path):
    (splits(tmp_path, "train") / "test").symlink_to("train")
    with pytest.raises(InputError, match=r"every test image .* is the same file as"):
        load(tmp_path, validation_fraction=0)


def test_copies_are_noted_and_kept(tmp_path):
    splits(tmp_path, "train", "test")
    Image.open(tmp_path / "train/cat/0.png").save(tmp_path / "test/cat/copy.bmp")
    shutil.copy(tmp_path / "test/cat/0.png", tmp_path / "test/dog/twin.png")
    data = load(tmp_path)
    assert data.rows("test") == 22
    leaked, torn = (note for note in data.notes if "identical copies" in note)
    assert leaked.startswith("1 validation or test") and "copy.bmp" in leaked
    assert torn.startswith("1 image(s)") and "twin.png" in torn


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("train test", "splits without classes"),
        ("train val", "splits without classes"),
        ("train2017 val2017 extra", "splits without classes"),
        ("TrainSet TestSet", "splits without classes"),
        ("train dev", "splits without classes"),
        ("cats_train cats_test dogs_train dogs_test", "splits without classes"),
        ("train/cat test/cat", "splits without classes"),
        ("seg_train/all/a seg_train/all/b seg_test/all/a seg_pred", "splits without classes"),
        ("cat/train cat/test dog/train dog/test", "put the classes inside the splits"),
        ("cat dog test/cat test/dog", "into a folder named train"),
        ("all/cat all/dog", "give .*all itself"),
        ("images/train images/val labels/train labels/val", "detection labels"),
        ("train/images train/labels valid/images valid/labels", "detection labels"),
        ("images masks", "segmentation masks"),
        ("train train_masks test", "segmentation masks"),
        ("annotations train2017 val2017", "detection labels"),
        ("JPEGImages SegmentationClass SegmentationObject", "segmentation masks"),
        ("train/a/images train/a/masks train/b/images train/b/masks", "segmentation masks"),
    ],
)
def test_folders_that_are_no_classes_are_refused(tmp_path, folders, message):
    with pytest.raises(InputError, match=message):
        load(write_images(tmp_path, dict.fromkeys(folders.split(), 3)))


@pytest.mark.parametrize(
    "classes",
    ["bullet_train test_tube", "invalid valid", "mask no_mask", "bus mask train", "tester trainer"],
)
def test_classes_that_only_resemble_splits_or_annotations_are_kept(tmp_path, classes):
    data = load(write_images(tmp_path, dict.fromkeys(classes.split(), 4)))
    assert (data.likelihood.classes, len(data.notes)) == (classes.split(), 1)


@pytest.mark.parametrize(
    ("folders", "note"),
    [
        ("cat dog test", "test is named like a split"),
        ("cat dog pets/cat pets/dog", "is taken for one class"),
        ("cat/train cat/test dog", "are not kept apart"),
        ("train/a train/b test/a test", "test that are in no class folder"),
    ],
)
def test_a_doubtful_layout_is_noted(tmp_path, folders, note):
    assert noted(load(write_images(tmp_path, dict.fromkeys(folders.split(), 4))), note)


def test_what_is_not_read_is_noted(tmp_path):
    write_images(tmp_path, {"a": 4, "b": 4})
    for name in ("a/scan.dcm", "b/photo", "b/0.txt"):
        (tmp_path / name).touch()
    os.mkfifo(tmp_path / "b/pipe.png")
    (tmp_path / "c").symlink_to("unmounted")
    first, second = (Image.new("L", (8, 8), grey) for grey in (0, 99))
    first.save(tmp_path / "a/stack.tif", save_all=True, append_images=[second])
    second.save(tmp_path / "a/0_mask.png")
    data = load(tmp_path)
    assert noted(data, "Ignoring 3 file(s)") and noted(data, "scan.dcm")
    assert noted(data, "c: it is a link to something that does not exist")
    assert noted(data, "first page or frame is read of 1 file(s)")
    assert noted(data, "1 image(s) are named like the segmentation mask")


def test_a_folder_may_be_named_like_an_image(tmp_path):
    data = load(write_images(tmp_path, {"a.png": 4, "b": 2, "b/x.jpg": 2}))
    assert (data.likelihood.classes, sum(data.sizes.values())) == (["a.png", "b"], 8)


def test_two_spellings_of_one_class_are_refused(tmp_path):
    with pytest.raises(InputError, match="two folders for the class 'café'"):
        load(write_images(tmp_path, {"caf\u00e9": 3, "cafe\u0301": 3, "tea": 3}))


def test_a_class_named_in_latin_1_is_escaped_from_training_to_prediction(tmp_path):
    root = write_images(tmp_path / "set", {os.fsdecode(b"caf\xe9"): 8, "tea": 8})
    quick = {"data.source": str(root), "evaluate.shifts": [], "evaluate.samples": 2}
    run_here(LEAST.override(quick), tmp_path / "run")
    predict(export(tmp_path / "run", tmp_path / "model"), root, tmp_path / "out.csv")
    rows = pd.read_csv(tmp_path / "out.csv")
    assert (rows.columns[2], rows["file"][0]) == (r"p_caf\udce9", r"caf\udce9/0.png")


def test_a_folder_that_cannot_be_listed_is_named(tmp_path, monkeypatch):
    def denied(folder):
        raise PermissionError(13, "Permission denied", str(folder))

    with monkeypatch.context() as patch, pytest.raises(InputError, match="Permission denied"):
        patch.setattr(os, "scandir", denied)
        list(images_under(tmp_path))


def test_nesting_has_a_limit(tmp_path):
    with pytest.raises(InputError, match="more than 100 deep"):
        load(write_images(tmp_path, {"a": 3, "b" + "/x" * 101: 3}))


def zipped(tmp_path, names):
    root = write_images(tmp_path / "set", {"a": len(names)})
    with zipfile.ZipFile(path := tmp_path / "set.zip", "w") as archive:
        for index, name in enumerate(names):
            archive.writestr(name, (root / f"a/{index}.png").read_bytes())
    return path


def test_names_that_a_zip_does_not_mark_are_utf8_or_the_given_encoding(tmp_path):
    path = zipped(tmp_path, ["cafXX/0.png", "cafXX/1.png", "tea/0.png", "tea/1.png"])
    content = path.read_bytes()
    path.write_bytes(content.replace(b"cafXX", "café".encode()))
    assert load(path).likelihood.classes == ["café", "tea"]
    path.write_bytes(content.replace(b"cafXX", "cafés".encode("cp437")))
    with pytest.raises(InputError, match=r"cannot be read as UTF-8 .* data\.encoding"):
        load(path)
    assert load(path, encoding="cp437").likelihood.classes == ["cafés", "tea"]


def test_a_zip_loses_no_image_and_keeps_its_class_names(tmp_path):
    path = zipped(tmp_path, ["café/0.png", "café/wait...png", "tea\\0.png", "tea\\1.png"])
    data = load(path)
    assert (data.likelihood.classes, sum(data.sizes.values())) == (["café", "tea"], 4)


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a/0.png", "a/0.png"], "two different images named a/0.png"),
        (["a" * 300 + "/0.png"], "cannot be unpacked .*too long"),
        (["a", "a/0.png"], "cannot be unpacked"),
    ],
)
def test_a_zip_whose_names_do_not_fit_a_folder_is_refused(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        load(zipped(tmp_path, names))


def test_images_beside_an_archives_only_folder_are_kept(tmp_path):
    folder = archives.unpacked(zipped(tmp_path, ["0.png", "more/1.png"]), tmp_path / "all", None)
    assert len(list(images_under(folder))) == 2


def test_an_archive_that_grows_beyond_the_limit_is_not_unpacked(tmp_path):
    entry = tarfile.TarInfo("a/0.png")
    entry.size = 10**12
    (path := tmp_path / "set.tar").write_bytes(entry.tobuf())
    with pytest.raises(InputError, match=r"unpacks to 1,000\.0 GB or more, and the limit is 200"):
        load(path)


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_an_archive_must_fit_the_disk_and_the_limit_on_files(tmp_path, monkeypatch, kind):
    root = write_images(tmp_path / "set", {"a": 3, "b": 3})
    path = shutil.make_archive(root, kind, root)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(InputError, match="set TMPDIR to a larger disk"):
        load(path)
    monkeypatch.setattr(archives, "MOST_FILES", 2)
    with pytest.raises(InputError, match="the limit of 2 files"):
        load(path)


def test_a_run_and_a_predictor_that_hold_an_unescaped_class_still_work(tmp_path):
    root = write_images(tmp_path / "set", {os.fsdecode(b"caf\xe9"): 8, "tea": 8})
    quick = {"data.source": str(root), "evaluate.shifts": [], "evaluate.samples": 2}
    run_here(LEAST.override(quick), tmp_path / "run")

    def unescape(path):
        assert r"caf\\udce9" in path.read_text()
        path.write_text(path.read_text().replace(r"caf\\udce9", r"caf\udce9"))

    unescape(record := tmp_path / "run/run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 8}))
    unescape(export(tmp_path / "run", tmp_path / "model") / "predictor.json")
    (root / "scan.dcm").touch()
    _, notes = predict(tmp_path / "model", root, tmp_path / "out.csv")
    assert r"p_caf\udce9" in pd.read_csv(tmp_path / "out.csv")
    assert "scan.dcm" in notes[0]


def test_training_images_in_a_second_test_set_are_noted(tmp_path):
    (splits(tmp_path, "train", "test") / "train/cat/scan.dcm").touch()
    given = {"data.source": str(tmp_path), "evaluate.second_test": str(tmp_path / "train")}
    data = with_extras(load(tmp_path), TINY.override(given | {"data.test_examples": 20}))
    assert noted(data, "18 of 20 images of evaluate.second_test are identical")
    assert sum("scan.dcm" in note for note in data.notes) == 2

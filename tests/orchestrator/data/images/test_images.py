import functools
import gzip
import hashlib
import http.server
import pickle
import shutil
import struct
import tarfile
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import datasets

from members.errors import InputError
from orchestrator.data import load_dataset
from orchestrator.data.splits import stratified_order
from orchestrator.settings.sections import Data
from tests.orchestrator.cases import contents, write_images


def load(seed=0, **settings):
    return load_dataset(Data(**settings), seed)


def rows_of(data, split):
    return {(image.tobytes(), int(label)) for image, label in zip(*data.splits[split], strict=True)}


@given(st.lists(st.integers(1, 60), min_size=2, max_size=6), st.integers(0, 999))
def test_every_prefix_of_the_order_is_stratified(counts, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    order = stratified_order(labels, seed)
    assert sorted(order) == list(range(len(labels)))
    for size in range(len(counts), len(labels) + 1):
        taken = np.bincount(labels[order[:size]], minlength=len(counts))
        share = np.array(counts) / len(labels)
        assert taken.min() >= 1
        assert (np.abs(taken - size * share) <= 1 + len(counts) * share).all()


def test_digits_are_split_by_the_seed_with_no_row_lost_or_shared():
    data = load()
    assert data.describe()["rows"] == {"train": 1294, "validation": 144, "test": 359}
    assert len(set().union(*(rows_of(data, split) for split in data.splits))) == 1797
    assert np.ptp(np.bincount(data.splits["test"].labels)) <= 3
    assert load().describe() == data.describe()
    assert rows_of(load(seed=1), "test") != rows_of(data, "test")
    pixels = data.splits["train"].pixels
    assert (data.preprocessing.mean[0], data.preprocessing.std[0]) == pytest.approx(
        (pixels.mean(), pixels.std())
    )


def test_subsets_have_their_size_and_lie_within_the_whole():
    whole, part = load(), load(train_examples=90, test_examples=20)
    assert part.describe()["rows"] == {"train": 90, "validation": 10, "test": 20}
    assert all(rows_of(part, split) < rows_of(whole, split) for split in whole.splits)
    assert np.ptp(np.bincount(part.splits["train"].labels)) <= 2


def test_given_splits_are_kept_and_classes_are_matched_by_name(tmp_path):
    counts = {"Train/a": 3, "Train/b": 3, "Train/c": 2, "test/c": 2, "val/b": 1}
    data = load(source=write_images(tmp_path, counts))
    assert data.likelihood.classes == ["a", "b", "c"]
    assert data.rows("train") == 8
    assert data.splits["test"].labels.tolist() == [2, 2]
    assert data.splits["validation"].labels.tolist() == [1]


def test_splits_are_found_by_a_word_in_their_name_and_what_is_left_out_is_noted(tmp_path):
    counts = {
        "training_set/a": 5,
        "training_set/b": 5,
        "training_set": 1,
        "test_set/a": 3,
        "eval/a": 1,
    }
    data = load(source=write_images(tmp_path, counts, size=(32, 8)))
    assert (data.likelihood.classes, data.rows("test")) == (["a", "b"], 3)
    for note, words in zip(data.notes, ["eval", "1 image(s)", "25% of each"], strict=True):
        assert words in note


def test_a_16_bit_image_that_fills_only_the_low_bits_is_refused(tmp_path):
    Image.fromarray(np.full((8, 8), 4000, np.uint16)).save(
        write_images(tmp_path, {"a": 3, "b": 3}) / "a/0.png"
    )
    with pytest.raises(InputError, match=r"range of .*0\.png is unclear"):
        load(source=tmp_path)


def test_a_class_may_be_called_train(tmp_path):
    assert load(source=write_images(tmp_path, {"bus": 5, "train": 5})).likelihood.classes == [
        "bus",
        "train",
    ]


def test_stray_files_and_upper_case_suffixes_change_nothing(tmp_path):
    clean = load(source=write_images(tmp_path / "clean", {"a": 6, "b": 6}))
    root = write_images(
        tmp_path / "messy", {"a": 6, "b": 6, ".ipynb_checkpoints": 1}, suffix=".PNG"
    )
    for stray in ("a/._0.PNG", "a/Thumbs.db", "b/.DS_Store", "README.txt"):
        (root / stray).write_text("stray")
    assert load(source=root).describe() == clean.describe()


@pytest.mark.parametrize("kind", ["zip", "xztar"])
def test_an_archive_reads_as_its_folder(tmp_path, kind):
    root = write_images(tmp_path / "set", {"a": 6, "b": 6})
    archive = shutil.make_archive(tmp_path / "packed", kind, tmp_path, "set")
    assert load(source=archive).describe() == load(source=root).describe()


def test_an_archives_suffix_may_be_in_upper_case(tmp_path):
    root = write_images(tmp_path / "set", {"a": 6, "b": 6})
    for kind, name in (("zip", "A.ZIP"), ("gztar", "A.TGZ")):
        archive = shutil.move(shutil.make_archive(tmp_path / "a", kind, root), tmp_path / name)
        assert load(source=archive).digests == load(source=root).digests


@pytest.mark.parametrize(
    ("mark", "offset", "value", "cause"),
    [
        (b"PK\3\4", 30 + len("a/0.png"), 0xFF, "invalid block type"),
        (b"PK\1\2", 8, 1, "password required"),
        (b"PK\1\2", 10, 9, "compression method is not supported"),
    ],
    ids=["damaged", "password", "deflate64"],
)
def test_a_zip_that_cannot_be_unpacked_is_refused_with_the_cause(
    tmp_path, mark, offset, value, cause
):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/0.png", bytes(99))
    content = bytearray(path.read_bytes())
    content[content.index(mark) + offset] = value
    path.write_bytes(content)
    with pytest.raises(InputError, match=rf"data.source: .*a\.zip .*{cause}"):
        load(source=path)


@pytest.mark.parametrize(("kind", "cause"), [("gztar", "CRC check failed"), ("xztar", "Corrupt")])
def test_a_tar_with_a_damaged_pixel_is_refused(tmp_path, kind, cause):
    root = write_images(tmp_path / "set", {"a": 3, "b": 3}, (200, 200), ".bmp")
    path = Path(shutil.make_archive(root, kind, root))
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match=f"whole zip or tar archive.*{cause}"):
        load(source=path)


def test_a_plain_tar_is_not_read_just_up_to_a_damaged_header(tmp_path):
    root = write_images(tmp_path / "set", {"a": 6, "b": 6})
    path = Path(shutil.make_archive(root, "tar", root))
    assert load(source=path).digests == load(source=root).digests
    content = path.read_bytes()
    with tarfile.open(path) as tar:
        last = tar.getmembers()[-1].offset
    path.write_bytes(content[: last + 100])
    with pytest.raises(InputError, match=f"header at byte {last:,} is damaged"):
        load(source=path)


def test_stray_bytes_after_a_whole_gzip_do_no_harm(tmp_path):
    root = write_images(tmp_path / "set", {"a": 6, "b": 6})
    path = Path(shutil.make_archive(root, "gztar", root))
    path.write_bytes(path.read_bytes() + b"\n")
    assert load(source=path).digests == load(source=root).digests


def test_images_are_read_as_a_viewer_shows_them(tmp_path):
    grey = np.random.default_rng(0).integers(256, size=(8, 8), dtype=np.uint8)
    grey[0] = 255
    image, turned = Image.fromarray(grey), Image.Exif()
    turned[0x0112] = 6
    clear = np.dstack([grey] * 3 + [np.full_like(grey, 255)])
    clear[0] = 0
    root = write_images(tmp_path, {"train/a": 0, "train/b": 1, "test/b": 1})
    image.save(root / "train/a/grey.png")
    image.convert("P").save(root / "train/a/palette.gif")
    image.rotate(90).save(root / "train/a/turned.png", exif=turned)
    Image.fromarray(clear).save(root / "train/a/clear.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(root / "train/a/deep.png")
    Image.fromarray(np.pad(grey, ((0, 0), (4, 4)), mode="edge")).save(root / "train/a/wide.bmp")

    pixels, labels = load(source=root, validation_fraction=0).splits["train"]
    np.testing.assert_array_equal(pixels[labels == 0], np.tile(grey[..., None], (6, 1, 1, 3)))


def test_large_images_are_shrunk_to_64_unless_asked(tmp_path):
    root = write_images(tmp_path, {"a": 3, "b": 3}, size=(100, 80))
    assert load(source=root).shape == (3, 64, 64)
    assert load(source=root, image_size=70).shape == (3, 70, 70)


@pytest.mark.parametrize(
    ("counts", "settings", "message"),
    [
        ({"a": 4}, {}, "two or more classes, and has 1"),
        ({"a": 4, "b": 0}, {}, "b has no images"),
        ({"a": 1, "b": 1}, {}, "1 training examples are left for 2 classes"),
        (
            {"train/a": 2, "train/b": 2, "test/c": 1},
            {},
            "class 'c', which the training images lack",
        ),
        ({"train/a": 2, "train/b": 2, "test": 1}, {}, "test has no subfolders of images"),
        ({"x/a": 2, "x/b": 2, "y/a": 2, "y/b": 2}, {}, r"same subfolders \(a, b\)"),
        ({"a": 400, "b": 400}, {"image_size": 8192, "stream": False}, "GB; lower data.image_size"),
        ({"a": 4, "b": 4}, {"root": "elsewhere"}, "data.root: goes with mnist"),
    ],
)
def test_an_unusable_folder_is_refused_with_the_cause(tmp_path, counts, settings, message):
    with pytest.raises(InputError, match=message):
        load(source=write_images(tmp_path, counts), **settings)


@pytest.mark.parametrize("keep", [0, 80])
def test_a_broken_image_is_named(tmp_path, keep):
    broken = write_images(tmp_path, {"a": 4, "b": 4}) / "b" / "2.png"
    broken.write_bytes(broken.read_bytes()[:keep])
    with pytest.raises(InputError, match=r"b/2\.png cannot be read"):
        load(source=tmp_path)


def test_a_misspelt_source_lists_the_known_ones():
    with pytest.raises(InputError, match=r"did you mean 'cifar10'.*digits, mnist"):
        load(source="cifar-10")


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def write_idx(folder, pixels, labels, loader, patch):
    names = []
    for split in ("train", "t10k"):
        for part, array in (("images-idx3", pixels[..., 0]), ("labels-idx1", labels)):
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            names.append(f"{split}-{part}-ubyte.gz")
            (folder / names[-1]).write_bytes(gzip.compress(header + array.tobytes()))
    patch(loader, "resources", [(name, md5(folder / name)) for name in names])


def write_cifar(folder, pixels, labels, loader, patch):
    inner = folder / loader.base_folder
    inner.mkdir()
    batch = {"data": pixels.transpose(0, 3, 1, 2).reshape(-1, 3072), "labels": labels.tolist()}
    (inner / "batch").write_bytes(pickle.dumps(batch))
    (inner / "meta").write_bytes(pickle.dumps({"names": list("abcdefghij")}))
    patch(loader, "train_list", [["batch", md5(inner / "batch")]])
    patch(loader, "test_list", loader.train_list)
    patch(loader, "meta", {"filename": "meta", "key": "names", "md5": md5(inner / "meta")})
    shutil.make_archive(
        folder / loader.filename.removesuffix(".tar.gz"), "gztar", folder, inner.name
    )
    shutil.rmtree(inner)


def write_svhn(folder, pixels, labels, loader, patch):
    path = folder / "both.mat"
    ten_for_zero = np.where(labels == 0, 10, labels)[:, None]
    scipy.io.savemat(path, {"X": pixels.transpose(1, 2, 3, 0), "y": ten_for_zero})
    patch(loader, "split_list", {split: ["", path.name, md5(path)] for split in ("train", "test")})


def write_stl(folder, pixels, labels, loader, patch):
    (folder / "x.bin").write_bytes(pixels.transpose(0, 3, 2, 1).tobytes())
    (folder / "y.bin").write_bytes((labels + 1).tobytes())
    (folder / "class_names.txt").write_text("\n".join("abcdefghij"))
    patch(loader, "train_list", [[name, md5(folder / name)] for name in ("x.bin", "y.bin")])
    patch(loader, "test_list", loader.train_list)


def sample(side, channels):
    pixels = np.random.default_rng(0).integers(256, size=(20, side, side, channels), dtype=np.uint8)
    return pixels, np.arange(20, dtype=np.uint8) % 10


@pytest.mark.parametrize(
    ("name", "loader", "write", "side", "channels"),
    [
        ("mnist", datasets.MNIST, write_idx, 28, 1),
        ("fashion_mnist", datasets.FashionMNIST, write_idx, 28, 1),
        ("cifar10", datasets.CIFAR10, write_cifar, 32, 3),
        ("cifar100", datasets.CIFAR100, write_cifar, 32, 3),
        ("svhn", datasets.SVHN, write_svhn, 32, 3),
        ("stl10", datasets.STL10, write_stl, 96, 3),
    ],
)
def test_a_known_set_is_read_from_a_folder_of_its_files_without_writing_there(
    tmp_path, monkeypatch, name, loader, write, side, channels
):
    with pytest.raises(InputError, match=f"does not hold {name}"):
        load(source=name, root=tmp_path)
    pixels, labels = sample(side, channels)
    write(tmp_path, pixels, labels, loader, monkeypatch.setattr)
    before = contents(tmp_path)

    data = load(source=name, root=tmp_path, validation_fraction=0)
    expected = {(image.tobytes(), int(label)) for image, label in zip(pixels, labels, strict=True)}
    assert rows_of(data, "train") == rows_of(data, "test") == expected
    assert (data.shape, len(data.likelihood.classes)) == ((channels, side, side), 10)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "labels", [b"", b"<html>", struct.pack(">2I", 0x801, 10) + bytes(10)], ids=len
)
def test_a_known_sets_damaged_labels_are_refused(tmp_path, labels):
    for split in ("train", "t10k"):
        images = struct.pack(">4I", 0x803, 20, 28, 28) + bytes(20 * 28 * 28)
        (tmp_path / f"{split}-images-idx3-ubyte").write_bytes(images)
        (tmp_path / f"{split}-labels-idx1-ubyte").write_bytes(labels)
    with pytest.raises(InputError, match="does not hold mnist"):
        load(source="mnist", root=tmp_path)


def test_a_known_set_is_downloaded_once_to_the_cache(tmp_path, monkeypatch):
    mirror = tmp_path / "mirror"
    mirror.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=mirror)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(datasets.MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        with pytest.raises(InputError, match=r"could not be downloaded.*404.*set data\.root"):
            load(source="mnist")
        write_idx(mirror, *sample(28, 1), datasets.MNIST, monkeypatch.setattr)
        downloaded = load(source="mnist").describe()
        server.shutdown()
    assert load(source="mnist").describe() == downloaded
    assert load(source="mnist", root=tmp_path / "cache/multiswag").describe() == downloaded


def test_a_given_mean_and_deviation_replace_the_datas():
    data = load(mean=[0.5], std=[0.25])
    expected = (torch.from_numpy(data.splits["test"].pixels[:3, ..., 0]) / 255 - 0.5) / 0.25
    torch.testing.assert_close(data.batches("test", 3).inputs(slice(3))[:, 0], expected)

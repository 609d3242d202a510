"""`data.label_noise` redraws training and validation labels, in every kind of data."""

import numpy as np
import pandas as pd
import pytest
import torch

from members.errors import InputError
from orchestrator.data import load_dataset
from orchestrator.data.label_noise import with_noise
from orchestrator.data.origin import EARLIER, Origin
from orchestrator.settings.sections import Data
from tests.orchestrator.cases import birds

PROGRAM = """import torch
from torch.utils.data import TensorDataset


def pairs():
    return TensorDataset(torch.randn(1000, 2), torch.arange(1000) % 4)


def tokens():
    return [{"x": torch.randn(5), "labels": torch.tensor([0, 1, 2, 9, -100])} for _ in range(1000)]


def mapped():
    def collate(items):
        return torch.stack([x for x, _ in items]), torch.tensor([y - 10 for _, y in items])

    return {"train": [(torch.randn(2), 10 + n % 2) for n in range(50)], "collate": collate}
"""


@pytest.fixture
def sources(tmp_path):
    (tmp_path / "mine.py").write_text(PROGRAM)
    birds(1000).to_csv(tmp_path / "birds.csv", index=False)
    labels = birds(1000).assign(a=np.arange(1000) % 2, b=np.arange(1000) // 500)
    labels.to_csv(tmp_path / "labels.csv", index=False)
    return {
        "images": {},
        "table": {"source": tmp_path / "birds.csv"},
        "labels": {"source": tmp_path / "labels.csv", "target": ["a", "b"], "task": "multilabel"},
        "pairs": {"source": f"{tmp_path}/mine.py:pairs"},
        "tokens": {"source": f"{tmp_path}/mine.py:tokens", "ignore_index": 9},
        "mapped": {"source": f"{tmp_path}/mine.py:mapped"},
    }


@pytest.mark.parametrize(
    ("kind", "classes"), [("images", 10), ("table", 3), ("labels", 2), ("pairs", 4), ("tokens", 3)]
)
def test_that_share_is_redrawn_and_test_labels_stay(sources, kind, classes):
    settings = sources[kind] | {"validation_fraction": 0.5}
    clean, noisy = (load_dataset(Data(**settings, label_noise=share), 0) for share in (0, 0.4))
    for split, share in {"train": 0.4, "validation": 0.4, "test": 0}.items():
        before, after = clean.targets(split, 32), noisy.targets(split, 32)
        wrong = (before != after).double().mean()
        assert wrong == pytest.approx(share * (1 - 1 / classes), rel=0.2)
        assert (clean.digests[split] == noisy.digests[split]) == (not share)
    # The user's own training function gets the same labels.
    items = noisy.collate([noisy.items("train")[row] for row in range(32)])
    given = items["labels"] if kind == "tokens" else items[1]
    batch = noisy.batches("train", 32).batch(slice(32))[1]
    assert torch.equal(given[batch >= 0], batch[batch >= 0])


def test_the_share_is_exact_and_seeded_and_a_larger_one_keeps_the_labels_of_a_smaller():
    labels = np.r_[np.zeros(200, np.int64), np.full(50, -100)]
    less, more = (with_noise(labels, 10**9, share, 0, "train") for share in (0.1, 0.3))
    assert [(one > 0).sum() for one in (labels, less, more)] == [0, 20, 60]
    assert (more[less != 0] == less[less != 0]).all() and (more[200:] == -100).all()
    assert (less != with_noise(labels, 10**9, 0.1, 1, "train")).any()


def test_a_target_encoding_does_not_see_the_clean_labels(tmp_path):
    shop = np.arange(4000) % 100
    pd.DataFrame({"shop": [f"s{n}" for n in shop], "y": shop % 2}).to_csv(
        tmp_path / "t.csv", index=False
    )

    def leak(share):
        data = load_dataset(Data(source=tmp_path / "t.csv", features="full", label_noise=share), 0)
        features, labels = data.splits["test"]
        return abs(np.corrcoef(features[:, 0], labels)[0, 1])

    assert leak(0) > 0.99 and leak(1) < 0.4


def test_continued_images_keep_clean_test_labels_and_noisy_training_ones():
    clean, noisy = (load_dataset(Data(label_noise=share), 0) for share in (0, 0.4))
    rows = noisy.row_keys() | {EARLIER: np.empty((0, 2), np.int64)}
    origin = Origin(rows, noisy.preprocessing, noisy.likelihood, (), {}, {}, "images")
    # Another seed draws other splits, so most test images must move back to theirs.
    continued = load_dataset(Data(label_noise=0.4), 1, origin=origin)

    def changed(split):
        truth = dict(zip(map(bytes, clean.splits[split][0]), clean.splits[split][1], strict=True))
        pixels, labels = continued.splits[split]
        return np.mean([truth[bytes(image)] for image in pixels] != labels)

    assert changed("test") == 0
    assert changed("train") == pytest.approx(0.4 * 0.9, abs=0.02)


def test_it_is_refused_where_it_has_no_meaning(sources):
    for kind, more, message in [
        ("table", {"target": "grams"}, "not regression"),
        ("pairs", {"task": "regression"}, "not regression"),
        ("mapped", {}, "needs each item to hold its labels"),
    ]:
        with pytest.raises(InputError, match=f"data.label_noise.*{message}"):
            load_dataset(Data(**sources[kind] | more, label_noise=0.1), 0)

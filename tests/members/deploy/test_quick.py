"""However a predictor runs its draws, it gives the numbers of one draw after another."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
import torch
from torch import nn

from members import Predictor
from members.data.preprocessing.images import normalised
from members.deploy import quick
from members.errors import InputError
from members.likelihoods import Categorical, Gaussian, GaussianMixture
from tests.members.deploy.cases import (
    EVERY_COLUMN,
    LABELS,
    PICTURES,
    TARGETS,
    one_by_one,
    shops,
    write_predictor,
)

CLASSES = Categorical(["x", "y", "z"])
WIDTH = EVERY_COLUMN.width


def features(rows):
    return torch.from_numpy(EVERY_COLUMN.encode(rows))


def assert_same(found, expected):
    assert type(found) is type(expected)
    fields = (
        {k: v for k, v in vars(one).items() if k != "target_names"} for one in (found, expected)
    )
    torch.testing.assert_close(*fields, rtol=1e-4, atol=2e-5)


OPTIONS = [
    {},
    {"branch": "fc", "temperature": 1.7},
    {"temperature": 0.6, "pooled": True},
    {"draws": (1, 1, 1), "temperature": 1.7},
    {"draws": (1,)},
]


@pytest.mark.parametrize(
    ("likelihood", "options"),
    [
        *product([CLASSES, GaussianMixture(5, 2, 3, True)], OPTIONS),
        *product([Gaussian(5, 2), LABELS, TARGETS], OPTIONS[1:2]),
    ],
)
def test_stacked_draws_match_one_after_another(tmp_path, likelihood, options):
    folder = write_predictor(tmp_path, "tabular", EVERY_COLUMN, likelihood, **options)
    predictor, rows = Predictor.load(folder), shops(520)
    expected = one_by_one(folder, features(rows))
    for count in (1, 60, 520):
        assert_same(predictor.predict(rows[:count]), expected[:count])
    assert predictor._stacked()


@pytest.mark.parametrize("is_small", [True, False])
def test_threads_get_their_own_images_predictions(tmp_path, monkeypatch, is_small):
    monkeypatch.setattr(quick, "SMALL_BYTES", quick.SMALL_BYTES * is_small)
    folder = write_predictor(tmp_path, "cnn", PICTURES, CLASSES, branch=("layer3", "fc"))
    pixels = torch.randint(256, (12, 3, 8, 8), dtype=torch.uint8)
    moments = torch.tensor([PICTURES.mean, PICTURES.std])
    expected = one_by_one(folder, normalised(pixels, *moments, False))
    predictor = pickle.loads(pickle.dumps(Predictor.load(folder)))
    with ThreadPoolExecutor(4) as threads:
        for at, found in enumerate(threads.map(predictor.predict, pixels.split(1))):
            assert_same(found, expected[at : at + 1])
    assert bool(predictor._stacked()) == is_small


class Meeting(nn.Linear):
    """Cannot be traced. If there is a barrier, each pass waits there for another thread's."""

    barrier = None

    def forward(self, inputs):
        if len(inputs) and self.barrier:
            self.barrier.wait(20)
        return super().forward(inputs)


def test_threads_do_not_take_turns_in_a_users_network(tmp_path, monkeypatch):
    model = Meeting(WIDTH, 3)
    folder = write_predictor(tmp_path, "mlp", EVERY_COLUMN, CLASSES, model=model)
    predictor, tables = Predictor.load(folder, model=model), [shops(2, 0), shops(2, 1)]
    expected = [one_by_one(folder, features(rows), model) for rows in tables]
    predictor.predict(tables[0])
    monkeypatch.setattr(Meeting, "barrier", threading.Barrier(2))
    with ThreadPoolExecutor(2) as threads:
        for pair in zip(threads.map(predictor.predict, tables), expected, strict=True):
            assert_same(*pair)


class Overwriting(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs.mul_(self.weight[0] + 1))


def test_a_network_that_overwrites_its_inputs_is_not_stacked(tmp_path):
    model, rows = Overwriting(WIDTH, 3), shops(4)
    folder = write_predictor(tmp_path, "mlp", EVERY_COLUMN, CLASSES, model=model)
    predictor = Predictor.load(folder, model=model)
    assert_same(predictor.predict(rows), one_by_one(folder, features(rows), model))
    assert not predictor._stacked()


def test_a_network_whose_copy_would_use_the_originals_weights_is_not_copied(tmp_path, monkeypatch):
    def closed(*_, **__):
        layer = nn.Linear(WIDTH, 3)
        layer.forward = lambda inputs: nn.functional.linear(inputs, layer.weight, layer.bias)
        return layer

    rows, plain = shops(4), nn.Linear(WIDTH, 3)
    folder = write_predictor(tmp_path, "mlp", EVERY_COLUMN, CLASSES, model=plain)
    expected = one_by_one(folder, features(rows), plain)
    manifest = folder / "predictor.json"
    manifest.write_text(manifest.read_text().replace('"mlp"', '"closures:build"'))
    monkeypatch.setattr("members.networks.Network.build", closed)
    assert_same(Predictor.load(folder, trust_code=True).predict(rows), expected)


@pytest.mark.parametrize("is_small", [True, False])
def test_a_batch_size_may_be_any_whole_number_and_nothing_else(tmp_path, monkeypatch, is_small):
    monkeypatch.setattr(quick, "SMALL_BYTES", quick.SMALL_BYTES * is_small)
    folder, rows = write_predictor(tmp_path, "tabular", EVERY_COLUMN, CLASSES), shops(5)
    predictor = Predictor.load(folder)
    assert_same(predictor.predict(rows, batch_size=np.int64(2)), one_by_one(folder, features(rows)))
    for size in (-1, 2.5, "2"):
        with pytest.raises(InputError, match="batch_size must be a whole number, 1 or more"):
            predictor.predict(rows, batch_size=size)

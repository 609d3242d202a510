import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from members import Mixture, MultiswagError, Posterior, RegressionPrediction
from members.likelihoods.classification import from_logits
from tests.members.cases import Tied, normed_mlp, wander

ROWS = [[1, 2, 3, 4], [0, -1, 2, 1], [3, 0, 0, -2]]
FLOATS = np.array(ROWS, np.float64)


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize(
    "rows",
    [
        *(ROWS, FLOATS.tolist(), [tuple(row) for row in ROWS], list(FLOATS), pd.DataFrame(ROWS)),
        *(FLOATS, FLOATS.astype(">f4"), FLOATS[::-1].copy()[::-1], np.array(ROWS)),
        *(torch.tensor(FLOATS), (FLOATS,), {"input": ROWS}),
    ],
)
def test_arrays_and_lists_give_what_tensors_give(rows, batch_size):
    model, tensor = normed_mlp(), torch.tensor(ROWS).float()
    mixture = Mixture([wander(model)])
    found = mixture.predict(model, rows, 2, [(rows, [0, 1, 0])], batch_size=batch_size)
    torch.testing.assert_close(found.mean, mixture.predict(model, tensor, 2, [(tensor,)]).mean)


def test_tokens_stay_whole_and_a_model_that_takes_float64_gets_every_digit():
    model, tokens = Tied(), [[0, 1, 4], [2, 3, 3]]
    mixture = Mixture([wander(model)])
    assert torch.equal(*(mixture.predict(model, x, 2).mean for x in (tokens, torch.tensor(tokens))))

    class Centring(nn.Linear):
        def forward(self, x):
            return super().forward((x - 1e9).float())

    model = Centring(4, 3)
    found = Mixture([Posterior.from_model(model)]).predict(model, FLOATS + 1e9)
    torch.testing.assert_close(found.mean, model(torch.tensor(FLOATS + 1e9)).softmax(-1))


def test_a_model_that_takes_only_arrays_gets_them():
    class FromArrays(nn.Linear):
        def forward(self, x):
            return super().forward(torch.from_numpy(x).float())

    model = FromArrays(4, 3)
    found = Mixture([Posterior.from_model(model)]).predict(model, FLOATS)
    torch.testing.assert_close(found.mean, model(FLOATS).softmax(-1))


@pytest.mark.parametrize(
    "rows", [[[1.0, 2], [3]], FLOATS[:, :3], "text", None, [], FLOATS.astype(np.uint8)]
)
def test_inputs_that_no_conversion_suits_are_refused(rows):
    model = nn.Linear(4, 3)
    with pytest.raises(MultiswagError, match="the model cannot take these inputs"):
        Mixture([wander(model)]).predict(model, rows)


@pytest.mark.parametrize("side", [2, 5])
def test_a_map_is_predicted_with_its_classes_last_and_refused_with_them_second(side):
    class Permuted(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).permute(0, 2, 3, 1)

    model, images = Permuted(3, 2, 1), torch.randn(3, 3, side, side)
    mixture = Mixture([Posterior.from_model(model)])
    torch.testing.assert_close(mixture.predict(model, images).mean, model(images).softmax(-1))
    with pytest.raises(MultiswagError, match="channels second"):
        mixture.predict(nn.Conv2d(3, 2, 1), images)


def test_channels_may_stay_second_if_a_last_dimension_is_added_after_them():
    class WithNoise(nn.Conv2d):
        def forward(self, x):
            means = super().forward(x)
            return torch.stack([means, torch.zeros_like(means)], -1)

    model, images = WithNoise(3, 1, 1), torch.randn(2, 3, 4, 4)
    found = Mixture([Posterior.from_model(model)]).predict(model, images, task="regression")
    torch.testing.assert_close(found.mean, model(images)[..., 0])


def test_a_sequence_with_its_classes_second_gets_a_warning():
    model = nn.Conv1d(3, 2, 1)
    with pytest.warns(UserWarning, match="channels second"):
        Mixture([wander(model)]).predict(model, torch.randn(4, 3, 7), 2)


def test_probabilities_are_refused_and_logits_that_look_like_them_are_not():
    linear, inputs = nn.Linear(2, 2), torch.eye(2)
    linear.load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
    mixture = Mixture([Posterior.from_model(nn.Sequential(linear))])
    for last in (nn.Identity(), nn.LogSoftmax(-1)):
        found = mixture.predict(nn.Sequential(linear, last), inputs)
        torch.testing.assert_close(found.mean, inputs.softmax(-1))
    with pytest.raises(MultiswagError, match="outputs are probabilities"):
        mixture.predict(nn.Sequential(linear, nn.Softmax(-1)), inputs)


def test_labels_may_be_listed_or_masked_but_must_be_classes():
    prediction = from_logits(torch.tensor([[0.25, 0.75]] * 2).log())
    for labels in ([0, 1], np.array([0.0, 1]), torch.tensor([False, True]), pd.Series([0, 1])):
        assert prediction.log_prob(labels).exp().tolist() == pytest.approx([0.25, 0.75])
    assert prediction.log_prob([1, -100]).isnan().tolist() == [False, True]
    for wrong in (0.5, 2, -1, math.nan, "cat"):
        with pytest.raises(MultiswagError, match="labels must be"):
            prediction.log_prob([0, wrong])


def test_targets_may_be_listed_and_a_column_of_them_is_never_broadcast():
    normal = RegressionPrediction(torch.tensor([[0.0], [1.0]]), torch.ones(2, 1), torch.ones(1))
    for targets in ([0, 1], np.array([0.0, 1]), torch.tensor([False, True])):
        assert normal.cdf(targets).tolist() == [0.5, 0.5]
        assert normal.log_prob(targets).exp().tolist() == pytest.approx([0.3989423] * 2)
    assert normal.cdf(1).tolist() == pytest.approx([0.8413447, 0.5])
    for wrong in (torch.zeros(2, 1), [0, 1, 2]):
        with pytest.raises(MultiswagError, match=r"targets must be shaped \[2\]"):
            normal.cdf(wrong)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 3},
        {"batch_size": 3, "shuffle": True, "drop_last": True},
        {"batch_size": 4, "collate_fn": lambda items: torch.stack([x for x, _ in items]).double()},
        {"batch_size": 4, "collate_fn": lambda items: [torch.stack([x for x, _ in items])]},
        {"collate_fn": lambda items: {"input": items[0][0][None], "labels": items[0][1]}},
        {"batch_size": 4, "sampler": SubsetRandomSampler(range(10))},
        {"batch_size": 4, "sampler": WeightedRandomSampler([1.0] * 10, 10)},
        {"batch_size": 4, "sampler": RandomSampler(range(10), num_samples=7)},
        {"batch_size": None, "sampler": BatchSampler(RandomSampler(range(10)), 4, True)},
        {"batch_size": None, "shuffle": True, "collate_fn": lambda item: item[0][None]},
    ],
)
def test_a_loader_gives_what_its_inputs_give_in_the_datasets_order(options):
    model, rows = normed_mlp(), torch.randn(10, 4)
    mixture, state = Mixture([wander(model), wander(model)]), torch.get_rng_state()
    loader = DataLoader(TensorDataset(rows, torch.arange(10)), **options)
    found = mixture.predict(model, loader, 3, [(rows,)])
    assert torch.equal(state, torch.get_rng_state())
    expected = mixture.predict(model, rows, 3, [(rows,)])
    torch.testing.assert_close((found.mean, found.epistemic), (expected.mean, expected.epistemic))


def test_a_loader_in_an_order_of_its_own_is_read_once():
    class Shuffling(IterableDataset):
        orders = []

        def __iter__(self):
            self.orders.append(torch.randperm(10))
            return iter(rows[self.orders[-1]])

    model, rows = normed_mlp(), torch.randn(10, 4)
    mixture = Mixture([wander(model), wander(model)])
    found = mixture.predict(model, DataLoader(Shuffling(), 4, drop_last=True), 3, [(rows,)])
    (order,) = Shuffling.orders
    torch.testing.assert_close(found.mean, mixture.predict(model, rows, 3, [(rows,)]).mean[order])
    with pytest.raises(MultiswagError, match="no inputs"):
        mixture.predict(model, DataLoader([]))

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from members import Mixture
from members.errors import InputError
from members.inference.draws import average_draws
from members.nn.batchnorm import refreshing
from tests.members.cases import batches, normed_mlp, wander


@given(sizes=st.lists(st.integers(1, 9), max_size=4), first=st.integers(2, 9), flat=st.booleans())
def test_a_refresh_gives_the_mean_and_variance_of_all_rows(sizes, first, flat):
    norm = (nn.BatchNorm1d(3) if flat else nn.BatchNorm2d(3)).eval()
    norm.running_mean.fill_(torch.nan)
    shape = (3,) if flat else (3, 2, 2)
    parts = [torch.randn(size, *shape) + index for index, size in enumerate([first, *sizes])]
    with refreshing([norm]):
        for part in parts:
            norm(part)
    values = torch.cat(parts).transpose(0, 1).flatten(1)
    torch.testing.assert_close(norm.running_mean, values.mean(1))
    torch.testing.assert_close(norm.running_var, values.var(1))
    assert (norm.momentum, norm.training) == (0.1, False)


def test_a_refresh_on_one_batch_matches_pytorchs_own():
    ours, theirs = (nn.Sequential(nn.BatchNorm1d(4), nn.ReLU(), nn.BatchNorm1d(4)) for _ in "ab")
    data = batches((4,), [20])
    torch.optim.swa_utils.update_bn(data, theirs)
    with refreshing([ours[0], ours[2]]):
        ours(data[0][0])
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_prediction_refreshes_on_batches_of_8_8_and_3_with_dropout_off():
    model = nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(4, momentum=0.3), nn.Linear(4, 3))
    posterior = wander(model).at_mean()
    data, inputs = batches((4,), [8, 8, 3]), torch.randn(5, 4)
    found = Mixture([posterior]).predict(model, inputs, bn_data=data)

    rows, w = torch.cat([batch for batch, _ in data]), posterior.mean
    normed = (inputs - rows.mean(0)) / (rows.var(0) + 1e-5).sqrt() * w["1.weight"] + w["1.bias"]
    torch.testing.assert_close(found.mean, (normed @ w["2.weight"].T + w["2.bias"]).softmax(-1))
    assert model[1].momentum == 0.3
    assert all(module.training for module in model.modules())


def test_a_draw_is_the_same_whatever_came_before_it():
    model = normed_mlp()
    posterior, data, inputs = wander(model), batches((4,), [8, 8]), [torch.randn(5, 4)]
    a, b, again, together = (
        average_draws(model, posterior, inputs, seeds, bn_data=data).mean
        for seeds in ([1], [2], [1], [1, 2, 1])
    )
    assert torch.equal(a, again)
    assert not torch.allclose(a, b)
    torch.testing.assert_close(together, (2 * a + b) / 3)


def test_test_rows_never_feed_the_statistics():
    model = normed_mlp()
    mixture, data, inputs = Mixture([wander(model)]), batches((4,), [8, 8]), torch.randn(33, 4)
    single, whole = (mixture.predict(model, inputs, 3, data, batch_size=n) for n in (1, 256))
    torch.testing.assert_close(single.mean, whole.mean)


def test_33_rows_at_batch_size_16_are_all_refreshed_and_scored():
    model = normed_mlp()
    data = batches((4,), [16, 16, 1])
    found = Mixture([wander(model)]).predict(model, torch.randn(33, 4), 2, data, batch_size=16)
    torch.testing.assert_close(found.mean.sum(-1), torch.ones(33))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "batch norm.*give bn_data"),
        ([], "batch norm.*give bn_data"),
        (torch.randn(8, 4), r"\(inputs, targets\) pairs"),
        (batches((4,), [1, 1]), "batches of one row"),
    ],
)
def test_unusable_refresh_data_is_an_error_that_says_so(data, message):
    model = normed_mlp()
    with pytest.raises(InputError, match=message):
        Mixture([wander(model)]).predict(model, torch.randn(2, 4), bn_data=data)
    assert model[1].momentum == 0.1

import numpy as np
import pytest
import torch
from scipy import stats

from members.likelihoods import Gaussian, likelihood_of
from members.likelihoods.log_mixture import LogMixture

VOTES = LogMixture(900.0, 4000.0, 1, True, 0.0, 2.0, 4.0, 1.5)


@pytest.mark.parametrize("seed", range(5))
def test_a_prediction_matches_the_moments_and_quantiles_of_a_sinh_normal(seed):
    outputs = torch.randn(1, VOTES.outputs, generator=torch.Generator().manual_seed(seed))
    mean, std, _ = (one.item() for one in VOTES._parts(outputs.double()))
    normal = stats.norm(4.0 + 1.5 * mean, 1.5 * std)
    values = 2.0 * np.sinh(normal.ppf((np.arange(200_000) + 0.5) / 200_000))
    found = VOTES.predict(outputs)
    assert found.mean.item() == pytest.approx(values.mean(), rel=0.002)
    assert found.std.item() == pytest.approx(values.std(), rel=0.03)
    for level in (0.1, 0.5, 0.9):
        assert (values < found.quantile(level).item()).mean() == pytest.approx(level, abs=0.06)


def test_it_is_rebuilt_from_its_description():
    assert likelihood_of(VOTES.describe()) == VOTES


def test_the_loss_takes_a_wild_target_to_be_at_its_limit():
    limited, outputs = Gaussian(0, 1, limits=(-3.0, 4.0)), torch.randn(3, 2)
    wild, tame = torch.tensor([-1e9, 1.0, 1e9]), torch.tensor([-3.0, 1.0, 4.0])
    torch.testing.assert_close(limited.loss(outputs, wild), Gaussian(0, 1).loss(outputs, tame))

"""Scores from running sums, against those of the same ensembles scored whole."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from members.evaluation.growing import GrowingScores
from members.evaluation.metrics import LabelledRows
from members.likelihoods import Gaussian, GaussianMixture
from members.likelihoods.averaging import mean_of

ROWS = 200
LIKELIHOODS = [
    Gaussian(1e9, 3.0),
    GaussianMixture(5.0, 2.0, components=3),
    GaussianMixture(1.0, 2.0, components=3, nonnegative=True),
]


@given(
    likelihood=st.sampled_from(LIKELIHOODS),
    seed=st.integers(0, 99),
    odd=st.sampled_from([None, "an early member", "a late member", "a spike"]),
)
def test_nll_and_coverage_are_exact_and_crps_and_width_are_near(likelihood, seed, odd):
    torch.manual_seed(seed)
    outputs = torch.randn(ROWS, likelihood.outputs) + 0.3 * torch.randn(8, 2, ROWS, 1)
    if odd == "a spike" and likelihood.outputs > 2:  # One narrow component has 98% of the weight.
        outputs[..., [0, 3, 6, 7, 8]] = torch.tensor([-3.0, -9, 4.6, 0, 0])
    elif odd:  # It is far off in some rows.
        outputs[1 if odd == "an early member" else 5, 0, :5, 0] += 1e4
    members = [mean_of(map(likelihood.predict, draws)) for draws in outputs]
    targets = likelihood.centre + 2 * likelihood.spread * torch.randn(ROWS).double()
    targets[::7] = members[0].lower[::7]  # Some are at the floor, if there is one.
    growing = GrowingScores(mean_of(members[:3]), 3, targets)
    for size in range(4, 9):
        whole = mean_of(members[:size])
        found, expected = (
            LabelledRows(one, targets).subset(torch.arange(1, ROWS))
            for one in (growing.add(members[size - 1], whole), whole)
        )
        for metric, share in {"nll": 1e-6, "coverage": 0, "crps": 2e-3, "width": 2e-3}.items():
            assert_close(found.score(metric), expected.score(metric), rtol=share, atol=0)

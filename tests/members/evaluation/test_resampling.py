import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score, roc_curve

from members import RegressionPrediction
from members.evaluation import metrics, resampling
from members.likelihoods.averaging import mean_of
from members.likelihoods.classification import from_logits

scores = st.lists(st.integers(0, 12), min_size=1, max_size=60)


@given(scores, scores)
def test_auroc_and_fpr95_match_scikit_learn_with_ties(usual, strange):
    is_usual, sureness = [1] * len(usual) + [0] * len(strange), -np.array(usual + strange)
    pair = torch.tensor(usual).double(), torch.tensor(strange).double()
    assert metrics.auroc(*pair) == pytest.approx(roc_auc_score(is_usual, sureness))
    false, true, _ = roc_curve(is_usual, sureness, drop_intermediate=False)
    assert metrics.fpr95(*pair) == pytest.approx(false[np.argmax(true >= 0.95)])


def test_risk_is_the_error_of_the_surest_rows():
    prediction = from_logits(torch.tensor([[1.0, 0], [0, 4], [3, 0], [0, 2]]))
    labels = torch.tensor([1, 1, 1, 1])
    assert metrics.risk_curve(prediction, labels)[0].tolist() == pytest.approx(
        [0, 1 / 2, 1 / 3, 1 / 2]
    )
    assert metrics.METRICS["classification"]["aurc"](prediction, labels).value == pytest.approx(
        1 / 3
    )
    numbers = RegressionPrediction(torch.zeros(2, 1), torch.tensor([[2.0], [1]]), torch.ones(1))
    assert metrics.risk_curve(numbers, torch.tensor([7.0, 1]))[0].tolist() == pytest.approx([1, 5])


def test_the_bootstrap_is_paired_and_matches_scipy(monkeypatch):
    monkeypatch.setattr(resampling, "_BLOCK", 70_000)
    shared, gap = 50 * torch.randn(300).double(), torch.randn(300).double().abs()
    means = resampling.resampled_means(
        torch.stack([shared + gap, shared], dim=1), torch.ones(300).long()
    )
    found = resampling.percentile_interval(means[:, 0] - means[:, 1])
    expected = stats.bootstrap([gap.numpy()], np.mean, method="percentile", random_state=0)
    assert len(means) == 2000
    assert found.tolist() == pytest.approx(list(expected.confidence_interval), abs=0.005)


def test_many_sorted_items_are_resampled_in_groups_with_the_same_standard_error(monkeypatch):
    monkeypatch.setattr(resampling, "_MOST_ITEMS", 500)
    values = torch.randn(5200).double().abs().sort().values
    means = resampling.resampled_means(values[:, None], torch.ones(5200).long())
    assert float(means.mean()) == pytest.approx(float(values.mean()), abs=0.001)
    assert float(means.std()) == pytest.approx(float(values.std()) / 5200**0.5, rel=0.1)


def test_the_bootstrap_keeps_an_items_rows_together_and_needs_30_items():
    sizes, values = torch.randint(1, 40, (200,)), torch.randn(200).double()
    rows = values.repeat_interleave(sizes)[:, None]
    found = resampling.percentile_interval(resampling.resampled_means(rows, sizes))
    expected = stats.bootstrap(
        [values.numpy(), sizes.numpy()],
        lambda values, sizes: np.average(values, weights=sizes),
        paired=True,
        method="percentile",
        random_state=0,
    )
    assert found.flatten().tolist() == pytest.approx(list(expected.confidence_interval), abs=0.015)
    for items, missing in ((29, True), (30, False)):
        means = resampling.resampled_means(rows[: sizes[:items].sum()], sizes[:items])
        assert resampling.percentile_interval(means).isnan().all() == missing


@given(st.integers(1, 32))
def test_a_curve_uses_every_member_equally_often(members):
    for chosen in resampling.ensemble_subsets(members, 1000).values():
        times = Counter(member for some in chosen for member in some)
        assert len(times) == members and len(set(times.values())) == 1


@given(st.integers(1, 14), st.integers(1, 14), st.integers(1, 40))
def test_subsets_are_all_there_are_or_hold_each_item_equally_often(count, size, most):
    size = min(size, count)
    found = resampling.subsets(count, size, most)
    assert len(found) == min(most, math.comb(count, size))
    assert {len(set(some)) for some in found} == {size}
    times = Counter(item for some in found for item in some)
    assert max(times.values()) - min(times[item] for item in range(count)) <= 1


@given(seed=st.integers(0, 99), temperature=st.floats(0.2, 5))
def test_tempered_subsets_of_classifiers_are_their_tempered_averages(seed, temperature):
    torch.manual_seed(seed)
    members, labels = list(map(from_logits, 20 * torch.randn(4, 9, 5))), torch.randint(5, (9,))
    chosen, temperatures = [(2,), (0, 3), (1, 2, 3)], [1, temperature, 2 * temperature]
    expected = [
        mean_of(members[at] for at in some).tempered(own).log_prob(labels)
        for some, own in zip(chosen, temperatures, strict=True)
    ]
    found = resampling.tempered_log_probs(members, labels, chosen, temperatures, pooled=True)
    torch.testing.assert_close(found, torch.stack(expected))


def test_the_nll_of_some_draws_is_that_of_their_mixture():
    chances, shares = torch.rand(2, 5, 4).double(), torch.rand(2, 4).double()
    found = resampling.nll_of_draws(zip(chances.log(), shares, strict=True), [[1], [0, 3]])
    pair = [np.average(chances[m][:, [0, 3]], 1, shares[m, [0, 3]]) for m in (0, 1)]
    expected = [-chances[:, :, 1].mean(0).log().mean(), -np.log(np.mean(pair, 0)).mean()]
    assert found.tolist() == pytest.approx(list(map(float, expected)))


def test_the_jackknife_knows_a_means_error_and_a_variances_bias():
    values, chosen = torch.randn(8).double(), resampling.jackknife_subsets(8)
    means = torch.stack([values[some].mean() for some in chosen])
    assert resampling.jackknife(means) == pytest.approx((0, stats.sem(values)))
    variances = torch.stack([values[some].var(correction=0) for some in chosen])
    assert resampling.jackknife(variances)[0] == pytest.approx(float(variances[0] - values.var()))

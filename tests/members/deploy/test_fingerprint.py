import numpy as np
import pytest

from members.deploy.fingerprint import Fingerprint
from members.errors import InputError


def keys(rows, seed):
    return np.random.default_rng(seed).integers(-(2**63), 2**63, (rows, 2))


def mixed(trained, rows, share, seed):
    count = round(rows * share)
    chosen = np.random.default_rng(seed).choice(len(trained), count, replace=False)
    return np.vstack([trained[chosen], keys(rows - count, seed)])


@pytest.mark.parametrize(("share", "said"), [(0.35, "[34].%"), (1, "(9.|100)%")])
def test_a_refusal_estimates_the_share_of_trained_rows(share, said):
    trained = keys(20_000, 0)
    with pytest.raises(InputError, match=f"roughly {said}"):
        Fingerprint.of(trained).refuse_trained(mixed(trained, 15_000, share, 1))


@pytest.mark.parametrize("trained", [1000, 500_000])
def test_new_rows_are_not_refused_and_a_thousand_are_shown_to_be_new(trained):
    found, batches = Fingerprint.of(keys(trained, 0)), [keys(1000, seed) for seed in range(1, 301)]
    assert not any(map(found.refuse_trained, batches))
    assert np.mean(list(map(found.shows_new, batches))) > 0.98


@pytest.mark.parametrize("run", [20_000, 500_000])
@pytest.mark.parametrize("rows", [30, 200, 500, 1000, 3000])
def test_rows_that_pass_as_new_cost_under_a_point_of_coverage(run, rows):
    """At worst no trained row is missed, so 95% bounds miss 5% / (1 − share) of the new ones."""
    found = Fingerprint.of(trained := keys(run, 0))
    for share in (0.1, 0.15, 0.2, 0.3, 0.5, 0.7, 0.9):
        passes = [found.shows_new(mixed(trained, rows, share, seed)) for seed in range(1, 201)]
        assert np.mean(passes) * (0.05 / (1 - share) - 0.05) < 0.01


def test_new_rows_may_repeat_old_ones_where_the_old_ones_repeat_each_other():
    possible, generator = keys(4000, 0), np.random.default_rng(1)
    trained, new = generator.choice(possible, (2, 5000))
    Fingerprint.of(trained).refuse_trained(new)
    assert not Fingerprint.of(trained).shows_new(trained)


@pytest.mark.parametrize("rows", [32, 100, 5000])
def test_the_bits_say_little_of_one_row(rows):
    found = Fingerprint.of(trained := keys(rows, 0))
    assert 4 * len(found.bits) <= rows / 4 and found.agreement < 0.55
    assert Fingerprint.of(trained[:31]) is None

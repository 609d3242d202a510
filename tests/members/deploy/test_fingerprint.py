import numpy as np
import pytest

from members.deploy.fingerprint import Fingerprint


def keys(rows, seed):
    return np.random.default_rng(seed).integers(-(2**63), 2**63, (rows, 2))


@pytest.mark.parametrize("share", [0.3, 1])
def test_it_estimates_the_share_of_trained_rows(share):
    trained, count = keys(10_000, 0), int(5000 * share)
    mixed = np.vstack([trained[:count], keys(5000 - count, 1)])
    assert Fingerprint.of(trained).trained_share(mixed) == pytest.approx(share, abs=0.1)


def test_new_rows_are_seldom_reported():
    found = Fingerprint.of(keys(1000, 0))
    assert sum(bool(found.trained_share(keys(300, seed))) for seed in range(1, 1001)) <= 1


def test_new_rows_may_repeat_old_ones_where_the_old_ones_repeat_each_other():
    possible, generator = keys(4000, 0), np.random.default_rng(1)
    trained, new = generator.choice(possible, (2, 5000))
    assert Fingerprint.of(trained).trained_share(new) is None


@pytest.mark.parametrize("rows", [32, 100, 5000])
def test_the_bits_say_little_of_one_row(rows):
    found = Fingerprint.of(trained := keys(rows, 0))
    assert 4 * len(found.bits) <= rows / 4 and found.agreement < 0.55
    assert Fingerprint.of(trained[:31]) is None

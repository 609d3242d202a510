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
def test_new_rows_are_not_refused(trained):
    found = Fingerprint.of(keys(trained, 0))
    assert not any(found.refuse_trained(keys(1000, seed)) for seed in range(1, 301))


def test_new_rows_may_repeat_old_ones_where_the_old_ones_repeat_each_other():
    possible, generator = keys(4000, 0), np.random.default_rng(1)
    trained, new = generator.choice(possible, (2, 5000))
    Fingerprint.of(trained).refuse_trained(new)
    with pytest.raises(InputError, match="trained on"):
        Fingerprint(**vars(Fingerprint.of(trained)) | {"repeats": 0}).refuse_trained(new)


@pytest.mark.parametrize("rows", [32, 100, 5000])
def test_the_bits_say_little_of_one_row(rows):
    found = Fingerprint.of(trained := keys(rows, 0))
    assert 4 * len(found.bits) <= rows / 4 and found.agreement < 0.55
    assert Fingerprint.of(trained[:31]) is None

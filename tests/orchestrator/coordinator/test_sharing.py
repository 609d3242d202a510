from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.coordinator.on_ray.sharing import Claim, fair_share

MANY = 10**9


@settings(max_examples=200)
@given(st.lists(st.integers(0, 12), min_size=1, max_size=5), st.integers(1, 20))
def test_drivers_agree_on_shares_that_are_max_min_fair_and_waste_nothing(wishes, slots):
    claims = [Claim(at, 1, 0, wish, {"a": slots}) for at, wish in enumerate(wishes)]
    got = [
        min(
            one.workers,
            fair_share(replace(one, workers=MANY), claims[:at] + claims[at + 1 :], slots),
        )
        for at, one in enumerate(claims)
    ]
    assert sum(got) == min(sum(wishes), slots)
    assert all(mine >= max(got) - 1 for mine, wish in zip(got, wishes, strict=True) if mine < wish)


@pytest.mark.parametrize(
    ("mine", "other", "total", "expected"),
    [
        # Workers of 1 CPU and of 4 get half of the CPUs each.
        (Claim(0, 1, 0, MANY, {"a": 16}), Claim(1, 4, 0, 9, {"a": 4}), 16, 8),
        (Claim(1, 4, 0, MANY, {"a": 4}), Claim(0, 1, 0, 99, {"a": 16}), 16, 2),
        # A job on GPUs keeps them all, and a job on CPUs leaves it a CPU for each.
        (Claim(1, 1, 1, MANY, {"a": 2}), Claim(0, 1, 0, 99, {"a": 16}), 2, 2),
        (Claim(0, 1, 0, MANY, {"a": 16}), Claim(1, 1, 1, 9, {"a": 2}), 16, 14),
        # A data-parallel member is left a whole group, or nothing.
        (Claim(1, 1, 0, MANY, {"a": 4}), Claim(0, 1, 0, 8, {"a": 4}, size=4), 4, 4),
        (Claim(0, 1, 0, MANY, {"a": 6}), Claim(1, 1, 0, 8, {"a": 6}, size=4), 6, 2),
        (Claim(1, 1, 0, MANY, {"a": 6}, size=4), Claim(0, 1, 0, 9, {"a": 6}), 6, 4),
        # The other has nodes of its own.
        (Claim(0, 1, 0, MANY, {"a": 4}), Claim(1, 1, 0, 99, {"b": 4}), 4, 4),
        (Claim(0, 1, 0, MANY, {"a": 4}), Claim(1, 1, 0, 5, {"a": 4, "b": 4}), 4, 3),
    ],
)
def test_unlike_requests_share_what_they_both_need(mine, other, total, expected):
    assert fair_share(mine, [other], total) == expected

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from members.evaluation.calibration import conformal
from members.evaluation.calibration.adaptive import Track

EMPTY = Track([0.9], [0.0])


@given(st.integers(0, 10_000), st.integers(1, 300))
def test_the_first_batch_gives_split_conformals_threshold_within_a_bin(seed, rows):
    scores = np.random.default_rng(seed).exponential(size=rows)
    found = EMPTY.updated(scores).threshold(0)
    exact = conformal.quantile(torch.from_numpy(scores), 0.9)
    assert found is None if exact is None else exact <= found <= 1.011 * exact


DRIFTS = {
    "none": lambda step: 1,
    "ever wider": lambda step: 1.01**step,
    "ever narrower": lambda step: 0.99**step,
    "jumps": lambda step: 10 ** (step // 40 % 2),
}


@pytest.mark.parametrize("drift", DRIFTS)
def test_coverage_holds_in_the_long_run_under_drift(drift):
    generator, track, hits = np.random.default_rng(0), EMPTY, []
    for step in range(800):
        scores = DRIFTS[drift](step) * abs(generator.normal(size=24))
        hits += [] if track is EMPTY else [np.mean(scores <= track.threshold(0))]
        track = track.updated(scores)
    assert np.mean(hits) == pytest.approx(0.9, abs=0.012)


def test_the_state_shows_no_order_and_stays_small():
    scores = np.random.default_rng(0).lognormal(size=100_000)
    assert EMPTY.updated(scores) == EMPTY.updated(np.sort(scores))
    assert len(EMPTY.updated(scores).bins) < 1000


@pytest.mark.parametrize("rows", [1, 30, 3000])
def test_easy_rows_in_doubt_never_take_a_threshold_below_its_floor(rows):
    scores, track = np.random.default_rng(0).uniform(0, 1, (3000 // rows, rows)), EMPTY
    for batch in scores:
        track = track.doubting([2.0]).updated(batch)
        assert track.next_threshold(0, 2.0) == 2
    assert track.threshold(0) < 1 and track.trusting() == EMPTY


def test_a_few_hard_rows_lift_no_floor_and_many_lift_it_for_good():
    few = EMPTY.doubting([2.0]).updated(np.full(50, 3.0))
    assert few.next_threshold(0, 2.0) > 2.9 and few.floors == [2.0]
    calm = few.updated(np.full(200, 3.0)).doubting([3.0]).updated(np.full(5000, 1.0))
    assert calm.next_threshold(0, 3.0) == 1


def test_trusted_rows_lift_no_floor_for_the_rows_in_doubt_that_follow():
    track, present = EMPTY.updated(np.linspace(0, 2, 300)), 1.8
    for _ in range(100):
        track = track.doubting([present]).updated(np.full(10, 0.1))
        present = track.next_threshold(0, present)
    assert present == 1.8


def test_a_track_widens_even_if_only_every_other_batch_is_trusted():
    track = EMPTY
    for _ in range(20):
        track = track.trusting().updated(np.full(5, 4.0)).doubting([2.0]).updated(np.full(5, 4.0))
    assert track.next_threshold(0, 2.0) >= 4

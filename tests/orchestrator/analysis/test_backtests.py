"""What a backtest makes of made-up errors, whose trend is known."""

import math

import pytest
import torch

from members import Calibration, RegressionPrediction
from members.likelihoods.classification import from_logits
from orchestrator.analysis import backtests
from orchestrator.analysis.backtests import Trend, later_dates, trend_of

ROWS, LATEST = 4000, 1000
# The latest rows come first. The season has one and a half cycles.
TIME = torch.linspace(1, 0, ROWS).double()
CALENDAR = torch.column_stack([TIME, (3 * math.pi * TIME).sin(), (3 * math.pi * TIME).cos()])


def growth(*arguments):
    return trend_of(*arguments).growth


def noise(seed=0):
    return torch.randn(ROWS, generator=torch.Generator().manual_seed(seed)).double()


def standard(truth, groups=None):
    """The predictions are standard normal, and a unit of slack is two deviations."""
    ones = torch.ones(len(truth), 1).double()
    prediction = RegressionPrediction(0 * ones, ones, ones[0])
    return backtests.TargetRows(prediction, truth, 2 * ones[:, 0], torch.arange(len(truth)), groups)


@pytest.mark.parametrize(
    ("truth", "deviations"),
    [
        (noise(), 0),
        (noise() + 0.25 * TIME, 0),
        (noise() - TIME, 1),
        (noise() + 1.5 * (TIME - 1), 1.5),
        (noise() + CALENDAR[:, 2], 0),
        (noise() * (0.5 + TIME), 1.96),
        (noise() * (1.5 - TIME), 0),
        (noise() * (0.5 + 0.5 * (torch.arange(ROWS) < LATEST)), 0),
    ],
    ids=["none", "slight", "fall", "rise", "season", "more noise", "less noise", "overfitted"],
)
def test_the_growth_is_how_far_a_bound_must_move_in_one_span(truth, deviations):
    found = growth([standard(noise(1)), standard(truth)], LATEST, CALENDAR)
    assert 2 * found == pytest.approx(deviations, rel=0.2)


def test_the_growth_for_classes_is_that_of_the_log_odds():
    logits = torch.column_stack([noise(1), torch.zeros(ROWS)])
    found = []
    for slope in (0, 1.5):
        chance = (-logits[:, 0] + slope * (TIME - 0.5)).sigmoid()
        labels = (torch.special.ndtr(noise()) < chance).long()
        one = backtests.TargetRows(
            from_logits(logits), labels, torch.ones(ROWS), torch.arange(ROWS), None
        )
        found.append(growth([one], LATEST, CALENDAR))
    assert found == pytest.approx([0, 1.5], rel=0.2)


def test_noise_is_seldom_taken_for_a_trend_in_few_rows_few_groups_or_few_days():
    groups = torch.arange(ROWS) // 200
    few = [growth([standard(noise(seed)[::40])], 25, CALENDAR[::40]) for seed in range(100)]
    grouped = [standard(noise(seed)[groups], groups) for seed in range(100)]
    assert sum(map(bool, few)) <= 4
    assert sum(bool(growth([one], LATEST, CALENDAR)) for one in grouped) <= 4
    days = torch.arange(ROWS) * 30 // ROWS
    shocked = [standard((noise(seed)[days] + noise(seed + 100)) / 2**0.5) for seed in range(100)]
    assert sum(bool(growth([one], LATEST, 1 - days[:, None].double() / 29)) for one in shocked) <= 4


def test_no_target_hides_anothers_drift_and_only_the_latest_rows_are_judged():
    is_latest = torch.arange(ROWS) < LATEST
    steady, drifted = standard(noise() + 9 * ~is_latest), standard(noise() + 2 * is_latest)
    calibration = Calibration(0.95, None, {}, by_target=[1.96] * 6)
    found = later_dates([steady] * 6, LATEST, calibration, 400, 0.25, Trend())
    assert (found.rows, found.drifts, found.horizon, found.slack) == (LATEST, False, 1, 0)
    found = later_dates([*[steady] * 5, drifted], LATEST, calibration, 400, 0.25, Trend())
    assert (found.drifts, found.horizon, found.slack) == (True, 0.25, None)


@pytest.mark.parametrize(("size", "horizon"), [(0.5, 1), (2, 0.5), (8, 0.25)])
def test_a_trend_is_followed_for_one_deviation_or_as_far_as_was_tested(size, horizon):
    target, calibration = standard(1.1 * noise()), Calibration(0.95, 1.96, {})
    found = later_dates([target], ROWS, calibration, 400, 0.25, Trend(size, 0.3))
    assert (found.drifts, found.horizon, found.growth) == (False, horizon, 0.3)
    assert 2 * found.slack == pytest.approx(0.196, abs=0.07)

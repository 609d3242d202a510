"""Marks and bounds for rows that are unlike training."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from members import Calibration, Predictor
from members.data.preprocessing.columns import Text
from members.data.preprocessing.tables import TableFormat
from members.data.preprocessing.training_range import TrainingRange
from members.deploy.bounds import FARTHEST, SLACK, Bounds, Later, reach_of
from members.likelihoods import Categorical, Gaussian
from tests.members.deploy.cases import EVERY_COLUMN, shops, write_predictor

pytestmark = pytest.mark.filterwarnings("ignore::members.data.preprocessing.tables.UnseenWarning")

SPREAD, REACH = 3.0, 2.5


@pytest.fixture(scope="module")
def regressor(tmp_path_factory):
    folder, likelihood = tmp_path_factory.mktemp("bounds"), Gaussian(5, SPREAD)
    write_predictor(folder, "tabular", EVERY_COLUMN, likelihood, (2,), bounds=Bounds([REACH]))
    return Predictor.load(folder)


def slack_of(prediction):
    return ((prediction.upper - prediction.mean - REACH * prediction.std) / SPREAD).item()


@given(st.floats(-30, 30))
def test_bounds_widen_with_the_root_of_the_excess_and_are_empty_far_away(regressor, size):
    found = regressor.predict(shops(1).assign(size=size))
    excess = max(-5 - size, size - 9, 0) / 14
    if 0 < excess < 1e-3 or abs(excess - FARTHEST) < 1e-3:  # Rounding decides.
        return
    assert regressor.outside_training(found) == ["size" if excess else ""]
    expected = SLACK * math.sqrt(excess) if excess < FARTHEST else math.nan
    assert slack_of(found) == pytest.approx(expected, abs=1e-3, nan_ok=True)


@pytest.mark.parametrize(
    ("cells", "marked"),
    [
        ({"size": np.nan}, "size"),
        ({"price": np.nan, "kind": "", "day": ""}, ""),
        ({"kind": "new", "shop": "new"}, "kind, shop"),
        ({"day": "1999-01-01"}, "day"),
    ],
)
def test_only_what_training_never_had_is_marked_and_gets_no_bounds(regressor, cells, marked):
    for rows in (shops(1).assign(**cells), shops(1).assign(**cells).to_dict("records")):
        columns = regressor.columns(regressor.predict(rows))
        assert columns["outside_training"] == [marked] and columns["mean"].isfinite().all()
        assert [columns[end].isnan().item() for end in ("lower", "upper")] == [bool(marked)] * 2


def test_an_unknown_category_matters_less_the_more_rare_ones_training_had():
    def excess(others):
        form = TableFormat([Text("shop", ["a"], not others, other_rows=others)])
        return TrainingRange(form).excess(torch.tensor([[1.0], [0.0]])).flatten().tolist()

    known, unknown = zip(*map(excess, (0, 1, 100)), strict=True)
    assert known == (0, 0, 0) and math.inf == unknown[0] > unknown[1] > unknown[2] > 0


@pytest.mark.parametrize(
    ("later", "marks", "slacks"),
    [
        (Later(99, 0.95, False, 1.0, 0.0), [True, False, False, True], [0, 0, 0, math.inf]),
        (Later(99, 0.85, True, 0.3, 0.7), [True, False, True, True], [0, 0, 0.7, math.inf]),
        (Later(99, 0.95, False, 1.0, 0.0, 2.0), [True, False, True, True], [0, 0, 0.4, math.inf]),
        (Later(99, 0.85, True, 0.3, 0.7, 2.0), [True, False, True, True], [0, 0, 1.1, math.inf]),
        (Later(99, 0.40, True, 0.3, None), [True, False, True, True], [0, 0, math.inf, math.inf]),
    ],
)
def test_later_dates_follow_their_backtest_and_earlier_ones_do_not(later, marks, slacks):
    found = Bounds([], {0: later}).marks_and_slack(torch.tensor([[-0.04], [0.0], [0.2], [1.5]]))
    assert found[0].flatten().tolist() == marks
    assert found[1].tolist() == pytest.approx([SLACK * 0.2, *slacks[1:]])


def test_a_far_row_rules_out_no_class_and_numbered_classes_have_a_mean(tmp_path):
    options = {"bounds": Bounds(), "calibration": Calibration(0.95, 0.0, {})}
    write_predictor(
        tmp_path, "tabular", EVERY_COLUMN, Categorical(["0", "1", "4"]), (2,), **options
    )
    predictor = Predictor.load(tmp_path)
    columns = predictor.columns(predictor.predict(shops(2).assign(size=[1, 500])))
    assert columns["conformal_size"].tolist() == [1, 3]
    torch.testing.assert_close(columns["mean"], columns["p_1"] + 4 * columns["p_4"])
    predictor.bundle = replace(predictor.bundle, bounds=None)
    assert not {"mean", "outside_training"} & predictor.columns(predictor.predict(shops(2))).keys()


@pytest.mark.parametrize("rows", [3, 12, 19, 60])
def test_the_threshold_holds_95_percent_of_normal_errors_from_any_number_of_rows(rows):
    errors = 3 * torch.randn(3000, rows, dtype=torch.float64).abs()
    held = 2 * stats.norm.cdf([reach_of(one) / 3 for one in errors]) - 1
    assert 0.945 < held.mean() < 0.965 and reach_of(errors[0, :0]) is None

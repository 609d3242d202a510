"""Whether members were trained too long, and whether one of them would do."""

import math
import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from members.likelihoods.scores import PLAIN
from orchestrator.analysis.comparing import one_member
from orchestrator.analysis.health import earlier_peak
from orchestrator.conditions import CLEAN, OOD, VALIDATION
from tests.orchestrator.analysis.cases import ONE_NETWORK
from tests.orchestrator.cases import on_table, run_here

EPOCHS = torch.arange(1.0, 61)
FALLING = 0.5 + (-EPOCHS / 3).exp()


def test_a_peak_is_found_where_it_is_and_only_if_the_rise_matters():
    valley = (0.5 + 0.5 * (EPOCHS / 15).log().square())[None]
    assert earlier_peak(valley) == pytest.approx((15, 0.5, 1.44), abs=0.01)
    assert earlier_peak(valley, row_noise=1) is None
    assert earlier_peak(valley / 12) is None
    assert earlier_peak(FALLING[None]) is None


@pytest.mark.parametrize("members", [1, 4])
def test_noise_alone_seldom_makes_a_peak_and_does_not_hide_a_large_one(members):
    noise = 0.2 * torch.randn(200, members, 60, generator=torch.Generator().manual_seed(0))
    assert sum(bool(earlier_peak(FALLING + one)) for one in noise) <= 15
    assert sum(bool(earlier_peak(FALLING + one + EPOCHS / 40)) for one in noise) >= 190


def test_memorised_noise_is_reported_and_the_remedy_cures_it(tmp_path):
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(400, 10))).add_prefix("x")
    table["y"] = np.where(table["x0"] + generator.normal(size=400) > 0, "yes", "no")
    long = on_table(tmp_path, table, validation_fraction=0.5).override(
        ONE_NETWORK | {"train.epochs": 30, "train.weight_decay": 0}
    )

    def outcome(experiment, out):
        results = run_here(experiment, tmp_path / out)
        found = [one for one in results.attrs["verdict"]["findings"] if "train" in one["check"]]
        return found, results.query("metric == 'nll'")["value"].item()

    (finding,), before = outcome(long, "long")
    assert finding["check"] == "overtrained" and "after 34" in finding["finding"]
    remedy = {key: int(n) for key, n in re.findall(r"(\S+) = (\d+)", finding["remedy"])}
    findings, after = outcome(long.override(remedy), "short")
    assert not findings and after < before - 0.2


def two_members(validation, test, rows=40, others=()):
    """On each split, the members give the truth 0.5 plus and minus that much."""
    apart = torch.tensor([validation] * rows + [test] * rows)
    each = [(0.5 + sign * apart).log()[:, None] for sign in (1, -1)]
    run = SimpleNamespace(
        members=[0, 1],
        validated=rows,
        scored=lambda _: (SimpleNamespace(each=one, shares=None) for one in each),
        spans={VALIDATION: slice(rows), CLEAN: slice(rows, None)},
        samples=dict.fromkeys((VALIDATION, CLEAN), PLAIN),
        targets=dict.fromkeys((VALIDATION, CLEAN, *others)),
        item_sizes=lambda _: torch.ones(rows).long(),
    )
    return one_member(run, "deep_ensemble")


def test_validation_rows_alone_decide_whether_one_member_would_do():
    found = two_members(0.05, 0.4)
    assert found["would_do"] and not two_members(0.11, 0.0)["would_do"]
    assert found["test"]["gap"] == pytest.approx(math.log(0.5 / math.sqrt(0.9 * 0.1)))


def test_members_stay_for_unknown_inputs_and_where_rows_are_too_few_to_tell():
    assert not two_members(0.0, 0.0, others=[OOD])["would_do"]
    assert two_members(0.0, 0.0, rows=19) is None

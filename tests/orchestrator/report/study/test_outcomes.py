import math

import pytest

from orchestrator.conditions import CLEAN
from orchestrator.report.study.outcomes import Contest, Gap, Outcomes
from orchestrator.report.study.results import StudyResults
from orchestrator.store.runs import RunFolder
from tests.orchestrator.report.study.cases import amend, study_of, with_gaps


def clean(outcomes):
    """The text of each pair's outcomes on clean rows, cell by cell."""
    return {pair: [one.text for one in outcomes.of(pair, [CLEAN])] for pair in outcomes.contests}


@pytest.mark.parametrize(
    ("gap", "text"),
    [
        ((-0.1, -0.19, -0.01), "win"),
        ((0.1, 0.01, 0.19), "loss"),
        ((-0.1, -0.21, 0.01), "tie?"),
        ((0.1, -0.01, 0.21), "tie?"),
        ((-0.01, -0.011, -0.009), "tie"),
        ((0.01, 0.009, 0.011), "tie"),
        ((0, 0, 0), "tie"),
        ((-5, math.nan, math.nan), "untested"),
    ],
)
def test_a_gap_must_be_both_clear_and_large_enough_to_matter(gap, text):
    assert Contest(Gap(*gap, 3), None, False).text == text


def test_the_verdict_counts_cells_and_says_what_weakens_it(reference, tmp_path):
    def gaps(run):
        noise = (run.seed - 1) * (0.001 if run.cell["a.b"] < 0.2 else 0.1)
        return {"deep_ensemble": 0, "multiswag": run.cell["a.b"] + noise}

    folder = study_of(reference, tmp_path, {"a.b": [-0.5, 0.01, 0.3]}, 3, with_gaps(gaps))
    amend(RunFolder(tmp_path / "run-1"), unlearned=["deep_ensemble"])
    outcomes = Outcomes(StudyResults(folder))
    assert clean(outcomes) == {("multiswag", "deep_ensemble"): ["win†", "tie", "loss"]}
    assert outcomes.verdict[0] == (
        "MultiSWAG against Deep ensemble: 1 win, 1 tie and 1 loss on clean test rows; "
        "4 wins, 4 ties and 4 losses under shift."
    )
    assert "Do not rely on 5 of the 15" in outcomes.verdict[1]
    cautions = " ".join(outcomes.cautions)
    assert "Deep ensemble learned nothing in run-1." in cautions
    assert "With 3 seeds, an interval reaches 4.3 standard errors" in cautions
    assert "survive Bonferroni's correction for that many: 5 of 10 (5 wins)." in cautions
    assert "No search tuned the rivals" in cautions and "Some runs lack" not in cautions


def test_a_tempered_rival_meets_tempered_multiswag_in_the_cells_that_have_it(reference, tmp_path):
    plain = {"deep_ensemble": 0, "deep_ensemble_temp": -0.3, "multiswag": -0.1}
    cells = {"both": plain | {"multiswag_temp": -0.4}, "one": plain, "none": {"fge": 0}}
    change = with_gaps(lambda run: cells[run.cell["a.b"]])
    outcomes = Outcomes(StudyResults(study_of(reference, tmp_path, {"a.b": [*cells]}, 2, change)))
    assert clean(outcomes) == {
        ("multiswag", "deep_ensemble"): ["win", "win"],
        ("multiswag_temp", "deep_ensemble_temp"): ["win"],
        ("multiswag", "deep_ensemble_temp"): ["loss"],
    }
    assert "Only the rival has a temperature in MultiSWAG against Temp" in outcomes.cautions[-2]


def test_without_multiswag_the_ensembles_challenger_is_judged(reference, tmp_path):
    change = with_gaps(lambda _: {"deep_ensemble": 0, "laplace": 0.2})
    outcomes = Outcomes(StudyResults(study_of(reference, tmp_path, change=change)))
    assert clean(outcomes) == {("laplace", "deep_ensemble"): ["loss"]}
    assert not any("No search" in line for line in outcomes.cautions)


def test_a_method_that_some_runs_lack_is_paired_on_the_others(reference, tmp_path):
    change = with_gaps(lambda run: {"deep_ensemble": 0} | ({"multiswag": 1} if run.seed else {}))
    outcomes = Outcomes(StudyResults(study_of(reference, tmp_path, seeds=3, change=change)))
    (contest,) = outcomes.of(("multiswag", "deep_ensemble"), [CLEAN])
    assert contest.nll == pytest.approx((1, 1, 1, 2))
    assert outcomes.cautions[0].startswith("Some runs lack MultiSWAG")

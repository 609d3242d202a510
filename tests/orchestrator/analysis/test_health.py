"""Health checks on predictions whose faults are known, and on runs that have those faults."""

import json
import math
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from members import RegressionPrediction
from members.likelihoods import Categorical, Gaussian
from members.likelihoods.averaging import mean_of
from members.likelihoods.classification import from_logits
from members.likelihoods.scores import PLAIN
from orchestrator.analysis import extremes, health
from orchestrator.analysis.calibrating import HeldOut
from orchestrator.analysis.scores import MethodScores, ScoredRun
from orchestrator.analysis.skill import Skill, skill_of
from orchestrator.analysis.unlearned import left_out, unlearned
from orchestrator.conditions import CLEAN, VALIDATION
from orchestrator.methods import METHODS
from orchestrator.report.comparison import Comparison
from orchestrator.store.runs import RunFolder
from tests.orchestrator.analysis.cases import ONE_NETWORK, on_table
from tests.orchestrator.cases import TINY, birds, run_here, with_own_network


def numbers(means, std=1.0):
    means = means.double()[:, None]
    return RegressionPrediction(means, torch.full_like(means, std), torch.ones(1).double())


def binary(logits):
    return from_logits(torch.stack([torch.zeros_like(logits), logits], dim=1))


class MadeUpRun(ScoredRun):
    """A run with these predictions by each method's members. The same rows validate and test."""

    def __init__(self, targets, **methods):
        self.likelihood = Gaussian() if targets.is_floating_point() else Categorical("ab")
        self.experiment, self._predictions, self.validated = TINY, methods, len(targets)
        self.methods, self.default_method = list(methods), next(iter(methods))
        self.members = list(range(len(methods[self.default_method])))
        self.targets = dict.fromkeys((CLEAN, VALIDATION), targets)
        self.spans = dict.fromkeys((CLEAN, VALIDATION), slice(0, len(targets)))
        self.data = SimpleNamespace(
            place=lambda split, row: f"position {row}",
            positions=lambda split: None,
            rows_by_target=lambda split: [],
            targets=lambda *_: targets,
            sample=lambda split: PLAIN,
        )
        self.by_method = {}
        for name, members in methods.items():
            whole = mean_of(members)
            found = -whole.log_prob(targets), whole.errors(targets), skill_of(whole, targets)
            self.by_method[name] = MethodScores([], *({CLEAN: one} for one in found), {}, [], None)

    def scored(self, name):
        return (SimpleNamespace(prediction=one) for one in self._predictions[name])

    def calibrating(self, name):
        tempers = bool(METHODS[name].tempers)
        return HeldOut(TINY.evaluate, self.data, self._predictions[name], {}, None, tempers)


def test_a_rare_class_is_learned_at_the_majoritys_accuracy_and_noise_is_not():
    logits = (torch.randn(3000) - 3.3).clamp_max(-0.1)
    labels = torch.bernoulli(logits.sigmoid()).long()
    assert not binary(logits).mean.argmax(-1).any()
    assert skill_of(binary(logits), labels) == Skill.CLEAR
    assert skill_of(binary(logits.flip(0)), labels) == Skill.NONE
    assert skill_of(binary(0 * logits - 3), labels) == Skill.CONSTANT
    too_sure = [binary(logits), binary(logits), binary(4 * logits + 6)]
    assert skill_of(too_sure[2], labels) == Skill.NONE
    assert not list(unlearned(MadeUpRun(labels, deep_ensemble=too_sure)))


def test_a_lucky_accuracy_on_noise_is_seldom_taken_for_learning():
    trials = [(binary(torch.randn(100)), torch.randint(2, (100,))) for _ in range(200)]
    assert sum(skill_of(*trial).learned for trial in trials) <= 4


def test_overconfidence_and_wild_rows_neither_hide_learning_nor_pass_for_it():
    logits = 2 * torch.randn(300)
    assert skill_of(binary(100 * logits), torch.bernoulli(logits.sigmoid()).long()).learned
    means = 10 * torch.randn(300)
    targets, wild = means + torch.randn(300), torch.arange(300) < 3
    assert skill_of(numbers(means, 0.01), targets).learned
    assert skill_of(numbers(means.where(~wild, 1e9)), targets).learned
    assert skill_of(numbers(means), targets.where(~wild, 1e9)).learned
    assert not skill_of(numbers(means.flip(0), 10), targets.where(~wild, 1e9)).learned


@pytest.fixture(params=["classification", "regression"])
def models(request):
    """Targets, and predictions that follow them, that are constant, and that are unrelated."""
    signal = 3 * torch.randn(200)
    if request.param == "regression":
        return signal + torch.randn(200), *map(numbers, (signal, 0 * signal, signal.flip(0)))
    labels = torch.bernoulli(signal.sigmoid()).long()
    return labels, *map(binary, (signal, 0 * signal, signal.flip(0)))


def test_each_method_that_learned_nothing_is_named_with_its_setting(models):
    targets, good, dead, unrelated = models
    run = MadeUpRun(targets, multiswa=[good] * 2, sgld=[dead] * 2, fge=[unrelated] * 2)
    constant, no_better = unlearned(run)
    assert constant.finding.startswith("SGLD gave every test row the same answer")
    assert constant.remedy.startswith("Lower sampler.lr")
    assert no_better.finding.startswith("FGE predicted no better")
    assert no_better.remedy.startswith("Lower cyclic.lr")
    assert left_out(run) == ["sgld", "fge"]
    (alone,) = unlearned(MadeUpRun(targets, sgld=[dead] * 2))
    assert "lower train.lr or sampler.lr" in alone.remedy


def test_a_member_that_learned_nothing_is_named_with_the_phase_at_fault(models):
    targets, good, dead, unrelated = models
    mixed = [good, dead, good, unrelated, good, good]
    (found,) = unlearned(MadeUpRun(targets, multiswa=[good] * 6, sghmc=mixed))
    assert found.finding.startswith("Members 1 and 3 of SGHMC learned nothing")
    assert found.remedy.startswith("Lower sampler.lr") and found.spoils == ("sghmc",)
    (found,) = unlearned(MadeUpRun(targets, multiswa=mixed, sghmc=mixed))
    assert found.remedy == "Lower train.lr."


@pytest.mark.parametrize(("rows", "count"), [(100, 2), (100, 3), (200, 12), (20, 1)])
def test_any_few_wild_rows_that_decide_the_nll_are_found(rows, count):
    means = 100 * torch.randn(rows)
    targets = means + (-1) ** torch.arange(rows)
    assert not list(extremes.outliers(MadeUpRun(targets, multiswa=[numbers(means)])))
    targets[:count] = means[:count] + 21
    (found,) = extremes.outliers(MadeUpRun(targets, multiswa=[numbers(means)]))
    assert found.finding.startswith(f"{count} of {rows} test targets (position 0")
    assert f"adding {count * (21**2 - 1) / 2 / rows:.3g} to" in found.finding


def test_ordinary_mistakes_are_no_outliers_and_confident_ones_are():
    labels, wrong = torch.arange(60) % 2, torch.arange(60) < 3
    for logit, expected in ((3.0, 0), (30.0, 1)):
        logits = (2 * labels - 1) * torch.where(wrong, -logit, 6.0)
        assert len(list(extremes.outliers(MadeUpRun(labels, fge=[binary(logits)])))) == expected


def test_a_row_that_decides_the_rmse_is_found_although_its_deviation_is_as_large():
    targets = 100 * torch.randn(400).double()
    prediction = numbers(targets + 1)
    prediction.means[0], prediction.stds[0] = targets[0] + 1e4, 1e4
    (found,) = extremes.outliers(MadeUpRun(targets, multiswa=[prediction]))
    assert "the RMSE of MultiSWA: it is 500, and 1 on the other rows" in found.finding


@pytest.mark.parametrize(
    ("error", "std", "expected"),
    [
        (1, 1, []),
        (1, 0.3, []),
        (1, 0.1, ["upper bound of 50"]),
        (1, 10, ["lower bound of 0.05"]),
        (15, 1, []),
        (1000, 1, []),
    ],
)
def test_a_temperature_at_its_bound_is_found_and_two_rows_cannot_put_it_there(error, std, expected):
    errors = torch.where(torch.arange(100) < 2, error, 1.0)
    run = MadeUpRun(errors, deep_ensemble_temp=[numbers(torch.zeros(100), std)])
    for found, text in zip(extremes.temperatures(run), expected, strict=True):
        assert text in found.finding


def test_confident_mistakes_are_found_if_they_decide_a_temperature():
    labels = torch.arange(200) % 2
    margins = torch.where(torch.arange(200) % 10 == 9, -2.0, 2.0)
    margins[:2] = -60
    run = MadeUpRun(labels, deep_ensemble_temp=[binary((2 * labels - 1) * margins)])
    (found,) = extremes.temperatures(run)
    assert found.finding.startswith("2 of 200 held-out targets (position 0 and position 1) decide")
    assert found.finding.endswith(f"the other rows give {2 / math.log(178 / 20):.3g}.")


def test_outliers_are_sought_among_the_folds_too_and_named_by_their_lines(tmp_path):
    """Of so few held-out rows, the worst is the threshold, and it is no validation row."""
    table = birds(48).assign(set=["train"] * 32 + ["validation"] * 4 + ["test"] * 12)
    table.loc[7, "grams"] = 1e6
    experiment = on_table(tmp_path, table, target="grams", split_column="set")
    settings = {
        "ensemble": {"members": 1, "methods": ["multiswa"]},
        "evaluate.calibration_rows": 99,
        "model.name": "mlp",  # The default network's mixture would make room for that row.
    }
    run_here(experiment.override(settings), tmp_path / "run")
    findings = json.dumps(RunFolder(tmp_path / "run").read_analysis()["health"])
    assert "held-out targets (line 9) decides the conformal intervals" in findings


@pytest.mark.parametrize(("rows", "expected"), [(30, 1), (100, 0)])
def test_a_wild_row_is_found_if_it_is_the_conformal_threshold(rows, expected):
    run = MadeUpRun(torch.tensor([500.0] + [1] * (rows - 1)), multiswa=[numbers(torch.zeros(rows))])
    found = [one.finding for one in extremes.conformal_width(run)]
    assert ["reach 500 standard deviations" in one for one in found] == [True] * expected


def test_the_datas_cautions_come_first_among_the_findings():
    data = SimpleNamespace(cautions=[("x has 999999.", "Empty it.")])
    run = SimpleNamespace(data=data, experiment=TINY)
    assert next(health.findings(run)) == (
        "extreme_values",
        "x has 999999.",
        "Empty it.",
        (),
    )


def test_knowing_only_how_common_each_label_is_does_not_count_as_learning(tmp_path):
    x, *noise = np.random.default_rng(0).random((3, 400))
    table = pd.DataFrame({"x": x, "rare": 1 * (noise[0] < 0.1), "common": 1 * (noise[1] < 0.9)})
    experiment = on_table(tmp_path, table, target=["rare", "common"], task="multilabel")
    brief = ONE_NETWORK | {"train.epochs": 4}
    found = run_here(experiment.override(brief), tmp_path / "run").attrs["verdict"]
    assert found["method"] is None
    assert found["text"].startswith("No method predicts clearly better")


def test_the_movement_of_complex_weights_is_relative_to_their_modulus(tmp_path):
    experiment, file = with_own_network(tmp_path), tmp_path / "net.py"
    code = file.read_text().replace("8, classes)", "8, classes, dtype=torch.cfloat)")
    file.write_text("import torch\n" + code.replace("-1))", "-1).cfloat()).abs()"))
    brief = {"ensemble": {"members": 1, "methods": ["multiswag"]}, "evaluate.shifts": []}
    brief["swag.lr"] = 0.0001
    findings = run_here(experiment.override(brief), tmp_path / "run").attrs["verdict"]["findings"]
    posterior = RunFolder(tmp_path / "run").read_posterior(0, "swag")
    spread = sum(one.sum() for one in posterior.variance.values())
    size = sum(posterior.mean[name].norm() ** 2 for name in posterior.variance)
    (found,) = (one["finding"] for one in findings if one["check"] == "still")
    assert f"by {(spread / size).sqrt():.2%} of" in found and "0.00%" not in found


def test_a_dead_sampler_is_in_the_report_and_in_a_comparison_of_runs(tmp_path, command):
    methods = {"ensemble.methods": ["deep_ensemble", "sgld"], "ensemble.members": 1}
    experiment, out = on_table(tmp_path, birds(150)).override(methods), tmp_path / "run"
    run_here(experiment, out)
    shutil.copytree(out, tmp_path / "alive")
    folder = RunFolder(out)
    assert folder.read_analysis()["unlearned"] == []
    chain = folder.read_posterior(0, "sgld")
    zeros = {
        part: {name: 0 * tensor for name, tensor in getattr(chain, part).items()}
        for part in ("mean", "deviations")
    }
    folder.write(folder.phase_path(0, "sgld"), replace(chain, **zeros).to_bytes())
    results = run_here(experiment, out).query("method == 'sgld' and metric == 'nll'")
    assert results["value"].item() == pytest.approx(np.log(3))

    said = command("report", out)[1]
    assert "Use Deep ensemble, the only method that learned." in said
    assert "Health: SGLD gave every test row the same answer" in said
    assert "SGLD <small>(learned nothing)" in folder.report.read_text()
    comparison = Comparison([out, tmp_path / "alive"])
    assert "SGLD learned nothing in 1 run(s)" in comparison.cautions[0]
    assert "unlearned in 1" in comparison.write(tmp_path / "compared").read_text()

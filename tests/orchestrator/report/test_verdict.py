"""The verdict on made-up losses whose answer is known, and on runs."""

import io
import json
import shutil
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

import multiswag
from orchestrator.analysis import _plain
from orchestrator.analysis.comparing import choose
from orchestrator.analysis.finding import Finding
from orchestrator.conditions import CLEAN
from orchestrator.report.results import RunResults, Summary
from orchestrator.report.verdict import WITHHELD, _gain, judged
from orchestrator.store.migrations.analysis import upgrade_analysis
from orchestrator.store.runs import RunFolder
from tests.orchestrator.analysis.cases import NO_CHOICE, ONE_NETWORK, on_table
from tests.orchestrator.cases import TINY, birds, run_here

PASSES = {"deep_ensemble": 2, "multiswa": 2, "multiswag": 20}
NOISE = torch.tensor([1.0, -1.0]).repeat(50)


def choice_of(nll, noise=0.0, passes=PASSES, excluded=()):
    losses = {name: value + at * noise * NOISE for at, (name, value) in enumerate(nll.items())}
    costs = {name: (passes[name], 60) for name in nll}
    return choose(losses, torch.ones(100).long(), costs, excluded)


def verdict_on(
    validation, test, half=0.01, noise=0.0, shifted=0.0, health=(), yardstick=None, **changes
):
    """A deep ensemble, and a ten times costlier MultiSWAG whose NLL is lower by those leads."""
    rows = [
        (method, 2, *condition, metric, value, None)
        for method, is_swag in (("deep_ensemble", 0), ("multiswag", 1))
        for *condition, metric, value in [
            ("none", 0, "nll", 1 - is_swag * test),
            ("jpeg", 5, "nll", 2 - is_swag * shifted),
            ("none", 0, "accuracy", 0.8 + is_swag / 20),
            ("none", 0, "training_epochs", 60),
            ("none", 0, "forward_passes", PASSES[method]),
        ]
    ]
    rows += [("multiswag", 2, "none", 0, "deep_ensemble_equivalent", None, 2)] if yardstick else []
    columns = ["method", "members", "shift", "severity", "metric", "value", "low"]
    pair = {"method": "deep_ensemble", "other": "multiswag", "metric": "nll"}

    def wrong(share):
        return [{"shift": "none", "severity": 0, "share": share}]

    single = {"nll": 2, "accuracy": 0.7, "training_epochs": 30, "forward_passes": 1}
    single |= changes.get("single", {})
    single_wrong = changes.get("single_wrong", 0.09)
    analysis = {
        "examples": {"shows_rows": False},
        "methods": {"deep_ensemble": {}, "multiswag": {}},
        "choice": choice_of({"deep_ensemble": 1, "multiswag": 1 - validation}, noise),
        "mistakes": {"deep_ensemble": wrong(0.04), "multiswag": wrong(0.01)},
        "single": {"method": "deep_ensemble", "scores": single, "mistakes": wrong(single_wrong)},
        "one_member": changes.get("one_member"),
        "yardstick": yardstick,
        "differences": [
            pair | {"shift": shift, "low": half and gap - half, "high": half and gap + half}
            for shift, gap in (("none", test), ("all_shifts", shifted))
        ],
        "health": [one._asdict() for one in health],
    }
    folder = SimpleNamespace(
        task="classification",
        record={"data": {}},
        read_results=lambda: (pd.DataFrame(rows, columns=columns), TINY),
        read_analysis=lambda: upgrade_analysis(_plain(analysis), TINY),
    )
    return judged(RunResults(folder))


def test_a_gap_too_small_to_matter_goes_to_the_cheaper_and_then_to_the_plainer_method():
    close = {"multiswag": 0.5, "multiswa": 0.51, "deep_ensemble": 0.519}
    assert choice_of(close)["method"] == "deep_ensemble"
    assert choice_of(close, excluded=["deep_ensemble"])["method"] == "multiswa"
    assert choice_of(close | {"deep_ensemble": 0.521})["tied"] == ["multiswag"]
    assert choice_of(close | {"multiswag": 0.48})["method"] == "multiswag"
    at_scale_0 = choice_of({"multiswag": 0.5 - 1e-9, "multiswa": 0.5}, 0, PASSES | {"multiswag": 2})
    assert at_scale_0["method"] == "multiswa"


def test_the_validation_interval_is_paired():
    gap = choice_of({"multiswag": 0.5, "multiswa": 1}, noise=1)["validation"]["multiswa"]
    assert [gap["low"], gap["gap"], gap["high"]] == pytest.approx([0.304, 0.5, 0.696], abs=0.025)


def test_three_sentences_give_the_choice_the_gain_and_the_cost():
    assert verdict_on(0.1, 0.1).sentences == [
        "Use MultiSWAG: on the validation rows it is clearly best; the test rows confirm it.",
        "Compared with Deep ensemble, it gets 85.0% of test rows right instead of 80.0%, and is "
        "confidently wrong on 1.0% of them instead of 4.0%.",
        "It costs 20 forward passes per input and 60 epochs of training, instead of 2 and 60.",
    ]
    use, gain, cost = verdict_on(0.000045, 0.000045).sentences
    assert use.startswith("Use Deep ensemble: on the validation rows it ties with MultiSWAG and")
    assert "a single network" in gain and "4.0% of them instead of 9.0%" in gain
    assert cost.endswith("instead of 1 and 30.")
    assert "is best, though within noise" in verdict_on(0.1, 0.1, noise=2).sentences[0]


@pytest.mark.parametrize(
    ("test", "half", "confirmed", "said"),
    [
        (0.3, 0.01, True, "confirm it"),
        (-0.3, 0.01, False, "contradict that (Deep ensemble has an NLL lower by 0.3)"),
        (-0.3, 0.5, None, "favour Deep ensemble, within noise"),
        (0.001, 0.01, None, "the cheaper Deep ensemble ties"),
        (0.3, None, None, "too few"),
    ],
)
def test_test_rows_confirm_or_contradict_but_never_choose(test, half, confirmed, said):
    found = verdict_on(0.1, test, half)
    assert (found.method, found.confirmed) == ("multiswag", confirmed)
    assert said in found.sentences[0]


@pytest.mark.parametrize(
    ("lead", "ending"), [(0.1, "with 2."), (0.001, "but at 2 the gap is too small to matter.")]
)
def test_the_deep_ensemble_equivalent_does_not_make_a_tie_look_like_a_lead(lead, ending):
    (note,) = verdict_on(lead, lead, yardstick="deep_ensemble_temp").notes
    assert "needs more than 2 members" in note and note.endswith(ending)


@pytest.mark.parametrize(
    ("accuracy", "wrong", "nll", "said"),
    [
        (
            *(0.7, 0.02, 2),
            "gets 80.0% of test rows right instead of 70.0%, and has a test NLL of 1.000 instead "
            "of 2.000. But it also does worse: it is confidently wrong on 4.0% of test rows "
            "instead of 2.0%.",
        ),
        (0.9, 0.09, 2, "does worse: it gets 80.0% of test rows right instead of 90.0%."),
        (0.7, 0.09, 0.5, "does worse: it has a test NLL of 1.000 instead of 0.500."),
        (0.8, 0.04, 2, "(no change), and has a test NLL of 1.000 instead of 2.000."),
        (0.8, 0.02, 0.5, "it gains nothing on these scores: it gets 80.0%"),
    ],
)
def test_a_loss_is_never_given_as_a_gain(accuracy, wrong, nll, said):
    found = verdict_on(0, 0, single={"accuracy": accuracy, "nll": nll}, single_wrong=wrong)
    assert said in found.sentences[1]


@pytest.mark.parametrize(("missed", "is_worse"), [(0.0, True), (0.05, False), (0.2, True)])
def test_intervals_are_better_the_nearer_they_miss_5_percent(missed, is_worse):
    run = SimpleNamespace(is_regression=True, analysis={"target_names": []})
    ours = Summary("Ours", {"rmse": 1, "nll": 1}, {CLEAN: missed})
    said = _gain(run, ours, Summary("Theirs", {"rmse": 2, "nll": 2}, {CLEAN: 0.07}))
    assert (f"worse: it misses {missed:.1%}" in said) == is_worse


@pytest.mark.parametrize(
    ("gap", "low", "confirmed", "said"),
    [
        (0.01, 0.005, True, "confirm it."),
        (0.03, 0.01, None, "within noise"),
        (0.3, 0.1, False, "contradict that (by 0.3 there)"),
        (0.01, None, None, "too few"),
    ],
)
def test_test_rows_do_not_decide_whether_one_network_would_do(gap, low, confirmed, said):
    alone = {"would_do": True, "validation": {"gap": 0.004}, "test": {"gap": gap, "low": low}}
    found = verdict_on(0, 0, one_member=alone)
    assert (found.method, found.members, found.confirmed) == ("deep_ensemble", 1, confirmed)
    assert "2 members lower the NLL by only 0.004" in found.sentences[0]
    assert said in found.sentences[0]


def test_a_clear_lead_under_shifts_is_a_note():
    (note,) = verdict_on(0, 0, shifted=0.4).notes
    assert note.startswith("Under the shifts") and "MultiSWAG has an NLL lower by 0.4" in note
    assert verdict_on(0, 0, shifted=0.015).notes == []


def test_a_finding_is_serious_only_against_the_method_that_would_be_recommended():
    health = [
        Finding("few_rows", "Few.", "More."),
        Finding("wild", "Wild.", "Tame.", ("multiswag",)),
    ]
    found = verdict_on(0.1, 0.1, health=health)
    assert (found.method, found.sentences) == (None, ["Wild.", WITHHELD])
    assert [(one["check"], one["serious"]) for one in found.findings] == [
        ("wild", True),
        ("few_rows", False),
    ]
    found = verdict_on(-0.1, -0.1, health=health)
    assert (found.method, found.serious) == ("deep_ensemble", [])


@pytest.fixture
def on_birds(tmp_path):
    return on_table(tmp_path, birds(150), target="grams").override({"train.epochs": 10})


def test_python_the_terminal_the_page_and_export_have_one_verdict(on_birds, tmp_path, command):
    results = run_here(
        on_birds.override(NO_CHOICE | {"ensemble.members": 1}), out := tmp_path / "run"
    )
    found = results.attrs["verdict"]
    assert found == multiswag.verdict(out) == json.loads(json.dumps(found))
    assert "has an RMSE of" in found["text"]
    results.to_parquet(io.BytesIO())  # It stores the attrs, which must be plain values.
    assert found["text"] in " ".join(command("report", out)[1].splitlines())
    opening = (out / "report.html").read_text().partition("<details")[0]
    assert found["text"].partition(":")[0] in opening and opening.count("<table") == 1
    code, said, _ = command("export", out, "--method", "best", "--out", "model")
    assert (code, f"recommends {found['method']}\n" in said) == (0, True)


def test_one_network_would_do_for_a_table_like_the_tutorials(tmp_path, command):
    table = birds(300)[["coast", "wing", "kind"]].dropna()
    quick = {"ensemble.methods": ["deep_ensemble"], "train.epochs": 6}
    found = run_here(on_table(tmp_path, table).override(quick), "run").attrs["verdict"]
    assert (found["method"], found["members"]) == ("deep_ensemble", 1)
    assert found["text"].startswith("One network would do") and "Compared" not in found["text"]
    assert "1 forward pass per input and 10 epochs of training, instead of 2 and" in found["text"]
    assert '"chosen"><td class="text">Single network' in (tmp_path / "run/report.html").read_text()
    assert command("export", "run", "--set", "ensemble.members=1", "--out", "model")[0] == 0
    assert len(multiswag.Predictor.load("model").bundle.members) == 1


def test_other_test_targets_leave_the_choice_as_it_is(on_birds, tmp_path):
    table = birds(150).assign(part=["test"] * 40 + ["train"] * 110)
    choices = []
    for name, change in (("first", 0), ("second", 100)):
        table.loc[:39, "grams"] += change
        table.to_csv(tmp_path / "birds.csv", index=False)
        run_here(
            on_birds.override({"data.split_column": "part", "ensemble.members": 1}), tmp_path / name
        )
        choices.append(RunFolder(tmp_path / name).read_analysis()["choice"])
    assert choices[0] == choices[1] is not None


def test_wild_draws_withhold_the_only_method_and_its_export(on_birds, tmp_path, command):
    alone = on_birds.override(
        {"ensemble.methods": ["multiswag"], "swag.scale": 0.5, "swag.lr": 0.005}
    )
    alone = alone.override({"model.name": "mlp"})  # The default would count as unlearned first.
    found = run_here(alone, "run").attrs["verdict"]
    assert found["text"].startswith("Use MultiSWAG, the only method in this run. Compared with one")
    found = run_here(alone.override({"swag.scale": 300.0}), "run").attrs["verdict"]
    assert (found["method"], found["findings"][0]["serious"]) == (None, True)
    code, _, said = command("export", "run", "--method", "best", "--out", "model")
    assert code == 2 and not (tmp_path / "model").exists()
    assert all(part in said for part in (WITHHELD, "Lower swag.scale", "name multiswag"))


def test_without_validation_rows_nothing_is_chosen(on_birds, tmp_path):
    results = run_here(
        on_birds.override({"data.validation_fraction": 0, "ensemble.members": 1}), tmp_path / "run"
    )
    found = results.attrs["verdict"]
    assert found["method"] is None and "data.validation_fraction" in found["text"]
    assert found["notes"][-1].startswith("An untempered deep ensemble needs")


def test_a_chosen_rate_is_named_and_not_advised_against(on_birds, tmp_path):
    slow = on_birds.override({"train.final_lr": 1e-6, "swag.scale": 0.0})
    enough = {"data.validation_fraction": 0.5, "evaluate.samples": 20, "ensemble.members": 1}
    slow = slow.override(enough | {"ensemble.methods": ["multiswag", "multiswa"]})
    found = run_here(slow, tmp_path / "chosen").attrs["verdict"]
    lr = RunFolder(tmp_path / "chosen").experiment.swag.lr
    said = " ".join(found["notes"])
    assert f"swag.lr = {lr:g}" in said and "MultiSWAG is MultiSWA" in said
    assert found["method"] == "multiswa"
    assert "still" not in [one["check"] for one in found["findings"]]
    found = run_here(slow.override({"swag.lr": lr}), tmp_path / "given").attrs["verdict"]
    assert "still" in [one["check"] for one in found["findings"]]


def test_earlier_results_say_how_to_get_a_verdict(tmp_path, command, request):
    archive = request.config.rootpath / "tests/fixtures/format-6.tar.xz"
    shutil.unpack_archive(archive, tmp_path, filter="data")
    assert "Run `multiswag evaluate`" in command("report", "run")[1]
    code, _, said = command("export", "run", "--method", "best", "--out", "model")
    assert code == 2 and "Run `multiswag evaluate`" in said
    assert command("evaluate", "run", "--set", "resources.engine=local")[0] == 0
    assert "multiswag evaluate" not in multiswag.verdict("run")["text"]


def test_one_network_is_compared_with_nothing(tmp_path):
    one = ONE_NETWORK | {"evaluate.shifts": []}
    text = run_here(TINY.override(one), tmp_path / "run").attrs["verdict"]["text"]
    assert "instead" not in text and "It costs 1 forward pass per input and 6 epochs" in text

"""What a search computes and writes. Trials run on the local engine."""

import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from members import Posterior
from members.errors import DivergedError, InputError
from members.evaluation import metrics
from members.training.trainer import Trainer
from orchestrator import Experiment, pipeline, run, tune
from orchestrator.conditions import Condition
from orchestrator.coordinator.active_members import ActiveMembers
from orchestrator.data.images.folders import image_folder
from orchestrator.data.images.loading import choose_images
from orchestrator.evaluator.scoring import Scorer
from orchestrator.evaluator.shards import Shard
from orchestrator.planning.loading import data_of
from orchestrator.report.figures.search import effects
from orchestrator.report.search_page import front
from orchestrator.search.proposals import propose
from orchestrator.search.space import Space
from orchestrator.search.trial import _Trial
from orchestrator.search.trials import Search
from orchestrator.store.choices import read_gaps
from orchestrator.store.searches import SearchFolder
from tests.members.cases import flat, follow
from tests.orchestrator.cases import (
    SEARCH,
    contents,
    on_table,
    run_here,
    train_here,
    tune_here,
    worker_of,
    write_images,
)

pytestmark = pytest.mark.usefixtures("no_ray")

AXES = ["lr", "rank", "branchout", "scale"]


@pytest.fixture
def steps_taken(monkeypatch):
    taken, descend = [], Trainer._descend
    monkeypatch.setattr(Trainer, "_descend", lambda *args: taken.append(descend(*args)))
    return taken


@pytest.fixture
def no_report(monkeypatch):
    """For searches whose table is of a kind that other tests have drawn."""
    monkeypatch.setattr("orchestrator.search.tuning.write_search_report", lambda folder: None)


def directly(setting, out, members=1, conditions=(Condition(),)):  # noqa: B008
    """Train with one setting as a run does. Gives the posteriors, and their validation scores."""
    overrides = {f"swag.{axis}": value for axis, value in zip(AXES, setting, strict=True)}
    with pipeline.opened(SEARCH.override(overrides), out) as steps:
        for member in range(members):
            train_here(steps, member)
    posteriors = [steps.folder.read_posterior(member, "swag") for member in range(members)]
    losses = []
    for condition in conditions:
        scorer = Scorer(steps.plan, worker_of(steps), "validation", [condition])
        shards = [Shard("multiswag", m, range(3), range(1)) for m in range(members)]
        each = [
            scorer.score(steps.plan, s, p).prediction.mean
            for s, p in zip(shards, posteriors, strict=True)
        ]
        losses.append(
            float(
                torch.nn.functional.nll_loss(
                    (sum(each) / members).log(), scorer.rows["validation"].labels
                )
            )
        )
    return posteriors, losses


@pytest.mark.parametrize(
    "setting", [(0.01, 2, "layer3", 2.0), (0.05, 0, "fc", 0.5), (0.05, 4, "layer1", 0.5)]
)
def test_a_slice_equals_a_member_trained_directly(reference_search, tmp_path, setting):
    (direct,), (nll,) = directly(setting, tmp_path)
    whole = Posterior.load(reference_search / f"members/000/swag-{setting[0]}.safetensors")
    sliced = whole.sliced(setting[1], direct.variance)
    for part in ("mean", "variance", "deviations", "buffers"):
        torch.testing.assert_close(getattr(sliced, part), getattr(direct, part), rtol=0, atol=0)
    trials = pd.read_csv(reference_search / "trials.csv").set_index(AXES)
    assert trials.loc[setting, "nll"] == pytest.approx(nll, rel=1e-6)
    assert trials["nll"].nunique() == len(trials) == 36


def test_slices_meet_the_same_random_numbers():
    whole = follow(torch.randn(6, 4).double(), rank=6).posterior()
    mean = flat(whole.mean)

    def noise(rank, scale=1.0):
        return flat(whole.sliced(rank, whole.variance).sample_branch(7, scale)) - mean

    torch.testing.assert_close(noise(6, scale=4.0), 2 * noise(6))
    assert torch.equal(
        whole.sliced(6, ["bias"]).sample_branch(7, 1)["bias"], whole.sample_branch(7, 1)["bias"]
    )
    # A higher rank adds a multiple of its extra column, and changes nothing else.
    added = (noise(3) - noise(0)) * 2**0.5 - (noise(2) - noise(0))
    ratios = added / flat({name: columns[2] for name, columns in whole.deviations.items()})
    torch.testing.assert_close(ratios, ratios[:1].expand(4))


@pytest.mark.usefixtures("no_report")
def test_pretraining_and_annealing_are_done_once_and_the_swag_phase_once_for_each_rate(
    tmp_path, steps_taken
):
    tune_here(SEARCH, tmp_path)
    assert len(steps_taken) == 4 * (2 + 4 + 2 * 4)


def test_a_mixture_is_scored_on_clean_and_shifted_data(tmp_path):
    setting = (0.05, 2, "layer3", 2.0)
    axes = {axis: [value] for axis, value in zip(AXES, setting, strict=True)}
    shifted = {"members": 2, "shifts": ["gaussian_blur"], "severities": [5]}
    (row,) = tune_here(SEARCH.override({"tune": axes | shifted}), tmp_path / "s").to_dict("records")
    conditions = [Condition(), Condition("gaussian_blur", 5)]
    _, (clean, blurred) = directly(setting, tmp_path / "run", 2, conditions)
    assert [
        row["nll"],
        row["nll_gaussian_blur_5"],
        row["objective"],
        row["members"],
    ] == pytest.approx([clean, blurred, (clean + blurred) / 2, 2], rel=1e-6)


@pytest.mark.parametrize(("metric", "best"), [("nll", min), ("accuracy", max), ("ece", min)])
def test_the_best_by_the_metric_wins(searched, metric, best):
    trials = tune(SEARCH.override({"tune.metric": metric}), searched)
    assert trials["objective"].tolist() == trials[metric].tolist()
    assert trials[metric][0] == best(trials[metric]) != trials[metric].iloc[-1]
    chosen = Experiment.load(searched / "best.toml").swag
    assert [getattr(chosen, axis) for axis in AXES] == trials.loc[0, AXES].tolist()


def test_a_bound_on_cost_picks_among_the_cheap_without_new_work(searched):
    trials = tune(SEARCH.override({"tune.max_cost": 1.5}), searched)
    assert set(trials.query("status == 'scored'")["branchout"]) == {"fc"}
    assert set(trials.query("status == 'too_costly'")["branchout"]) == {"layer1", "layer3"}
    assert trials["nll"][0] == trials.query("branchout == 'fc'")["nll"].min()


@pytest.mark.parametrize("given_split", [False, True])
@pytest.mark.usefixtures("no_report")
def test_test_data_is_never_read(tmp_path, given_split):
    counts = {"train/a": 20, "train/b": 20} | ({"test/a": 3, "test/b": 3} if given_split else {})
    images = write_images(tmp_path / "images", counts)
    experiment = SEARCH.override({"data.source": images, "tune.lr": [0.05], "tune.rank": [2]})
    pool, rows = choose_images(image_folder(images), experiment.data, 0, test=True)[0]["test"]
    test_files = [Path(pool.paths[row]) for row in rows]
    assert len(test_files) == (6 if given_split else 8)
    for path in test_files:
        path.write_bytes(b"not an image")

    assert set(tune_here(experiment, tmp_path / "search")["status"]) == {"scored"}
    with pytest.raises(InputError, match="cannot be read"):
        run(tmp_path / "search/best.toml", tmp_path / "run")


@pytest.mark.slow_cases
@pytest.mark.parametrize("how", ["copied", "moved"])
@pytest.mark.usefixtures("no_report")
def test_best_toml_reuses_the_search_from_any_folder(
    searched, tmp_path, monkeypatch, steps_taken, how
):
    tune(SEARCH, searched)  # Writes best.toml for the copy's place.
    if how == "copied":
        best = shutil.copy(searched / "best.toml", tmp_path)
    else:
        best = searched.rename(tmp_path / "moved") / "best.toml"
    monkeypatch.chdir("/")
    experiment = Experiment.load(best, {"ensemble.members": 1, "ensemble.methods": ["multiswag"]})
    steps_taken.clear()
    with pipeline.opened(experiment, tmp_path / "reused") as steps:
        steps.train()
    assert not steps_taken
    assert [*read_gaps(steps.folder)[0].settings] == [f"swag.{axis}" for axis in AXES]

    fresh = run_here(experiment.override({"reuse": []}), tmp_path / "fresh")
    pd.testing.assert_frame_equal(
        run_here(experiment, tmp_path / "reused"), fresh, check_exact=True
    )


@pytest.mark.parametrize(
    ("overrides", "taken"),
    [
        (
            {"swag.rank": 2, "swag.branchout": "fc", "swag.scale": 3.0},
            ["anneal", "pretrain", "swag"],
        ),
        ({"swag.lr": 0.04}, ["anneal", "pretrain"]),
        ({"swag.rank": 4}, ["anneal", "pretrain"]),
        ({"swag.branchout": "layer1"}, ["anneal", "pretrain"]),
        ({"swag.centre": "running"}, ["anneal", "pretrain"]),
        ({"swag.snapshot_every": 2}, ["anneal", "pretrain"]),
        ({"swag.epochs": 5}, ["pretrain"]),
        ({"train.weight_decay": 0}, []),
        ({"data.augment": "none"}, []),
        ({"data.train_examples": 121}, []),
        ({"seed": 1}, []),
    ],
)
def test_only_training_that_would_come_out_the_same_is_reused(
    reference, tmp_path, monkeypatch, overrides, taken
):
    experiment = Experiment.load(reference / "experiment.toml", overrides | {"reuse": [reference]})
    monkeypatch.setattr(ActiveMembers, "untrained", lambda *_: [])
    with pipeline.opened(experiment, tmp_path) as steps:
        steps.train()
    assert sorted(path.stem for path in tmp_path.glob("members/001/*.safetensors")) == taken


@pytest.mark.slow_cases
@pytest.mark.parametrize("stop", ["epoch 1/4", "at epoch 2", "epoch 3/4", "scoring"])
@pytest.mark.usefixtures("no_report")
def test_an_interrupted_trial_resumes_and_repeats_no_step(
    reference_search, searched, steps_taken, stop
):
    for path in [*searched.rglob("swag-0.05.*"), searched / "trials.csv"]:
        path.unlink()

    def interrupt(search, name, update):
        if name == "swag-0.05" and stop in update.status:
            raise KeyboardInterrupt
        return True

    experiment = SEARCH.override({"train.checkpoint_seconds": 0})
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Search, "show", interrupt)
        tune_here(experiment, searched)
    tune_here(experiment, searched)
    assert len(steps_taken) == 4 * 4
    assert contents(searched, "*.csv") == contents(reference_search, "*.csv")


@pytest.mark.usefixtures("no_report")
def test_widening_does_only_the_new_work_and_other_changes_are_refused(searched, steps_taken):
    # Axes that are left out are the folder's.
    trials = tune_here(
        SEARCH.override({"tune": {"lr": [0.02, 0.05], "early_stop": False}}), searched
    )
    assert (len(steps_taken), len(trials), set(trials["lr"])) == (4 * 4, 36, {0.02, 0.05})
    trials = tune_here(SEARCH.override({"tune.scale": [0.5, 1.0, 2.0]}), searched)
    assert (len(steps_taken), trials["status"].tolist()) == (4 * 4, ["scored"] * 54)
    assert len(SearchFolder(searched).read_trial("swag-0.01").scores) == 27 + 1  # And MultiSWA.
    for key, value in {"tune.rank": [1], "evaluate.samples": 9, "tune.members": 2}.items():
        with pytest.raises(InputError, match=f"different experiment \\({key}"):
            tune(SEARCH.override({key: value}), searched)
    with pytest.raises(InputError, match="holds a search, not a run"):
        run(SEARCH, searched)


def test_every_trial_diverging_is_a_clear_error_and_names_no_winner(tmp_path):
    with pytest.raises(DivergedError, match=r"every trial diverged, down to lr 1e\+15"):
        tune_here(SEARCH.override({"tune.lr": [1e20, 1e15]}), tmp_path)
    assert set(pd.read_csv(tmp_path / "trials.csv")["status"]) == {"diverged"}
    assert not (tmp_path / "best.toml").exists()


def test_a_slice_whose_draws_diverge_is_recorded_beside_the_others(reference_search, tmp_path):
    overrides = {"tune.lr": [0.05], "tune.scale": [0.5, 1e100], "reuse": [reference_search]}
    trials = tune_here(SEARCH.override(overrides), tmp_path)
    assert trials.groupby("scale")["status"].agg(set).tolist() == [{"scored"}, {"diverged"}]


@pytest.mark.parametrize(
    ("best", "expected"),
    [
        ((0.02, 4, "layer1", 1.0), []),
        ((0.01, 0, "fc", 1.0), ["lr, 0.01, is the lowest"]),
        ((0.05, 2, "layer3", 0.5), ["lr, 0.05, is the highest", "scale, 0.5, is the lowest"]),
    ],
)
def test_a_winner_on_an_edge_that_could_move_is_warned_of(tmp_path, monkeypatch, best, expected):
    def rigged(trial, record):
        for one in trial.spec.variant.slices("multiswag"):
            wins = (trial.spec.lr, *one.values()) == best
            scores = dict.fromkeys(metrics.SCORES["classification"], 0.5 if wins else 1.0)
            record.scores.append({"method": "multiswag", "slice": one, "metrics": scores})

    monkeypatch.setattr(_Trial, "_score", rigged)
    axes = {"tune.lr": [0.01, 0.02, 0.05], "tune.scale": [0.5, 1.0, 2.0]}
    tune_here(SEARCH.override(axes | {"ensemble.methods": ["multiswag"]}), tmp_path)
    for name in ("run.log", "report.html"):
        assert re.findall("The best (.*) tried: widen", (tmp_path / name).read_text()) == expected


def test_the_report_shows_each_axis_and_the_front(reference_search):
    trials = SearchFolder(reference_search).read_table()[0]
    branchouts = ["layer1", "layer3", "fc"]
    for panel, axis in zip(effects(trials, AXES, branchouts, "nll").axes, AXES, strict=True):
        best = trials.groupby(axis)["nll"].min()
        best = best[branchouts] if axis == "branchout" else best
        assert panel.lines[0].get_ydata().tolist() == best.tolist()

    table = pd.DataFrame({"cost": [5, 1, 1, 3, 4, 9], "nll": [0.2, 0.6, 0.5, 0.5, 0.3, 0.4]})
    assert front(table).to_numpy().tolist() == [[1, 0.5], [4, 0.3], [5, 0.2]]
    page = (reference_search / "report.html").read_text()
    assert page.count('src="data:image/svg') == 2
    assert all(f"{nll:.4f}" in page for nll in trials["nll"])


def test_a_regression_is_searched_by_its_own_scores(tmp_path):
    experiment = on_table(tmp_path, target="grams").override({"tune.lr": [0.001, 0.01]})
    trials = tune_here(experiment.override({"tune.metric": "rmse"}), tmp_path / "search")
    assert trials["objective"].tolist() == sorted(trials["rmse"])
    assert "95% coverage" in (tmp_path / "search/report.html").read_text()
    with pytest.raises(InputError, match="accuracy does not score regression"):
        tune_here(experiment.override({"tune.metric": "accuracy"}), tmp_path / "other")


def test_the_winner_carries_the_rates_and_the_sweep_that_follow_from_it(tmp_path):
    axes = {"lr": [0.01], "rank": [2], "branchout": ["layer3"], "scale": [0.5]}
    given = {"tune": axes, "evaluate.branchouts": ["layer2", "fc"], "cyclic.final_lr": 0.001}
    tune_here(SEARCH.override(given), tmp_path)
    best = pipeline.prepare(Experiment.load(tmp_path / "best.toml"))[0].experiment
    assert (best.cyclic.lr, best.cyclic.final_lr, best.sampler.lr) == (0.02, 0.001, 0.1)
    assert best.evaluate.branchouts == ["fc"]


@pytest.mark.slow_cases
@pytest.mark.parametrize("kind", ["random", "optuna"])
@pytest.mark.usefixtures("no_report")
def test_a_larger_budget_adds_rates_and_repeats_none(reference_search, tmp_path, monkeypatch, kind):
    from optuna import Study

    told, tell = [], Study.add_trial
    monkeypatch.setattr(Study, "add_trial", lambda *a: told.append(a[1]) or tell(*a))
    axes = {"lr": {"min": 0.01, "max": 0.1}, "rank": [2], "branchout": ["fc"], "scale": [0.5]}
    settings = axes | {"search": kind, "early_stop": False}
    experiment = SEARCH.override({"tune": settings, "reuse": [reference_search]})
    first = tune_here(experiment.override({"tune.trials": 3}), tmp_path)
    stamps = {path: path.stat().st_mtime_ns for path in tmp_path.glob("trials/swag-*")}
    both = tune_here(experiment.override({"tune.trials": 5}), tmp_path)

    assert (len(first), len(both), len(stamps)) == (3, 5, 3)
    assert both["lr"].between(0.01, 0.1).all()
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}
    if kind == "optuna":  # What the last proposal but one was told.
        assert {trial.params["swag.lr"]: trial.value for trial in told[-7:-4]} == pytest.approx(
            dict(zip(first["lr"], first["objective"], strict=True))
        )


def test_optuna_never_proposes_a_rate_that_is_running():
    narrow = {"lr": {"min": 0.01, "max": 0.01002}, "search": "optuna"}
    experiment = SEARCH.override({"tune": narrow}).anchored(Path.cwd())
    space, taken = Space(experiment, data_of(experiment, test=False)), []
    for _ in range(8):
        taken.append(propose(space, [], taken))
    assert len({candidate["swag.lr"] for candidate in taken}) == 8

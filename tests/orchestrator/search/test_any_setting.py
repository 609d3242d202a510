"""Searches of `[tune.space]`, with a winner for each method. Trials run on the local engine."""

import re
import shutil
import tomllib
from pathlib import Path

import pandas as pd
import pytest

from members.errors import InputError
from members.training.trainer import Trainer
from orchestrator import Experiment, run_best, tune
from orchestrator.search.trials import Search
from orchestrator.settings.template import commented_toml
from orchestrator.store.choices import read_gaps
from orchestrator.store.runs import RunFolder
from orchestrator.store.searches import SearchFolder
from tests.orchestrator.actor.test_own_training import BOTH, own
from tests.orchestrator.cases import LOCAL, SEARCH, contents, on_table, run_here, tune_here
from tests.orchestrator.search.test_space import space_of

pytestmark = pytest.mark.usefixtures("no_ray")

FIXTURES = Path(__file__).parents[2] / "fixtures"
METHODS = ["multiswag", "deep_ensemble", "multiswa", "deep_ensemble_temp", "multiswag_temp"]
SPACE = {"train.lr": [0.002, 0.02], "swag.epochs": [2, 3], "swag.scale": [0.0, 4.0]}


def on_birds(root, space, **tuning):
    """Two batches an epoch, and two epochs of pretraining."""
    settings = {"train.epochs": 2, "train.batch_size": 32, "ensemble.members": 1}
    settings |= {"data.validation_fraction": 0.2, "tune": {"space": space, **tuning}}
    return on_table(root).override(settings | LOCAL)


def counting(patch):
    taken, descend = [], Trainer._descend
    patch.setattr(Trainer, "_descend", lambda *args: taken.append(descend(*args)))
    return taken


@pytest.fixture
def steps_taken(monkeypatch):
    return counting(monkeypatch)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A finished search, and the steps that it took. Tests must not change its folder."""
    root = tmp_path_factory.mktemp("wide")
    experiment = on_birds(root, SPACE, early_stop=False).override({"ensemble.methods": METHODS})
    with pytest.MonkeyPatch.context() as patch:
        steps = counting(patch)
        tune(experiment, root / "search")
    return experiment, root / "search", len(steps)


def table_of(search, method):
    return pd.read_csv(search / ("trials.csv" if method == "multiswag" else f"trials-{method}.csv"))


def validation_nll(results, method):
    rows = results[(results["metric"] == "validation_nll") & (results["method"] == method)]
    return rows["value"].iloc[-1]


def test_each_phase_is_trained_once_for_the_settings_that_change_it(wide):
    # For each train.lr: one pretraining, then annealing and SWAG for 2 and for 3 epochs.
    assert wide[2] == 2 * 2 * (2 + 2 * (2 + 3))


def test_each_method_has_a_table_with_a_column_for_each_searched_setting(wide):
    tables = {method: table_of(wide[1], method) for method in METHODS}
    assert [len(table) for table in tables.values()] == [8, 4, 4, 4, 8]
    trials = tables["multiswag"]
    assert [*trials][:8] == [
        "lr",
        "rank",
        "branchout",
        "scale",
        "status",
        "members",
        "cost",
        "objective",
    ]
    assert {key: sorted(set(trials[key])) for key in SPACE} == SPACE
    assert trials["lr"].tolist() == (trials["train.lr"] / 2).tolist()
    assert tables["deep_ensemble"][["lr", "swag.scale"]].isna().all(axis=None)
    assert all(table["objective"].is_monotonic_increasing for table in tables.values())
    plain, tempered = (
        tables[name].set_index(list(SPACE)).sort_index() for name in ("multiswag", "multiswag_temp")
    )
    # Without an error, a temperature is fitted to smoothed labels.
    assert set((tempered["nll"] < plain["nll"])[plain["accuracy"] < 1]) == {True}


@pytest.mark.parametrize("method", ["multiswag", "deep_ensemble", "multiswa"])
def test_a_winner_trains_nothing_and_scores_as_if_trained_alone(
    wide, tmp_path, steps_taken, method
):
    search, first = wide[1], table_of(wide[1], method).iloc[0]
    best = Experiment.load(SearchFolder(search).winners()[method], {"ensemble.methods": [method]})
    assert (best.train.lr, best.swag.epochs) == (first["train.lr"], first["swag.epochs"])
    assert best.train.final_lr == best.swag.lr == best.train.lr / 2
    assert best.swag.scale is not None
    reused = run_here(best, tmp_path / "reused")
    assert not steps_taken
    alone = run_here(best.override({"reuse": []}), tmp_path / "alone")
    pd.testing.assert_frame_equal(reused, alone, check_exact=True)
    assert validation_nll(alone, method) == pytest.approx(first["nll"], rel=1e-5)


def test_one_command_runs_each_winner_and_compares_them(wide, tmp_path, command, steps_taken):
    search = shutil.copytree(wide[1], tmp_path / "search")
    given = wide[0].override({"ensemble.methods": ["deep_ensemble", "multiswag"]})
    tune(given, search)
    assert {path.name for path in search.glob("best*")} == {"best.toml", "best-deep_ensemble.toml"}
    code, out, _ = command("run-best", search, "--set", "ensemble.members=2")
    assert (code, "Deep ensemble ran at train.lr" in out) == (0, True)
    runs = {
        path.parent.name: RunFolder(path.parent).experiment
        for path in tmp_path.glob("*-winners/*/run.json")
    }
    assert {name: one.ensemble.methods for name, one in runs.items()} == {
        name: [name] for name in given.ensemble.methods
    }
    for name in runs:
        assert name in {
            gap.method for gap in read_gaps(RunFolder(tmp_path / "search-winners" / name))
        }
    # Only the second members train, and they share a pretraining if the winners agree on it.
    pretrainings = len({one.train.lr for one in runs.values()})
    assert len(steps_taken) == 2 * (2 * pretrainings + sum(r.swag.epochs for r in runs.values()))
    table = run_best(search, tmp_path / "search-winners", overrides={"ensemble.members": 2})
    assert set(table["method"]) == set(runs)
    assert "MultiSWAG ran at lr" in (tmp_path / "search-winners/comparison.html").read_text()
    with pytest.raises(InputError, match="holds a run, not a search"):
        run_best(tmp_path / "search-winners/multiswag", tmp_path / "other")


def test_the_report_and_the_status_show_every_method_and_pretraining(wide, tmp_path, command):
    page = (wide[1] / "report.html").read_text()
    assert all(f"best-{method}.toml" in page for method in METHODS[1:])
    assert "Each method's winner" in command("report", shutil.copytree(wide[1], tmp_path / "s"))[1]
    code, out, _ = command("status", tmp_path / "s", "--verify")
    assert (code, "pretrain, train.lr 0.02" in out) == (0, True)
    damaged = next(tmp_path.glob("s/pretrainings/*/members/000/pretrain.safetensors"))
    damaged.write_text("junk")
    assert f"Damaged: {damaged}" in command("status", tmp_path / "s")[1]


def test_an_interrupted_search_resumes_from_its_own_file_and_repeats_no_step(
    wide, tmp_path, steps_taken
):
    def interrupt(search, name, update):
        if search.specs[name].label == "pretrain, train.lr 0.02" and "epoch 1/2" in update.status:
            raise KeyboardInterrupt
        return True

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Search, "show", interrupt)
        tune(wide[0].override({"train.checkpoint_seconds": 0}), tmp_path)
    tune(tmp_path / "experiment.toml", tmp_path)
    assert wide[2] <= len(steps_taken) <= wide[2] + 1  # A checkpoint is written in the background.
    assert contents(tmp_path, "*.csv") == contents(wide[1], "*.csv")


def test_another_searched_setting_reuses_the_trainings_that_fit(wide, tmp_path, steps_taken):
    search = shutil.copytree(wide[1], tmp_path / "search")
    space = {"train.lr": [0.02], "swag.epochs": [2], "train.weight_decay": [0.01, 0.1]}
    assert len(tune(wide[0].override({"tune.space": space}), search)) == 2 * 2
    assert len(steps_taken) == 2 * (2 + 2 * 2)


def test_a_pretraining_that_diverges_loses_and_the_others_go_on(tmp_path):
    experiment = on_birds(tmp_path, {"train.lr": [1e25, 0.01]}).override({"train.optimizer": "sgd"})
    trials = tune(experiment, tmp_path / "search")
    assert trials[["train.lr", "status"]].to_numpy().tolist() == [
        [0.01, "scored"],
        [1e25, "diverged"],
    ]
    assert table_of(tmp_path / "search", "deep_ensemble")["status"].tolist() == [
        "scored",
        "diverged",
    ]


def test_settings_of_draws_are_free_and_score_as_in_a_run(tmp_path, steps_taken):
    space = {"swag.window": [2, 3], "evaluate.samples": {"min": 1, "max": 2}}
    experiment = on_birds(tmp_path, space).override({"ensemble.methods": ["multiswa"]})
    trials = tune(experiment, tmp_path / "search")
    assert (len(trials), trials["nll"].nunique()) == (4, 4)
    for method, path in SearchFolder(tmp_path / "search").winners().items():
        best = Experiment.load(path, {"ensemble.methods": [method]})
        expected = table_of(tmp_path / "search", method)["nll"][0]
        assert validation_nll(run_here(best, tmp_path / method), method) == pytest.approx(
            expected, rel=1e-5
        )
    assert len(steps_taken) == 2 * (2 + 4)


@pytest.mark.slow
def test_networks_with_their_own_bases_and_inputs_are_compared(tmp_path, steps_taken):
    (tmp_path / "nets.py").write_text(
        "from torch import nn\n"
        "def net(shape, classes, width):\n"
        "    first = nn.Linear(shape[0], width).requires_grad_(False)\n"
        "    return nn.Sequential(first, nn.ReLU(), nn.Linear(width, classes))\n"
        "def narrow(input_shape, num_classes):\n    return net(input_shape, num_classes, 4)\n"
        "def broad(input_shape, num_classes):\n    return net(input_shape, num_classes, 9)\n"
    )
    space = {"model.name": ["nets.py:narrow", "nets.py:broad"], "data.ignore": [[], ["coast"]]}
    experiment = on_birds(tmp_path, space | {"train.momentum": [0.5, 0.9]}, trials=5)
    experiment = experiment.override({"ensemble.methods": ["multiswag"]})
    (tmp_path / "e.toml").write_text(commented_toml(experiment))
    trials = tune(tmp_path / "e.toml", tmp_path / "search")
    assert trials["nll"].nunique() == 5 and set(trials["data.ignore"]) == {"[]", '["coast"]'}
    bases = [path.stat().st_ino for path in tmp_path.glob("search/pretrainings/*/base.safetensors")]
    assert (len(bases), len(set(bases))) == (5, 3)
    steps_taken.clear()
    results = run_here(Experiment.load(tmp_path / "search/best.toml"), tmp_path / "run")
    assert validation_nll(results, "multiswag") == pytest.approx(trials["nll"][0], rel=1e-5)
    (gap,) = read_gaps(RunFolder(tmp_path / "run"))
    assert gap.settings.keys() == {*space, "train.momentum"}
    assert "reuses pretrain, swag" in (tmp_path / "run/run.log").read_text()
    (tmp_path / "nets.py").write_text((tmp_path / "nets.py").read_text().replace("ReLU", "Tanh"))
    with pytest.raises(InputError, match=r"nets\.py has changed"):
        tune(tmp_path / "e.toml", tmp_path / "search")


def test_the_params_of_a_users_own_training_are_searched_and_reused(tmp_path):
    calls = tmp_path / "calls"
    experiment = own(tmp_path, BOTH, f"open({str(calls)!r}, 'a').write('.')")
    space = {"train.params.rate": [0.001, 0.03]}
    experiment = experiment.override({"tune.space": space, "ensemble.members": 1} | LOCAL)
    trials = tune(experiment, tmp_path / "search")
    assert trials[["train.params.rate", "scale"]].to_numpy().tolist() == [[0.03, 0.5], [0.001, 0.5]]
    run_best(tmp_path / "search", tmp_path / "winners")
    assert len(calls.read_text()) == 2 * 6
    for method in ("multiswag", "deep_ensemble", "multiswa"):
        folder = RunFolder(tmp_path / "winners" / method)
        assert read_gaps(folder)[0].settings == {"train.params.rate": 0.03}
        results = folder.read_results()[0]
        expected = table_of(tmp_path / "search", method)["nll"][0]
        assert validation_nll(results, method) == pytest.approx(expected, rel=1e-5)


def test_a_method_that_the_users_training_does_not_give_has_no_winner(tmp_path):
    experiment = own(tmp_path).override({"ensemble.members": 1} | LOCAL)
    assert sorted(tune(experiment, tmp_path / "search")["scale"]) == [0.25, 0.5, 1]
    assert list(SearchFolder(tmp_path / "search").winners()) == ["multiswag", "multiswa"]
    assert "deep_ensemble" not in Experiment.load(tmp_path / "search/best.toml").ensemble.methods
    with pytest.raises(InputError, match="returned no posterior for deep_ensemble"):
        tune(experiment.override({"ensemble.methods": ["deep_ensemble"]}), tmp_path / "search")
    with pytest.raises(InputError, match=r"train\.lr cannot be searched: your own training"):
        tune(experiment.override({"tune.space": {"train.lr": [0.1]}}), tmp_path / "other")


def test_optuna_proposes_any_setting_and_never_the_same_twice(tmp_path):
    space = {"train.epochs": {"min": 1, "max": 2}, "train.optimizer": ["sgd", "adam"]}
    trials = tune(on_birds(tmp_path, space, search="optuna"), tmp_path / "search")
    tried = sorted(trials[list(space)].to_numpy().tolist())
    assert tried == [[1, "adam"], [1, "sgd"], [2, "adam"], [2, "sgd"]]


def test_ranges_take_the_type_of_their_setting():
    ranges = {"train.weight_decay": {"min": 0, "max": 1, "points": 3}}
    ranges["train.epochs"] = {"min": 1, "max": 3, "points": 9}
    small = {"model.name": "mlp", "swag.branchout": None}
    assert space_of(small | {"tune.space": ranges}).axes == {
        "train.weight_decay": [0, 0.5, 1],
        "train.epochs": [1, 2, 3],
    }
    space = space_of(small | {"tune": {"space": ranges, "search": "random", "minutes": 1}})
    drawn = pd.DataFrame(space.candidates([]))
    assert set(drawn["train.epochs"]) == {1, 2, 3}
    assert drawn["train.weight_decay"].mean() == pytest.approx(0.5, abs=0.05)


def test_keys_may_be_quoted_or_nested():
    text = '[tune.space]\n"train.lr" = [0.1]\ntrain.params.max = {min = 1, max = 2}\n'
    sets = ["tune.space.train.lr=[0.2]", 'tune.space."swag.epochs"=[3]']
    assert Experiment(**tomllib.loads(text)).override(sets).flat()["tune.space"] == {
        "train.lr": [0.2],
        "train.params.max": {"min": 1, "max": 2, "points": 4},
        "swag.epochs": [3],
    }


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"seed": [1, 2]}, "seed cannot be searched: it changes the validation rows"),
        ({"data.validation_fraction": [0.1]}, "fraction cannot be searched: it changes the valid"),
        ({"data.test_examples": [5]}, "examples cannot be searched: a search never loads test"),
        ({"data.params.options.noise": [1]}, "noise cannot be searched: it is within a table"),
        ({"resources.workers": [1]}, "resources.workers cannot be searched: it changes no score"),
        ({"tune.members": [1]}, "tune.members cannot be searched"),
        ({"train.params.rate": [1]}, "rate cannot be searched: it goes with train.function"),
        ({"train.weight_dekay": [1]}, "not a setting (did you mean 'train.weight_decay'?)"),
        ({"cyclic.lr": [0.1]}, "no method in ensemble.methods depends on cyclic.lr"),
        ({"swag.lr": [0.1]}, "swag.lr is also searched by tune.lr"),
        ({"train.lr": [0.1, -1]}, "tune.space: train.lr: should be greater than 0"),
        ({"train.lr": 0.1}, "train.lr should be a list of values, or a range"),
        ({"train.lr": {"min": 2, "max": 1}}, "with min below max"),
        ({"swag.epochs": [1]}, "tune.space, at swag.epochs 1: swag.epochs, swag.snapshot_every"),
        ({"swag.window": [2]}, "swag.window: 2 needs no branchout"),
    ],
)
def test_what_cannot_be_searched_is_refused_by_name_before_the_folder(tmp_path, space, message):
    with pytest.raises(InputError, match=re.escape(message)):
        tune_here(SEARCH.override({"tune.space": space}), tmp_path / "search")
    assert not (tmp_path / "search").exists()


def test_a_resumed_search_keeps_a_range_of_branchouts_that_is_no_longer_given(tmp_path):
    tuning = {"space": {"swag.epochs": [2]}, "early_stop": False}
    branchouts = {"min": "layer3", "max": "fc", "points": 2}
    first = tune(SEARCH.override(LOCAL | {"tune": tuning | {"branchout": branchouts}}), tmp_path)
    again = tune(SEARCH.override(LOCAL | {"tune": tuning}), tmp_path)
    assert set(again["branchout"]) == {"layer3", "fc"}
    pd.testing.assert_frame_equal(again, first)

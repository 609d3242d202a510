"""A result belongs to the code and the values that produced it, in whichever thread."""

import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import torch

from members import Predictor
from members.errors import InputError
from members.seeds import global_seed
from members.training import table_pilot
from members.usercode import Code
from orchestrator import Experiment, export, pipeline, run, tune
from orchestrator.search.outcome import _never_reads
from orchestrator.store.locks import holding
from orchestrator.store.searches import SearchFolder
from tests.orchestrator.cases import LOCAL, birds
from tests.orchestrator.search.test_any_setting import on_birds

pytestmark = pytest.mark.usefixtures("no_ray")

NETWORK = """from torch import nn

def build(num_classes, input_shape):
    return nn.Sequential(nn.Linear(*input_shape, 8), nn.{}(), nn.Linear(8, num_classes))
"""
FUNCTION = """from multiswag import Posterior

def train(member):
    member.model[-1].bias.data[0] += member.params["shift"]
    return Posterior.from_model(member.model)
"""


def network_in(folder, activation):
    folder.mkdir(parents=True)
    (folder / "net.py").write_text(NETWORK.format(activation))
    return f"{folder}/net.py:build"


def quick(root, space=None):
    settings = {"ensemble.methods": ["multiswag"], "swag.epochs": 2, "swag.lr": 0.01}
    return on_birds(root, space or {}).override(settings | {"swag.scale": 0.5})


def test_files_of_one_name_are_searched_apart(tmp_path, capsys):
    names = [network_in(tmp_path / one / "src", one) for one in ("Tanh", "ReLU")]
    both = tune(quick(tmp_path, {"model.name": names}), tmp_path / "both")
    assert (sorted(both["model.name"]), both["nll"].nunique()) == (sorted(names), 2)
    assert "model.name ReLU/src/net.py:build" in capsys.readouterr().err
    assert "Tanh/src/net.py:build" in (tmp_path / "both/report.html").read_text()
    alone = tune(quick(tmp_path, {"model.name": names[1:]}), tmp_path / "alone")
    assert alone["nll"][0] == both.set_index("model.name")["nll"][names[1]]
    with pytest.raises(InputError, match=r"net\.py has changed"):
        tune(quick(tmp_path, {"model.name": names[:1]}), tmp_path / "alone")


@pytest.mark.parametrize(
    ("axis", "search"),
    [([1, 2], {}), ({"min": 1.0, "max": 9.0}, {"search": "random", "trials": 3})],
)
def test_a_searched_value_without_effect_is_named_and_not_widened(tmp_path, axis, search):
    (tmp_path / "own.py").write_text(FUNCTION)
    experiment = on_birds(tmp_path, {"train.params.shift": axis, "train.params.lr": axis}, **search)
    own = {"model.name": network_in(tmp_path / "net", "ReLU"), "train.function": "own.py:train"}
    tune(experiment.override(own).anchored(tmp_path), tmp_path / "search")
    warnings = SearchFolder(tmp_path / "search").record["outcome"]["warnings"]
    (unread,), read = ([one for one in warnings if key in one] for key in (".lr", ".shift"))
    assert unread.startswith("train.params.lr had no effect")
    assert {one.rpartition(": ")[2] for one in read} == {"widen tune.space"}


def test_a_notebooks_network_cannot_change_under_its_weights(tmp_path, monkeypatch):
    def define(activation):
        exec(NETWORK.format(activation), names := {"__name__": "__main__"})
        monkeypatch.setattr(sys.modules["__main__"], "build", names["build"], raising=False)

    experiment, out = quick(tmp_path).override({"model.name": "__main__:build"}), tmp_path / "run"
    for _ in range(2):
        define("ReLU")
        with pipeline.opened(experiment, out) as steps:
            steps.train()
    Predictor.load(export(out, tmp_path / "model"), trust_code=True)
    define("Tanh")
    for attempt in (
        lambda: run(experiment, out),
        lambda: export(out, tmp_path / "other"),
        lambda: Predictor.load(tmp_path / "model", trust_code=True),
    ):
        with pytest.raises(InputError, match="__main__:build has changed"):
            attempt()


@pytest.mark.parametrize("key", ["model.name", "data.source", "train.function"])
@pytest.mark.parametrize("work", [run, tune])
def test_a_notebooks_code_is_refused_on_ray_before_anything_is_loaded(tmp_path, key, work):
    with pytest.raises(InputError, match=f"^{key}: Ray's workers cannot import __main__:f"):
        work(Experiment().override({key: "__main__:f"}), tmp_path / "out")


def test_an_export_waits_for_the_choice_of_scale(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(pipeline, "choose", interrupt)
    unset = {"swag.scale": None, "data.validation_fraction": 0.4}
    with pytest.raises(KeyboardInterrupt):
        run(quick(tmp_path).override(unset), tmp_path / "run")
    with pytest.raises(InputError, match=r"has not yet chosen .*swag\.scale"):
        export(tmp_path / "run", tmp_path / "model")


def test_no_pilot_is_trained_for_layers_or_for_a_busy_folder(tmp_path, monkeypatch, command):
    monkeypatch.setattr(table_pilot, "run_pilot", lambda *_: pytest.fail("a pilot was trained"))
    birds().to_csv("birds.csv", index=False)
    Path("birds.toml").write_text('data = {source = "birds.csv", target = "grams"}')
    assert command("layers", "birds.toml")[0] == 0
    experiment = Experiment.load("birds.toml", LOCAL)
    for work in (run, tune):
        with pytest.raises(InputError, match="is not a run folder"):
            work(experiment, tmp_path)
        with holding(tmp_path / "busy"), pytest.raises(InputError, match="another multiswag"):
            work(experiment, tmp_path / "busy")


def test_an_untouched_run_of_an_earlier_format_is_up_to_date(tmp_path, command):
    shutil.unpack_archive(Path(__file__).parents[2] / "fixtures/format-5.tar.xz", filter="data")
    shown = [command("status", one.parent)[1] for one in tmp_path.rglob("results.csv")]
    assert {one.rstrip().endswith("member(s)") for one in shown} == {True}


def test_a_seeded_block_is_not_disturbed_by_another_threads():
    entered, left = threading.Event(), threading.Event()

    def other():
        entered.wait()
        with global_seed("other"):
            left.wait()

    with global_seed("own"):
        expected = torch.rand(3)
    (thread := threading.Thread(target=other)).start()
    with global_seed("own"):
        entered.set()
        thread.join(0.1)
        found = torch.rand(3)
    left.set()
    thread.join()
    assert found.equal(expected)


@pytest.mark.slow
def test_runs_with_own_code_in_threads_give_what_each_gives_alone(tmp_path):
    base, names = quick(tmp_path), [network_in(tmp_path / n, n) for n in ("Tanh", "ReLU")]

    def results(at):
        return run(base.override({"model.name": names[at % 2]}), tmp_path / str(at))

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(results, (0, 1)))
    for at, found in enumerate(together, 2):
        pd.testing.assert_frame_equal(found, results(at), check_exact=True)


@pytest.mark.parametrize(
    ("body", "is_unread"),
    [
        ("m.model.fit(m.params['a'], m.params.get('b', 1))", True),
        ('m.params["lr"]', False),
        ("m.params['l' + m.params['a']]", False),
        ("fit(**m.params)", False),
        ("fit(m, m.params['a'])", False),
    ],
)
def test_a_parameter_counts_as_unread_only_if_no_code_could_read_it(body, is_unread):
    code = Code("own.py", "train", {"own.py": f"def train(m): {body}"})
    assert _never_reads(code, "lr") == is_unread


def test_a_nested_parameter_is_read_with_its_table():
    code = Code("own.py", "train", {"own.py": "def train(m): fit(**m.params['adam'])"})
    assert not _never_reads(code, "adam.lr")

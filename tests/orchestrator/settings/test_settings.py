import re
import tomllib
from pathlib import Path

import numpy as np
import pytest

from members.errors import InputError
from orchestrator import Experiment
from orchestrator.methods import METHODS
from orchestrator.settings.experiment import PRESETS
from orchestrator.settings.template import commented_toml


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("swag.rnak=3", "swag.rnak: unknown key (did you mean 'rank'?); choose from epochs,"),
        ("swg.rank=3", "swg: unknown key (did you mean 'swag'?); choose from seed, reuse,"),
        ("swag=3", "swag: should be a section with keys from epochs,"),
        ("swag.rank=-1", "swag.rank: should be greater than or equal to 0; got -1"),
        ("swag.rank=true", "swag.rank: should be a valid integer; got True"),
        ("swag.rank.x=1", "swag.rank: should be a valid integer"),
        ("swag.lr=nan", "swag.lr: should be a finite number"),
        ("train.lr=0,1", "train.lr: should be a valid number; got '0,1'"),
        ("train.optimizer=lion", "train.optimizer: should be 'sgd', 'adam' or 'adamw'; got 'lion'"),
        ("model.name=resnet", "model.name: 'resnet' is not a network; choose from preresnet8,"),
        ('ensemble.methods=["swag"]', "ensemble.methods: 'swag' is not known"),
        ("ensemble.methods=[]", "ensemble.methods: List should have at least 1 item"),
        ('evaluate.shifts=["fog"]', "choose from gaussian_blur, gaussian_noise"),
        ("evaluate.severities=[6]", "evaluate.severities: should be at most 5"),
        ("evaluate.bn_examples=most", "evaluate.bn_examples: should be a valid integer or 'all'"),
        ("resources.gpus_per_member=2", "resources.gpus_per_member: should be at most 1; got 2"),
        ("swag.rank", "an override looks like swag.rank=10"),
    ],
)
def test_a_mistake_is_one_line_with_its_key_and_the_choices(override, message):
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        Experiment.load("demo", [override])
    assert "\n" not in str(caught.value)


def test_an_override_is_a_toml_value_or_else_text():
    overrides = [
        "swag.branchout=layer3.0",
        "swag.lr=1e-2",
        "evaluate.severities=[2, 4, 2]",
        "seed=7",
    ]
    found = Experiment.load("demo", overrides)
    assert (found.swag.branchout, found.swag.lr, found.seed) == ("layer3.0", 0.01, 7)
    assert found.evaluate.severities == [2, 4]
    assert found.swag.rank == Experiment.load("demo").swag.rank


def test_an_override_leaves_the_callers_dicts_alone():
    swag = {"rank": 3}
    found = Experiment().override({"swag": swag, "swag.lr": 0.1}).swag
    assert (found.rank, found.lr, swag) == (3, 0.1, {"rank": 3})


def test_python_callers_may_pass_numpy_scalars_tuples_and_paths():
    found = Experiment(
        data={"source": Path("images")},
        swag={"rank": np.int64(3), "lr": np.float32(0.5)},
        evaluate={"severities": (np.int64(1), 2)},
    )
    assert type(found.swag.rank) is int
    assert (found.data.source, found.swag.lr, found.evaluate.severities) == ("images", 0.5, [1, 2])


def test_paths_in_a_file_start_at_the_file_and_overrides_at_the_caller(tmp_path):
    (tmp_path / "e.toml").write_text('[data]\nsource = "images"\n')
    assert Experiment.load(tmp_path / "e.toml").data.source == str(tmp_path.resolve() / "images")
    assert Experiment.load(tmp_path / "e.toml", ["data.source=other"]).data.source == "other"


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "e.toml").write_text(PRESETS["demo"].read_text(), "utf-8-sig", newline="\r\n")
    assert Experiment.load(tmp_path / "e.toml") == Experiment.load("demo")


@pytest.mark.parametrize(
    ("content", "message"),
    [("[data]".encode("utf-16"), "save it as UTF-8"), (b"[data]\nsource = digits", "line 2")],
)
def test_an_unreadable_file_is_named_with_the_cause(tmp_path, content, message):
    (tmp_path / "e.toml").write_bytes(content)
    with pytest.raises(InputError, match=rf"e\.toml.*{message}"):
        Experiment.load(tmp_path / "e.toml")


def test_an_unknown_preset_lists_the_known_ones():
    with pytest.raises(InputError, match=r"did you mean 'demo'.*cifar10-small"):
        Experiment.load("dmeo")


@pytest.mark.parametrize("preset", PRESETS)
def test_a_commented_file_is_its_preset_with_or_without_the_defaults_uncommented(preset):
    experiment = Experiment.load(preset)
    text = commented_toml(experiment)
    assert Experiment(**tomllib.loads(text)) == experiment
    uncommented = re.sub(r"^# (\w+ = [^ ])", r"\1", text, flags=re.MULTILINE)
    assert uncommented != text
    assert Experiment(**tomllib.loads(uncommented)) == experiment


def test_the_settings_know_every_method_in_its_order():
    assert Experiment(ensemble={"methods": "all"}).ensemble.methods == list(METHODS)

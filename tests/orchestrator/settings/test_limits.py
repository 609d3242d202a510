"""Every size has a limit, and passing it is one line."""

import re

import pytest

from members.errors import InputError
from orchestrator import Experiment, pipeline, tune
from orchestrator.settings import limits
from orchestrator.settings.limits import written
from tests.orchestrator.cases import SEARCH, TINY, on_table

AXES = ("tune.lr", "tune.rank", "tune.scale")


def numeric_settings():
    """Each numeric setting's limit: 0 if that is itself excluded, and None if there is none."""
    schema = Experiment.model_json_schema()

    def bounds(part):
        if part.get("type") in ("integer", "number") and "const" not in part:
            yield part.get("maximum", part.get("exclusiveMaximum") and 0)
        for inner in (*part.get("anyOf", ()), *part.get("oneOf", ()), part.get("items")):
            yield from bounds(inner) if inner else ()

    found = {"seed": schema["properties"]["seed"]["maximum"]}
    for section, entry in schema["properties"].items():
        if "$ref" in entry:
            for key, field in schema["$defs"][entry["$ref"].split("/")[-1]]["properties"].items():
                found |= {f"{section}.{key}": bound for bound in bounds(field)}
    return found


LIMITS = numeric_settings()


def test_only_thresholds_scales_and_codes_have_no_limit():
    assert {key for key, limit in LIMITS.items() if limit is None} == {
        *("train.clip_norm", "train.checkpoint_seconds", "swag.scale", "tune.scale"),
        *("resources.wait_minutes", "tune.minutes", "tune.max_cost", "data.missing"),
    }
    with pytest.raises(InputError, match=r"^swag\.scale: should be a"):
        Experiment(swag={"scale": 10**400})


@pytest.mark.parametrize("key", [key for key, limit in LIMITS.items() if (limit or 0) > 101])
def test_a_limit_passes_and_a_value_above_it_is_refused_with_both_named(key):
    limit = LIMITS[key]
    above = limit + 1 if isinstance(limit, int) else limit * 1.01
    passing, failing = ([limit], [1, above]) if key in AXES else (limit, above)
    assert Experiment().override({key: passing}).flat()[key] == passing
    with pytest.raises(InputError, match=re.escape(f"{key}: should be at most {written(limit)};")):
        Experiment().override({key: failing})


@pytest.mark.parametrize(
    "key", ["ensemble.members", "evaluate.samples", "train.epochs", "swag.epochs"]
)
def test_a_billion_is_refused_by_the_constructor_too(key):
    section, name = key.split(".")
    with pytest.raises(InputError, match=f"^{key}: should be at most .*; got 1000000000$"):
        Experiment(**{section: {name: 10**9}})


def test_ranges_and_lists_have_limits():
    with pytest.raises(InputError, match=r"tune\.lr: should be at most 1e\+30; got 1e\+39"):
        Experiment(tune={"lr": {"min": 1, "max": 1e39}})
    with pytest.raises(InputError, match=r"data\.ignore: should give at most 1,000,000 items"):
        Experiment(data={"ignore": ["a"] * (limits.LONGEST_LIST + 1)})


def test_large_values_that_people_use_still_plan(tmp_path):
    large = {"seed": 2**128 - 1, "train.epochs": 100_000, "train.batch_size": 10**9}
    large |= {"swag.rank": 10**9, "evaluate.batch_size": 10**9, "train.clip_norm": 1e99}
    plan, _ = pipeline.prepare(
        on_table(tmp_path).override(large | {"ensemble.methods": ["multiswag"]})
    )
    assert (plan.rank, plan.recipes["pretrain"].epochs) == (4, 100_000)


def test_a_default_that_follows_a_rate_stays_within_the_limit(tmp_path):
    plan, _ = pipeline.prepare(on_table(tmp_path).override({"swag.lr": limits.LARGEST_RATE}))
    assert plan.experiment.cyclic.lr == limits.LARGEST_RATE


def test_a_chain_too_long_to_plan_is_refused(tmp_path):
    chain = {"ensemble.methods": ["sgld"], "swag.epochs": 10**7, "sampler.samples_per_cycle": 10**6}
    with pytest.raises(InputError, match=r"samples_per_cycle: should give at most 1,000,000"):
        pipeline.prepare(on_table(tmp_path).override(chain))


@pytest.mark.usefixtures("no_ray")
@pytest.mark.parametrize(
    ("rates", "scales", "limit"), [(1, 20_000, "100,000"), (2000, 1000, "10,000,000")]
)
def test_a_search_too_wide_to_tabulate_is_refused(tmp_path, rates, scales, limit):
    axes = {"tune.lr": list(range(1, rates + 1)), "tune.scale": list(range(scales))}
    with pytest.raises(InputError, match=rf"tune\.scale: should give at most {limit} comb"):
        tune(SEARCH.override(axes), tmp_path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"evaluate.samples": 10**6}, r"evaluate\.samples: scoring 68 rows .* needs 0\.3 GB"),
        ({"data.image_size": 256, "train.batch_size": 120}, r"image_size: a batch of 120 images"),
    ],
)
def test_work_that_cannot_fit_in_memory_is_refused(tmp_path, monkeypatch, overrides, message):
    opened = pipeline.opened(TINY.override(overrides), tmp_path / "run")
    monkeypatch.setattr("orchestrator.coordinator.session.total_memory", lambda: 30_000_000)
    with pytest.raises(InputError, match=message), opened:
        pass
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "counts", [["--seeds", 10**22], ["--folds", 10**9], ["--seeds", 1000, "--folds", 1000]]
)
def test_repeats_have_a_limit(command, counts):
    code, _, err = command("repeat", "demo", *counts)
    assert code == 2
    assert re.fullmatch(r"error: --[a-z -]+: should be at most 100,000; got [\d,]+\n", err)

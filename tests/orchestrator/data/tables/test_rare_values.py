"""What a table's format may store of its cells."""

import json
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from members.data.preprocessing.training_range import TrainingRange
from orchestrator.data import load_dataset
from orchestrator.data.rules import USUAL_RULES
from orchestrator.data.tables.columns import ColumnFitter
from orchestrator.data.tables.rare_values import rare_values
from orchestrator.settings.sections import Data


def stored(folder, table, **settings):
    generator = np.random.default_rng(0)
    table = table.assign(x=generator.normal(size=len(table)), y=np.arange(len(table)) % 2)
    table.to_csv(folder / "t.csv", index=False)
    form = load_dataset(Data(source=folder / "t.csv", features="full", **settings), 0).preprocessing
    return form.names, json.dumps(asdict(form))


@given(st.lists(st.integers(1, 30), min_size=1, max_size=15))
def test_a_category_needs_five_rows(counts):
    values = pd.Series(np.repeat([f"v{at}" for at in range(len(counts))], counts))
    assert rare_values(values, None) == {f"v{at}" for at, n in enumerate(counts) if n < 5}


@pytest.mark.parametrize(
    ("people", "visits", "home", "settings"),
    [
        (60, 6, "{} Elm St", {}),
        (60, 40, "{} Elm St", {"group": "patient"}),
        (12, 40, "{} Elm St", {"group": "patient"}),
        (100, 15, "elm{}@example.org", {}),
    ],
)
def test_an_address_is_not_stored_when_its_person_has_several_rows(
    tmp_path, people, visits, home, settings
):
    patient = np.arange(people).repeat(visits)
    table = pd.DataFrame({"patient": patient, "home": list(map(home.format, patient))})
    names, text = stored(tmp_path, table.assign(sex=np.where(patient % 2, "f", "m")), **settings)
    assert "elm" not in text.lower() and "sex" in names


def test_a_number_or_date_of_a_few_rows_is_left_out_but_a_rare_flag_is_not(tmp_path):
    few = np.arange(300) < 3
    columns = {"psa": np.where(few, 4242.42, np.nan), "award": few * 73737, "flag": few * 1}
    columns["died"] = ["2020-03-04", "2021-05-06", "2021-07-08", *[""] * 297]
    assert stored(tmp_path, pd.DataFrame(columns))[0] == ["flag", "x"]


def test_a_blurred_range_still_marks_a_skewed_columns_low_end_and_the_gap_before_a_code(tmp_path):
    at = np.random.default_rng(0).permutation(1000)
    table = pd.DataFrame({"pay": 1000 * np.exp(at / 135), "y": at})
    table.insert(1, "age", np.where(at % 20 == 0, 9999, 20 + at % 41))
    table.to_csv(tmp_path / "t.csv", index=False)
    form = load_dataset(Data(source=tmp_path / "t.csv"), 0).preprocessing
    new = pd.DataFrame({"pay": [-9999, 100, 1100, 1e6, 1.6e6], "age": [0, 70, 20, 60, 9999]})
    excess = TrainingRange(form).excess(torch.from_numpy(form.encode(new))).abs()
    assert (excess[0] > 0.1).all() and (excess[1] > 0.01).all() and not excess[2:].any()


RANDOM = "9e107d9d372bb6826bd81d3542a419d6"


@pytest.mark.parametrize(
    ("name", "cells", "is_stored"),
    [
        ("key", ["minor"], True),
        ("season_pass", ["gold", "silver"], True),
        ("provider_credentials", ["MD", "RN", "PhD"], True),
        ("forgot_password", ["never", "often"], True),
        ("token", ["BTC"], True),
        ("has_password", ["yes"], True),
        ("prior_authorization", ["approved"], True),
        ("page", ["https://shop.test/", "https://shop.test/?from=newsletter"], True),
        ("remark", ["", "", "", "paid"], True),
        ("region_key", [RANDOM, RANDOM[::-1]], True),
        ("key", [RANDOM], False),
        ("db_pass", ["sunshine"], False),
        ("authorization", ["Bearer abcdefghijklmnop"], False),
        ("token", ["3f2a-91bc-77de-0a1b"], False),
        ("password1", ["sunshine", "moonlight"], False),
        ("github_token", [RANDOM, RANDOM[::-1]], False),
        ("API Key (prod)", [RANDOM, RANDOM[::-1]], False),
        ("link", ["none", "https://shop.test/?key=AIzaSyAbc"], False),
        ("link", [f"https://shop.test/?code={RANDOM}"], False),
        ("dbPassword", ["sunshine", "hunter2"], False),
        ("API key", ["sk-4f9a", "sk-77b1"], False),
        ("link", ["none", "https://shop.test/a.csv?v=1&sig=4f9a"], False),
        ("link", ["none", "https://4f9a@shop.test/a.csv"], False),
    ],
)
def test_credentials_are_not_stored_but_values_with_like_names_are(name, cells, is_stored):
    fitter = ColumnFitter(USUAL_RULES, keep_outliers=False, groups=None, signals=None, notes=[])
    fitter.add_numbers(pd.Series(np.arange(60.0), name="x"))
    fitter.add_text(pd.Series(cells * 60, name=name), is_listed=False)
    assert (cells[-1] in json.dumps(asdict(fitter.format()))) == is_stored

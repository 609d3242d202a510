"""`Predictor`, `multiswag predict`, the service and the ONNX graph agree on messy cells."""

import random
import unicodedata
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from members import Predictor
from members.data.preprocessing.columns import Text
from members.errors import InputError
from members.likelihoods import Categorical
from members.onnx import tables
from tests.members.deploy.cases import EVERY_COLUMN, write_predictor
from tests.members.onnx.test_onnx import exported, preprocessing, session_of
from tests.orchestrator.serving.cases import served

pytestmark = pytest.mark.filterwarnings("ignore::members.data.preprocessing.tables.UnseenWarning")

TOWNS = ["São Paulo", "Straße", "İzmir", "서울", "mA", "MA", "7", "07", "2021-03-04", "True", ""]
FORM = replace(
    EVERY_COLUMN,
    columns=[*EVERY_COLUMN.columns, Text("town", TOWNS, True, lenient=True)],
    missing=[-200, "non posé"],
)
USUAL = {"size": 1.0, "price": 2.0, "kind": "a", "shop": "b", "day": "2021-03-04", "town": "MA"}
NAMES = [*TOWNS, "a", "b", "007", "1", "-0", "new", "NA", "null", "-200", "non posé", "7e000"]
NUMBERS = [0.0, -0.0, 3.5, -200.0, 1e-320, 1e9, 1e200, -1e308, np.inf, -np.inf, np.nan]
DAYS = ["2021-03-04", "2020-02-29 23:59:59.999", "1969-12-31T23:59:59.5", "2021-03-04 5:06", "5:06"]
DAYS += ["0001-01-01", "9999-12-31", "1899-12-30", "1500-01-01 00:00:00.123456789", "0000-01-01"]
DAYS += ["4 Mar 2021", "2021-02-30", "44259", "TBD", "", "-200", "2021-03-04T05:06Z"]
CHANGES = [
    *(str.upper, str.lower, str.swapcase, str.casefold),
    lambda text: unicodedata.normalize("NFD", text),
    lambda text: text.replace(" ", " \u00a0"),
    *(form.format for form in (" {}", "{}\t", "\u2003{}\n", "{}.0", "{}.000", "{} 00:00:00")),
    "{} \x01".format,
]


def messy_rows(count, seed):
    """Yield rows that each have one odd cell, with that cell's column."""
    chance = random.Random(seed)
    for _ in range(count):
        name = chance.choice([*FORM.names, "town", "town", "kind"])
        if name in ("size", "price"):
            cell = chance.choice(NUMBERS)
        elif chance.random() < 0.05:
            cell = None
        else:
            cell = chance.choice(DAYS if name == "day" else NAMES)
            for change in chance.sample(CHANGES, chance.choice([0, 1, 1, 2, 3])):
                cell = change(cell)
        yield name, USUAL | {name: cell}


def in_graph(session, name, row):
    """Return the first output, or None if the graph fails and names the cause."""
    fed = {
        key: np.array([one], float if type(one) is float else object) for key, one in row.items()
    }
    try:
        return session.run(None, fed)[0]
    except Exception as error:
        assert f"'{name}' takes" in str(error), row
        return None


def or_refused(work, *arguments):
    try:
        return work(*arguments)
    except InputError:
        return None


@pytest.mark.parametrize("count", [200, pytest.param(4000, marks=pytest.mark.slow)])
def test_a_cell_is_encoded_alike_alone_in_a_frame_and_in_the_graph(count):
    session, accepted = preprocessing(lambda built: tables.features(built, FORM, ()), 2), 0
    for name, row in {repr(one): one for one in messy_rows(count, count)}.values():
        expected = or_refused(FORM.encode, pd.DataFrame([row]))
        few, found = or_refused(FORM.encode_few, [row]), in_graph(session, name, row)
        accepted += found is not None
        for other in (found, few and few[0]):
            assert other is None or expected is not None, ascii(row)
            assert other is None or np.allclose(other, expected, 1e-5, 1e-5, True), ascii(row)
    assert accepted > count / 8


def test_the_graph_fails_on_what_it_would_read_otherwise():
    session = preprocessing(lambda built: tables.features(built, FORM, ()), 2)
    cells = [None, pd.NA, "7.0\t", "\u017ftraẞe", "sa\u0303o\tpaulo", "2021-03-04 00:00:00"]
    for name, cell in [("size", np.inf), ("kind", "tRUE"), *(("town", one) for one in cells)]:
        assert in_graph(session, name, USUAL | {name: cell}) is None, ascii(cell)
    for unknown in ("Gießen", "Bogota\u0301", "8", "None such"):
        assert in_graph(session, "town", USUAL | {"town": unknown}) is not None


@pytest.mark.slow
def test_every_way_to_predict_gives_the_same_probabilities(tmp_path, command):
    model = write_predictor(tmp_path / "m", "mlp", FORM, Categorical(["x", "y", "z"]), (2, 1))
    predictor, session, kept = Predictor.load(model), session_of(exported(model)), []
    with served(predictor) as client:
        for name, row in messy_rows(300, 0):
            prediction, answer = or_refused(predictor.predict, [row]), client.predict([row])
            found = in_graph(session, name, row)
            if prediction is None:
                assert (answer.status_code, found) == (422, None), row
                continue
            expected = pytest.approx(float(prediction.mean[0, 0]), abs=1e-4)
            assert answer.json()["predictions"][0]["p_x"] == expected, row
            assert found is None or found[0, 0] == expected, row
            kept.append((row, expected))
        rows, expected = map(list, zip(*kept, strict=True))
        assert [one["p_x"] for one in client.predict(rows).json()["predictions"]] == expected
    assert predictor.predict(pd.DataFrame(rows)).mean[:, 0].tolist() == expected
    pd.DataFrame(rows).to_csv("in.csv", index=False)
    status, _, said = command("predict", model, "in.csv", "--out", "out.csv")
    assert status == 0, said
    assert pd.read_csv("out.csv")["p_x"].tolist() == expected

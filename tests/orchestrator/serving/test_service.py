"""The service, through real sockets."""

import base64
import hashlib
import io
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from members import Predictor
from members.data.preprocessing.columns import Date, Numeric, TargetEncoded, Text
from members.data.preprocessing.tables import TableFormat
from members.deploy import drift
from members.deploy.abstention import RiskCurve
from members.likelihoods import Categorical, GaussianMixture
from orchestrator import export
from orchestrator.serving import app, inputs, server
from tests.members.deploy.cases import (
    EVERY_COLUMN,
    LABELS,
    PICTURES,
    TARGETS,
    shops,
    write_predictor,
)
from tests.orchestrator.cases import run_here
from tests.orchestrator.hub_models import write_text_model
from tests.orchestrator.pipeline.test_hugging_face import on_questions
from tests.orchestrator.serving.cases import Client, held, metric, records, served, wait_until

CLASSES = Categorical(["x", "y", "z"])
ROWS = records(shops(40))
GOOD = ROWS[0]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A classifier that abstains and tests for drift. Unlike `tabular`, `mlp` can overflow."""
    root = tmp_path_factory.mktemp("served")
    plain = Predictor.load(write_predictor(root / "plain", "mlp", EVERY_COLUMN, CLASSES))
    encoded = torch.from_numpy(EVERY_COLUMN.encode(shops(400, seed=1)))
    found = plain.predict_encoded(encoded)
    measures = plain.drift_measures(encoded, found)
    unsure = found.rejection_scores() > found.rejection_scores().median()
    fields = {
        "reference": drift.Reference.fit(
            [*EVERY_COLUMN.drift_names, *drift.UNCERTAINTIES], measures
        ),
        "risks": RiskCurve.fit(found, (found.mean.argmax(1) + unsure) % 3, CLASSES),
    }
    return write_predictor(root / "model", "mlp", EVERY_COLUMN, CLASSES, abstain=0.05, **fields)


@pytest.fixture(scope="module")
def client(model):
    with served(Predictor.load(model), body_bytes=2_000_000) as client:
        yield client


@pytest.mark.parametrize("likelihood", [None, GaussianMixture(), LABELS, TARGETS])
def test_answers_are_what_predict_writes_and_fit_the_schema(model, tmp_path, command, likelihood):
    if likelihood:
        model = write_predictor(tmp_path / "m", "tabular", EVERY_COLUMN, likelihood, (1,))
    shops(40).to_csv("in.csv", index=False)
    assert command("predict", model, "in.csv", "--out", "out.csv")[0] == 0
    with served(Predictor.load(model)) as client:
        answer, document = client.predict(ROWS).json(), client.get("/openapi.json").json()
        operation = document["paths"]["/predict"]["post"]
        request = operation["requestBody"]["content"]["application/json"]
        assert client.post("/predict", json=request["example"]).json()["notes"] == []
    found, written = pd.DataFrame(answer["predictions"]), pd.read_csv("out.csv")
    pd.testing.assert_frame_equal(found.fillna(np.nan), written, check_dtype=False, rtol=1e-4)
    assert likelihood or 0.2 < written["abstain"].mean() < 0.8
    response = operation["responses"]["200"]["content"]["application/json"]["schema"]
    jsonschema.validate(answer, response)
    assert list(response["properties"]["predictions"]["items"]["properties"]) == list(written)
    jsonschema.validate({"rows": ROWS}, request["schema"])
    with pytest.raises(jsonschema.ValidationError, match="'big' is not of type 'number'"):
        jsonschema.validate({"rows": [GOOD | {"size": "big"}]}, request["schema"])


@pytest.mark.parametrize(
    ("row", "said"),
    [
        (GOOD | {"size": "big"}, "row 1: 'size' holds numbers, and 'big'"),
        (GOOD | {"size": float("inf")}, "row 1: 'size' holds numbers"),
        (GOOD | {"size": 10**400}, "row 1: 'size' holds numbers"),
        (GOOD | {"kind": ["a"]}, "row 1: 'kind' must hold one value"),
        (GOOD | {"day": "2021-02-30"}, "row 1: 'day' holds dates"),
        (GOOD | {"day": "03/04/2021"}, "'day' has dates such as 03/04/2021"),
        ({"size": 1, "price": 2, "kind": "a", "day": None}, "row 1: it lacks the column(s) shop"),
        ([1, 2], "row 1: it must be an object with the keys size, price"),
    ],
)
def test_a_bad_row_is_named_with_its_column(client, row, said):
    answer = client.predict([GOOD, row])
    assert (answer.status_code, said in answer.json()["detail"]) == (422, True), answer.text


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"row": [1]}', b"\xff\xfe", b"[" * 9999])
def test_a_body_that_holds_no_rows_is_told_the_right_form(client, body):
    answer = client.post("/predict", data=body)
    assert (answer.status_code, '{"rows": [...]}' in answer.json()["detail"]) == (422, True)


def test_other_spellings_get_the_same_answer_and_unseen_values_a_note(client):
    row = GOOD | {"size": 2, "day": "2021-03-04"}
    other = {key.upper(): value for key, value in row.items()} | {"SIZE": "2", "DAY": "4 Mar 2021"}
    assert client.post("/predict", json=[other]).json() == client.predict([row]).json()
    (note,) = client.predict([row, row | {"kind": "new"}]).json()["notes"]
    assert "'kind' that training lacked" in note and note.endswith("See row 1")


def test_a_missing_column_is_not_filled_from_one_that_differs_in_case(tmp_path):
    form = TableFormat([Numeric(name, 0.0, 1.0, False) for name in "tT"])
    with served(Predictor.load(write_predictor(tmp_path, "mlp", form, CLASSES))) as client:
        for given, lacking in ("tT", "Tt"):
            assert f"lacks the column(s) {lacking};" in client.predict([{given: 1}]).text


def test_true_is_one_among_numbers_even_in_a_lone_row(client):
    one, true = (client.predict([GOOD | {"size": size}]).json() for size in (1, True))
    assert true["predictions"] == one["predictions"]


def test_too_many_bytes_or_rows_are_refused_even_before_the_body_comes(client, monkeypatch):
    with socket.create_connection(("127.0.0.1", client.port), 20) as line:
        line.sendall(b"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: 2000001\r\n\r\n")
        assert line.recv(100).startswith(b"HTTP/1.1 413")
    chunked = client.post("/predict", data=iter([b" " * 100_000] * 21))
    assert (chunked.status_code, "2,000,000 bytes" in chunked.text) == (413, True)
    assert client.predict([0] * 8193).status_code == 413
    monkeypatch.setattr(app, "BODY_SECONDS", 0.01)
    with socket.create_connection(("127.0.0.1", client.port), 20) as line:
        line.sendall(b"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
        assert line.recv(100).startswith(b"HTTP/1.1 408")


def test_waiting_requests_form_a_batch_that_one_cannot_spoil_and_the_rest_get_503(
    model, monkeypatch
):
    predictor, rows = Predictor.load(model), ROWS[:8]
    expected = predictor.predict(rows).mean[:, 0].tolist()
    predict = Predictor._encoded  # As in a network that overflows, a huge value gives NaN.
    monkeypatch.setattr(Predictor, "_encoded", lambda p, x, n: predict(p, x / (x < 1e20), n))
    with served(predictor, queue=9) as client, ThreadPoolExecutor(9) as threads:
        release, sent = held(monkeypatch), [*rows, GOOD | {"size": 1e300}]
        calls = [threads.submit(Client(client.port).predict, [row]) for row in sent]
        wait_until(lambda: metric(client, "multiswag_requests_in_progress") == 9)
        refused = client.predict([GOOD])
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        assert client.get("/health").ok
        release.set()
        *good, bad = (call.result() for call in calls)
        assert (bad.status_code, "'size' far outside" in bad.text) == (422, True)
        found = [answer.json()["predictions"][0] for answer in good]
        assert [row["p_x"] for row in found] == pytest.approx(expected, abs=1e-5)
        assert metric(client, "multiswag_batch_rows_count") < 8
        assert metric(client, "multiswag_abstained_rows_total") == sum(r["abstain"] for r in found)
        counts = [
            metric(client, "multiswag_requests_total", status=s) for s in ("200", "422", "503")
        ]
        assert counts == [8, 1, 1]


def test_drift_shows_in_a_large_request_and_over_many_small_ones(model):
    changed = [row | {"size": 100 * abs(row["size"])} for row in ROWS]
    with served(Predictor.load(model)) as client:
        assert client.get("/drift").json() == {"rows": 0, "drift": []}
        assert client.predict(ROWS).json()["drift"] == []
        assert metric(client, "multiswag_drifted_measures") == 0
        assert [client.predict([row]).json()["drift"] for row in changed] == [[]] * 40
        assert "size" in [one["measure"] for one in client.get("/drift").json()["drift"]]
        assert metric(client, "multiswag_drift_distance", measure="size") > 0.4
        assert "size" in [one["measure"] for one in client.predict(changed).json()["drift"]]
        client.predict(records(shops(1000, seed=2)))
        assert client.get("/drift").json() == {"rows": 1000, "drift": []}


def test_everything_but_health_needs_the_token(model):
    with served(Predictor.load(model), token_digest=hashlib.sha256(b"s3cret").digest()) as client:
        for header in (None, "Bearer wrong", "Basic s3cret", "Bearer", "Bearer \xe9"):
            assert client.predict([GOOD], headers={"Authorization": header}).status_code == 401
        paths = ("/metrics", "/drift", "/openapi.json", "/health")
        assert [client.get(path).status_code for path in paths] == [401, 401, 401, 200]
        client.headers["Authorization"] = "bearer s3cret"
        assert client.predict([GOOD]).ok
        assert client.get("/openapi.json").json()["security"] == [{"token": []}]


def test_images_come_as_a_file_or_in_base64(tmp_path, monkeypatch):
    predictor = Predictor.load(write_predictor(tmp_path, "cnn", PICTURES, CLASSES, (2,)))
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 14, 3), dtype="u1"))
    picture.save(file := io.BytesIO(), "PNG")
    text, expected = base64.encodebytes(file.getvalue()).decode(), predictor.predict(picture).mean
    with served(predictor) as client:
        found = client.post("/predict", data=file.getvalue()).json()["predictions"]
        found += client.predict([text, f"data:image/png;base64,{text}"], "images").json()[
            "predictions"
        ]
        assert [row["p_y"] for row in found] == pytest.approx([float(expected[0, 1])] * 3, abs=1e-5)
        # A path is never opened.
        for bad in (str(tmp_path / "predictor.json"), text[:76], "AAAA", 7):
            answer = client.predict([text, bad], "images")
            assert (answer.status_code, answer.json()["detail"][:8]) == (422, "image 1:")
        monkeypatch.setattr(inputs, "MOST_PIXELS", 100)
        assert client.predict([text], "images").status_code == 413
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)  # Now Pillow refuses it first.
        assert client.predict([text], "images").status_code == 413


@pytest.mark.slow
def test_texts_of_any_length_are_batched_without_changing_their_answers(tmp_path, monkeypatch):
    run_here(on_questions(tmp_path, write_text_model(tmp_path / "bert")), tmp_path / "run")
    predictor = Predictor.load(export(tmp_path / "run", tmp_path / "model"))
    texts = ["card", "my loan rate is not a debt", "", "please help with the hotel"]
    expected = predictor.predict(texts[:2] + texts[3:]).mean[:, 0].tolist()
    with served(predictor) as client, ThreadPoolExecutor(4) as threads:
        assert client.predict([["a", "b"]], "texts").status_code == 422
        assert client.predict(["please " * 20] * 30, "texts").json()["drift"][0]["distance"] == 1
        release = held(monkeypatch)
        calls = [threads.submit(Client(client.port).predict, [text], "texts") for text in texts]
        wait_until(lambda: metric(client, "multiswag_requests_in_progress") == 4)
        release.set()
        found = [call.result().json()["predictions"][0] for call in calls]
    assert [row["question"] for row in found] == texts
    assert [row["p_cards"] for row in found if row["question"]] == pytest.approx(expected, abs=1e-5)


def test_the_command_finishes_an_accepted_request_after_sigterm_and_logs_no_token(
    model, command, monkeypatch
):
    doors, run = [], server.run
    monkeypatch.setenv("MULTISWAG_TOKEN", "s3cret")

    def is_closed(port):
        with socket.socket() as line:
            return line.connect_ex(("127.0.0.1", port)) != 0

    def use(port):
        first, second, release = Client(port), Client(port), held(monkeypatch)
        first.headers["Authorization"] = second.headers["Authorization"] = "Bearer s3cret"
        try:
            call = threads.submit(first.predict, [GOOD], params={"token": "s3cret"})
            wait_until(lambda: metric(second, "multiswag_requests_in_progress") == 1)
        finally:
            os.kill(os.getpid(), signal.SIGTERM)
        wait_until(lambda: is_closed(port))
        release.set()
        return call.result()

    def run_and_use(service, door, announce):
        doors.append((door.getsockname()[0], threads.submit(use, door.getsockname()[1])))
        run(service, door, announce)

    monkeypatch.setattr(server, "run", run_and_use)
    with ThreadPoolExecutor(2) as threads:
        status, printed, said = command("serve", model, "--port", 0)
    ((host, call),) = doors
    assert (status, host, call.result().status_code) == (0, "127.0.0.1", 200)
    assert "http://127.0.0.1:" in printed and "s3cret" not in printed + said


def test_the_command_refuses_what_cannot_work(model, command, client, tmp_path):
    (tmp_path / "token").write_text("two words\n")
    for arguments, message in [
        (("--port", client.port), "give another --host or --port"),
        (("--replicas", 2), "needs a Ray cluster"),
        (("--token-file", "token"), "must hold one token"),
        (("--max-body-mb", "nan"), "--max-body-mb"),
        (("--host", ""), "must not be empty"),
        (("--host", "192.0.2.1"), "needs a token"),
        (("--host", "192.0.2.1", "--open"), "cannot listen on 192.0.2.1"),
        (("--abstain", 5), "such as 0.05"),
    ]:
        status, _, said = command("serve", model, *arguments)
        assert (status, message in said, "words" in said) == (2, True, False), said


def test_the_schema_lists_no_rare_value_of_a_column_that_has_very_many():
    homes = TargetEncoded("home", ["1 Elm St", "2 Oak St"], True, 0, [[0.0]] * 3)
    day = Date("day", {"time": (10.0, 3.0)}, False, None, 0.0, 19.0)
    form = TableFormat([homes, Text("shop", ["a"], True), day])
    assert form.example() == {"home": "", "shop": "a", "day": "1970-01-11"}
    cells = form.schema()["properties"]
    assert (cells["home"]["examples"], cells["shop"]["examples"]) == ([], ["a"])

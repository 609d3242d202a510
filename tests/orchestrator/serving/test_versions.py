"""A service that takes new versions of its model."""

import gc
import multiprocessing
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from members import Predictor
from members.likelihoods import Categorical, Gaussian
from orchestrator.serving import versions
from orchestrator.serving.app import create_app
from orchestrator.serving.options import Options
from tests.members.deploy.cases import EVERY_COLUMN, shops, write_predictor
from tests.orchestrator.serving.cases import Client, held, metric, records, running, wait_until

ROWS = records(shops(2))


def version(folder, likelihood):
    folder.mkdir()
    return write_predictor(folder, "mlp", EVERY_COLUMN, likelihood)


def point(link, folder):
    link.with_name("next").symlink_to(folder)
    link.with_name("next").replace(link)


@contextmanager
def watching(root):
    point(root / "current", version(root / "one", Categorical(["x", "y"])))
    folder = versions.WatchedFolder(root / "current", Predictor.load)
    app = versions.Swapping(folder(), partial(create_app, options=Options()))
    with running(app) as client:
        yield app, folder, client
    gc.unfreeze()


def test_no_request_is_dropped_and_each_is_answered_by_one_version(tmp_path, monkeypatch):
    monkeypatch.setattr(versions, "POLL_SECONDS", 0.05)
    others = set(multiprocessing.active_children())
    with watching(tmp_path) as (app, folder, client), ThreadPoolExecutor(3) as pool:

        def ask(_):
            answers, own = [], Client(client.port)
            while len(answers) < 5 or "p_z" not in answers[-5].text:
                answers.append(own.predict(ROWS))
                assert answers[-1].ok and len(answers) < 20_000
            return answers

        old, name = weakref.ref(app.service._answers._predictor), app.service.measured.model
        readers = set(multiprocessing.active_children()) - others
        app.follow(folder)
        asking = pool.map(ask, range(3))
        wait_until(lambda: metric(client, "multiswag_requests_total", status="200") > 9)
        point(tmp_path / "current", version(tmp_path / "two", Categorical(["x", "y", "z"])))
        for answer in (one for answers in asking for one in answers):
            assert answer.headers["multiswag-model"] == answer.json()["model"]
            assert ("p_z" in answer.text) == (answer.json()["model"] != name)
        wait_until(lambda: old() is None and not any(one.is_alive() for one in readers))
        assert readers


def test_a_request_in_progress_ends_on_the_old_version(tmp_path, monkeypatch):
    with watching(tmp_path) as (app, folder, client), ThreadPoolExecutor(2) as pool:
        name = app.service.measured.model
        with monkeypatch.context() as patch:
            release = held(patch)
            slow = pool.submit(Client(client.port).predict, ROWS)
            wait_until(lambda: app.service._small.busy_since < float("inf"))
        point(tmp_path / "current", version(tmp_path / "two", Categorical(["x", "y", "z"])))
        app.take(folder)
        wait_until(lambda: client.get("/health").headers["multiswag-model"] != name)
        assert "p_z" in client.predict(ROWS).text and not slow.done()
        release.set()
        assert slow.result().json()["model"] == name


def test_a_version_that_fails_is_refused_until_it_is_mended(tmp_path, capsys):
    good = version(tmp_path / "good", Categorical(["x", "y", "z"]))
    shutil.copytree(good, tmp_path / "partial")
    max((tmp_path / "partial/weights").iterdir()).write_bytes(b"half")
    failing = {
        "does not give 'y'": version(tmp_path / "fewer", Categorical(["x", "z"])),
        "it is for regression": version(tmp_path / "other", Gaussian()),
        "is not a predictor": tmp_path / "absent",
        "damaged": tmp_path / "partial",
    }
    with watching(tmp_path) as (app, folder, client):
        before = client.predict(ROWS).json()
        service = app.service
        (tmp_path / "current/notes.txt").write_text("The same model")
        app.take(folder)
        assert app.service is service
        for message, path in failing.items():
            point(tmp_path / "current", path)
            app.take(folder)
            app.take(folder)
            assert capsys.readouterr().err.count(message) == 1
            assert client.predict(ROWS).json() == before and client.get("/health").ok
        assert metric(client, "multiswag_refused_versions_total") == len(failing)
        shutil.copytree(good, tmp_path / "partial", dirs_exist_ok=True)
        app.take(folder)
        assert "p_z" in client.predict(ROWS).text

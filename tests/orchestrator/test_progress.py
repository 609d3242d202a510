import io
import re
import sys
from types import SimpleNamespace

import pytest

from orchestrator import progress
from orchestrator.pipeline import opened
from orchestrator.progress import Display, pace, screens
from orchestrator.store.folder import Folder
from orchestrator.store.run_log import RunLog
from tests.orchestrator.cases import LOCAL, TINY, on_table, tune_here


@pytest.mark.parametrize("terminal", [False, True])
def test_a_terminal_gets_bars_and_everything_else_plain_lines(
    tmp_path, capsys, monkeypatch, terminal
):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    if terminal:
        monkeypatch.setenv("FORCE_COLOR", "1")  # Rich 13 knows only this one.
    (run_log := RunLog(Folder(tmp_path))).open()
    display = Display().for_folder(run_log)
    with display.shown():
        display.bar("member 0", 1, 4, "[bold]swag")
        display.detail("epoch 1")
        display.note("[red]done")
    screen = capsys.readouterr().err
    if terminal:
        assert all(text in screen for text in ("member 0", "25%", "[bold]swag", "[red]done"))
        assert "epoch 1" not in screen
    else:
        assert screen == "epoch 1\n[red]done\n"
    lines = (tmp_path / "run.log").read_text().splitlines()
    assert [line.split(" ", 2)[2] for line in lines] == ["epoch 1", "[red]done"]


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in (progress, pace, screens):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_the_time_left_forgets_work_that_was_found_stored(clock):
    found = pace.Pace()
    for done in range(51):
        found.record(done, 100)
    assert found.seconds_left() is None
    for done in range(51, 61):
        clock.now += 60
        found.record(done, 100)
    assert found.seconds_left() == pytest.approx(40 * 60)
    clock.now += 20
    assert found.seconds_left() == pytest.approx(40 * 60 - 20)
    clock.now += 10**6  # The work has stalled, and is no nearer to its end.
    assert found.seconds_left() == pytest.approx(39 * 60)


def test_a_slow_first_step_gives_no_time_left(clock):
    found = pace.Pace()
    found.record(0, 4000)
    clock.now += 20
    found.record(1, 4000)
    assert found.seconds_left() is None


def test_plain_lines_say_the_outermost_time_left_sparingly(clock, capsys, tmp_path):
    study = Display()
    run = study.for_folder(RunLog(Folder(tmp_path)), "seed-0")
    for second in range(7200):
        clock.now = second
        study.count("study", second // 72, 100, "runs")
        with run.shown():
            run.count("training", 0, 4, "members", second % 72 / 72)
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "study: 1/100 runs, about 2.0 h left"
    assert 10 < len(lines) < 50 and all(line.startswith("study: ") for line in lines)


def test_a_run_says_its_time_left_before_any_member_has_ended(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "TELLING_SECONDS", 0)
    monkeypatch.setattr(pace, "LEAST_SECONDS", 0)
    with opened(TINY.override(LOCAL), tmp_path) as steps:
        steps.train()
    assert re.search(r"training: 0/2 members, about \d+ \w+ left", capsys.readouterr().err)


def test_quiet_shows_nothing_and_logs_everything(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("MULTISWAG_QUIET", "1")
    (run_log := RunLog(Folder(tmp_path))).open()
    display = Display().for_folder(run_log)
    display.count("training", 1, 4, "members")
    display.detail("epoch 1")
    display.note("done")
    assert capsys.readouterr() == ("", "")
    assert re.fullmatch(r".* epoch 1\n.* done\n", (tmp_path / "run.log").read_text())


def test_a_notebook_gets_one_output_that_is_replaced(clock, monkeypatch):
    outputs = []

    def show(content, **_):
        outputs.append(versions := [content])
        return SimpleNamespace(update=lambda content, **_: versions.append(content))

    stream = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=show))
    display = Display()
    display.note("<b>a column</b>")
    for step in range(1001):
        clock.now = step / 100
        display.count("training", step, 1000, "members")
        display.detail(f"step {step}")
    (versions,) = outputs
    assert stream.getvalue() == "" and len(versions) < 25
    assert versions[12]["text/plain"] == "training: 600/1000 members, about 4 s left"
    assert '<progress value="600" max="1000">' in versions[12]["text/html"]
    assert "&lt;b&gt;a column" in (last := versions[-1]["text/html"]) and "<progress" not in last


def test_a_search_says_its_time_left(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "TELLING_SECONDS", 0)
    monkeypatch.setattr(progress, "TELLING_SHARE", 0)
    monkeypatch.setattr(pace, "LEAST_SECONDS", 0)
    changes = {"train.epochs": 2, "tune.lr": [0.001, 0.01]}
    tune_here(on_table(tmp_path, target="kind").override(changes), tmp_path / "search")
    assert re.search(r"search: 2/3 trials, about \d+ \w+ left", capsys.readouterr().err)

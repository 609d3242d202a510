import pytest

from orchestrator.progress import Display
from orchestrator.store.folder import Folder
from orchestrator.store.run_log import RunLog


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

from contextlib import closing

from members.redaction import SECRET_VARIABLES
from orchestrator.distributed.output import LONGEST_LINE, Output


def forwarded(*batches):
    with closing(Output((lines := []).append)) as output:
        for batch in batches:
            output._collect({"is_err": False} | batch)
        output.deliver()
    return lines


def test_the_autoscalers_status_and_rays_repeats_leave_room_for_its_notices():
    status = {"pid": "autoscaler", "lines": [f"Status {at}" for at in range(10_000)]}
    repeats, notice = {"lines": ["Waiting"] * 10_000}, {"pid": "raylet", "lines": ["It died"]}
    assert forwarded(status, repeats, notice) == ["[Ray] Waiting", "[Ray] It died"]


def test_a_secret_is_hidden_though_it_has_several_lines_or_its_line_is_cut(monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLES, "MY_KEY")
    monkeypatch.setenv("MY_KEY", "first-line-of-it\nsecond-line-of-it")
    start = "." * (LONGEST_LINE - 9)
    lines = [f"{start}first-line-of-it", "second-line-of-it"]
    shown = forwarded({"actor_name": "member 0 of run 1", "lines": lines})
    assert shown == [f"[member 0] {start}***", "[member 0] ***"]

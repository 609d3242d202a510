import pytest

from members.errors import DivergedError, MultiswagError
from orchestrator import pipeline
from tests.orchestrator.cases import TINY, contents, run_here, train_here


def rows(out):
    return [line.split() for line in out.splitlines()]


def test_a_finished_run_is_shown_and_not_changed(command, finished):
    before = contents(finished)
    code, out, _ = command("status", finished)
    assert code == 0
    assert "State: finished at" in out
    assert ["0-1", "done", "done", "done", "3/3"] in rows(out)
    assert "Results: on 2 of 2 member(s)\n" in out
    assert contents(finished) == before


def test_a_live_run_shows_its_work_and_then_how_it_ended(command, tmp_path):
    experiment = TINY.override({"train.checkpoint_seconds": 0})
    with pytest.raises(KeyboardInterrupt), pipeline.opened(experiment, tmp_path / "run") as steps:
        train_here(steps, 0, stop=lambda report: (report.phase, report.epochs) == ("anneal", 2.25))
        steps.run_log.activity.work["member 0"] = "[anneal]"
        steps.run_log._save()
        live = command("status", "run")[1]
        raise KeyboardInterrupt
    assert "State: running on" in live
    assert ["0", "done", "2/4", "saved", "-", "0/3", "[anneal]"] in rows(live)
    assert ["1", "-", "-", "-", "0/3"] in rows(live)
    ended = command("status", "run")[1]
    assert "State: interrupted at" in ended
    assert "[anneal]" not in ended


def test_damage_is_named_and_a_flipped_bit_needs_verify(command, finished):
    cut, flipped = (
        finished / "members/000/swag.safetensors",
        finished / "members/001/swag.safetensors",
    )
    cut.write_bytes(cut.read_bytes()[:-1])
    flipped.write_bytes(flipped.read_bytes()[:-4] + b"oops")
    for flags, named in (([], [cut]), (["--verify"], [cut, flipped])):
        code, out, _ = command("status", finished, *flags)
        assert code == 2
        assert [row[1] for row in rows(out) if row[:1] == ["Damaged:"]] == list(map(str, named))


def test_a_search_shows_its_trials_and_winner(command, searched):
    code, out, _ = command("status", searched)
    assert code == 0
    assert ["lr", "0.05", "finished", "18"] in rows(out)
    assert "Results: the best is lr" in out
    (searched / "members/000/swag-0.05.safetensors").write_text("junk")
    code, out, _ = command("status", searched)
    assert (code, f"Damaged: {searched}/members/000/swag-0.05" in out) == (2, True)


@pytest.mark.slow_cases
@pytest.mark.parametrize("kind", [DivergedError, MultiswagError])
def test_a_failed_member_is_shown_and_tried_again_unless_it_diverged(command, finished, kind):
    three = TINY.override({"ensemble.members": 3, "ensemble.min_members": 2})
    with pipeline.opened(three, finished) as steps:
        steps.members.drop(2, "pretrain", kind("member 2 <failed>"))
    code, out, _ = command("evaluate", finished)
    assert code == 0
    assert "2 of 3 member(s)" in out
    assert "Left out: member 2 <failed>" in out
    assert "member 2 &lt;failed&gt;" in (finished / "report.html").read_text()
    out = command("status", finished)[1]
    assert ["2", "-", "-", "-", "0/3", "failed"] in rows(out)
    assert "Results: on 2 of 3 member(s)\nFailed: member 2 <failed>" in out

    with pipeline.opened(three, finished) as steps:
        steps.members.readmit()
        assert steps.members.untrained(steps.plan) == ([] if kind is DivergedError else [2])
    # With no room for a failure, it gets another try whatever happened.
    with pipeline.opened(three.override({"ensemble.min_members": 3}), finished) as steps:
        steps.members.readmit()
    assert run_here(three, finished)["members"].max() == 3
    assert "Failed" not in command("status", finished)[1]

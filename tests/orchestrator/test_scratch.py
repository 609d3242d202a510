"""What `export` and `predict` leave when they are killed, and what the same command does then."""

import shutil
from pathlib import Path

import pytest

from members.errors import InputError
from orchestrator import export
from orchestrator.scratch import scratch_for
from tests.orchestrator.cases import contents, write_images


def copying_before_renames(monkeypatch, root):
    """Keep a copy of `root` from before each rename of a command: what a kill would leave."""
    copies = []

    def copying(rename):
        def renamed(path, target):
            if ".multiswag-" not in str(target):
                copies.append(shutil.copytree(root, root.with_name(f"killed-{len(copies)}")))
            return rename(path, target)

        return renamed

    for name in ("rename", "replace"):
        monkeypatch.setattr(Path, name, copying(getattr(Path, name)))
    return copies


def test_the_same_command_finishes_a_killed_export_or_predict(
    reference, tmp_path, monkeypatch, command
):
    with monkeypatch.context() as patch:
        copies = copying_before_renames(patch, root := tmp_path / "whole")
        export(reference, root / "model", method="multiswa")
        write_images(tmp_path / "images", {"a": 2})
        assert command("predict", root / "model", "images", "--out", root / "o.csv")[0] == 0
    _, between, predicting = copies
    assert [path.name for path in (between / "model").iterdir()] == ["weights"]
    export(reference, between / "model", method="multiswa")
    assert contents(between / "model") == contents(root / "model")
    assert [path.name for path in between.iterdir()] == ["model"]
    assert command("predict", root / "model", "images", "--out", predicting / "o.csv")[0] == 0
    assert sorted(path.name for path in predicting.iterdir()) == ["model", "o.csv"]


def test_a_live_commands_work_is_left_alone(tmp_path):
    with scratch_for(out := tmp_path / "o.csv") as partial:
        partial.write_text("rows")
        with pytest.raises(InputError, match="another command is writing"), scratch_for(out):
            pass
        assert partial.read_text() == "rows"


def test_work_for_the_current_folder_stays_inside_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with scratch_for(Path()) as partial:
        assert partial.resolve().is_relative_to(tmp_path)

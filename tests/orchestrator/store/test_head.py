"""What a head keeps: each sent content once, and runs that are deleted only if they are ours."""

import io
import os
import shutil
from pathlib import Path

import pytest

from members.errors import InputError, MultiswagError
from orchestrator.store import contents, head
from orchestrator.store.locks import holding
from orchestrator.store.studies import StudyFolder, StudyRecord


@pytest.fixture(autouse=True)
def _home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))


def packed(path):
    contents.pack(path, archive := io.BytesIO())
    return [archive.getvalue()]


@pytest.fixture
def folder(tmp_path):
    for name in ("empty", "cats", ".git"):
        (tmp_path / "data" / name).mkdir(parents=True)
    for name in ("cats/a.png", ".gitignore", os.fsdecode(b"caf\xe9"), ".git/HEAD"):
        (tmp_path / "data" / name).write_text("*")
    (tmp_path / "data/link").symlink_to("cats")
    return tmp_path / "data"


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: (folder / "cats/a.png").write_text("+"),
        lambda folder: (folder / "cats/a.png").rename(folder / "cats/b.png"),
        lambda folder: (folder / "cats/a.png").rename(folder / "empty/a.png"),
        lambda folder: (folder / "empty").rmdir(),
    ],
)
def test_any_change_gives_another_digest_and_a_move_does_not(folder, change):
    digest = contents.digest_of(folder)
    folder = folder.rename(folder.with_name("moved"))
    assert contents.digest_of(folder) == digest
    change(folder)
    assert contents.digest_of(folder) != digest
    with pytest.raises(MultiswagError, match="changed while it was being sent"):
        head.sent_contents().add(digest, "moved", packed(folder))
    assert not head.sent_contents().has(digest)


def test_content_arrives_whole_and_is_dropped_once_changed_or_long_unused(folder):
    store, digest = head.sent_contents(), contents.digest_of(folder)
    store.add(digest, "data", packed(folder))
    kept = store.place(digest, "other name")
    assert {path.name for path in kept.iterdir()} == {p.name for p in folder.iterdir()} - {".git"}
    assert (kept / "link/a.png").read_text() == "*"
    os.utime(kept.parent, (0, 0))
    assert (store.unused(), store.has(digest), store.unused()) == ([digest], True, [])
    (kept / "cats/a.png").write_text("+")
    assert not store.has(digest)


def test_credentials_beside_the_data_are_not_sent(folder):
    for name in (".env", ".env.local", "cats/.env", ".netrc"):
        (folder / name).write_text("KEY=hunter2")
    store, digest = head.sent_contents(), contents.digest_of(folder)
    store.add(digest, "data", packed(folder))
    assert [path.name for path in store.place(digest, "data").rglob(".*")] == [".gitignore"]


def test_a_folder_that_holds_itself_is_refused(folder):
    (folder / "cats/up").symlink_to(folder)
    with pytest.raises(InputError, match="is a link to a folder that holds it"):
        contents.size_of(folder, 10**9)


def recorded(storage, job="first-abc123"):
    (record := head.JobRecord(job=job, kind="study", storage=str(storage), started=1)).save()
    return record


def write_study(place):
    record = StudyRecord(id="1", axes={}, searches=False, runs=[], leaders={})
    (study := StudyFolder(place)).save(record)
    for name in ("study.csv", "lr-1_seed-0/run.json", "figures/a.svg"):
        study.write(name, b"{}")
    study.write("report-files.txt", b"figures/a.svg\n")
    return study


def test_a_study_is_deleted_without_the_files_beside_it_and_not_while_it_is_live(folder):
    before, record = set(folder.iterdir()), recorded(folder)
    write_study(folder)
    with holding(folder), pytest.raises(InputError, match="is at work"):
        head.delete(record)
    assert head.stored() == [record]
    head.delete(record)
    assert (set(folder.iterdir()), head.find(record.job)) == (before, None)


def test_the_users_own_figure_outlives_a_study(folder):
    write_study(folder).write("figures/mine.svg", b"")
    head.delete(recorded(folder))
    assert [path.name for path in (folder / "figures").iterdir()] == ["mine.svg"]


def test_a_study_in_a_bucket_is_deleted(bucket):
    study = write_study(f"{bucket}/first")
    other = write_study(f"{bucket}/first-2")
    head.delete(recorded(f"{bucket}/first"))
    assert (study.path.fs.find(f"{study.path.path}/"), other.exists()) == ([], True)


@pytest.mark.parametrize("foreign", [None, '{"format": 1, "of": "another program"}'])
def test_what_is_no_run_of_ours_is_not_deleted(folder, foreign):
    if foreign:
        (folder / "run.json").write_text(foreign)
    digest = contents.digest_of(folder)
    with pytest.raises(InputError, match="Only a run of multiswag's is deleted"):
        head.delete(recorded(folder))
    assert contents.digest_of(folder) == digest
    assert [head.find(name) for name in ("..", "", ".sent", str(folder))] == [None] * 4


def test_records_of_the_first_format_and_folders_without_one_are_found(tmp_path):
    for name in ("table-5c2f5cd2", "older-12345678"):
        write_study(tmp_path / "multiswag-runs" / name)
    (records := tmp_path / "multiswag-runs/.jobs").mkdir()
    shutil.copy(Path(__file__).parents[2] / "fixtures/job-1.json", records)
    (records / "damaged.json").write_text("{")
    assert {one.name for one in head.stored()} == {"table-5c2f5cd2", "older-12345678"}
    assert head.find("table-f7c72d").out == "/home/user/runs/table"
    assert head.find("") is None  # A shell gives that for a variable that is not set.

import json

import pytest

from members.errors import InputError, MultiswagError
from orchestrator import run
from orchestrator.store import archiving
from tests.orchestrator.cases import TINY, contents

pytestmark = pytest.mark.usefixtures("no_ray")


@pytest.fixture
def packed(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(archiving, "PART_BYTES", 100_000)

    def pack(folder, out, weights=True):
        parts = tmp_path_factory.mktemp("parts")
        count = archiving.pack(folder, parts, weights, archiving.inventory(out))
        return [(parts / str(index)).read_bytes() for index in range(count)]

    return pack


def test_an_archive_unpacks_whole_or_not_at_all_and_repeats_no_tensor(packed, finished, tmp_path):
    out = tmp_path / "out"
    parts = packed(finished, out)
    assert len(parts) > 10
    for broken in (parts[:-1], [*parts[:3], parts[3][::-1], *parts[4:]]):
        with pytest.raises(MultiswagError, match="damaged on their way"):
            archiving.unpack(broken, out)
        assert not contents(out, "[!.]*")
    archiving.unpack(parts, out)
    assert contents(out, "[!.]*") == contents(finished, "[!.]*")

    (out / "members/000/predictions/multiswa.safetensors").write_bytes(b"junk")
    again = packed(finished, out)
    assert len(again) < 4
    archiving.unpack(again, out)
    assert contents(out, "[!.]*") == contents(finished, "[!.]*")


def test_a_copy_without_weights_has_nothing_of_the_predictors(packed, finished, tmp_path):
    archiving.unpack(packed(finished, out := tmp_path / "out", weights=False), out)
    assert (finished / "export.json").exists() and (out / "results.csv").exists()
    assert not (out / "export.json").exists() and not contents(out, "swag.safetensors")


def test_a_copy_gives_way_neither_to_another_run_nor_once_it_is_worked_in(
    packed, finished, tmp_path
):
    out = tmp_path / "out"
    archiving.unpack(same := packed(finished, out), out)
    record = json.loads((finished / "run.json").read_text())
    (finished / "run.json").write_text(json.dumps(record | {"id": "another"}))
    before = contents(out)
    with pytest.raises(InputError, match="not a copy of this job's run"):
        archiving.unpack(packed(finished, out, weights=False), out)
    assert contents(out) == before
    run(TINY.override({"ensemble.members": 1}), out)
    with pytest.raises(InputError, match="not a copy of this job's run"):
        archiving.unpack(same, out)

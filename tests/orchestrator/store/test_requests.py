"""The requests that reach S3 when a large file is read or written."""

import gc

import pytest
import torch
from aiobotocore.client import AioBaseClient

from members import files
from members.errors import DamagedError
from orchestrator import locations


@pytest.fixture
def calls(bucket, monkeypatch):
    found, call = [], AioBaseClient._make_api_call

    async def recorded(self, method, options):
        found.append((method, len(options.get("Body", b""))))
        return await call(self, method, options)

    monkeypatch.setattr(AioBaseClient, "_make_api_call", recorded)
    return found


def test_many_small_tensors_are_read_together_and_still_checked(bucket, calls):
    tensors = {f"w{at}": torch.randn(4, 4000) for at in range(100)}
    tensors |= {"empty": torch.ones(0), "count": torch.arange(3), "big": torch.randn(3, 2**19)}
    content = files.encode("draw", {"weights": tensors}, {})
    locations.write(path := locations.locate(f"{bucket}/file"), content)
    stored = files.read_lazily(path, "draw")[0]["weights"]
    calls.clear()
    torch.testing.assert_close(found := files.all_loaded(stored), tensors, rtol=0, atol=0)
    assert list(found) == list(tensors) and 0 < len(calls) <= 8
    rows = files.all_loaded({name: one[1:2] for name, one in stored.items()})
    torch.testing.assert_close(rows, {name: one[1:2] for name, one in tensors.items()})
    locations.write(path, content[:-9] + bytes([content[-9] ^ 1]) + content[-8:])
    with pytest.raises(DamagedError, match="file is damaged"):
        files.all_loaded(stored)


@pytest.mark.parametrize("size", [9, 2**20 * 6])
def test_an_interrupted_upload_is_never_published(bucket, calls, monkeypatch, size):
    monkeypatch.setattr(locations, "UPLOAD_PART_BYTES", 2**20 * 5)
    path = locations.locate(f"{bucket}/file")
    with pytest.raises(KeyboardInterrupt), locations.creating(path) as file:
        file.write(bytes(size))
        raise KeyboardInterrupt
    del file
    gc.collect(0)
    assert not {"PutObject", "CompleteMultipartUpload"} & {method for method, _ in calls}
    assert not path.fs.list_multipart_uploads(path.path.partition("/")[0])


def test_an_uploads_parts_are_of_one_size(bucket, calls, monkeypatch):
    monkeypatch.setattr(locations, "UPLOAD_PART_BYTES", part := 2**20 * 5)
    with locations.creating(path := locations.locate(f"{bucket}/file")) as file:
        file.writelines(bytes(size) for size in (part + 7, part + 900, 5))
    assert [size for method, size in calls if method == "UploadPart"] == [part, part, 912]
    assert path.stat().st_size == 2 * part + 912

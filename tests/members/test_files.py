import io
import json
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from members import files
from members.errors import DamagedError

KINDS = [torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool]
shapes = st.lists(st.integers(0, 5), max_size=3)


@given(st.dictionaries(st.text('aé."0', max_size=3), st.tuples(st.sampled_from(KINDS), shapes)))
def test_pieces_make_the_file_that_safetensors_writes(kinds):
    # Every other value of a wider tensor, so that none is contiguous.
    tensors = {
        name: (9 * torch.rand(*shape, 2)).to(kind)[..., 0] for name, (kind, shape) in kinds.items()
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "CHUNK_BYTES", 40)
        pieces = list(files.encode_in_chunks("draw", {"group": tensors}, {"é": 1}))
    whole = files.encode("draw", {"group": tensors}, {"é": 1})
    start = 8 + int.from_bytes(whole[:8], "little")
    plain = {
        f"group/{n}": t.clone(memory_format=torch.contiguous_format) for n, t in tensors.items()
    }
    assert whole == safetensors.torch.save(plain, json.loads(whole[8:start])["__metadata__"])
    assert b"".join(pieces) == whole
    assert max(len(pieces[0]) - start, *map(len, pieces[1:]), 0) <= 40


@pytest.fixture(scope="module")
def small_blocks():
    with pytest.MonkeyPatch.context() as patch:
        for name, size in (("BLOCK_BYTES", 8), ("FEW_BYTES", -1), ("CHUNK_BYTES", 8)):
            patch.setattr(files, name, size)
        yield


def in_memory(content):
    return SimpleNamespace(open=lambda _: io.BytesIO(content), read_bytes=lambda: bytes(content))


@pytest.mark.usefixtures("small_blocks")
@given(st.lists(st.tuples(st.sampled_from(KINDS), shapes), max_size=4), st.slices(5))
def test_rows_that_are_read_alone_are_those_of_the_whole_file(kinds, rows):
    tensors = {str(-at): (9 * torch.rand(shape)).to(kind) for at, (kind, shape) in enumerate(kinds)}
    content, rows = files.encode("draw", {"a": tensors}, {"b": 1}), slice(rows.start, rows.stop)
    stored, metadata = files.read_lazily(in_memory(content), "draw")
    assert files.encode("draw", stored, metadata) == content
    for name, tensor in files.read(in_memory(content), "draw")[0]["a"].items():
        assert isinstance(stored["a"][name], files.StoredTensor)
        torch.testing.assert_close(files.loaded(stored["a"][name]), tensors[name], rtol=0, atol=0)
        if tensor.ndim:
            assert torch.equal(files.loaded(stored["a"][name][rows]), tensor[rows])


@pytest.mark.usefixtures("small_blocks")
@given(st.integers(0, 5), st.integers(0, 15))
def test_a_flipped_bit_is_found_in_the_rows_that_hold_it_and_in_no_others(row, byte):
    content = bytearray(files.encode("draw", {"a": {"b": torch.rand(6, 4)}}, {}))
    content[(row - 6) * 16 + byte] ^= 1
    stored = files.read_lazily(in_memory(content), "draw")[0]["a"]["b"]
    assert len(files.loaded(stored[:row])) + len(files.loaded(stored[row + 1 :])) == 5
    with pytest.raises(DamagedError, match="do not match their checksum"):
        files.loaded(stored[row : row + 1])

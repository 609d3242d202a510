import json

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from members import files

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

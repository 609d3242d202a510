import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from members import SWAG
from members.nn.models import assign
from members.posteriors import moments
from members.posteriors.swag import Collector
from tests.members.cases import flat, follow


def columns(posterior):
    return torch.cat([posterior.deviations[n].flatten(1) for n in ("weight", "bias")], dim=1)


@given(
    snapshots=st.integers(2, 12),
    rank=st.integers(0, 15),
    centre=st.sampled_from(["final", "running"]),
    seed=st.integers(0, 999),
)
def test_moments_match_numpy(snapshots, rank, centre, seed):
    path = np.random.default_rng(seed).normal(3, 2, (snapshots, 4))
    posterior = follow(torch.tensor(path), rank, centre=centre).posterior()

    running = path.cumsum(0) / np.arange(1, snapshots + 1)[:, None]
    deviations = path - (path.mean(0) if centre == "final" else running)
    np.testing.assert_allclose(flat(posterior.mean), path.mean(0))
    np.testing.assert_allclose(flat(posterior.variance), path.var(0))
    np.testing.assert_allclose(columns(posterior), deviations[::-1][:rank], atol=1e-12)
    assert (posterior.snapshots, posterior.rank) == (snapshots, min(rank, snapshots))


@given(
    st.integers(0, 5), st.integers(1, 9), st.integers(1, 9), st.sampled_from(["final", "running"])
)
def test_blocks_restarts_and_lent_tensors_change_no_bit(rank, before, after, centre):
    model, path = nn.Linear(3, 5), torch.randn(before + after, 20)

    def walk(swag, rows):
        for row in rows:
            nn.utils.vector_to_parameters(row.clone(), model.parameters())
            swag.collect()
        return swag

    expected = walk(SWAG(model, rank, centre=centre), path).posterior()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(moments, "BLOCK", 7)
        first, second = (Collector(model, rank, centre=centre) for _ in range(2))
        second.load_state_dict(walk(first, path[:before]).state_dict())
        for number, snapshot in second.recent().items():
            assign(snapshot, first.recent()[number])
        for swag in (first, second):
            lent = walk(swag, path[before:]).state_dict()
            ring = swag._moments._rings["bias"].untyped_storage().data_ptr()
            found = swag.last_posterior()
            assert found.to_bytes() == expected.to_bytes()
            assert found.deviations["bias"].untyped_storage().data_ptr() == ring
            assert found.variance["bias"].data_ptr() == lent["squares/bias"].data_ptr()


def test_snapshots_from_inference_mode_are_read_outside_it():
    path = torch.randn(5, 4)
    with torch.inference_mode():
        swag = follow(path, 3)
    assert swag.posterior().to_bytes() == follow(path, 3).posterior().to_bytes()


def test_small_moves_near_one_keep_their_variance_in_float32():
    path = 1 + 1e-4 * torch.randn(100, 500)
    variance = flat(follow(path, 2).posterior().variance)
    assert variance.dtype == torch.float32
    np.testing.assert_allclose(variance, path.double().var(0, correction=0), rtol=0.01)


def test_a_weight_that_stays_has_exactly_its_value_and_no_variance():
    posterior = follow(torch.ones(7, 3), 3).posterior()
    assert flat(posterior.mean).tolist() == [1, 1, 1]
    assert flat(posterior.variance).tolist() == [0, 0, 0]
    assert flat(posterior.sample()).tolist() == [1, 1, 1]


def test_bfloat16_weights_are_averaged_in_float32():
    path = torch.cat([torch.full((500, 2), 1.0), torch.full((500, 2), 1.5)]).bfloat16()
    posterior = follow(path, 2).posterior()
    assert flat(posterior.mean).tolist() == pytest.approx([1.25, 1.25], abs=1e-5)
    assert flat(posterior.variance).tolist() == pytest.approx([0.0625, 0.0625], abs=1e-5)

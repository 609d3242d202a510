import torch
from hypothesis import given
from hypothesis import strategies as st

from members.parallel import Peers


def peer(rank, size):
    one = object.__new__(Peers)
    one.rank, one.size = rank, size
    return one


@given(rows=st.integers(1, 40), size=st.integers(2, 9))
def test_the_peers_weighted_losses_average_to_the_batchs(rows, size):
    losses = torch.randn(rows, dtype=torch.float64)
    parts = [peer(rank, size).part(({"x": losses}, losses)) for rank in range(size)]
    weighted = [weight * targets.mean() for (_, targets), weight in parts]
    torch.testing.assert_close(sum(weighted) / size, losses.mean())
    assert all(torch.equal(inputs["x"], targets) for (inputs, targets), _ in parts)
    assert min(len(targets) for (_, targets), _ in parts) >= min(rows, 2)

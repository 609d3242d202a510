import torch
from hypothesis import given
from hypothesis import strategies as st

from members.deploy.selection import Candidates, most_uncertain, pick

CENTRES = 100 * torch.eye(4)


def clusters():
    """Four tight clusters of ten rows. The first has the ten highest scores."""
    noise = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
    return Candidates(torch.linspace(1, 0.5, 40), CENTRES.repeat_interleave(10, dim=0) + noise)


def test_picks_begin_with_the_most_uncertain_and_cover_every_cluster():
    picks = pick(clusters(), 4)
    assert picks[0] == 0 and sorted(at // 10 for at in picks) == [0, 1, 2, 3]


def test_picks_avoid_the_labelled_rows():
    assert sorted(at // 10 for at in pick(clusters(), 2, CENTRES[:2])) == [2, 3]


def test_copies_of_a_row_do_not_crowd_out_other_candidates():
    candidates = Candidates(torch.tensor([0.9, 0.9, 0.9, 0.2]), torch.eye(2)[[0, 0, 0, 1]])
    assert most_uncertain(candidates, 3).tolist() == [0, 3, 1]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), min_size=1), st.integers(1, 9))
def test_no_row_is_picked_twice_and_more_picks_begin_with_fewer(rows, count):
    values = torch.tensor(rows).float()
    candidates = Candidates(values[:, 0], values[:, 1:])
    picks = pick(candidates, count)
    assert len(set(picks)) == len(picks) == min(count, len(rows))
    assert pick(candidates, count + 1)[: len(picks)] == picks

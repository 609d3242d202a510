import numpy as np
import torch
from sklearn.decomposition import PCA

from members.evaluation import planes
from tests.members.cases import flat, follow


def as_weights(row):
    return {"weight": row[None, :-1], "bias": row[-1:]}


def test_the_plane_passes_through_the_three_weights_with_true_distances():
    path, pretrained = torch.randn(5, 7).double(), torch.randn(7).double()
    plane = planes.through(
        follow(path, 0).posterior(), as_weights(pretrained), as_weights(path[-1]), 4
    )
    axes = torch.stack(list(map(flat, plane.axes)))
    torch.testing.assert_close(axes @ axes.T, torch.eye(2).double())
    for name, weights in (("Pretrained", pretrained), ("Last", path[-1]), ("SWA", path.mean(0))):
        x, y = mark = torch.tensor(plane.marks[name], dtype=torch.float64)
        torch.testing.assert_close(path.mean(0) + mark @ axes, weights)
        assert plane.xs[0] < x < plane.xs[-1] and plane.ys[0] < y < plane.ys[-1]
    expected = path.mean(0) + plane.xs[2] * axes[0] + plane.ys[1] * axes[1]
    torch.testing.assert_close(flat(plane.at(6).mean), expected)


def test_the_components_are_pcas_and_the_region_is_that_of_swags_draws():
    path = torch.randn(6, 5).double() * torch.tensor([3, 1, 2, 0.5, 1])
    posterior = follow(path, 6).posterior()
    plane = planes.principal(posterior, 0.7, 3)
    axes = torch.stack(list(map(flat, plane.axes)))
    np.testing.assert_allclose(
        abs(axes.numpy() @ PCA(2).fit(path).components_.T), np.eye(2), atol=1e-9
    )
    np.testing.assert_allclose(plane.marks["Snapshots"], (path.flip(0) - path.mean(0)) @ axes.T)
    draws = torch.stack([flat(posterior.sample_branch(seed, 0.7)) for seed in range(3000)])
    expected = (draws @ axes.T).T.cov()
    np.testing.assert_allclose(plane.marks["covariance"], expected, atol=0.06 * expected.max())


def test_weights_in_a_line_span_no_plane():
    path = torch.arange(4.0)[:, None] * torch.randn(5)
    posterior = follow(path, 4).posterior()
    assert planes.principal(posterior, 0.5, 3) is None
    for pretrained in (path[0], path.mean(0)):
        assert planes.through(posterior, as_weights(pretrained), as_weights(path[-1]), 3) is None

"""Choose the rows of a pool to label next: uncertain ones, which are unlike each other.

Only the most uncertain rows are candidates, as in Zhdanov (2019), so a pool can be streamed. Among
them, the largest-cluster rule of Holzmüller et al. (2023) takes the next row from the region that
the chosen rows represent worst. Distances are between the inputs of the network's last layer.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from members.likelihoods import Likelihood, Predictive
from members.seeds import seeded_generator

# There are this many candidates for each row that is wanted.
CANDIDATES = 10
# Wider features are projected at random to this many, which keeps their distances roughly.
MOST_FEATURES = 128


class Candidates(NamedTuple):
    scores: Tensor
    features: Tensor


def scores_of(prediction: Predictive, likelihood: Likelihood) -> Tensor:
    """Return the chance of a wrong class, or the epistemic deviation in those of the target."""
    if prediction.discrete:
        scores = -(-prediction.rejection_scores()).expm1()
    else:
        variance = prediction.total if prediction.epistemic is None else prediction.epistemic
        parts = map(likelihood.of_target, range(len(likelihood.target_names) or 1))
        scores = variance.sqrt() / variance.new_tensor([one.describe()["spread"] for one in parts])
    return scores.reshape(len(scores), -1).mean(dim=1)


def projected(features: Tensor) -> Tensor:
    if (width := features.shape[1]) <= MOST_FEATURES:
        return features
    return features @ torch.randn(width, MOST_FEATURES, generator=seeded_generator(0, "features"))


def most_uncertain(candidates: Candidates, count: int) -> Tensor:
    """Return the positions of the highest scores. Of identical rows, copies come last."""
    both = torch.column_stack([candidates.scores.float(), candidates.features])
    numbers, positions = both.unique(dim=0, return_inverse=True)[1], torch.arange(len(both))
    firsts = positions.scatter_reduce(0, numbers, positions, "amin", include_self=False)
    scores = candidates.scores.where(firsts[numbers] == positions, -1)
    return scores.argsort(descending=True, stable=True)[:count]


def pick(candidates: Candidates, count: int, labelled: Tensor | None = None) -> list[int]:
    """Return positions, best first. `labelled` has the features of rows that have a label."""
    scores, features = candidates.scores.float(), candidates.features
    picks, known = [], 0 if labelled is None else len(labelled)
    if labelled is None:
        picks, labelled = [first := int(scores.argmax())], features[first][None]
    nearest = [torch.cdist(some, labelled).min(dim=1) for some in features.split(1024)]
    distances, clusters = map(torch.cat, zip(*nearest, strict=True))
    is_free = torch.ones(len(scores), dtype=torch.bool)
    is_free[picks] = False
    while len(picks) < min(count, len(scores)):
        sizes = (scores * distances.square() + 1e-30) * is_free
        largest = clusters.bincount(sizes).argmax()
        picks.append(best := int((sizes * (clusters == largest)).argmax()))
        is_free[best], new = False, (features - features[best]).norm(dim=1)
        clusters = clusters.where(distances <= new, known + len(picks))
        distances = distances.minimum(new)
    return picks

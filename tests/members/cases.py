"""Small models, and a plain rendering of SWAG prediction to test the fast one against."""

import copy
from types import SimpleNamespace

import torch
from torch import nn

from members import SWAG
from members.nn.batchnorm import refreshing
from members.nn.models import forward
from members.seeds import draw_seeds, seeded_generator


def follow(trajectory, rank, **options):
    """A SWAG that saw the rows of `trajectory` as the weights, then the bias, of a linear layer."""
    model = nn.Linear(trajectory.shape[1] - 1, 1).to(trajectory.dtype)
    swag = SWAG(model, rank=rank, **options)
    for row in trajectory:
        nn.utils.vector_to_parameters(row.clone(), model.parameters())
        swag.collect()
    return swag


def flat(tensors):
    return torch.cat([tensors["weight"].flatten(), tensors["bias"].flatten()])


def wander(model, snapshots=4, seed=0, **options):
    """The posterior of a random walk from the model's weights."""
    swag = SWAG(model, **options)
    generator = seeded_generator(seed)
    for _ in range(snapshots):
        with torch.no_grad():
            for weight in model.parameters():
                if weight.requires_grad:
                    weight += 0.02 * torch.randn(weight.shape, generator=generator).to(
                        weight.device
                    )
        swag.collect()
    return swag.posterior()


def whole_network_prediction(model, posterior, inputs, samples, bn_data=(), seed=0):
    """Load each draw into a copy of the whole network, refresh all of it, and average."""
    probabilities = []
    for draw in draw_seeds(seed, 0, range(samples)):
        network = copy.deepcopy(model).eval()
        weights = posterior.mean | posterior.buffers | posterior.sample_branch(draw, None)
        assert not network.load_state_dict(weights, strict=False).unexpected_keys
        with torch.no_grad():
            with refreshing(map(network.get_submodule, posterior.stale_norms)):
                for batch, _ in bn_data:
                    forward(network, copy.deepcopy(batch))
            probabilities.append(forward(network, copy.deepcopy(inputs)).softmax(-1))
    return torch.stack(probabilities).mean(0)


def batches(shape, sizes):
    return [(torch.randn(size, *shape), torch.randint(3, (size,))) for size in sizes]


class Listed:
    """Training data that is the same list of batches in every epoch."""

    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def epoch(self, seed, start=0):
        return iter(self.batches[start:])


def normed_mlp():
    return nn.Sequential(
        nn.Linear(4, 8),
        nn.BatchNorm1d(8),
        nn.ReLU(),
        nn.Dropout(0.3),
        nn.Linear(8, 8),
        nn.BatchNorm1d(8),
        nn.ReLU(),
        nn.Linear(8, 3),
    )


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 3)
        self.norm = nn.BatchNorm1d(8)
        self.trunk = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))

    def forward(self, x):
        return self.head(self.norm(self.trunk(x).tanh()))


class Untraceable(HeadFirst):
    def forward(self, x):
        return super().forward(x if x.isfinite().all() else x.nan_to_num())


class TwoInputs(HeadFirst):
    def forward(self, x, gate, mask=None):
        hidden = self.trunk(x)
        hidden = hidden if mask is None else hidden * mask
        return SimpleNamespace(logits=self.head(self.norm(hidden * gate)) + gate)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 6)
        self.middle = nn.Linear(6, 6)
        self.head = nn.Linear(6, 5)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.middle(self.embed(tokens)).tanh())


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.sharpness = nn.Parameter(torch.ones(()))
        self.embed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 8))
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.embed(x)
        return self.head(self.attention(x, x, x)[0].mean(1)) * self.sharpness

"""A network for tables, with ideas from RealMLP (Holzmüller et al., 2024).

Continuous features are scaled robustly, clipped smoothly and given periodic embeddings (Gorishniy
et al., 2022). Categories arrive one-hot, so the first layer's weights are their embeddings.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from members.networks.small import dense_layers

FREQUENCIES, EMBEDDING = 8, 4
# Scaled values approach this bound, so that an outlier cannot dominate a layer.
CLIP = 4.0
# Each feature is multiplied by 1 + GATE_RATE · gate, which learns this much faster than a weight.
GATE_RATE = 3.0
# A wider table gets no periodic embeddings, which would make it several times slower.
MOST_EMBEDDED = 256
NORMAL_IQR = 1.349
# In standard deviations. A smaller spread would clip all of a long tail to one value.
LEAST_SPREAD = 0.1

# The position, centre and spread of each continuous feature. The others are 0 or 1.
Scaling = Sequence[tuple[int, float, float]]


def robust_scaling(features: Tensor, positions: Sequence[int]) -> Scaling:
    """Centre standardised features on their median, and scale them by their interquartile range.

    Where most values are alike, that range is zero, and the feature keeps its scale. So does
    one with a deviation below 1, whose encoding has made it small on purpose.
    """
    rows = features[:: math.ceil(len(features) / 20_000), list(positions)].double()
    ordered = rows.sort(dim=0).values
    low, median, high = ordered[[round(share * (len(rows) - 1)) for share in (0.25, 0.5, 0.75)]]
    spread, deviation = (high - low) / NORMAL_IQR, rows.square().mean(0).sqrt()
    is_robust = (spread > 0) & (deviation > 0.9)
    spread = spread.clamp_min(LEAST_SPREAD).where(is_robust, deviation.clamp_min(1))
    pairs = zip(positions, median.tolist(), spread.tolist(), strict=True)
    return tuple((at, float(f"{centre:.5g}"), float(f"{by:.5g}")) for at, centre, by in pairs)


class FeatureEmbedding(nn.Module):
    """Gives the gated features, then `EMBEDDING` periodic ones for each continuous feature."""

    centre: Tensor
    rate: Tensor
    softness: Tensor
    embedded: Tensor

    def __init__(self, features: int, scaling: Scaling) -> None:
        super().__init__()
        centre, rate, softness = torch.zeros(features), torch.ones(features), torch.zeros(features)
        for at, middle, spread in scaling:
            centre[at], rate[at], softness[at] = middle, 1 / spread, CLIP**-2
        positions = [one[0] for one in scaling] if len(scaling) <= MOST_EMBEDDED else []
        embedded, count = torch.tensor(positions, dtype=torch.int64), len(positions)
        fixed = {"centre": centre, "rate": rate, "softness": softness, "embedded": embedded}
        for name, value in fixed.items():
            self.register_buffer(name, value, persistent=False)
        self.outputs, self.is_periodic = features + EMBEDDING * count, count > 0
        self.gate = nn.Parameter(torch.zeros(features))
        if self.is_periodic:
            # In turns for each unit of spread: the low ones suit trends, and the high ones steps.
            scales = torch.logspace(-1, 0.4, FREQUENCIES)
            self.frequency = nn.Parameter(torch.randn(count, 1, FREQUENCIES) * scales)
            self.phase = nn.Parameter(2 * math.pi * torch.rand(count, 1, FREQUENCIES))
            mixing = 2 * torch.rand(count, FREQUENCIES, EMBEDDING) - 1
            self.mixing = nn.Parameter(mixing / math.sqrt(FREQUENCIES))

    def forward(self, inputs: Tensor) -> Tensor:
        scaled = ((inputs - self.centre) * self.rate).clamp(-1e6, 1e6)
        clipped = scaled * (1 + self.softness * scaled.square()).rsqrt()
        gated = clipped * (1 + GATE_RATE * self.gate)
        if not self.is_periodic:
            return gated
        measured = gated.T.index_select(0, self.embedded).unsqueeze(2)
        waves = torch.addcmul(self.phase, measured, 2 * math.pi * self.frequency).cos()
        return torch.cat([gated, (waves @ self.mixing).transpose(0, 1).flatten(1)], dim=1)


def tabular(
    shape: tuple[int, ...], outputs: int, scaling: Scaling = (), width: int = 128, depth: int = 3
) -> nn.Module:
    """An embedding of the features, and `depth` hidden layers of `width` units."""
    embedding = FeatureEmbedding(shape[0], scaling)
    layers = dense_layers(embedding.outputs, outputs, width, depth)
    return nn.Sequential(OrderedDict(embedding=embedding, **layers))

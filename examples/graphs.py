"""A GCN on generated CLUSTER graphs: a label for each node.

Each graph has six communities. One node of each shows its community, and the network must find
those of all the others. The nodes that show theirs are masked.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from multiswag import Experiment, run

try:
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import GCNConv
    from torch_geometric.utils import stochastic_blockmodel_graph
except ModuleNotFoundError as error:
    raise SystemExit(f"{error}: run `pip install torch-geometric`") from None

GRAPHS, COMMUNITIES, WITHIN, BETWEEN = 600, 6, 0.55, 0.25
MASKED = -100


def graph() -> Data:
    sizes = torch.randint(5, 36, (COMMUNITIES,))
    probabilities = torch.full((COMMUNITIES, COMMUNITIES), BETWEEN).fill_diagonal_(WITHIN)
    labels = torch.arange(COMMUNITIES).repeat_interleave(sizes)
    shown, hints = sizes.cumsum(0) - 1, torch.zeros_like(labels)
    hints[shown], labels[shown] = labels[shown] + 1, MASKED
    return Data(x=hints, edge_index=stochastic_blockmodel_graph(sizes, probabilities), y=labels)


def collate(some: list[Data]) -> tuple[tuple[Tensor, Tensor], Tensor]:
    joined = Batch.from_data_list(some)
    return (joined.x, joined.edge_index), joined.y


def graphs() -> dict[str, Any]:
    """multiswag seeds PyTorch's generator, so every worker makes the same graphs."""
    return {"train": [graph() for _ in range(GRAPHS)], "collate": collate, "classes": COMMUNITIES}


class GCN(nn.Module):
    def __init__(self, num_classes: int, width: int = 32, depth: int = 4) -> None:
        super().__init__()
        self.embed = nn.Embedding(num_classes + 1, width)
        self.convs = nn.ModuleList(GCNConv(width, width) for _ in range(depth))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in range(depth))
        self.head = nn.Linear(width, num_classes)

    def forward(self, hints: Tensor, edges: Tensor) -> Tensor:
        nodes = self.embed(hints)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            nodes = nodes + norm(conv(nodes, edges)).relu()
        return self.head(nodes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the run's folder")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    experiment = Experiment(
        data={"source": f"{__file__}:graphs"},
        model={"name": f"{__file__}:GCN"},
        train={"epochs": 12, "lr": 0.01, "batch_size": 8},
        swag={"epochs": 5},
        ensemble={"members": 2},
        evaluate={"samples": 8, "bn_examples": 64, "batch_size": 16},
    )
    results = run(experiment.override(arguments.set), arguments.out)
    scores = results.pivot(index=["members", "method"], columns="metric", values="value")
    print(scores[["nll", "accuracy", "ece"]].round(3).to_string())

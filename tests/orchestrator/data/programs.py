"""A user's own data and network, as the text of a file."""

from orchestrator import Experiment

TAGGER = """import random
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence


class Sentences:
    def __init__(self, count):
        self.tokens = [torch.randint(1, 7, (random.randint(2, 9),)) for _ in range(count)]

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        tokens = self.tokens[index]
        return tokens, (tokens % 3).where(tokens != 6, -100)


def collate(items):
    tokens, tags = zip(*items)
    gain = 1 + torch.rand(len(items), 1, 1) / 100
    return {
        "tokens": pad_sequence(tokens, True),
        "gain": gain,
        "labels": pad_sequence(tags, True, -100),
    }


def data(seed):
    return {"train": Sentences(40), "test": Sentences(9), "collate": collate, "classes": "abc"}


class Tagger(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.head = nn.Linear(8, num_classes)
        self.embed = nn.Embedding(7, 8)
        self.register_buffer("shift", torch.tensor(0))

    def forward(self, tokens, gain):
        return SimpleNamespace(logits=self.head(self.embed(tokens + self.shift) * gain))
"""


def own(root, source, **model):
    (root / "mine.py").write_text(source)
    return Experiment(
        data={"source": "mine.py:data"},
        model=model,
        train={"epochs": 8, "lr": 0.05, "batch_size": 8},
        swag={"epochs": 3},
        ensemble={"members": 2},
        evaluate={"samples": 3, "batch_size": 4},
    ).anchored(root)

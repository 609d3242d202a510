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


# Data and a network for any form of inputs, targets and outputs. `FORM` is put before it.
ANY_FORM = """
import random
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

shape, dtype, task, masks, inputs, outputs = FORM
MASK = {"classification": -100, "regression": float("nan")}[task]
# Not every type can hold the usual mask.
VOID = MASK if "float" in dtype else 99


def item(index):
    sides = (random.randint(2, 5),) if shape in ("padded", "joined") else shape
    x = torch.randn(*(() if sides == (1,) else sides), 3)
    y = (x[..., 0] > 0).long() + (dtype != "bool") * (x[..., 1] > 0)
    y = y.view(sides).double()
    if masks and dtype != "bool":
        y[torch.rand(sides) < (0.2 if index % 3 else 2)] = VOID
    if dtype == "python" and not sides:
        return x, int(y)
    if dtype == "numpy" and not isinstance(shape, str):
        return x.numpy(), y.short().numpy()
    return x, y.to(getattr(torch, dtype, torch.int64))


def collate(items):
    xs, ys = zip(*items)
    if shape == "padded":
        pad = 0 if dtype == "bool" else VOID
        x, y = pad_sequence(xs, True), pad_sequence(ys, True, pad)
    else:
        x, y = (torch.cat(xs), torch.cat(ys)) if shape == "joined" else default_collate(items)
    if inputs == "dict":
        return {"x": x, "gain": torch.ones_like(x), "labels": y}
    return (x, torch.ones_like(x), y) if inputs == "tuple" else (x, y)


def data():
    sizes = {"train": 16, "validation": 14, "test": 8}
    return {name: [item(i) for i in range(n)] for name, n in sizes.items()} | {"collate": collate}


class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.body, self.norm = nn.Linear(3, 6), nn.BatchNorm1d(6)
        self.head = nn.Linear(6, num_classes)

    def forward(self, x, gain=None):
        hidden = self.body(x if gain is None else x * gain)
        found = self.head(self.norm(hidden.reshape(-1, 6)).view_as(hidden).tanh())
        wrap = {"dict": dict, "object": SimpleNamespace}.get(outputs)
        return wrap(logits=found) if wrap else found
"""

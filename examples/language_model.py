"""An LSTM language model with tied weights, scored by perplexity: a label for each token.

TEXT is a folder with test.txt and train.txt, or else valid.txt, each plain or packed as .xz.
WikiText-2 comes like that. Every word of both texts is a class, so no rare word is merged away.

The last tenth of the training text validates. Windows drawn at random would come from articles
that the network has read, so they would be easier than the test text, and the prediction sets
that they calibrate would be too small.
"""

import argparse
import lzma
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

from multiswag import Experiment, run

WINDOW, WIDTH = 35, 128
MASKED = -100


def words(root: Path, *names: str) -> list[str]:
    found = [path for name in names for path in sorted(root.glob(f"{name}.txt*"))]
    if not found:
        raise FileNotFoundError(f"{root} has no {names[0]}.txt")
    opened = lzma.open if found[0].suffix == ".xz" else open
    with opened(found[0], "rt", encoding="utf-8") as file:
        return [word for line in file for word in [*line.split(), "<eos>"]]


def text(root: Path) -> dict[str, Any]:
    train, test = words(root, "train", "valid"), words(root, "test")
    numbers = {word: number for number, word in enumerate(dict.fromkeys(train + test))}

    def windows(stream: list[str]) -> TensorDataset:
        """The last window is padded, and its padding is masked."""
        tokens = torch.tensor([numbers[word] for word in stream])
        return TensorDataset(
            pad_sequence(list(tokens[:-1].split(WINDOW)), batch_first=True),
            pad_sequence(list(tokens[1:].split(WINDOW)), batch_first=True, padding_value=MASKED),
        )

    cut = len(train) * 9 // 10
    streams = {"train": train[:cut], "validation": train[cut:], "test": test}
    return {name: windows(stream) for name, stream in streams.items()} | {"classes": list(numbers)}


class LanguageModel(nn.Module):
    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(num_classes, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)
        self.drop = nn.Dropout(0.2)
        self.head = nn.Linear(WIDTH, num_classes)
        nn.init.uniform_(self.embed.weight, -0.1, 0.1)
        self.head.weight = self.embed.weight

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.drop(self.lstm(self.drop(self.embed(tokens)))[0]))


def experiment_on(root: Path) -> Experiment:
    return Experiment(
        data={"source": f"{__file__}:text", "root": root},
        model={"name": f"{__file__}:LanguageModel"},
        train={"epochs": 3, "lr": 0.01, "batch_size": 32, "weight_decay": 0.05},
        swag={"epochs": 1, "lr": 0.005, "snapshot_every": 10, "rank": 10},
        ensemble={
            "members": 2,
            "methods": ["deep_ensemble", "deep_ensemble_temp", "multiswa", "multiswag"],
        },
        evaluate={"samples": 4, "batch_size": 32},
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, metavar="TEXT")
    parser.add_argument("out", type=Path, help="the run's folder")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    experiment = experiment_on(arguments.text).override(arguments.set)
    results = run(experiment, arguments.out).query("metric == 'nll'")
    print("Test perplexity")
    print(np.exp(results.pivot(index="method", columns="members", values="value")).round(1))

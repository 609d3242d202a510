"""The published recipe, as a careful user of plain PyTorch would write it."""

import runpy
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim.swa_utils import update_bn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision import transforms

from benchmarks.speed.measure import (
    BATCH,
    CIFAR_BATCHES,
    MEAN,
    RANK,
    STD,
    Figures,
    Labelled,
    noise,
    table,
    timed,
)

WARM_UP = 3


def source(name: str) -> dict[str, Any]:
    """One of multiswag's files, without importing the package."""
    return runpy.run_path(str(Path(__file__).parents[2] / "members" / name))


def preresnet(depth: int, device: str = "cpu") -> nn.Module:
    torch.backends.cudnn.benchmark = True
    return source("networks/preresnet.py")["PreResNet"](depth, (3, 32, 32), 10).to(device)


class Pictures(Dataset):
    """As torchvision serves CIFAR-10."""

    def __init__(self, images: Labelled, augment: bool) -> None:
        self.pixels, self.labels = images
        changes = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
        last = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
        self.prepare = transforms.Compose([*changes, *last] if augment else last)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        return self.prepare(Image.fromarray(self.pixels[row])), int(self.labels[row])


def loader(images: Labelled, train: bool, device: str = "cpu") -> DataLoader:
    """With one core, a loader's own processes would only be in the way."""
    gpu = {"num_workers": 4, "pin_memory": True, "persistent_workers": True}
    return DataLoader(Pictures(images, train), BATCH, train, **(gpu if device != "cpu" else {}))


class Swag:
    def __init__(self, model: nn.Module) -> None:
        self.model, self.count = model, 0
        self.mean = torch.zeros_like(parameters_to_vector(model.parameters()))
        self.square = torch.zeros_like(self.mean)
        self.columns: list[Tensor] = []

    @torch.no_grad()
    def collect(self) -> None:
        weights, self.count = parameters_to_vector(self.model.parameters()), self.count + 1
        self.mean += (weights - self.mean) / self.count
        self.square += (weights**2 - self.square) / self.count
        self.columns = [*self.columns, weights - self.mean][-RANK:]

    def variance(self) -> Tensor:
        return (self.square - self.mean**2).clamp_min(1e-30)

    def weights(self, z1: Tensor, z2: Tensor) -> Tensor:
        """The sample for standard normal `z1` and `z2` (Maddox et al., 2019, eq. 1)."""
        low_rank = z2 @ torch.stack(self.columns) / (RANK - 1) ** 0.5
        return self.mean + 0.5**0.5 * (self.variance().sqrt() * z1 + low_rank)

    @torch.no_grad()
    def draw(self) -> None:
        noise = torch.randn_like(self.mean), torch.randn(RANK, device=self.mean.device)
        vector_to_parameters(self.weights(*noise), self.model.parameters())


@torch.no_grad()
def probabilities(model: nn.Module, test: Iterable[Any], device: str = "cpu") -> Tensor:
    model.eval()
    return torch.cat([model(inputs.to(device)).softmax(-1) for inputs, _ in test])


def refreshed(
    model: nn.Module, train: Iterable[Any], test: Iterable[Any], device: str = "cpu"
) -> Tensor:
    update_bn(train, model, device=device)
    return probabilities(model, test, device)


def averaging(train: int, test: int, draws: int, timed_draws: int, device: str = "cpu") -> Figures:
    swag = Swag(preresnet(20, device))
    for _ in range(RANK):
        swag.collect()
    loaders = loader(noise(train), True, device), loader(noise(test), False, device)
    swag.draw()
    refreshed(swag.model, *(islice(one, WARM_UP) for one in loaders), device)

    def work() -> None:
        for _ in range(timed_draws):
            swag.draw()
            refreshed(swag.model, *loaders, device)

    return {"seconds": timed(work) * draws / timed_draws}


def image_steps(model: nn.Module, batches: Iterable[Any], device: str = "cpu") -> Iterator[None]:
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=3e-4)
    for inputs, labels in batches:
        optimizer.zero_grad()
        inputs, labels = (one.to(device, non_blocking=True) for one in (inputs, labels))
        functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        yield


def epoch_seconds(model: nn.Module, batches: int, device: str = "cpu") -> float:
    steps = image_steps(model, loader(noise((batches + WARM_UP) * BATCH), True, device), device)
    list(islice(steps, WARM_UP))
    return timed(lambda: list(steps)) * CIFAR_BATCHES / batches


def training(batches: int, device: str = "cpu") -> Figures:
    """An epoch of CIFAR-10 and its snapshot."""
    swag = Swag(preresnet(20, device))
    swag.collect()
    return {"seconds": epoch_seconds(swag.model, batches, device) + timed(swag.collect)}


def job(members: int, epochs: int, train: int, test: int, draws: int, device: str) -> Figures:
    """The seconds of each stage for all members, scaled from one epoch and one draw."""
    swag = Swag(preresnet(20, device))
    for _ in range(RANK):
        swag.collect()
    rows, tests = loader(noise(train), True, device), loader(noise(test), False, device)
    stages = {
        "training": (epochs, lambda: list(image_steps(swag.model.train(), rows, device))),
        "drawing": (draws, lambda: (swag.draw(), update_bn(rows, swag.model, device=device))),
        "predicting": (draws, lambda: probabilities(swag.model, tests, device)),
    }
    for _, work in stages.values():  # To warm up.
        work()
    return {name: members * count * timed(work) for name, (count, work) in stages.items()}


def table_epochs(model: nn.Module, rows: int, epochs: int) -> Iterator[int]:
    batches = DataLoader(TensorDataset(*map(torch.from_numpy, table(rows))), 32, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), 0.003, weight_decay=0.004)
    for epoch in range(1, epochs + 1):
        for inputs, targets in batches:
            optimizer.zero_grad()
            mean, spread = model(inputs).unbind(-1)
            functional.gaussian_nll_loss(mean, targets, functional.softplus(spread) ** 2).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        yield epoch


def tables(rows: int, epochs: int, swag_epochs: int, members: int, timed_members: int) -> Figures:
    mlp = source("networks/small.py")["mlp"]
    next(table_epochs(mlp((8,), 2), rows, 1))

    def work() -> None:
        for _ in range(timed_members):
            swag = Swag(mlp((8,), 2))
            for epoch in table_epochs(swag.model, rows, epochs + swag_epochs):
                if epoch > epochs:
                    swag.collect()

    return {"seconds": timed(work) * members / timed_members}

"""What one of multiswag's workers does, with `members` alone: this needs no Ray."""

import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.speed.measure import (
    BATCH,
    CIFAR_BATCHES,
    MEAN,
    RANK,
    STD,
    Figures,
    Labelled,
    noise,
    timed,
)
from members import Posterior
from members.data.images import Images
from members.inference.draws import average_draws
from members.likelihoods.averaging import mean_of
from members.networks import Network
from members.nn.branching import describe_points
from members.nn.devices import dedicate_process, has_bfloat16
from members.nn.models import evaluating
from members.posteriors.swag import Collector
from members.training import schedules
from members.training.stacking import stack_of
from members.training.trainer import Recipe, Trainer

WARM_UP = 3
STEADY = Recipe(1, partial(schedules.constant, lr=0.01), weight_decay=3e-4)

# As a worker does when it starts.
dedicate_process()
torch.backends.cudnn.benchmark = True


def images(rows: Labelled, batch: int = BATCH, device: str = "cpu") -> Images:
    pixels, labels = (torch.from_numpy(one).to(device) for one in rows)
    mean, std = 255 * torch.tensor([MEAN, STD], device=device)
    return Images(pixels, labels, mean, std, batch, "crop_flip")


class Refresh:
    def __init__(self, rows: Images, count: int) -> None:
        self.rows = rows.subset(torch.randperm(rows.rows)[:count])

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return self.rows.epoch(0)


def untrained(model: nn.Module, branchout: str | None) -> Posterior:
    swag = Collector(model, RANK, branchout)
    for _ in range(RANK):
        swag.collect()
    return swag.last_posterior()


def averaging(
    train: int,
    refresh: int,
    test: int,
    draws: int,
    branchout: str | None = None,
    network: str = "preresnet20",
    size: int = 32,
    batch: int = BATCH,
    members: int = 1,
    device: str = "cpu",
) -> Figures:
    """From the stored summary to the prediction. `allowed` is the gain that operations allow."""
    model = Network(network, (3, size, size), 10 if size == 32 else 1000).build(device=device)
    train_rows, test_rows = (images(noise(rows, size), batch, device) for rows in (train, test))
    with evaluating(model):
        model(example := test_rows.inputs(slice(batch)))
    shares = {point.name: point.operation_share for point in describe_points(model, example[:2])}

    def member(path: Path) -> object:
        inputs, rows = (inputs for inputs, _ in test_rows), Refresh(train_rows, refresh)
        return average_draws(model, Posterior.load(path), inputs, range(draws), bn_data=rows)

    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "swag")).open("wb") as file:
            file.writelines(untrained(model, branchout).in_chunks())
        seconds = timed(lambda: mean_of(map(member, [path] * members)))
    return {"seconds": seconds, "allowed": draws / (1 + (draws - 1) * shares.get(branchout, 1))}


def training(batches: int, device: str = "cpu", stacked: int = 1, autocast: bool = True) -> Figures:
    """An epoch of CIFAR-10 and its snapshot, for each member. `collecting` is the snapshot's."""
    rows = images(noise((batches + WARM_UP) * BATCH), device=device)
    network = Network("preresnet20", (3, 32, 32), 10)
    autocast, on_gpu = autocast and has_bfloat16(torch.device(device)), device != "cpu"
    trainers = [
        Trainer(network.build(0, at, device), rows, STEADY, at, autocast=autocast, replays=on_gpu)
        for at in range(stacked)
    ]
    steps = (stack_of(trainers) if stacked > 1 else trainers[0]).steps()
    list(islice(steps, WARM_UP))
    epoch = timed(lambda: list(steps)) * CIFAR_BATCHES / batches / stacked
    swag = Collector(trainers[0].model, RANK)
    collecting = timed(lambda: [swag.collect() for _ in range(RANK)]) / RANK
    return {"seconds": epoch + collecting, "collecting": collecting}
